"""What a call is made with: the guard's own parts, the endpoint, and the namespace."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from bytebudget.events import Event, log, origin
from bytebudget.formats import FormatName, format_named, route
from bytebudget.formats.base import Dialect, Format
from bytebudget.guard.background import Background
from bytebudget.limits.config import Config, host_of
from bytebudget.store import Store

Summarize = Callable[[dict[str, Any]], str | Awaitable[str]]

_MOST_WARNED = 1024

scoped_namespace: ContextVar[tuple[str, ...]] = ContextVar("bytebudget_namespace", default=())


@contextmanager
def namespace(name: str) -> Iterator[None]:
    """Keep what the calls in this block store apart from all other calls', as for one user."""
    token = scoped_namespace.set((*scoped_namespace.get(), str(name)))
    try:
        yield
    finally:
        scoped_namespace.reset(token)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a request goes, as far as that is known."""

    host: str = ""
    """With its port, if it has one."""
    format: Format | None = None
    dialect: Dialect | None = None
    api_key: str | None = None
    """A static key, never a token that rotates. It is only ever hashed."""
    model: str = ""
    """The model, where the URL names it and the body does not."""
    namespace: str | None = None
    given_bytes: int | None = None
    """The size of a body that is already serialised, perhaps more loosely than `dialect` says."""
    base_path: str = ""
    route: str = ""
    """The URL's path up to where it names a model endpoint, and which kind that is."""
    fits_only: bool = False
    """Whether the provider writes a summary here, so that the guard makes none of its own."""

    @classmethod
    def at(
        cls, url: str | None = None, format: FormatName | None = None, namespace: str | None = None
    ) -> "Endpoint":
        host, found = (
            host_of(str(url).partition("?")[0]) if url else "",
            route(_path_of(str(url or ""))),
        )
        wire = format_named(format) if format else found.format
        return cls(host, wire, None, None, found.model, namespace, None, found.base, found.name)

    def __repr__(self) -> str:
        return f"<Endpoint {self.host}>"


def _path_of(url: str) -> str:
    """A URL may lack its scheme, or be a path alone."""
    _, slash, path = url.partition("?")[0].split("://", 1)[-1].partition("/")
    return slash + path


@dataclass(frozen=True, slots=True)
class Context:
    """The parts of a guard that each of its calls uses."""

    config: Config
    store: Store
    namespace: str | None
    format: Format | None
    dialect: Dialect | None
    on_event: Callable[[Event], object] | None
    summarize: Summarize | None
    background: Background = field(default_factory=Background)
    _warned: set[object] = field(default_factory=set)

    def emit(self, event: Event) -> None:
        log.log(event.level, "%s", event.message, extra={"bytebudget": event})
        if self.on_event:
            try:
                self.on_event(event)
            except Exception as error:
                log.warning("on_event raised (%s); the call goes on.", origin(error))

    def warn_once(self, event: Event, scope: bytes = b"") -> bool:
        """Emit a warning unless this guard has, and return whether it did."""
        key = event.reason, scope or event.message
        if key in self._warned:
            return False
        if len(self._warned) >= _MOST_WARNED:
            self._warned.clear()
        self._warned.add(key)
        self.emit(event)
        return True

    def warn_of_settings(self, message: str) -> None:
        self.emit(Event("warning", "settings", message))
