"""From the store's records to a call's state. This decides whose records a call may use."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from bytebudget._formats.draft import without
from bytebudget._plan.call import Call
from bytebudget._plan.state import CallState, parts_of
from bytebudget._records import Kind, decode
from bytebudget._records.calls import NO_OVERRIDES, CallRecord, Overrides
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._records.limits import EndpointLimits, HighWaterMarks, binding
from bytebudget._request.index import Index

Found = Mapping[bytes, bytes]

STEPS_BACK = 8
"""How many of a conversation's last calls are looked up."""
_UNDER_ANY_PROMPT = 3
"""How many of those are looked up whatever prompt they had."""
_RECENT_CUTS = 5
"""A conversation that is known has said which older checkpoint it uses."""
_ID = re.compile(r"[A-Za-z0-9]{16,}")


class Lookup(NamedTuple):
    """Where one call's records may be. Positions are as stored, and latest first."""

    ends: list[int]
    """Where this call and those before it may have ended."""
    cuts: list[int]
    """Where a checkpoint may resume."""
    keys: list[bytes]
    """For all but checkpoints."""

    @classmethod
    def of(cls, call: Call) -> "Lookup":
        keys, ends = call.keys, _ends(call)
        wanted = [keys.limits, keys.old_limits, keys.high_water, keys.rejected(call.length - 1)]
        wanted += map(keys.own_call, ends)
        wanted += map(keys.any_call, ends[:_UNDER_ANY_PROMPT])
        wanted += map(keys.reported, ends[1:2])
        return cls(ends, cuts_of(call), wanted)

    @property
    def is_long(self) -> bool:
        return len(self.cuts) > _RECENT_CUTS

    def cuts_needed(self, call: Call, found: Found, if_unknown: list[int]) -> list[int]:
        last = _last(call, _records(call, self.ends[:_UNDER_ANY_PROMPT], found))
        if last is None:
            return if_unknown
        return self.cuts[:_RECENT_CUTS] + ([last.checkpoint[0]] if last.checkpoint else [])


def _ends(call: Call) -> list[int]:
    history = call.index
    end, roles = len(history.messages), history.roles
    # A call that failed got no reply, and the user may have written again since.
    unanswered = range(end - 1, max(end - 3, history.answered), -1)
    failed = [at for at in unanswered if roles[at] == "user" and roles[at - 1] in ("user", "tool")]
    ends = sorted({end, *failed, *history.starts[-STEPS_BACK:]}, reverse=True)
    return [end - history.system_count for end in ends[: STEPS_BACK + 1]]


def cuts_of(call: Call) -> list[int]:
    history, cuts = call.index, call.index.starts
    if call.settings.strategy == "rolling":
        cuts = sorted(cuts + history.user_turns[1:-1])
    return [cut - history.system_count for cut in reversed(cuts)]


def checkpoint_keys(call: Call, cuts: Iterable[int]) -> list[bytes]:
    return [key for cut in cuts for key in call.keys.checkpoints(cut)]


def state_from(call: Call, lookup: Lookup, found: Found, to_send: bool, now: float) -> CallState:
    keys, records = call.keys, _records(call, lookup.ends, found)
    marks = decode(found.get(keys.high_water), HighWaterMarks)
    high_water = marks.highest(now) if marks else {}
    limits, shared = decode(found.get(keys.limits), EndpointLimits), {}
    if limits or keys.old_limits in found:
        both = filter(None, (limits, decode(found.get(keys.old_limits), EndpointLimits)))
        rejections = [limit for record in both for limit in record.current(now)]
        shared = {key: limit.value for key, limit in binding(rejections, high_water, now).items()}

    here = [record for record in records if record.place in (keys.place, b"")]
    last = _last(call, records)
    before = next((record for record in here if record.given < call.length), None)
    changed = before and before.prompt not in (keys.prompt[:16], b"")
    overrides = last.overrides if last else NO_OVERRIDES
    is_shared = bool(to_send and last and last.digest and not before) and call.is_short
    if is_shared and overrides is not NO_OVERRIDES:
        overrides = overrides.about_content()
    old_parts, inherited = _merged_rejection(call, found)
    if old_parts and not (last and last.given == call.length):
        overrides = inherited
    if limits and limits.forgotten:
        gone = {key for key, at in limits.forgotten.items() if at > overrides.learned_at}
        overrides = replace(overrides, limits=without(overrides.limits, *gone))

    reported = found.get(keys.reported(lookup.ends[1]), b"") if len(lookup.ends) > 1 else b""
    state = CallState(
        configured=call.settings,
        settings=call.settings,
        shared=shared,
        high_water=high_water,
        overrides=overrides,
        certain=overrides,
        accepted=tuple([record for record in here if record.digest]),
        last=last,
        prompt_changed_at=call.length if changed else last.prompt_changed_at if last else 0,
        is_shared=is_shared,
        old_parts=old_parts,
        reported=tuple(reported.decode().split()),
    )
    if shared or overrides is not NO_OVERRIDES or call.settings.window:
        state = state.knowing(call.index)
    return with_checkpoints(call, state, found)


def _records(call: Call, ends: list[int], found: Found) -> list[CallRecord]:
    keys = call.keys
    values = [found.get(keys.own_call(end)) or found.get(keys.any_call(end)) for end in ends]
    return [record for value in values if value and (record := decode(value, CallRecord))]


def _last(call: Call, records: list[CallRecord]) -> CallRecord | None:
    """The newest record that is this conversation's own.

    The same messages under another prompt are another user's, unless the call names its user, or
    that prompt has been seen to change, as one with a timestamp does.
    """
    for record in records:
        is_own = record.prompt == call.keys.prompt[:16] or record.prompt_changed_at
        if record.place == call.keys.place and (is_own or call.names_user):
            return record
    return None


def _merged_rejection(call: Call, found: Found) -> tuple[int, Overrides]:
    """Some frameworks add what the user writes next to the message that got no reply.

    Returns how many parts of the last message were rejected before that, and what was learned.
    """
    record = decode(found.get(call.keys.rejected(call.length - 1)), CallRecord)
    if record and (parts := record.parts):
        is_extended = parts_of(call.index, parts[0]) == parts != parts_of(call.index)
        return parts[0] if is_extended else 0, record.overrides
    return 0, NO_OVERRIDES


def with_checkpoints(call: Call, state: CallState, found: Found) -> CallState:
    """With the checkpoints that this call may read, and the latest that is its own."""
    if not (stored := [item for item in found.items() if item[0][:1] == Kind.CHECKPOINT]):
        return replace(state, checkpoints=()) if state.checkpoints else state
    used = dict([state.last.checkpoint]) if state.last and state.last.checkpoint else {}
    if state.checkpoint:
        used[state.checkpoint.cut] = state.checkpoint.made_at
    usable = (readable(call, key, value) for key, value in stored)
    checkpoints = sorted(
        (
            replace(each, made_at=used.get(each.cut, each.made_at or call.length))
            for each in usable
            if each
        ),
        key=lambda each: (-each.cut, not each.prompt),
    )
    own = (each for each in checkpoints if each.cut in used or _extends(call, each))
    return replace(state, checkpoints=tuple(checkpoints), checkpoint=next(own, state.checkpoint))


def readable(call: Call, key: bytes, value: bytes) -> Checkpoint | None:
    """The checkpoint in a record, unless it may carry facts from another user's prompt."""
    if not (checkpoint := decode(value, Checkpoint)):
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
    if call.names_user or _is_stamped(call.index, call.index.system_count + checkpoint.cut):
        return replace(checkpoint, prompt=b"unknown")
    return None


def _extends(call: Call, checkpoint: Checkpoint) -> bool:
    """Whether this request extends the one that `checkpoint` was made for."""
    if not checkpoint.cause:
        return call.length >= checkpoint.made_at
    at = checkpoint.caused_at
    return at <= call.length and call.keys.cause(at) == checkpoint.cause


def _is_stamped(history: Index, end: int) -> bool:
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
