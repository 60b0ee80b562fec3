"""The one path that every request takes, written without I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bytebudget import _core
from bytebudget.cache import monitor
from bytebudget.errors import CompactionError, RequestError
from bytebudget.events import Event, log, origin
from bytebudget.guard import rolling, telemetry
from bytebudget.guard.background import Job
from bytebudget.guard.call import Call
from bytebudget.guard.compaction import Compaction
from bytebudget.guard.context import Context, Endpoint
from bytebudget.guard.flow import Flow, Send, Work, work
from bytebudget.guard.recovery import MOST_SENDS, Recovery, Retry
from bytebudget.guard.replies import Heard, Refused, watch
from bytebudget.guard.shaping import Shaped
from bytebudget.guard.summaries import describe
from bytebudget.guard.triggers import MANUAL, Cause, cause_of
from bytebudget.history.model import History
from bytebudget.limits.settings import show_size

if TYPE_CHECKING:
    from opentelemetry.trace import Span


@dataclass(frozen=True, slots=True)
class Fitted:
    """A request that is ready to send."""

    request: Any
    """The caller's own object if nothing had to change. Otherwise it shares what did not."""
    bytes: int
    """Its exact size."""
    limit: int | None
    tokens: int
    """An estimate of its input tokens."""
    actions: tuple[Event, ...]

    def __repr__(self) -> str:
        kinds = [event.kind for event in self.actions]
        return (
            f"Fitted(bytes={self.bytes}, limit={self.limit}, tokens={self.tokens}, actions={kinds})"
        )


def fit(context: Context, endpoint: Endpoint, request: object) -> Flow[Fitted]:
    try:
        call = yield from Call.open(context, endpoint, request)
        enabled = call.settings.enabled
        return (yield from call.work(lambda: _fitted(call, call.shape() if enabled else None)))
    except Exception as error:
        size = _core.measure(request)  # what is not even JSON is the caller's to hear of
        return Fitted(request, size, None, 0, (_unreadable(context, error),))


def compact(context: Context, endpoint: Endpoint, request: object) -> Flow[Fitted]:
    call = yield from Call.open(context, endpoint, request)
    if not call.settings.enabled:
        return _fitted(call, None)
    shaped = yield from call.work(call.shape)
    if call.history.is_partial:
        call.warn("server_state", "The server holds part of this history; it cannot be summarised.")
        return _fitted(call, shaped)
    recovery = Recovery(call)
    attempt = Compaction(call, recovery, MANUAL, call.settings)
    try:
        shaped = yield from attempt.run(shaped)
    except Refused as error:
        raise CompactionError(f"The request for a summary failed ({describe(error)}).") from None
    if any(event.kind == "compact" for event in call.events):
        recovery.accepted()
    return _fitted(call, shaped)


def send(
    context: Context, endpoint: Endpoint, request: object, launch: Callable[[Job], None]
) -> Flow[Any]:
    try:
        call: Call | None = yield from Call.open(context, endpoint, request)
    except Exception as error:
        call = None
        _unreadable(context, error)
    if call is None or not call.settings.enabled:
        return (yield Send(request))
    if span := telemetry.start_span(call):
        yield Work(telemetry.load_usage_reader, telemetry.is_reader_missing)
    try:
        return (yield from _Exchange(call, launch, span).run())
    except BaseException as error:
        if span:
            telemetry.fail_span(span, call, error)
        if isinstance(error, Refused):
            return error.response
        raise


class _Exchange:
    """Fit, send, and go round again for as long as refusals teach something."""

    def __init__(self, call: Call, launch: Callable[[Job], None], span: "Span | None") -> None:
        self.call, self.launch, self.span = call, launch, span
        self.recovery = Recovery(call)
        self.sent_under = call.settings
        self.has_compacted = False

    def run(self) -> Flow[Any]:
        call, recovery = self.call, self.recovery
        shaped = yield from self._prepare()
        for sends_left in reversed(range(MOST_SENDS)):
            _announce(call, shaped)
            try:
                reply = yield from call.send(shaped.sent, Send(call.request_for(shaped.sent)))
            except Exception as error:
                if not (sends_left and (retry := (yield from self._learn(error)))):
                    raise
                shaped = yield from self._prepare()
                if retry.needs == "fewer tokens" and not retry.is_met_by(shaped.sent):
                    recovery.distrust_estimate(retry.refused)
                    shaped = yield from self._prepare()
                if not retry.is_met_by(shaped.sent):
                    raise
            else:
                break
        try:
            self._accepted(shaped, reply)
        except Exception as defect:
            _log_defect(defect)
        return reply

    def _learn(self, error: Exception) -> Flow[Retry | None]:
        try:
            return (yield from work(lambda: self.recovery.learn(error), lambda: True))
        except Exception as defect:
            _log_defect(defect)
            return None

    def _prepare(self) -> Flow[Shaped]:
        call = self.call
        try:
            shaped, cause = yield from call.work(self._shape)
            if cause:
                attempt = Compaction(call, self.recovery, cause, self.sent_under)
                shaped = yield from attempt.if_due(shaped)
                self.has_compacted = attempt.was_tried
            if self._may_lose_text() and not call.fits(shaped.sent):
                call.go_to_extremes(drop_steps=True)
                shorter = yield from call.work(call.shape)
                if call.fits(shorter.sent):
                    return shorter
                call.go_to_extremes(drop_steps=False)
        except Exception as error:
            call.events.append(_unreadable(call.context, error))
            return Shaped(call.history, call.history, call.history)
        return shaped

    def _shape(self) -> tuple[Shaped, Cause | None]:
        shaped = self.call.shape()
        may_compact = self.call.settings.strategy == "compact" and not self.has_compacted
        return shaped, cause_of(self.call, shaped) if may_compact else None

    def _may_lose_text(self) -> bool:
        return self.call.settings.strategy == "compact" and not self.call.history.is_partial

    def _accepted(self, shaped: Shaped, reply: object) -> None:
        call, sent = self.call, shaped.sent
        self.recovery.accepted()
        prefix = _follow(call, shaped)

        def on_reply(heard: Heard) -> None:
            try:
                self._heard(shaped, heard, prefix)
            except Exception as defect:
                _log_defect(defect)

        if watch(reply, on_reply):  # the next call may come before this stream is closed
            call.records.note_accepted(sent, None, call.quirks)

    def _heard(self, shaped: Shaped, heard: Heard, prefix: str | None) -> None:
        call, sent = self.call, shaped.sent
        format = heard.format(sent.format)
        usage = call.record(sent, heard, summary=False, prefix=prefix)
        tokens = format.input_tokens(usage) if usage and not sent.is_partial else None
        call.records.note_accepted(sent, tokens, call.quirks)
        if self.span:
            telemetry.end_span(self.span, call, sent, format, usage)
        rolls = call.settings.strategy == "rolling"
        if rolls and (job := rolling.job_after(call, shaped, heard.reply(format))):
            self.launch(job)


def _follow(call: Call, shaped: Shaped) -> str | None:
    """Compare with the conversation's last request, and say if the cache has lost by it."""
    sent, rolls = shaped.sent, call.settings.strategy == "rolling"
    if call.history.is_partial:
        return None
    tail = sent.questions[-1] if rolls and sent.questions else None
    followed = monitor.follow(call.history, sent, call.records.scope, call.records.chain, tail)
    if followed is None:
        return None
    change, by_guard = followed
    if change is not monitor.APPENDED:
        source = "guard" if by_guard else "application"
        message = f"Against the previous request, this one has {change}; the {source} caused it."
        call.emit(
            Event(
                "prefix",
                change.verdict,
                message,
                count=change.message,
                source=source,
                cache_lost=change.diverged,
            )
        )
    return change.verdict


def _announce(call: Call, shaped: Shaped) -> None:
    for event in shaped.events:
        call.emit(event)
    sent, limit, window = shaped.sent, call.settings.limit, call.settings.window
    over = [f"its {name}" for name in shaped.media.plan.exceeded] if shaped.media else []
    if limit and sent.bytes > limit:
        over.append(f"the limit ({show_size(sent.bytes)} of {show_size(limit)})")
    if window and (tokens := call.tokens(sent)) > window:
        over.append(f"the window (about {tokens:,} of {window:,} tokens)")
    if over:
        message = (
            f"The smallest allowed version of this request is over {' and '.join(over)}. "
            "It goes out, and the provider decides."
        )
        call.warn("over_limit", message, bytes_after=sent.bytes, trigger=limit)


def _fitted(call: Call, shaped: Shaped | None) -> Fitted:
    sent: History = shaped.sent if shaped else call.history
    if shaped:
        _announce(call, shaped)
    limit, tokens = call.settings.limit, call.tokens(sent)
    return Fitted(call.request_for(sent), sent.bytes, limit, tokens, tuple(call.events))


def _unreadable(context: Context, error: Exception) -> Event:
    # Only our own errors are known not to quote the request.
    why = str(error) if isinstance(error, RequestError) else f"unexpected shape: {origin(error)}"
    event = Event("warning", "unreadable", f"The request goes out as it is: {why}.")
    context.emit(event)
    return event


def _log_defect(error: Exception) -> None:
    log.warning("A reply or an error could not be read (%s); the call goes on.", origin(error))
