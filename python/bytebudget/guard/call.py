"""One guarded call: the facts that hold from its start to its end."""

from collections.abc import Callable

from bytebudget import _core
from bytebudget.events import Event
from bytebudget.formats import format_of
from bytebudget.guard.context import Context, Endpoint, scoped_namespace
from bytebudget.guard.effects import Flow, T, Work
from bytebudget.guard.keys import Keys
from bytebudget.history.model import History
from bytebudget.limits.settings import Settings

_SHORT_BYTES = 16_000
_LIGHT_BYTES = 200_000
_LIGHT_MESSAGES = 200
"""Within these two, and with no media, work is quicker than a trip to a thread."""


class Call:
    def __init__(self, context: Context, endpoint: Endpoint, request: object) -> None:
        self.context, self.endpoint, self.original = context, endpoint, request
        body = _core.plain(request)
        format = endpoint.format or context.format or format_of(body)
        dialect = endpoint.dialect or context.dialect or format.dialect
        self.history = history = History.of(body, format, dialect, endpoint.model)
        self.settings, self.provider = context.config.resolve(
            endpoint.host, history.frame.model, format.name, context.warn_of_settings
        )
        own = [name for name in (*scoped_namespace.get(), endpoint.namespace) if name is not None]
        names = own if context.namespace is None else [context.namespace, *own]
        user = format.user(body)
        # Under LiteLLM the namespace is the API key, which many users share.
        self.names_user = bool(user) or any(name != body.get("api_key") for name in own)
        self.keys = Keys(history, endpoint, names, user, self.names_user)
        self.length = len(history.messages) - history.lead
        self.events: list[Event] = []
        """What the application has been told. Nothing is decided by it."""

    @property
    def is_short(self) -> bool:
        """Whether many users could send these very messages, as they do "Hi"."""
        return sum(self.history.sizes[self.history.lead :]) < _SHORT_BYTES

    def emit(self, event: Event) -> None:
        self.events.append(event)
        self.context.emit(event)

    def warn_once(self, event: Event, scope: bytes = b"") -> None:
        if self.context.warn_once(event, scope):
            self.events.append(event)

    def request_for(self, sent: History, settings: Settings) -> object:
        return self.original if self.goes_as_given(sent, settings) else sent.request

    def goes_as_given(self, sent: History, settings: Settings) -> bool:
        given = self.endpoint.given_bytes
        return sent is self.history and not (given and given > max(settings.budget, sent.bytes))

    def work(self, run: Callable[[], T]) -> Flow[T]:
        result: T = yield Work(run, self._is_heavy)
        return result

    def _is_heavy(self) -> bool:
        history = self.history
        long = history.bytes > _LIGHT_BYTES or len(history.messages) > _LIGHT_MESSAGES
        return long or bool(history.media)


def is_heavy(request: object) -> bool:
    """Whether reading `request` has to leave an event loop."""
    if not isinstance(request, dict):
        return True
    if any(isinstance(v, list) and len(v) > _LIGHT_MESSAGES for v in request.values()):
        return True
    return _core.estimate(request) > _LIGHT_BYTES
