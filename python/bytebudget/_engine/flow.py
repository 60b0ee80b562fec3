"""The life of one call: index, load, plan, render, send, and then either recover or record."""

import time
from functools import partial

from bytebudget._config.settings import Settings
from bytebudget._engine import records, summaries
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Discard, Flow, OnComplete, Send, Unblock
from bytebudget._observe.observer import Observer
from bytebudget._plan import events, planner, recording, recovery
from bytebudget._plan.call import Call
from bytebudget._plan.outcomes import Accepted, Failure, Outcome, Response
from bytebudget._plan.planner import STRATEGIES, Plan, is_light
from bytebudget._plan.recovery import MAX_SENDS, Recovery
from bytebudget._plan.state import CallState
from bytebudget._plan.summary.policy import is_due_now
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.kinds import Request


def send(context: Context, endpoint: Endpoint, given: object, observer: Observer) -> Flow[Outcome]:
    """Whatever the guard cannot read, or fails on, goes out as the caller gave it."""
    state = None
    try:
        call = context.index(endpoint, given, observer)
        if is_light(call, context.store.nothing_below) and not observer.is_slow_to_start:
            state = CallState(configured=call.settings, settings=call.settings, is_light=True)
        elif call.settings.enabled:
            state = yield from records.load(call, observer, to_send=True)
    except Exception as error:
        observer.warn_once(events.unreadable(error))
    if state is None:
        outcome: Outcome = yield Send(given.given if isinstance(given, Request) else given)
        return outcome
    observer.start_span(call)
    try:
        outcome = yield from _exchange(context, call, state, observer)
    except BaseException as error:
        observer.fail_span(error)
        raise
    if not isinstance(outcome, Accepted):
        observer.fail_span(outcome.error or outcome.status)
    return outcome


def _exchange(context: Context, call: Call, state: CallState, observer: Observer) -> Flow[Outcome]:
    """Plan and send, and go round again for as long as rejections teach something."""
    prepare = partial(_prepare, context, call, observer, state.settings)
    plan = Plan(state, call.index, call.index) if state.is_light else (yield from prepare(state))
    for sends_left in reversed(range(MAX_SENDS)):
        plan, body = _render(call, plan, observer)
        state, sent = plan.state, plan.sent
        if not state.is_light:
            yield from records.announce(call, plan, observer)
        outcome: Outcome = yield Send(body, hold=call.minds_window and state.is_at_risk(sent))
        if isinstance(outcome, Accepted):
            observer.accepted(call, plan, body)
            record = partial(_record, context, summaries.detached(call, plan), plan, observer)
            if outcome.response:
                yield from record(outcome.response)
            elif outcome.listen:  # the next call may come before this stream is closed
                yield records.save(call, state, recording.accepted(call, state, sent, None))
                yield OnComplete(outcome.listen, record)
            return outcome

        yield Unblock()
        learned = yield from _recover(call, plan, outcome, sends_left, observer)
        may_retry = call.endpoint.counts_only or not call.endpoint.fits_only
        if not (sends_left and learned.needs and may_retry):
            break
        # If the caller gives up during a summary, its retry should not start afresh.
        yield records.save(call, learned.state, recording.failed(call, learned.state))
        plan = yield from prepare(learned.state)
        if learned.needs == "fewer tokens" and not learned.is_met(sent, plan.sent):
            plan = yield from prepare(recovery.distrusting(call, plan.state, sent))
        learned = learned._replace(state=plan.state)
        if not recovery.is_worth_sending(learned, sent, plan.sent):
            break
        yield Discard(outcome)

    assert not isinstance(outcome, Accepted)
    state = recovery.giving_up(call, learned)
    yield from records.finish(call, state, recording.failed(call, state), observer)
    if not (better := recovery.better_error(learned)):
        return outcome
    yield Discard(outcome)
    if isinstance(better, Exception):
        raise better
    return better


def _prepare(
    context: Context, call: Call, observer: Observer, sent_under: Settings, state: CallState
) -> Flow[Plan]:
    """The plan for the next send, after a summary if one is due."""
    try:
        plan = yield from planner.plan(call, state)
        if is_due_now(call, plan):
            plan = yield from summaries.compact_if_due(context, call, plan, sent_under, observer)
        elif plan.cause and STRATEGIES[state.settings.strategy].in_background:
            plan = yield from summaries.with_any_ready(call, plan)
        return plan
    except Exception as error:
        observer.warn_once(events.unreadable(error))
        return planner.untouched(call, state)


def _render(call: Call, plan: Plan, observer: Observer) -> tuple[Plan, object]:
    try:
        is_edited = plan.sent is not call.index
        return plan, call.request.render(plan.sent, is_edited, plan.state.settings.budget)
    except Exception as error:
        observer.warn_once(events.unreadable(error))
        return planner.untouched(call, plan.state), call.request.given


def _recover(
    call: Call, plan: Plan, failure: Failure, sends_left: int, observer: Observer
) -> Flow[Recovery]:
    state, sent = plan.state, plan.sent
    try:
        if state.is_light:
            state = yield from records.load(call, observer, to_send=True)
        learned = yield from recovery.recover(
            call, state, sent, plan.originals, failure, sends_left, time.time()
        )
    except Exception as defect:
        observer.log_defect(defect)
        return Recovery(state)
    if learned.needs:
        observer.emit(events.rejected(state, learned, sent, failure))
    return learned


def _record(
    context: Context, call: Call, plan: Plan, observer: Observer, response: Response
) -> Flow[None]:
    """Runs when the reply is complete. For a stream, that is after `send` has returned."""
    state, sent = plan.state, plan.sent
    try:
        format, usage = observer.complete(call, plan, response)
        if failure := response.rejection():  # too late to retry, so the next call is smaller
            learned = yield from _recover(call, plan, failure, MAX_SENDS - 1, observer)
            state = recovery.giving_up(call, learned)
            record = recording.failed(call, state, is_late=True)
            yield from records.finish(call, state, record, observer)
        elif not call.endpoint.fits_only:
            tokens = recording.input_tokens(state, sent, format, usage)
            record = recording.accepted(call, state, sent, tokens)
            yield from records.finish(call, state, record, observer, sent)
            if not state.is_light:
                yield from summaries.spawn_if_due(context, call, plan, record, response, observer)
        observer.end_span(call, plan, format, usage)
    except Exception as defect:
        observer.log_defect(defect)
