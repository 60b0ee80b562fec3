"""From the store's records to a call's state. This decides whose records a call may use."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from bytebudget.formats.draft import without
from bytebudget.guard.call import Call
from bytebudget.guard.effects import Flow, Load
from bytebudget.guard.state import NO_OVERRIDES, CallState, Trace, parts_of
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.model import History
from bytebudget.limits.learned import EndpointLimits, Peaks, binding
from bytebudget.store import Kind

T = TypeVar("T")
Found = Mapping[bytes, bytes]

STEPS_BACK = 8
"""How many of a conversation's last calls are looked up."""
_UNDER_ANY_PROMPT = 3
"""How many of those are looked up whatever prompt they had."""
_RECENT_CUTS = 5
"""A conversation that is known has said which older checkpoint it uses."""
_ID = re.compile(r"[A-Za-z0-9]{16,}")


def load(call: Call, to_send: bool) -> Flow[CallState]:
    """One round trip, unless another process made the last call, or none did."""
    keys, positions, cuts = call.keys, _positions(call), _cuts(call)
    wanted = [keys.limits, keys.old_limits, keys.peaks, *map(keys.own_trace, positions)]
    wanted += map(keys.any_trace, positions[:_UNDER_ANY_PROMPT])
    wanted += map(keys.reported, positions[1:2])
    wanted.append(keys.rejected(max(0, call.length - 1)))
    asked = cuts[:_RECENT_CUTS]
    if len(cuts) > _RECENT_CUTS:
        asked = _cuts_needed(call, positions, cuts, (yield Load(wanted, local=True)))
    found = yield Load(wanted + _checkpoint_keys(call, asked))
    if missing := set(_cuts_needed(call, positions, cuts, found)).difference(asked):
        found |= yield Load(_checkpoint_keys(call, missing))
    state = _state(call, positions, found, to_send)
    used = state.last and state.last.checkpoint
    if used and not state.checkpoint and len(asked) < len(cuts):
        return (yield from load_checkpoints(call, state))[0]
    return state


def load_checkpoints(
    call: Call, state: CallState, also: Iterable[bytes] = ()
) -> Flow[tuple[CallState, Found]]:
    """Look at every cut again, since another caller may have just stored a checkpoint."""
    found = yield Load([*also, *_checkpoint_keys(call, _cuts(call))])
    return _with_checkpoints(call, state, found), found


def _positions(call: Call) -> list[int]:
    """Where this call and those before it may have ended, newest first."""
    history = call.history
    end, roles = len(history.messages), history.roles
    # A call that failed got no reply, and the user may have written again since.
    unanswered = (
        i for i in range(end - 1, max(end - 3, history.answered), -1) if roles[i] == "user"
    )
    failed = [index for index in unanswered if roles[index - 1] in ("user", "tool")]
    ends = sorted({end, *failed, *history.starts[-STEPS_BACK:]}, reverse=True)
    return [end - history.lead for end in ends[: STEPS_BACK + 1]]


def _cuts(call: Call) -> list[int]:
    """Where a checkpoint may resume, latest first."""
    history, cuts = call.history, call.history.starts
    if call.settings.strategy == "rolling":
        cuts = sorted(cuts + history.questions[1:-1])
    return [cut - history.lead for cut in reversed(cuts)]


def _cuts_needed(call: Call, positions: list[int], cuts: list[int], found: Found) -> list[int]:
    if len(cuts) <= _RECENT_CUTS:
        return cuts
    last = _last(call, positions[:_UNDER_ANY_PROMPT], found)
    if last is None:
        return cuts
    return cuts[:_RECENT_CUTS] + ([last.checkpoint[0]] if last.checkpoint else [])


def _checkpoint_keys(call: Call, cuts: Iterable[int]) -> list[bytes]:
    return [key for cut in cuts for key in call.keys.checkpoints(cut)]


def _state(call: Call, positions: list[int], found: Found, to_send: bool) -> CallState:
    keys, now = call.keys, time.time()
    peaks = decode(found.get(keys.peaks), Peaks)
    peak = peaks.highest(now) if peaks else {}
    own, old = (decode(found.get(key), EndpointLimits) for key in (keys.limits, keys.old_limits))
    rejections = [limit for record in (own, old) if record for limit in record.current(now)]
    shared = {key: limit.value for key, limit in binding(rejections, peak, now).items()}
    traces = (_trace_at(call, position, found) for position in positions)
    seen = [trace for trace in traces if trace and trace.place in (keys.place, b"")]
    last = _last(call, positions, found)
    before = next((trace for trace in seen if trace.given < call.length), None)
    changed = before and before.prompt not in (keys.prompt[:16], b"")
    overrides = last.overrides if last else NO_OVERRIDES
    is_shared = bool(to_send and last and last.digest and not before) and call.is_short
    if is_shared:
        overrides = NO_OVERRIDES if overrides is NO_OVERRIDES else overrides.about_content()
    # Some frameworks add what the user writes next to the message that got no reply.
    rejected, old_parts = decode(found.get(keys.rejected(max(0, call.length - 1))), Trace), 0
    if rejected and rejected.parts and rejected.parts == parts_of(call.history, rejected.parts[0]):
        old_parts = rejected.parts[0] if parts_of(call.history) != rejected.parts else 0
        overrides = (
            rejected.overrides
            if old_parts and not (last and last.given == call.length)
            else overrides
        )
    if own and own.forgotten:
        gone = {key for key, at in own.forgotten.items() if at > overrides.learned_at}
        overrides = replace(overrides, limits=without(overrides.limits, *gone))
    reported = found.get(keys.reported(positions[1]), b"") if len(positions) > 1 else b""
    state = CallState(
        configured=call.settings,
        settings=call.settings,
        shared=shared,
        peak=peak,
        overrides=overrides,
        certain=overrides,
        traces=tuple(trace for trace in seen if trace.digest),
        last=last,
        prompt_changed_at=call.length if changed else last.prompt_changed_at if last else 0,
        is_shared=is_shared,
        old_parts=old_parts,
        reported=tuple(reported.decode().split()),
    )
    if shared or overrides is not NO_OVERRIDES or call.settings.window:
        state = state.knowing(call.history)
    return _with_checkpoints(call, state, found)


def _trace_at(call: Call, position: int, found: Found) -> Trace | None:
    keys = call.keys
    return decode(found.get(keys.own_trace(position)) or found.get(keys.any_trace(position)), Trace)


def _last(call: Call, positions: list[int], found: Found) -> Trace | None:
    """The newest trace that is this conversation's own.

    The same messages under another prompt are another user's, unless the call names its user, or
    that prompt has been seen to change, as one with a timestamp does.
    """
    for position in positions:
        trace = _trace_at(call, position, found)
        if not trace or trace.place != call.keys.place:
            continue
        if trace.prompt == call.keys.prompt[:16] or trace.prompt_changed_at or call.names_user:
            return trace
    return None


def _with_checkpoints(call: Call, state: CallState, found: Found) -> CallState:
    """With the checkpoints that this call may read, and the latest that is its own."""
    used = dict([state.last.checkpoint]) if state.last and state.last.checkpoint else {}
    if state.checkpoint:
        used[state.checkpoint.cut] = state.checkpoint.made_at
    stored = (readable(call, key, value) for key, value in found.items())
    checkpoints = sorted(
        (replace(each, made_at=used.get(each.cut, each.made_at)) for each in stored if each),
        key=lambda each: (-each.cut, not each.prompt),
    )
    own = (each for each in checkpoints if each.cut in used or _extends(call, each))
    return replace(state, checkpoints=tuple(checkpoints), checkpoint=next(own, state.checkpoint))


def readable(call: Call, key: bytes, value: bytes) -> Checkpoint | None:
    """The checkpoint in a record, unless it may carry facts from another user's prompt."""
    if key[:1] != Kind.CHECKPOINT or not (checkpoint := decode(value, Checkpoint)):
        return None
    prompt = call.keys.prompt
    if checkpoint.cause:
        is_ours = checkpoint.prompt in (b"", prompt) or (
            call.names_user and _extends(call, checkpoint)
        )
        return checkpoint if is_ours else None
    # Version 0.1 put the prompt in the key, or nowhere.
    if key.endswith(prompt):
        return replace(checkpoint, prompt=prompt)
    if call.names_user or _is_stamped(call.history, call.history.lead + checkpoint.cut):
        return replace(checkpoint, prompt=b"unknown")
    return None


def _extends(call: Call, checkpoint: Checkpoint) -> bool:
    """Whether this request extends the one that `checkpoint` was made for."""
    if not checkpoint.cause:
        return call.length >= checkpoint.made_at
    at = checkpoint.caused_at
    return at <= call.length and call.keys.cause(at) == checkpoint.cause


def _is_stamped(history: History, end: int) -> bool:
    """Whether a message before `end` has a provider's id or signature."""
    format = history.format
    return any(
        format.is_signed(message) or any(_looks_random(str(id)) for id, _ in format.calls(message))
        for message in history.messages[:end]
    )


def _looks_random(call_id: str) -> bool:
    """Providers' ids do; counters such as "call_0" or "functions.click:3" do not."""
    run = _ID.search(call_id.replace("-", ""))
    return bool(run and len(set(run[0])) >= 10 and sum(map(str.isdigit, run[0])) >= 2)


encode = msgspec.json.Encoder().encode


def decode(value: bytes | None, kind: type[T]) -> T | None:
    """None also for a record that this release cannot read."""
    if value is None:
        return None
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError:
        return None
