"""What a call leaves in the store, worked out from its state and what came of it."""

from collections.abc import Mapping

from msgspec.structs import replace

from bytebudget.formats.base import Format
from bytebudget.formats.draft import Json
from bytebudget.guard.call import Call
from bytebudget.guard.loading import Found, decode, encode
from bytebudget.guard.state import CallState, Overrides, Trace, digest_of, fixed_tokens, parts_of
from bytebudget.history import notes
from bytebudget.history.figures import figures_of
from bytebudget.history.model import History
from bytebudget.limits.learned import EndpointLimits, Peaks, binding, with_rejections

Records = dict[bytes, bytes]

_SUMMED = 2
"""A count of this many times what was expected adds up the rounds of a server's tool loop."""
_TRUNCATED = 1.5
_FEWEST_TOKENS = 1000


def input_tokens(state: CallState, sent: History, format: Format, usage: Json | None) -> int | None:
    """The provider's count of the request, unless that is not what it counted."""
    tokens = format.input_tokens(usage) if usage and not sent.is_partial else None
    if not tokens or tokens < 10 * _FEWEST_TOKENS:
        return tokens
    # With no earlier count to go by, the estimate itself may be several times too low.
    expected = state.anchored_tokens(sent) or _SUMMED * state.tokens(sent)
    return tokens if tokens <= _SUMMED * expected else None


def accepted(call: Call, state: CallState, sent: History, tokens: int | None) -> Trace:
    """A rejection that an accepted request contradicts was a stray one, and is forgotten."""
    overrides, count = state.overrides, len(sent.messages) - sent.lead
    if state.is_shared:  # there is no telling whose next call would find it
        overrides = overrides.about_content()
    if overrides.unsupported:
        taken = {media.kind for media in sent.media if not notes.is_ours(media.text)}
        kinds = tuple(kind for kind in overrides.unsupported if kind not in taken)
        overrides = replace(overrides, unsupported=kinds)
    if overrides.limits or overrides.outages:
        figures = figures_of(sent, state.settings, tokens)
        limits = {
            key: cap
            for key, cap in overrides.limits.items()
            if figures.get(key, 0) < (overrides.rejected.get(key) or cap + 1)
        }
        overrides = replace(overrides, limits=limits, outages=0)
    return replace(
        _trace(call, state, overrides),
        sent=count,
        digest=digest_of(sent, count),
        bytes=sent.bytes,
        fixed=fixed_tokens(sent),
        tokens=tokens,
        plateau=_plateau(state, sent, tokens),
    )


def failed(call: Call, state: CallState, is_late: bool = False) -> Trace | None:
    """None if this very request has passed before: its failure then says nothing of later ones.

    Args:
        is_late: Whether the error came too late for this call to try what it taught.
    """
    last, overrides = state.last, state.overrides if is_late else state.certain
    if last and last.digest and last.given == call.length:
        return None
    if call.is_short and not (is_late or state.traces):
        overrides = overrides.about_content()
    is_rejected = call.length in overrides.rejected_at
    return replace(
        _trace(call, state, overrides), parts=parts_of(call.history) if is_rejected else None
    )


def _trace(call: Call, state: CallState, overrides: Overrides) -> Trace:
    checkpoint = state.checkpoint
    if overrides.output_cap is None:
        overrides = replace(overrides, room=None, output_cap=0)
    return Trace(
        call.length,
        place=call.keys.place,
        prompt=call.keys.prompt[:16],
        prompt_changed_at=state.prompt_changed_at,
        overrides=overrides,
        checkpoint=(checkpoint.cut, checkpoint.made_at) if checkpoint else None,
    )


def _plateau(state: CallState, sent: History, tokens: int | None) -> tuple[int, int] | None:
    if not tokens or tokens < _FEWEST_TOKENS:
        return None
    text, last = sent.frame.tokens + sum(sent.text_tokens), state.last
    if last and last.plateau and last.opens(sent):
        counted, estimated = last.plateau
        if tokens - counted <= (text - estimated) / 10:
            return last.plateau
    return tokens, text


def is_truncated(trace: Trace, sent: History) -> bool:
    """Whether the provider's count has stood still while the text grew by half."""
    if not (trace.plateau and trace.tokens):
        return False
    text = sent.frame.tokens + sum(sent.text_tokens)
    return text > max(_TRUNCATED * trace.plateau[1], trace.tokens + _FEWEST_TOKENS)


def trace_records(call: Call, trace: Trace | None) -> Records:
    keys = [call.keys.own_trace(call.length), call.keys.any_trace(call.length)]
    if trace and trace.parts:
        keys.append(call.keys.rejected(max(0, call.length - 1)))
    return dict.fromkeys(keys, encode(trace)) if trace else {}


def peak_records(call: Call, found: Found, figures: Mapping[str, int], now: float) -> Records:
    peaks = decode(found.get(call.keys.peaks), Peaks) or Peaks()
    raised = peaks.raised(figures, now)
    return {call.keys.peaks: encode(raised)} if raised else {}


def limit_records(
    call: Call, state: CallState, found: Found, now: float
) -> tuple[Records, dict[str, int]]:
    """This call's rejections among the endpoint's others, and the limits that they make binding."""
    record = decode(found.get(call.keys.limits), EndpointLimits)
    record = record or EndpointLimits(call.endpoint.host, call.history.frame.model)
    own, related = call.keys.marks(call.history)
    same = (old.conversation for old in record.rejections if not related.isdisjoint(old.marks))
    id = next(same, state.overrides.id)
    learned = (replace(limit, conversation=id, marks=own) for limit in state.learned)
    record = with_rejections(record, learned, state.peak, now)
    bound = binding(record.current(now), state.peak, now)
    new = {key: limit.value for key, limit in bound.items() if limit.value != state.shared.get(key)}
    return {call.keys.limits: encode(record)}, new
