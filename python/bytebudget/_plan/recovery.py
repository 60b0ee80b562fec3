"""What a failed send teaches: from one state to the next, with no I/O."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from bytebudget._plan.blame import blame
from bytebudget._plan.call import Call
from bytebudget._plan.learning import Learning, accepted_values, conversation_id
from bytebudget._plan.needs import Planning
from bytebudget._plan.outcomes import Disconnected, Failure, Rejected
from bytebudget._plan.state import CallState, opens
from bytebudget._records.limits import guess
from bytebudget._rejections.classify import Refusal, classify_error, mentions
from bytebudget._rejections.echoes import without_echo
from bytebudget._rejections.media_faults import MediaFault, media_fault
from bytebudget._request import notes
from bytebudget._request.index import Index
from bytebudget._request.measures import lengths

MAX_SENDS = 6

_LARGE = 64_000
"""Below this many bytes, a vague error is not put down to size."""
OUTAGES = 3
"""How many calls in a row must fail vaguely before anything is given up for it."""
_BYTES_A_TOKEN = 100
"""Text has about four. At this many, a request is nearly all media."""
_FEW_TOKENS = 8000
_OUTAGE_KINDS = ("outage", "suspected_size")
_VAGUE = (400, 415, 422, 500)

Remedy = Literal["fewer bytes", "fewer tokens", "a change"]
_REMEDIES: dict[str, Remedy] = {"body_too_large": "fewer bytes", "context_overflow": "fewer tokens"}


class Recovery(NamedTuple):
    state: CallState
    kind: str = ""
    """What the failure was about, if that is anything an edit could cure."""
    needs: Remedy | None = None
    """What makes another send worth while. None if nothing does."""

    def is_met(self, rejected: Index, next: Index) -> bool:
        if self.needs == "fewer bytes":
            return next.bytes < rejected.bytes
        if self.needs == "fewer tokens":
            return next.total_tokens < rejected.total_tokens
        changed = (next.digests, next.system) != (rejected.digests, rejected.system)
        return self.needs is not None and changed


def recover(
    call: Call,
    state: CallState,
    sent: Index,
    originals: Mapping[str, str],
    failure: Failure,
    sends_left: int,
    now: float,
) -> Planning[Recovery]:
    """Learn what can be learned from the failure of `sent`.

    Args:
        originals: For each image that the guard made, by content id, that of the caller's.
    """
    is_largest = sent.bytes > max(_LARGE, *accepted_values(state, "limit"))
    if isinstance(failure, Disconnected):
        return _after_outage(call, state, sent, is_largest, bool(originals))
    status, body = failure.status, _own_words(state, sent, failure)
    refusal = classify_error(status, body)
    if refusal is None and status == 502:
        return _after_outage(call, state, sent, is_largest, bool(originals))
    if state.overrides.outages:
        state = state.knowing(call.index, outages=0)

    if refusal and _is_about_bytes(refusal, state, sent):
        refusal = Refusal("body_too_large")
    if refusal and refusal.kind == "context_overflow" and not call.minds_window:
        return Recovery(state)
    learning = Learning(call, state, sent, refusal or Refusal("body_too_large", local=True), now)
    fault = media_fault(status, body)
    if sent.has_surrogate and mentions("surrogate", status, body):
        kind, learned = "surrogate", state.knowing(call.index, rejects_surrogates=True)
    elif _may_be_about_webp(call, state, sent, originals, Rejected(status, body)):
        kind, learned = "image_format", state.knowing(call.index, False, rejects_webp=True)
    elif refusal and refusal.kind != "bad_image" and (limited := learning.limit()):
        kind, learned = learning.refusal.kind, limited
    elif (fault := _fault(refusal, fault)) and (
        blamed := (yield from blame(call, state, sent, originals, fault, str(body), sends_left))
    ):
        kind, learned = refusal.kind if refusal else "bad_media", blamed
    elif not refusal and is_largest and mentions("garbled", status, body):
        kind, learned = "body_too_large", learning.lower("limit", certainly=False) or state
    else:
        return Recovery(state, refusal.kind if refusal else "bad_media" if fault else "")
    id = learned.overrides.id or conversation_id(call)
    learned = learned.knowing(call.index, id=id, edited_at=call.length)
    return Recovery(learned, kind, _REMEDIES.get(kind, "a change"))


def distrusting(call: Call, state: CallState, rejected: Index) -> CallState:
    """For an overflow that has made no difference, since the estimate is low.

    A summary goes by the provider's token count, but every other edit goes by the estimate.
    """
    scale = max(state.overrides.scale, state.tokens(rejected) / rejected.total_tokens)
    return state.knowing(call.index, scale=round(1.1 * scale, 2))


def is_worth_sending(recovery: Recovery, rejected: Index, next: Index) -> bool:
    if recovery.kind in _OUTAGE_KINDS and recovery.state.summary_failure:
        return False  # that was this call's second send into an outage
    return recovery.is_met(rejected, next)


def better_error(recovery: Recovery) -> Failure | Exception | None:
    """The error of a summary that would have cured the rejection. It tells the caller to retry."""
    failed = recovery.state.summary_failure
    return failed.cause if failed and failed.is_curable and recovery.kind in _REMEDIES else None


def giving_up(call: Call, recovery: Recovery) -> CallState:
    """Note that the caller has heard of the rejection, which shows a paste to be one."""
    state = recovery.state
    if recovery.kind in ("", *_OUTAGE_KINDS) or call.length in state.overrides.rejected_at:
        return state
    return state.knowing(call.index, rejected_at=(*state.overrides.rejected_at[-2:], call.length))


def _is_about_bytes(refusal: Refusal, state: CallState, sent: Index) -> bool:
    """Some gateways word their byte cap as a token overflow."""
    if refusal.kind != "context_overflow" or refusal.figure:
        return False
    tokens = state.tokens(sent)
    few = tokens < 0.8 * (state.settings.window or 200_000)
    return few and sent.bytes > max(2**20, _BYTES_A_TOKEN * tokens)


def _own_words(state: CallState, sent: Index, failure: Rejected) -> Any:
    """The error, without what it only quotes from the request."""
    status, body = failure.status, failure.body
    refusal = classify_error(status, body)
    if not (refusal or media_fault(status, body) or mentions("garbled", status, body)):
        return body
    tokens, stated_limit = state.tokens(sent), refusal.figure if refusal else None
    if refusal and refusal.unit == "tokens" and stated_limit:
        is_plausible = (
            tokens + sent.format.max_output_tokens(sent.envelope.fields) > stated_limit / 2
        )
        is_plausible &= tokens < 2 * stated_limit or stated_limit > _FEW_TOKENS
    else:
        is_plausible = tokens > _FEW_TOKENS or sent.bytes > (stated_limit or _LARGE)
    files = {id(media.data) for media in sent.media}
    texts = (text for text in _strings(sent.body) if id(text) not in files)
    return without_echo(status, body, texts, is_plausible)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _may_be_about_webp(
    call: Call, state: CallState, sent: Index, originals: Mapping[str, str], failure: Rejected
) -> bool:
    """Until the guard's own WebP has passed once, it is the first suspect for a vague error."""
    webps = [image for image in sent.images if image.header and image.header.format == "webp"]
    if not webps or state.overrides.rejects_webp or state.settings.images == "off":
        return False
    status, body = failure.status, failure.body
    refusal, fault = classify_error(status, body), media_fault(status, body)
    if fault and fault.media_type:
        return fault.media_type == "image/webp"
    if refusal and refusal.kind == "image_too_large":  # as in "PNG or JPEG, under 5 MB"
        is_explained = max(lengths(sent.images)) > (refusal.figure or 0)
    elif refusal:
        is_explained = refusal.kind != "bad_image"
    elif fault:
        is_remote = fault.why == "unreachable" and not all(image.data for image in sent.images)
        is_explained = is_remote or fault.why == "too_many" or "image" not in fault.kinds
    else:
        is_explained = status not in _VAGUE
    is_same_model = sent.envelope.model == call.index.envelope.model
    passed = max((r.sent for r in state.accepted if is_same_model and opens(r, sent)), default=0)
    is_untried = webps[0].path[0] >= sent.system_count + passed
    is_ours = any(notes.content_id(image) in originals for image in webps)
    return is_untried and is_ours and not is_explained


def _after_outage(
    call: Call, state: CallState, sent: Index, is_largest: bool, is_reencoded: bool
) -> Recovery:
    """A 502 or a closed connection is an outage, unless it goes on and on for one large body."""
    if not is_largest or state.suspects_size:
        return Recovery(state)
    before = state.overrides.outages
    state = replace(state.knowing(call.index, outages=before + 1), suspects_size=True)
    can_reencode = state.settings.images == "auto" and sent.starts and sent.images
    if 0 < before < OUTAGES and can_reencode and not is_reencoded:
        state = state.knowing(call.index, certainly=False, reencoded_at=call.length)
        return Recovery(state, "outage", "fewer bytes")
    if before < OUTAGES or state.summary_failure:
        return Recovery(state)
    limit = guess(sent.bytes >> (before - OUTAGES), ())
    limit = max(limit, _LARGE, *accepted_values(state, "limit"))
    limits = state.overrides.limits | {"limit": limit}
    state = state.knowing(call.index, certainly=False, limits=limits, edited_at=call.length)
    return Recovery(state, "suspected_size", "fewer bytes")


def _fault(refusal: Refusal | None, fault: MediaFault | None) -> MediaFault | None:
    """A rejection that no limit answers may still point at one item."""
    if refusal is None or (refusal.kind == "bad_image" and fault):
        return fault
    if refusal.kind == "bad_image":
        return MediaFault(("image",), "invalid", where=refusal.where)
    if refusal.kind in ("image_too_large", "image_dimensions"):
        return MediaFault(("image",), "unreachable", where=refusal.where)
    if refusal.kind == "document_too_large":
        return MediaFault(fault.kinds if fault else ("document",), "invalid", where=refusal.where)
    return None
