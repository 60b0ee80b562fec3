"""What a call leaves in the store, worked out from its state and what came of it."""

from collections.abc import Mapping, Sequence
from math import inf

from msgspec.structs import replace

from bytebudget._formats.base import Format
from bytebudget._formats.draft import Json
from bytebudget._plan import events
from bytebudget._plan.call import Call
from bytebudget._plan.loading import Found
from bytebudget._plan.planner import Plan
from bytebudget._plan.state import CallState, digest_of, fixed_tokens, opens, parts_of
from bytebudget._records import decode, encode
from bytebudget._records.calls import NO_OVERRIDES, CallRecord, Overrides
from bytebudget._records.limits import EndpointLimits, HighWaterMarks, binding, with_rejections
from bytebudget._request import notes
from bytebudget._request.index import Index
from bytebudget._request.measures import measures_of

Records = dict[bytes, bytes]

_SUMMED = 2
"""A count of this many times what was expected adds up the rounds of a server's tool loop."""
_TRUNCATED = 1.5
_FEWEST_TOKENS = 1000


def input_tokens(state: CallState, sent: Index, format: Format, usage: Json | None) -> int | None:
    """The provider's count of the request, unless that is not what it counted."""
    tokens = format.input_tokens(usage) if usage and not sent.is_partial else None
    if not tokens or tokens < 10 * _FEWEST_TOKENS:
        return tokens
    # With no earlier count to go by, the estimate itself may be several times too low.
    expected = state.anchored_tokens(sent) or _SUMMED * state.tokens(sent)
    return tokens if tokens <= _SUMMED * expected else None


def accepted(call: Call, state: CallState, sent: Index, tokens: int | None) -> CallRecord:
    """A rejection that an accepted request contradicts was a stray one, and is forgotten."""
    overrides, count = state.overrides, len(sent.messages) - sent.system_count
    if state.is_shared:  # there is no telling whose next call would find it
        overrides = overrides.about_content()
    if overrides.unsupported:
        taken = {media.kind for media in sent.media if not notes.is_ours(media.text)}
        kinds = tuple(kind for kind in overrides.unsupported if kind not in taken)
        overrides = replace(overrides, unsupported=kinds)
    if overrides.limits or overrides.outages:
        measures = measures_of(sent, state.settings, tokens)
        limits = {
            key: cap
            for key, cap in overrides.limits.items()
            if measures.get(key, 0) < (overrides.rejected.get(key) or cap + 1)
        }
        overrides = replace(overrides, limits=limits, outages=0)
    return replace(
        _record(call, state, overrides),
        sent=count,
        digest=digest_of(sent, count),
        bytes=sent.bytes,
        fixed=fixed_tokens(sent),
        tokens=tokens,
        plateau=_plateau(state, sent, tokens),
    )


def failed(call: Call, state: CallState, is_late: bool = False) -> CallRecord | None:
    """None if this very request has passed before: its failure then says nothing of later ones.

    Args:
        is_late: Whether the error came too late for this call to try what it taught.
    """
    last, overrides = state.last, state.overrides if is_late else state.certain
    if last and last.digest and last.given == call.length:
        return None
    if call.is_short and not (is_late or state.accepted):
        overrides = overrides.about_content()
    is_rejected = call.length in overrides.rejected_at
    return replace(
        _record(call, state, overrides), parts=parts_of(call.index) if is_rejected else None
    )


def _record(call: Call, state: CallState, overrides: Overrides) -> CallRecord:
    checkpoint = state.checkpoint
    if overrides.output_cap is None:
        overrides = replace(overrides, room=None, output_cap=0)
    return CallRecord(
        call.length,
        place=call.keys.place,
        prompt=call.keys.prompt[:16],
        prompt_changed_at=state.prompt_changed_at,
        overrides=overrides,
        checkpoint=(checkpoint.cut, checkpoint.made_at) if checkpoint else None,
    )


def _plateau(state: CallState, sent: Index, tokens: int | None) -> tuple[int, int] | None:
    if not tokens or tokens < _FEWEST_TOKENS:
        return None
    text, last = sent.envelope.tokens + sum(sent.text_tokens), state.last
    if last and last.plateau and opens(last, sent):
        counted, estimated = last.plateau
        if tokens - counted <= (text - estimated) / 10:
            return last.plateau
    return tokens, text


def is_truncated(record: CallRecord, sent: Index) -> bool:
    """Whether the provider's count has stood still while the text grew by half."""
    if not (record.plateau and record.tokens):
        return False
    text = sent.envelope.tokens + sum(sent.text_tokens)
    return text > max(_TRUNCATED * record.plateau[1], record.tokens + _FEWEST_TOKENS)


def plan_records(call: Call, plan: Plan) -> tuple[Records, Sequence[bytes]]:
    """What has been reported of a plan, and the keys to renew since its checkpoint is in use."""
    names, used = " ".join(events.reported(plan)).encode(), plan.state.checkpoint
    records = {call.keys.reported(call.length): names} if names else {}
    if not used or used.prompt == b"unknown":
        return records, ()
    return records, call.keys.checkpoints(used.cut)[: 2 if used.cause else 1]


def call_records(call: Call, record: CallRecord | None) -> Records:
    if record is None:
        return {}
    keys = [call.keys.any_call(call.length), call.keys.own_call(call.length)]
    if record.parts:
        keys.append(call.keys.rejected(call.length - 1))
    return dict.fromkeys(keys, encode(record))


def concerned(call: Call, state: CallState) -> float:
    """The fewest bytes that a request can have, and be edited for what this call has learned."""
    if state.overrides is NO_OVERRIDES:
        return inf
    caps = (limit.value // 2 for limit in state.learned if limit.setting in ("limit", "window"))
    return min([sum(call.index.sizes[call.index.system_count :]), *caps])


def high_water_records(
    call: Call, found: Found, measures: Mapping[str, int], now: float
) -> Records:
    marks = decode(found.get(call.keys.high_water), HighWaterMarks) or HighWaterMarks()
    raised = marks.raised(measures, now)
    return {call.keys.high_water: encode(raised)} if raised else {}


def limit_records(
    call: Call, state: CallState, found: Found, now: float
) -> tuple[Records, dict[str, int]]:
    """This call's rejections among the endpoint's others, and the limits that they make binding."""
    record = decode(found.get(call.keys.limits), EndpointLimits)
    record = record or EndpointLimits(call.endpoint.host, call.index.envelope.model)
    own, related = call.keys.marks(call.index)
    same = (old.conversation for old in record.rejections if not related.isdisjoint(old.marks))
    id = next(same, state.overrides.id)
    learned = (replace(limit, conversation=id, marks=own) for limit in state.learned)
    record = with_rejections(record, learned, state.high_water, now)
    bound = binding(record.current(now), state.high_water, now)
    new = {key: limit.value for key, limit in bound.items() if limit.value != state.shared.get(key)}
    return {call.keys.limits: encode(record)}, new
