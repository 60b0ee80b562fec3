"""Tells the application of one call: its events, its row in the usage ledger and its span."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from bytebudget._formats.base import Format
from bytebudget._formats.draft import Json
from bytebudget._observe import monitor, telemetry, usage
from bytebudget._plan.call import Call
from bytebudget._plan.outcomes import Response
from bytebudget._plan.planner import Plan
from bytebudget._plan.state import CallState
from bytebudget._request.index import Index
from bytebudget._store import Store
from bytebudget.events import Event, EventKind, log, origin

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_MAX_WARNED = 1024


class Listener:
    """Where one guard's events go."""

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self._on_event, self._warned = on_event, set[object]()

    def __call__(self, event: Event) -> None:
        log.log(event.level, "%s", event.message, extra={"bytebudget": event})
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:
                log.warning("on_event raised (%s); the call goes on.", origin(error))

    def is_new(self, warning: Event, scope: bytes = b"") -> bool:
        """True only the first time that this guard has this to say."""
        if (key := (warning.reason, scope or warning.message)) in self._warned:
            return False
        if len(self._warned) >= _MAX_WARNED:
            self._warned.clear()
        self._warned.add(key)
        return True


class Observer:
    """A flow may run in a worker thread, so its events wait here until the driver delivers them."""

    __slots__ = ("_bytes", "_listener", "_prefix", "_span", "_store", "_undelivered", "events")

    def __init__(self, listener: Listener, store: Store) -> None:
        self._listener, self._store = listener, store
        self.events: list[Event] = []
        self._undelivered: deque[Event] = deque()
        self._span: Span | None = None
        self._prefix: str | None = None
        self._bytes = 0

    def emit(self, event: Event) -> None:
        self.events.append(event)
        self._undelivered.append(event)

    def warn_once(self, event: Event, scope: bytes = b"") -> None:
        if self._listener.is_new(event, scope):
            self.emit(event)

    def warn_of_settings(self, message: str) -> None:
        self._undelivered.append(Event("warning", "settings", message))

    def has_seen(self, kind: EventKind) -> bool:
        return bool(self.events) and any(event.kind == kind for event in self.events)

    def deliver(self) -> None:
        while self._undelivered:
            try:
                event = self._undelivered.popleft()
            except IndexError:  # a background summary's thread took it
                break
            self._listener(event)

    def log_defect(self, error: Exception) -> None:
        log.warning("A reply or an error could not be read (%s); the call goes on.", origin(error))

    # Sends

    def accepted(self, call: Call, plan: Plan, body: object) -> None:
        """Compare with the conversation's last request, and say if the cache has lost by it."""
        sent, rolls = plan.sent, plan.state.settings.strategy == "rolling"
        self._bytes = _size_of(body, sent)
        if call.endpoint.fits_only or call.index.is_partial:
            return
        tail = sent.user_turns[-1] if rolls and sent.user_turns else None
        scope = call.keys.seed + call.keys.model
        if not (followed := monitor.follow(call.index, sent, scope, call.keys.chain, tail)):
            return
        change, by_guard = followed
        self._prefix = change.verdict
        if change is not monitor.APPENDED:
            who = "guard" if by_guard else "application"
            message = f"Against the previous request, this one has {change}; the {who} caused it."
            lost, at = change.diverged, change.message
            self.emit(Event("prefix", change.verdict, message, at, source=who, cache_lost=lost))

    def complete(self, call: Call, plan: Plan, response: Response) -> tuple[Format, Json | None]:
        """Put the call in the usage ledger. Returns the reply's format and its usage object."""
        if call.endpoint.counts_only:
            return plan.sent.format, None
        return self._record(call, plan.state, plan.sent, response, self._bytes, is_summary=False)

    def summarised(
        self, call: Call, state: CallState, sent: Index, body: object, response: Response
    ) -> None:
        self._record(call, state, sent, response, _size_of(body, sent), is_summary=True)

    def _record(
        self,
        call: Call,
        state: CallState,
        sent: Index,
        response: Response,
        size: int,
        is_summary: bool,
    ) -> tuple[Format, Json | None]:
        format = response.format(sent.format)
        row = usage.Call(
            time=time.time(),
            host=call.endpoint.host,
            provider=call.provider,
            model=sent.envelope.model,
            format=format.name,
            summary=is_summary,
            bytes=size,
            limit=state.settings.limit,
            usage=response.usage(format),
            prefix=None if is_summary else self._prefix,
            events=() if is_summary else tuple(self.events),
        )
        usage.record(self._store, row)
        return format, row.usage

    # The span

    @property
    def is_slow_to_start(self) -> bool:
        return telemetry.is_cold()

    def start_span(self, call: Call) -> None:
        self._span = telemetry.start_span(call)

    def end_span(self, call: Call, plan: Plan, format: Format, usage: Json | None) -> None:
        if self._span:
            telemetry.set_usage(self._span, call, plan, format, usage)
            telemetry.end_span(self._span, self.events)

    def fail_span(self, cause: BaseException | int | None) -> None:
        if self._span:
            name = type(cause).__qualname__ if isinstance(cause, BaseException) else cause
            telemetry.end_span(self._span, self.events, str(name or "error"))


def _size_of(body: object, sent: Index) -> int:
    """A serialised body may be looser than the index counts."""
    return len(body) if isinstance(body, bytes) else sent.bytes
