"""Whether to summarise now, up to where, and what to send if no summary can be had."""

from typing import NamedTuple

from msgspec.structs import replace

from bytebudget._config.settings import Settings
from bytebudget._formats.base import Reply
from bytebudget._plan.call import Call
from bytebudget._plan.checkpoints import open_steps
from bytebudget._plan.cuts import replies_to_clear
from bytebudget._plan.loading import STEPS_BACK
from bytebudget._plan.needs import Planning
from bytebudget._plan.passes import Inputs
from bytebudget._plan.planner import STRATEGIES, Plan, plan, plan_edits
from bytebudget._plan.state import CallState, Failed, opens
from bytebudget._plan.summary.requests import Summary
from bytebudget._plan.triggers import MANUAL, QUIET_STEPS, Cause, by_size, by_tail
from bytebudget._records.calls import Attempt
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._request.weight import Weight


class Recent(NamedTuple):
    """A conversation's try at a summary within its last few steps."""

    failed: bool
    missed: bool
    """Whether it made a checkpoint that this call does not find."""


def is_due_now(call: Call, planned: Plan) -> bool:
    state = planned.state
    if not planned.cause or STRATEGIES[state.settings.strategy].in_background:
        return False
    return not (state.summary_tried or state.overrides.unreadable or call.endpoint.fits_only)


def can_defer(planned: Plan) -> bool:
    """Whether to summarise after the reply, since this call gives up nothing for going first."""
    state, view = planned.state, planned.view
    if not state.settings.background or view.roles[-1] == "model":
        return False
    causes = planned.media.eviction.causes if planned.media else {}
    evicted_at = max(causes.get("limit", 0), causes.get("window", 0))
    is_old = evicted_at < len(view.messages) and only_appends(planned)
    return state.fits(planned.sent) and (not evicted_at or is_old)


def only_appends(planned: Plan) -> bool:
    return any(opens(record, planned.sent) for record in planned.state.accepted[:1])


def could_help(call: Call, planned: Plan) -> Planning[bool]:
    """Not if eviction suffices and summaries would thrash, nor if even a summary cannot fit."""
    state, cut = planned.state, call.index.answered
    if planned.fits_whole:
        return not (planned.cause and planned.cause.would_thrash and _offload_suffices(planned))
    if call.stored(cut) <= 0:
        return False
    pinned = tuple(map(call.stored, open_steps(call.index, cut)))
    best = Checkpoint(summary=" ", cut=call.stored(cut), made_at=call.length, pinned=pinned)
    least = (yield from plan_edits(call.index, Inputs(call, replace(state, checkpoint=best)))).sent
    return Weight(least.bytes, least.total_tokens).share_of(_cap(planned)) <= 1


def recent_try(
    call: Call, state: CallState, attempts: list[Attempt]
) -> tuple[CallState, Recent | None]:
    """`attempts` are the last steps', newest first. One may show that the prompt changes."""
    for attempt in attempts:
        is_prefix = call.keys.chain[attempt.length : attempt.length + 1] == [attempt.chain]
        since = sum(start >= call.position(attempt.length) for start in call.index.starts)
        if is_prefix and since > QUIET_STEPS:  # steps that repeat look recent for ever
            continue
        used = state.checkpoint is not None and state.checkpoint.made_at >= attempt.length
        is_elsewhere = is_prefix and attempt.prompt != call.keys.prompt and not used
        if is_elsewhere and not (attempt.failed and state.prompt_changed_at):
            # Someone else's, or one that has ceased to serve since the prompt has changed.
            state = replace(state, prompt_changed_at=call.length) if since else state
            continue
        return state, Recent(attempt.failed, missed=not (used or attempt.failed))
    return state, None


def can_wait(planned: Plan, recent: Recent) -> bool:
    """Whether to go without a summary so soon after the last try. One that cannot fit never can."""
    view, state = planned.view, planned.state
    newest = view.text_weight(range(view.answered, len(view.messages)))
    least = view.fixed_weight(view.system_count) + newest
    no_room = least.share_of(_cap(planned)) >= state.settings.trigger_ratio
    in_vain = recent.failed or recent.missed or no_room
    # Results are cleared only right after a try has failed. They then stay so for a few steps.
    is_cleared = recent.failed and only_appends(planned) and state.fits(planned.sent)
    return _offload_suffices(planned) or (in_vain and planned.fits_whole) or is_cleared


def compaction(
    call: Call, state: CallState, cause: Cause, sent_under: Settings, is_answered: bool = False
) -> Summary | None:
    """None if there is no step that the checkpoint does not cover yet.

    Args:
        is_answered: Whether the call has had its reply, so that all of it can be summarised.
    """
    history, settings, base = call.index, state.settings, state.checkpoint
    is_prefill = cause is not MANUAL and history.roles[-1] == "model"
    starts = history.ends if is_answered else history.starts[: -1 if is_prefill else None]
    earliest, window = call.position(base.cut if base else 0), settings.window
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
        in_background=is_answered,
        scale=cause.scale,
        model=None if model == history.envelope.model else model,
    )


def span_to_roll(call: Call, planned: Plan, reply: Reply | None) -> range | None:
    """The messages to summarise now that `reply` has joined the history, if that is due."""
    history, settings, done = call.index, planned.state.settings, planned.state.checkpoint
    if history.is_partial or not history.starts or len(history.user_turns) < 2:
        return None
    chars = planned.tail_chars + min(settings.message_chars, len(reply.text) if reply else 0)
    span = range(call.position(done.cut if done else 0), history.user_turns[-1])
    is_due = span and by_tail(chars, settings) and not (reply and reply.calls_tool)
    return span if is_due and not open_steps(history, span.stop) else None


def after_reply(
    call: Call, planned: Plan, state: CallState, recent: Recent | None, span: range
) -> Planning[Summary | None]:
    """The summary of `span` to make in the background, unless one was made or tried just now."""
    cut, settings = call.stored(span.stop), state.settings
    if (recent and recent.missed) or any(each.cut == cut for each in state.checkpoints):
        return None
    if STRATEGIES[settings.strategy].in_background:
        return Summary(
            state=state,
            sent_under=settings,
            cuts=(span.stop,),
            rolling=True,
            in_pieces=True,
            model=settings.summary_model,
        )
    if state.checkpoint != planned.state.checkpoint or not planned.cause:
        return None
    if (recent and can_wait(planned, recent)) or not (yield from could_help(call, planned)):
        return None
    return compaction(call, state, planned.cause, settings, is_answered=True)


def without_summary(call: Call, state: CallState, failed: Failed) -> Planning[Plan]:
    """Only a failure that no retry can cure costs the model's oldest replies."""
    state = replace(state, summary_failure=failed)
    if failed.unreadable:
        state = state.knowing(call.index, unreadable=True)
    planned = yield from plan(call, state)
    if failed.is_curable or failed.unreadable or state.fits(planned.sent):
        return planned
    whole = yield from plan(call, state.knowing(call.index, False, cleared=0))
    text = whole.sent.fixed_weight(len(whole.sent.messages))
    excess = text - _cap(planned) * state.settings.min_fill
    cleared = max(0, call.stored(replies_to_clear(whole.view, excess)))
    state = state.knowing(call.index, False, cleared=cleared, edited_at=call.length)
    shorter = yield from plan(call, state)
    return shorter if state.fits(shorter.sent) else planned


def was_due_elsewhere(call: Call, state: CallState) -> Planning[bool]:
    """Whether the previous call needed this summary too, and was made by another process."""
    end = call.index.answered
    if state.learned or state.was_sent(call.stored(end)):
        return False
    previous = yield from plan_edits(call.index.before(end), Inputs(call, state, is_prefix=True))
    return by_size(state, previous.view, previous.sent, previous.media) is not None


def _offload_suffices(planned: Plan) -> bool:
    """Text that crowds out the newest image is not offload sufficing."""
    state, view = planned.state, planned.view
    crowded = planned.media and planned.media.eviction.newest_harmed
    text = view.text_weight(range(len(view.messages))).share_of(_cap(planned))
    return planned.fits_whole and not (crowded and text > state.settings.min_fill)


def _cap(planned: Plan) -> Weight:
    """In estimated tokens."""
    settings, scale = planned.state.settings, planned.cause.scale if planned.cause else 1
    return Weight.cap(settings.limit, settings.window and int(settings.window / scale))
