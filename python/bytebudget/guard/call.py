"""One guarded call: its request, the settings that hold for it, and its sends."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from bytebudget import _core
from bytebudget.cache import usage
from bytebudget.events import Event
from bytebudget.formats import format_of
from bytebudget.formats.draft import Json
from bytebudget.guard.context import Context, Endpoint, scoped_namespace
from bytebudget.guard.flow import Flow, Send, T, Work, work
from bytebudget.guard.records import NO_QUIRKS, VERSION, Records
from bytebudget.guard.replies import Heard, Refused, is_error
from bytebudget.guard.shaping import USUAL, Extremes, Shaped, shape
from bytebudget.history.model import History
from bytebudget.limits.learned import tightened
from bytebudget.limits.settings import Settings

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
        self.configured = self.settings
        """Before anything learned."""
        given = (context.namespace, *scoped_namespace.get(), endpoint.namespace)
        names = [name for name in given if name is not None]
        seed = _core.digest([VERSION, endpoint.host, endpoint.api_key, format.user(body), *names])
        self.records = Records(context.store, history, seed, self.settings.strategy == "rolling")
        self.quirks = NO_QUIRKS
        self.extremes = USUAL
        self.events: list[Event] = []
        self.last_sent = history
        """The latest request that went out, for a summary or not."""

    @classmethod
    def open(cls, context: Context, endpoint: Endpoint, request: object) -> Flow["Call"]:
        call: Call = yield Work(lambda: cls(context, endpoint, request), lambda: _is_heavy(request))
        if call.settings.enabled:
            yield from call.on_store(call._load)
        return call

    def _load(self) -> None:
        records = self.records
        records.load()
        if last := records.last:
            self.quirks = last.quirks
        if records.lessons:
            self.tighten({key: lesson.value for key, lesson in records.lessons.items()})
        if self.quirks.limit:
            self.tighten({"limit": self.quirks.limit})
        if self.quirks.window and self.allowance >= self.quirks.allowance:
            self.tighten({"window": self.quirks.window})
        if self.settings.window and self.history.is_partial:
            self.settings = _without_window(self.settings)

    @property
    def allowance(self) -> int:
        return self.history.format.allowance(self.history.frame.request)

    def tighten(self, values: dict[str, int]) -> None:
        self.settings = tightened(self.settings, values)

    def work(self, run: Callable[[], T]) -> Flow[T]:
        return work(run, self.is_heavy)

    def on_store(self, run: Callable[[], T]) -> Flow[T]:
        return work(run, lambda: self.context.store.blocking)

    def is_heavy(self) -> bool:
        history = self.history
        long = history.bytes > _LIGHT_BYTES or len(history.messages) > _LIGHT_MESSAGES
        return long or bool(history.media)

    def tokens(self, sent: History) -> int:
        return self.records.anchored_tokens(sent) or int(sent.total_tokens * self.quirks.scale)

    def shape(
        self,
        history: History | None = None,
        settings: Settings | None = None,
        extremes: Extremes | None = None,
    ) -> Shaped:
        """The request as it would go now; or some of its history, or under other settings."""
        return shape(
            history or self.history,
            settings or self.settings,
            self.records.checkpoint,
            self.quirks,
            self.tokens,
            extremes or self.extremes,
        )

    def fits(self, sent: History) -> bool:
        limit, window = self.settings.limit, self.settings.window
        return (not limit or sent.bytes <= limit) and (not window or self.tokens(sent) <= window)

    def emit(self, event: Event) -> None:
        self.events.append(event)
        self.context.emit(event)

    def warn(self, reason: str, message: str, **facts: Any) -> None:
        self.emit(Event("warning", reason, message, **facts))

    def request_for(self, sent: History) -> object:
        return self.original if self._goes_as_given(sent) else sent.request

    def _goes_as_given(self, sent: History) -> bool:
        given, settings = self.endpoint.given_bytes, self.settings
        return sent is self.history and not (given and given > max(settings.budget, sent.bytes))

    def send(self, sent: History, send: Send) -> Flow[Any]:
        """Make one send. An error response is raised, whether or not the client raises it."""
        self.last_sent = sent
        reply = yield send
        if is_error(reply):
            raise Refused(reply)
        return reply

    def record(
        self, sent: History, heard: Heard, summary: bool, prefix: str | None = None
    ) -> Json | None:
        """Put one send in the usage ledger, and return the provider's figures for it."""
        format = heard.format(sent.format)
        figures = heard.usage(format)
        given = self.endpoint.given_bytes if self._goes_as_given(sent) else None
        usage.record(
            self.context.store,
            usage.Call(
                time=time.time(),
                host=self.endpoint.host,
                provider=self.provider,
                model=sent.frame.model,
                format=format.name,
                summary=summary,
                bytes=given or sent.bytes,
                limit=self.settings.limit,
                usage=figures,
                prefix=prefix,
                events=() if summary else tuple(self.events),
            ),
        )
        return figures

    def go_to_extremes(self, **which: bool) -> None:
        self.extremes = replace(self.extremes, **which)


def _is_heavy(request: object) -> bool:
    if not isinstance(request, dict):
        return True
    if any(isinstance(v, list) and len(v) > _LIGHT_MESSAGES for v in request.values()):
        return True
    return _core.estimate(request) > _LIGHT_BYTES


def _without_window(settings: Settings) -> Settings:
    """Where the server holds part of the history, the tokens cannot be counted."""
    return msgspec.structs.replace(settings, window=None)
