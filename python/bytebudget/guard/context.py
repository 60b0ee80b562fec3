"""What a call is made with: the guard's own parts, the endpoint, and the namespace."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from bytebudget.events import Event, log, origin
from bytebudget.formats import FormatName, format_named, route
from bytebudget.formats.base import Dialect, Format
from bytebudget.limits.config import Config, host_of
from bytebudget.store import Store

Summarize = Callable[[dict[str, Any]], str | Awaitable[str]]

scoped_namespace: ContextVar[tuple[str, ...]] = ContextVar("bytebudget_namespace", default=())


@contextmanager
def namespace(name: str) -> Iterator[None]:
    """Keep what the calls in this block store apart from all other calls', as for one tenant."""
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

    @classmethod
    def at(
        cls, url: str | None = None, format: FormatName | None = None, namespace: str | None = None
    ) -> "Endpoint":
        host, model, wire = "", "", None
        if url:
            url = str(url).partition("?")[0]
            host, (wire, model) = host_of(url), route(url) or (None, "")
        return cls(host, format_named(format) if format else wire, None, None, model, namespace)

    def __repr__(self) -> str:
        return f"<Endpoint {self.host}>"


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

    def emit(self, event: Event) -> None:
        log.log(event.level, "%s", event.message, extra={"bytebudget": event})
        if self.on_event:
            try:
                self.on_event(event)
            except Exception as error:
                log.warning("on_event raised (%s); the call goes on.", origin(error))

    def warn_of_settings(self, message: str) -> None:
        self.emit(Event("warning", "settings", message))
