"""The one path that every request takes, written without I/O."""

import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from bytebudget import _core
from bytebudget.errors import CompactionError
from bytebudget.events import Event, log, origin
from bytebudget.guard import compaction, recording, reporting, rolling, telemetry
from bytebudget.guard.call import Call, is_heavy
from bytebudget.guard.context import Context, Endpoint
from bytebudget.guard.effects import Discard, Flow, Send, Then, Work
from bytebudget.guard.loading import load
from bytebudget.guard.outcomes import Accepted, Failure, Outcome, Response, as_it_came
from bytebudget.guard.planning import Planned, plan
from bytebudget.guard.recovery import (
    MOST_SENDS,
    Recovery,
    describe,
    distrusting,
    giving_up,
    recover,
)
from bytebudget.guard.shaping import Shaped
from bytebudget.guard.state import CallState
from bytebudget.guard.triggers import MANUAL
from bytebudget.history.figures import figures_of
from bytebudget.history.model import History
from bytebudget.limits.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_SAFE_TOKENS = 1000
"""No window is smaller."""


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
        call, state = yield from _open(context, endpoint, request)
        return (yield from call.work(lambda: _fitted(call, _planned(call, state))))
    except Exception as error:
        size = _core.measure(request)  # what is not even JSON is the caller's to hear of
        context.warn_once(event := reporting.unreadable(error))
        return Fitted(request, size, None, 0, (event,))


def compact(context: Context, endpoint: Endpoint, request: object) -> Flow[Fitted]:
    call, state = yield from _open(context, endpoint, request)
    planned = yield from call.work(lambda: _planned(call, state))
    if call.settings.enabled and call.history.is_partial:
        message = "The server holds part of this history; it cannot be summarised."
        call.emit(Event("warning", "server_state", message))
    elif call.settings.enabled:
        planned = yield from compaction.compact(call, planned, MANUAL, state.settings)
        if (failed := planned.state.summary_failure) and (cause := failed.cause):
            error = cause if isinstance(cause, Exception) else cause.error
            raise error or CompactionError(f"The request for a summary failed ({failed.why}).")
        if planned.state.learned:
            _save(call, planned.state, recording.failed(call, planned.state))
    return _fitted(call, planned)


def send(context: Context, endpoint: Endpoint, request: object) -> Flow[Any]:
    try:
        call, state = yield from _open(context, endpoint, request, to_send=True)
    except Exception as error:
        context.warn_once(reporting.unreadable(error))
        state = None
    if state is None or not call.settings.enabled:
        return as_it_came((yield Send(request)))
    if span := telemetry.start_span(call):
        yield Work(telemetry.load_usage_reader, telemetry.is_reader_missing)
    try:
        outcome = yield from _exchange(call, state, span)
        if span and not isinstance(outcome, Accepted) and not outcome.error:
            telemetry.fail_span(span, call, str(outcome.status or "error"))
        return as_it_came(outcome)
    except BaseException as error:
        if span:
            telemetry.fail_span(span, call, type(error).__qualname__)
        raise


def _open(
    context: Context, endpoint: Endpoint, request: object, to_send: bool = False
) -> Flow[tuple[Call, CallState]]:
    call: Call = yield Work(partial(Call, context, endpoint, request), partial(is_heavy, request))
    if not call.settings.enabled:
        return call, CallState(configured=call.settings, settings=call.settings)
    return call, (yield from load(call, to_send))


def _exchange(call: Call, state: CallState, span: "Span | None") -> Flow[Outcome]:
    """Plan, send, and go round again for as long as rejections teach something."""
    sent_under = state.settings
    planned = yield from _prepare(call, state, sent_under)
    for sends_left in reversed(range(MOST_SENDS)):
        reporting.announce(call, planned)
        state, sent = planned.state, planned.shaped.sent
        request = call.request_for(sent, state.settings)
        answer: Outcome = yield Send(request, hold=_is_at_risk(state, sent))
        if isinstance(answer, Accepted):
            yield from _accept(call, planned, answer, span)
            return answer
        outcome = answer
        recovery = yield Work(partial(_learn, call, state, sent, outcome, sends_left), lambda: True)
        if not (sends_left and recovery.needs) or call.endpoint.fits_only:
            break
        try:
            planned = yield from _prepare(call, recovery.state, sent_under)
            if recovery.needs == "fewer tokens" and not recovery.is_met(sent, planned.shaped.sent):
                planned = yield from _prepare(
                    call, distrusting(call, planned.state, sent), sent_under
                )
        except GeneratorExit:  # cancelled during a summary, and the retry should not start afresh
            _save(call, recovery.state, recording.failed(call, recovery.state))
            raise
        recovery = recovery._replace(state=planned.state)
        if not _is_worth_sending(recovery, sent, planned):
            break
        yield Discard(outcome)
    state = giving_up(call, recovery)
    _save(call, state, recording.failed(call, state))
    failed = state.summary_failure
    if failed and failed.is_curable and failed.cause and recovery.kind in _CURED_BY_A_SUMMARY:
        yield Discard(outcome)
        if isinstance(failed.cause, Exception):
            raise failed.cause
        return failed.cause  # which tells the caller that it is worth trying again
    return outcome


_CURED_BY_A_SUMMARY = ("body_too_large", "context_overflow")


def _is_worth_sending(recovery: Recovery, rejected: History, planned: Planned) -> bool:
    if recovery.kind == "suspected_size" and planned.state.summary_failure:
        return False  # that was this call's second send into an outage
    return recovery.is_met(rejected, planned.shaped.sent)


def _prepare(call: Call, state: CallState, sent_under: Settings) -> Flow[Planned]:
    try:
        planned = yield from call.work(lambda: plan(call, state))
        may_summarise = not (state.summary_tried or state.overrides.unreadable)
        if planned.cause and may_summarise and not call.endpoint.fits_only:
            planned = yield from compaction.compact_if_due(call, planned, sent_under)
        return planned
    except Exception as error:
        call.warn_once(reporting.unreadable(error))
        return _untouched(call, state)


def _is_at_risk(state: CallState, sent: History) -> bool:
    """Whether the request is larger than any that the endpoint has taken of late."""
    if sent.bytes < _SAFE_TOKENS or (tokens := state.tokens(sent)) < _SAFE_TOKENS:
        return False
    return sent.bytes > state.peak.get("limit", 0) or tokens > (state.peak.get("window") or tokens)


def _learn(
    call: Call, state: CallState, sent: History, failure: Failure, sends_left: int
) -> Recovery:
    try:
        recovery = recover(call, state, sent, failure, sends_left, time.time())
    except Exception as defect:
        _log_defect(defect)
        return Recovery(state)
    if recovery.needs:
        call.emit(describe(state, recovery, sent, failure))
    return recovery


def _accept(call: Call, planned: Planned, accepted: Accepted, span: "Span | None") -> Flow[None]:
    try:
        prefix = None if call.endpoint.fits_only else reporting.follow_prefix(call, planned)
        if accepted.listen:  # the next call may come before this stream is closed
            trace = recording.accepted(call, planned.state, planned.shaped.sent, None)
            _save(call, planned.state, trace)
        yield Then(accepted, partial(_complete, call, planned, prefix, span))
    except Exception as defect:
        _log_defect(defect)


def _complete(
    call: Call, planned: Planned, prefix: str | None, span: "Span | None", response: Response
) -> Flow[None]:
    state, sent = planned.state, planned.shaped.sent
    try:
        format = response.format(sent.format)
        usage = reporting.record_usage(call, state, sent, response, prefix=prefix)
        if failure := response.rejection():  # too late to retry, so the next call is smaller
            state = giving_up(call, _learn(call, state, sent, failure, MOST_SENDS - 1))
            _save(call, state, recording.failed(call, state, is_late=True))
        elif not call.endpoint.fits_only:
            tokens = recording.input_tokens(state, sent, format, usage)
            trace = recording.accepted(call, state, sent, tokens)
            _save(call, state, trace, figures_of(sent, state.settings, tokens))
            if tokens and recording.is_truncated(trace, sent):
                call.warn_once(reporting.truncated(tokens), call.keys.endpoint)
        if span:
            telemetry.end_span(span, call, sent, state.settings, format, usage)
        rolls = state.settings.strategy == "rolling" and not (failure or call.endpoint.fits_only)
        if rolls and (job := rolling.job_after(call, planned, response.reply())):
            yield job
    except Exception as defect:
        _log_defect(defect)


def _save(call: Call, state: CallState, trace: Any, figures: dict[str, int] | None = None) -> None:
    store, keys, now = call.context.store, call.keys, time.time()
    records = recording.trace_records(call, trace)
    if figures:
        records |= recording.peak_records(call, store.peek([keys.peaks]), figures, now)
    if state.learned:
        limits, bound = recording.limit_records(call, state, store.peek([keys.limits]), now)
        records |= limits
        if bound:
            call.emit(reporting.endpoint_bound(bound))
    for key, value in records.items():
        store.put(key, value)


def _planned(call: Call, state: CallState) -> Planned:
    return plan(call, state) if call.settings.enabled else _untouched(call, state)


def _untouched(call: Call, state: CallState) -> Planned:
    return Planned(
        replace(state, checkpoint=None), Shaped(call.history, call.history, call.history)
    )


def _fitted(call: Call, planned: Planned) -> Fitted:
    state, sent = planned.state, planned.shaped.sent
    if call.settings.enabled:
        reporting.announce(call, planned)
    request = call.request_for(sent, state.settings)
    return Fitted(request, sent.bytes, state.settings.limit, state.tokens(sent), tuple(call.events))


def _log_defect(error: Exception) -> None:
    log.warning("A reply or an error could not be read (%s); the call goes on.", origin(error))
