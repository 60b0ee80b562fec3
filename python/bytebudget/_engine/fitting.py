"""The two flows that return a request and do not send it."""

from dataclasses import dataclass
from typing import Any

from bytebudget import _core
from bytebudget._engine import records, summaries
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Flow
from bytebudget._observe.observer import Observer
from bytebudget._plan import events, planner, recording
from bytebudget._plan.call import Call
from bytebudget._plan.planner import Plan
from bytebudget._plan.state import CallState
from bytebudget._plan.triggers import MANUAL
from bytebudget._request.endpoint import Endpoint
from bytebudget.errors import CompactionError
from bytebudget.events import Event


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


def fit(context: Context, endpoint: Endpoint, given: object, observer: Observer) -> Flow[Fitted]:
    try:
        call = context.index(endpoint, given, observer)
        return (yield from _fitted(call, (yield from _plan(call, observer)), observer))
    except Exception as error:
        size = _core.measure(given)  # what is not even JSON is the caller's to hear of
        observer.warn_once(event := events.unreadable(error))
        return Fitted(given, size, None, 0, (event,))


def compact(
    context: Context, endpoint: Endpoint, given: object, observer: Observer
) -> Flow[Fitted]:
    call = context.index(endpoint, given, observer)
    plan = yield from _plan(call, observer)
    if call.settings.enabled and call.index.is_partial:
        observer.emit(events.SERVER_STATE)
    elif call.settings.enabled:
        sent_under = plan.state.settings
        plan = yield from summaries.compact(context, call, plan, MANUAL, sent_under, observer)
        if (failed := plan.state.summary_failure) and (cause := failed.cause):
            error = cause if isinstance(cause, Exception) else cause.error
            raise error or CompactionError(f"The request for a summary failed ({failed.why}).")
        if plan.state.learned:
            yield from records.finish(
                call, plan.state, recording.failed(call, plan.state), observer
            )
    return (yield from _fitted(call, plan, observer))


def _plan(call: Call, observer: Observer) -> Flow[Plan]:
    if not call.settings.enabled:
        return planner.untouched(call, CallState(configured=call.settings, settings=call.settings))
    state = yield from records.load(call, observer, to_send=False)
    return (yield from planner.plan(call, state))


def _fitted(call: Call, plan: Plan, observer: Observer) -> Flow[Fitted]:
    state, sent = plan.state, plan.sent
    if call.settings.enabled:
        yield from records.announce(call, plan, observer)
    body = call.request.render(sent, sent is not call.index, state.settings.budget)
    return Fitted(
        body, sent.bytes, state.settings.limit, state.tokens(sent), tuple(observer.events)
    )
