"""Compaction: whether to summarise now, and what to send if no summary can be had."""

from msgspec.structs import replace

from bytebudget.events import Event
from bytebudget.guard import reporting
from bytebudget.guard.call import Call
from bytebudget.guard.effects import Flow, Join
from bytebudget.guard.loading import STEPS_BACK
from bytebudget.guard.planning import Planned, plan
from bytebudget.guard.shaping import Shaped, shape
from bytebudget.guard.state import CallState, Failed
from bytebudget.guard.summarizing import Recent, look_again, summarize
from bytebudget.guard.summary import Summary, was_sent
from bytebudget.guard.triggers import MANUAL, Cause, cause_of
from bytebudget.history.checkpoints import Checkpoint, open_steps
from bytebudget.history.cuts import replies_to_clear
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import Settings, show_size


def compact_if_due(call: Call, planned: Planned, sent_under: Settings) -> Flow[Planned]:
    """Summarise, unless offload suffices, it would not help, or it was done a moment ago."""
    if not (yield from call.work(lambda: _could_help(call, planned))):
        return planned
    cut = call.history.starts[-1] - call.history.lead
    release = yield Join(call.keys.checkpoints(cut)[bool(planned.state.prompt_changed_at)])
    try:
        state, recent = yield from look_again(call, planned.state)
        after = yield from call.work(lambda: plan(call, state))
        if not after.cause or (recent and _can_wait(after, recent)):
            return after
        return (yield from compact(call, after, after.cause, sent_under))
    finally:
        if release:
            release()


def compact(call: Call, before: Planned, cause: Cause, sent_under: Settings) -> Flow[Planned]:
    """The request after the summary. If there is none, the state has the failure."""
    state = replace(before.state, summary_tried=True)
    if not (summary := _summary(call, state, cause, sent_under)):
        return before
    is_elsewhere = summary.model is not None or call.context.summarize is not None
    if summary.model:
        message = "summary_model is another model: it will miss the cache."
        call.emit(Event("warning", "summary_model", message))
    if cause is not MANUAL and _is_workers_repeat(call, before):
        call.warn_once(reporting.NO_SHARED_STORE)

    summary, result = yield from summarize(
        call, summary, before.shaped if cause is MANUAL else None
    )
    if not is_elsewhere:  # what another summariser rejects says nothing of this model
        state = replace(summary.state, checkpoint=state.checkpoint)
    if isinstance(result, Failed):
        call.emit(Event("warning", "summary_failed", f"No summary could be had ({result.why})."))
        return (yield from call.work(lambda: _without_summary(call, state, result)))
    state = replace(state, checkpoint=replace(result.checkpoint, made_at=call.length))
    after = yield from call.work(lambda: plan(call, state))
    call.emit(_event(before, after, cause, result.cache_lost))
    return after


def _summary(call: Call, state: CallState, cause: Cause, sent_under: Settings) -> Summary | None:
    history, settings, base = call.history, state.settings, state.checkpoint
    starts = history.starts
    if cause is not MANUAL and history.roles[-1] == "model":
        starts = starts[:-1]  # a prefill is no step
    earliest, window = history.lead + (base.cut if base else 0), settings.window
    # At the newest step, or a little before it if the window has no room for the answer.
    cuts = [start for start in starts[::-1][:STEPS_BACK] if start > earliest]
    cuts[1:] = [cut for cut in cuts[1:] if window and sum(history.tokens[cut:]) < window / 2]
    if not cuts:
        return None
    # A summary that has seen a prompt is lost when that changes, and so is the cache.
    sees_prompt = state.prompt_changed_at <= (base.made_at if base else 0)
    if not sees_prompt and base and base.prompt and not call.names_user:
        earlier = (each for each in state.checkpoints if not each.prompt and each.cut < base.cut)
        state = replace(state, checkpoint=next(earlier, None))
    model = settings.summary_model
    return Summary(
        state=state,
        sent_under=sent_under,
        cuts=tuple(cuts),
        sees_prompt=sees_prompt,
        scale=cause.scale,
        model=None if model == history.frame.model else model,
    )


def _offload_suffices(planned: Planned) -> bool:
    """Text that crowds out the newest image is not offload sufficing."""
    state, shaped, view = planned.state, planned.shaped, planned.shaped.view
    crowded = shaped.media and shaped.media.plan.newest_harmed
    text = view.text_weight(range(len(view.messages))).share_of(_cap(planned))
    return state.fits(shaped.sent) and not (crowded and text > state.settings.min_fill)


def _could_help(call: Call, planned: Planned) -> bool:
    state, history = planned.state, call.history
    if state.fits(planned.shaped.sent):
        assert planned.cause
        return not (planned.cause.would_thrash and _offload_suffices(planned))
    cut = history.answered
    pinned = tuple(index - history.lead for index in open_steps(history, cut))
    best = Checkpoint(summary=" ", cut=cut - history.lead, made_at=call.length, pinned=pinned)
    if cut <= history.lead:
        return False
    least = shape(call, replace(state, checkpoint=best)).sent
    return Weight(least.bytes, least.total_tokens).share_of(_cap(planned)) <= 1


def _can_wait(planned: Planned, recent: Recent) -> bool:
    """Whether to go without a summary so soon after the last try. One that cannot fit never can."""
    view = planned.shaped.view
    least = view.fixed_weight(view.lead) + view.text_weight(
        range(view.answered, len(view.messages))
    )
    no_room = least.share_of(_cap(planned)) >= planned.state.settings.trigger_ratio
    in_vain = recent.failed or recent.missed or no_room
    return _offload_suffices(planned) or (in_vain and planned.state.fits(planned.shaped.sent))


def _cap(planned: Planned) -> Weight:
    """In estimated tokens."""
    settings, scale = planned.state.settings, planned.cause.scale if planned.cause else 1
    return Weight.cap(settings.limit, settings.window and int(settings.window / scale))


def _without_summary(call: Call, state: CallState, failed: Failed) -> Planned:
    """Only a failure that no retry can cure costs the model's oldest replies."""
    state = replace(state, summary_failure=failed)
    if failed.unreadable:
        state = state.knowing(call.history, unreadable=True)
    planned = plan(call, state)
    if failed.is_curable or failed.unreadable or state.fits(planned.shaped.sent):
        return planned
    view = plan(call, state.knowing(call.history, False, cleared=0)).shaped.view
    excess = view.fixed_weight(len(view.messages)) - _cap(planned) * state.settings.min_fill
    end = call.length - (len(view.messages) - replies_to_clear(view, excess))
    state = state.knowing(call.history, False, cleared=max(0, end), edited_at=call.length)
    shorter = plan(call, state)
    return shorter if state.fits(shorter.shaped.sent) else planned


def _is_workers_repeat(call: Call, planned: Planned) -> bool:
    """Whether the previous call needed this summary too, and was made by another process."""
    history, state = call.history, planned.state
    if call.context.store.blocking or state.learned or was_sent(call, state, history.answered):
        return False
    previous: Shaped = shape(
        call, state, history.with_messages(history.messages[: history.answered])
    )
    return cause_of(state, previous) is not None


def _event(before: Planned, after: Planned, cause: Cause, cache_lost: bool) -> Event:
    state, trigger, view, sent = after.state, cause.trigger, before.shaped.view, after.shaped.sent
    count = state.checkpoint.cut if state.checkpoint else 0
    source = trigger.source if trigger else None
    if source and getattr(state.settings, source) != getattr(state.configured, source):
        source = f"learned {source}"
    sizes = f"{show_size(view.bytes)} to {show_size(sent.bytes)}"
    return Event(
        "compact",
        cause.reason,
        f"Summarised {count} messages ({cause.reason}; {sizes}).",
        count=count,
        bytes_before=view.bytes,
        bytes_after=sent.bytes,
        tokens_before=state.tokens(view),
        tokens_after=state.tokens(sent),
        trigger=trigger.figure if trigger else None,
        source=source,
        cache_lost=cache_lost,
    )
