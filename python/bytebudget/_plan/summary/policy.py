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
from bytebudget._plan.state import CallState, Failed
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


def could_help(call: Call, planned: Plan) -> Planning[bool]:
    """Not if eviction suffices and summaries would thrash, nor if even a summary cannot fit."""
    state, cut = planned.state, call.index.answered
    if state.fits(planned.sent):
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
    return _offload_suffices(planned) or (in_vain and state.fits(planned.sent))


def compaction(call: Call, state: CallState, cause: Cause, sent_under: Settings) -> Summary | None:
    """None if there is no step that the checkpoint does not cover yet."""
    history, settings, base = call.index, state.settings, state.checkpoint
    is_prefill = cause is not MANUAL and history.roles[-1] == "model"
    starts = history.starts[:-1] if is_prefill else history.starts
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


def without_summary(call: Call, state: CallState, failed: Failed) -> Planning[Plan]:
    """Only a failure that no retry can cure costs the model's oldest replies."""
    state = replace(state, summary_failure=failed)
    if failed.unreadable:
        state = state.knowing(call.index, unreadable=True)
    planned = yield from plan(call, state)
    if failed.is_curable or failed.unreadable or state.fits(planned.sent):
        return planned
    view = (yield from plan(call, state.knowing(call.index, False, cleared=0))).view
    excess = view.fixed_weight(len(view.messages)) - _cap(planned) * state.settings.min_fill
    cleared = max(0, call.stored(replies_to_clear(view, excess)))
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
    return state.fits(planned.sent) and not (crowded and text > state.settings.min_fill)


def _cap(planned: Plan) -> Weight:
    """In estimated tokens."""
    settings, scale = planned.state.settings, planned.cause.scale if planned.cause else 1
    return Weight.cap(settings.limit, settings.window and int(settings.window / scale))
