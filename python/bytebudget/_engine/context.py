"""What a guard's calls have in common, and the namespace of the call at hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from bytebudget._config.file import Config
from bytebudget._engine.background import Background
from bytebudget._formats import format_of
from bytebudget._formats.base import Dialect, Format
from bytebudget._media.pdf import page_count
from bytebudget._observe.observer import Listener, Observer
from bytebudget._options import Summarize
from bytebudget._plan.call import Call
from bytebudget._records.keys import Keys
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.kinds import ObjectRequest, Request
from bytebudget._store import Store

_scoped_names: ContextVar[tuple[str, ...]] = ContextVar("bytebudget_namespace", default=())


@contextmanager
def namespace(name: str) -> Iterator[None]:
    """Keep what the calls in this block store apart from all other calls', as for one user."""
    token = _scoped_names.set((*_scoped_names.get(), str(name)))
    try:
        yield
    finally:
        _scoped_names.reset(token)


@dataclass(frozen=True, slots=True)
class Context:
    config: Config
    store: Store
    namespace: str | None
    format: Format | None
    dialect: Dialect | None
    listener: Listener
    summarize: Summarize | None
    background: Background = field(default_factory=Background)

    def index(self, endpoint: Endpoint, given: object, observer: Observer) -> Call:
        """Read a request, once, and find its settings and its keys."""
        request = given if isinstance(given, Request) else ObjectRequest(given)
        format = endpoint.format or self.format or format_of(request.body)
        dialect = endpoint.dialect or self.dialect or format.dialect
        index = request.index(format, dialect, endpoint.model, page_count)
        settings, provider = self.config.resolve(
            endpoint.host, index.envelope.model, format.name, observer.warn_of_settings
        )
        own = [name for name in (*_scoped_names.get(), endpoint.namespace) if name is not None]
        user = format.user(request.body)
        # Under LiteLLM the namespace is the API key, which many users share.
        names_user = bool(user) or len(own) > own.count(request.body.get("api_key"))
        names = own if self.namespace is None else [self.namespace, *own]
        keys = Keys(index, endpoint, names, user, names_user)
        length = len(index.messages) - index.system_count
        return Call(endpoint, request, index, settings, provider, keys, names_user, length)
