"""The flows that get a summary and store it: before a call, or in the background after one."""

import time
from typing import NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from bytebudget._config.settings import Settings
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Add, Await, Flow, Join, Load, Save, Send, Spawn, Summarize
from bytebudget._engine.records import load_checkpoints
from bytebudget._formats.base import Reply
from bytebudget._formats.draft import without
from bytebudget._observe.observer import Observer
from bytebudget._plan import events
from bytebudget._plan.call import Call
from bytebudget._plan.loading import readable
from bytebudget._plan.outcomes import Accepted, Failure, Outcome, Response
from bytebudget._plan.planner import STRATEGIES, Plan, plan
from bytebudget._plan.recovery import Recovery
from bytebudget._plan.state import CallState, Failed
from bytebudget._plan.summary import answers, policy
from bytebudget._plan.summary.replies import Junk
from bytebudget._plan.summary.requests import Ask, Summary, next_ask, prefix_as_sent
from bytebudget._plan.triggers import MANUAL, QUIET_STEPS, Cause
from bytebudget._records import decode, encode
from bytebudget._records.calls import Attempt, CallRecord
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._request.index import Index
from bytebudget.events import Event

_BACKGROUND_TIMEOUT = 600
"""Seconds for a compaction, whose requests have the client's own timeout too."""


def compact_if_due(
    context: Context, call: Call, planned: Plan, sent_under: Settings, observer: Observer
) -> Flow[Plan]:
    """Summarise, unless eviction suffices, it would not help, or it was done a moment ago."""
    if not (yield from policy.could_help(call, planned)):
        return planned
    if policy.can_defer(planned):
        return (yield from with_any_ready(call, planned))
    if planned.state.settings.background:
        yield Await(_job_keys(call, planned.state))
    keys = call.keys.checkpoints(call.stored(call.index.starts[-1]))
    release = yield Join(keys[bool(planned.state.prompt_changed_at)])
    try:
        state, recent = yield from _look_again(call, planned.state, observer)
        if state != planned.state:
            planned = yield from plan(call, state)
        if not planned.cause or (recent and policy.can_wait(planned, recent)):
            return planned
        if policy.can_defer(planned):
            return planned
        return (yield from compact(context, call, planned, planned.cause, sent_under, observer))
    finally:
        if release:
            release()


def with_any_ready(call: Call, planned: Plan) -> Flow[Plan]:
    """For a call that is past its trigger and does not wait. It looks at every cut, however old."""
    state, _ = yield from load_checkpoints(call, planned.state)
    return planned if state == planned.state else (yield from plan(call, state))


def compact(
    context: Context,
    call: Call,
    before: Plan,
    cause: Cause,
    sent_under: Settings,
    observer: Observer,
) -> Flow[Plan]:
    """The plan after the summary. If there is none, its state has the failure."""
    state = replace(before.state, summary_tried=True)
    if not (summary := policy.compaction(call, state, cause, sent_under)):
        return before
    if summary.model:
        observer.emit(events.OTHER_MODEL)
    is_alone = cause is not MANUAL and not context.store.blocking
    if is_alone and (yield from policy.was_due_elsewhere(call, state)):
        observer.warn_once(events.NO_SHARED_STORE)

    job = _Job(context, call, observer, sent=before if cause is MANUAL else None)
    is_same_model = not (summary.model or context.summarize)
    summary, result = yield from job.run(summary)
    if is_same_model:  # what another summariser rejects says nothing of this model
        state = replace(summary.state, checkpoint=state.checkpoint)
    if isinstance(result, Failed):
        message = f"No summary could be had ({result.why})."
        observer.emit(Event("warning", "summary_failed", message))
        return (yield from policy.without_summary(call, state, result))
    checkpoint = replace(result.checkpoint, made_at=call.length)
    after = yield from plan(call, replace(state, checkpoint=checkpoint))
    observer.emit(events.compacted(before, after, cause, result.cache_lost))
    return after


def detached(call: Call, planned: Plan) -> Call:
    """With its own copy of the request, if a summary may read that after the call has returned.

    By then the caller may have filled the same dicts for another user.
    """
    settings, history = planned.state.settings, call.index
    rolls = STRATEGIES[settings.strategy].in_background
    if call.request.is_serialised or not (rolls or (settings.background and planned.cause)):
        return call
    fields = without(history.envelope.fields, history.format.history_key)
    try:
        fields, messages = to_builtins((fields, history.messages), builtin_types=(bytes,))
        return replace(call, index=Index.of(history.envelope.with_fields(fields), messages))
    except Exception:  # the call has been answered, so nothing here may fail it
        return call


def spawn_if_due(
    context: Context,
    call: Call,
    planned: Plan,
    record: CallRecord,
    response: Response,
    observer: Observer,
) -> Flow[None]:
    """After a reply, start the summary that no call has to wait for. Its cache is still warm."""
    state, settings = planned.state, planned.state.settings
    if STRATEGIES[settings.strategy].in_background:
        span = policy.span_to_roll(call, planned, response.reply())
        timeout, deadline = settings.summary_timeout, time.monotonic() + settings.summary_timeout
    elif settings.background and policy.is_due_now(call, planned):
        span = range(len(call.index.messages)) if policy.can_defer(planned) else None
        timeout, deadline = _BACKGROUND_TIMEOUT, None
        planned = replace(planned, state=replace(state, accepted=(record, *state.accepted)))
    else:
        return

    def warn(problem: str) -> None:
        message = f"No summary could be had in the background ({problem}); a later call tries."
        observer.emit(Event("warning", "summary_failed", message))
        observer.deliver()

    if span:
        flow = _in_background(_Job(context, call, observer, planned, deadline), planned, span)
        yield Spawn(call.keys.job(call.length), _job_keys(call, state), flow, timeout, warn)


def _job_keys(call: Call, state: CallState) -> set[bytes]:
    """Those of the summaries that this conversation may have started since its checkpoint."""
    earliest = state.checkpoint.cut if state.checkpoint else 0
    return {call.keys.job(end) for end in map(call.stored, call.index.ends) if end > earliest}


def _in_background(job: "_Job", planned: Plan, span: range) -> Flow[str | None]:
    """Store the checkpoint. Returns what went wrong, if anything did."""
    state, recent = yield from _look_again(job.call, planned.state, job.observer)
    summary = yield from policy.after_reply(job.call, planned, state, recent, span)
    if not summary:
        return None
    _, result = yield from job.run(summary)
    if isinstance(result, Failed):
        return result.why
    cause = Cause("tail_chars") if summary.rolling else planned.cause or MANUAL
    count = len(span) if summary.rolling else result.checkpoint.cut
    job.observer.emit(events.summarised(summary, cause, count))
    return None


def _look_again(
    call: Call, state: CallState, observer: Observer
) -> Flow[tuple[CallState, policy.Recent | None]]:
    """Every checkpoint there is by now, and this conversation's try within its last few steps."""
    keys = call.keys.attempts(call.index, QUIET_STEPS + 1)
    state, found = yield from load_checkpoints(call, state, keys)
    attempts = filter(None, (decode(found.get(key), Attempt) for key in reversed(keys)))
    state, recent = policy.recent_try(call, state, list(attempts))
    if recent and recent.missed:
        observer.emit(events.CHECKPOINT_MISSED)
    return state, recent


class _Made(NamedTuple):
    checkpoint: Checkpoint
    cache_lost: bool


class _Job(NamedTuple):
    """One try at a summary, with all its requests."""

    context: Context
    call: Call
    observer: Observer
    sent: Plan | None
    """The plan whose evicted media are to stay so, if not the previous call's."""
    deadline: float | None = None

    def run(self, summary: Summary) -> Flow[tuple[Summary, _Made | Failed]]:
        call = self.call
        yield self._attempt(failed=True)  # so that it counts even if the caller is cancelled
        while True:
            summary, ask = yield from next_ask(call, summary)
            key = call.keys.piece(ask.request)
            stored = b"" if ask.is_last else (yield Load([key])).get(key)
            answer = stored.decode() if stored else (yield from self._ask(summary, ask))
            after: Summary | Failed
            if isinstance(answer, Reply | str):
                if isinstance(text := answers.text_of(summary, ask, answer), Junk):
                    after = answers.after_junk(summary, text)
                elif ask.is_last:
                    return summary, (yield from self._store(summary, ask, text))
                else:
                    yield Save({key: text.encode()})  # so that a retry gets further
                    after = answers.after_piece(summary, text)
            elif answer is None:
                why = "its reply is in a format that the guard does not know"
                after = Failed(why, unreadable=True)
            else:
                after = yield from answers.after_failure(call, summary, ask, answer, time.time())
                if isinstance(after, Summary) and not isinstance(answer, Exception):
                    self._tell_of_limit(summary.state, after.state, ask, answer)
            if isinstance(after, Failed):
                return summary, after
            summary = after

    def _ask(self, summary: Summary, ask: Ask) -> Flow[Reply | str | Failure | Exception | None]:
        request, timeout = self.call.request, self.deadline and self.deadline - time.monotonic()
        try:
            if timeout is not None and timeout <= 0:
                raise TimeoutError
            if self.context.summarize:
                body = without(ask.request.body, *ask.request.format.stream_keys)
                own = yield Summarize(request.as_objects(body))
                return own if isinstance(own, str | Failure) else None
            body = request.render(ask.request, True, summary.state.settings.budget)
            outcome: Outcome = yield Send(body, summary=True, model=summary.model, timeout=timeout)
        except Exception as error:
            return error
        if not isinstance(outcome, Accepted):
            return outcome
        if isinstance(outcome.reply, str):
            return Reply(outcome.reply, stop="stop")
        assert outcome.response
        self.observer.summarised(self.call, summary.state, ask.request, body, outcome.response)
        return outcome.response.reply()

    def _tell_of_limit(self, before: CallState, after: CallState, ask: Ask, why: Failure) -> None:
        if len(after.learned) > len(before.learned):
            learned = Recovery(after, after.learned[-1].kind)
            self.observer.emit(events.rejected(before, learned, ask.request, why))

    def _store(self, summary: Summary, ask: Ask, text: str) -> Flow[_Made]:
        """The first to store a checkpoint wins, so that all callers send the same bytes."""
        call, newest = self.call, self.call.index.starts[-1]
        sent = self.sent or (ask.cut == newest and ask.prefix)
        sent = sent or (yield from prefix_as_sent(call, summary, newest))
        made = answers.checkpoint_of(call, summary, ask, text, sent)
        under_prompt, under_any = call.keys.checkpoints(made.cut)
        winner = None
        if not made.prompt or call.names_user:
            winner = readable(call, under_any, (yield Add(under_any, encode(made))))
        if winner is None or winner.prompt:
            value = yield Add(under_prompt, encode(winner if winner and winner.cause else made))
            winner = readable(call, under_prompt, value)
        yield self._attempt(failed=False)
        if ask.unseen_media and not summary.rolling:
            self.observer.emit(events.unseen_media(ask.unseen_media))
        if summary.pieces and summary.pieces.unseen_chars:
            self.observer.emit(events.unseen_text(summary.pieces.unseen_chars))
        return _Made(winner or made, ask.cache_lost or self.context.summarize is not None)

    def _attempt(self, failed: bool) -> Save:
        call, keys = self.call, self.call.keys
        attempt = Attempt(call.length, keys.chain[-1], keys.prompt, failed)
        prefix = sum(call.index.sizes[call.index.system_count : call.index.answered])
        return Save({keys.attempts(call.index, 1)[0]: encode(attempt)}, concerns=prefix)
