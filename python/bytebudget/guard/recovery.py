"""What a failed send teaches: from one state to the next, with no I/O."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from bytebudget.events import Event
from bytebudget.guard.blame import blame
from bytebudget.guard.call import Call
from bytebudget.guard.outcomes import Disconnected, Failure, Rejected
from bytebudget.guard.state import CallState
from bytebudget.history.figures import figures_of, lengths
from bytebudget.history.model import History
from bytebudget.limits.echoes import without_echo
from bytebudget.limits.learned import LearnedLimit, guess
from bytebudget.limits.media_faults import MediaFault, media_fault
from bytebudget.limits.refusals import Refusal, classify_error, mentions
from bytebudget.limits.settings import SIZES, show_size

MOST_SENDS = 6

_LARGE = 64_000
"""Below this many bytes, a vague error is not put down to size."""
_OUTAGES = 3
"""How many calls in a row must fail vaguely before anything is given up for it."""
_BYTES_A_TOKEN = 100
"""Text has about four. At this many, a request is nearly all media."""
_MANY_IMAGES = 20
_SMALL_FILE = 500_000
"""No provider's cap on one file is known to be lower."""
_FEW_TOKENS = 8000

Need = Literal["fewer bytes", "fewer tokens", "a change"]
_NEEDS: dict[str, Need] = {"body_too_large": "fewer bytes", "context_overflow": "fewer tokens"}


class Recovery(NamedTuple):
    state: CallState
    kind: str = ""
    """What the failure was about, if that is anything an edit could cure."""
    needs: Need | None = None
    """What makes another send worth while. None if nothing does."""

    def is_met(self, rejected: History, next: History) -> bool:
        if self.needs == "fewer bytes":
            return next.bytes < rejected.bytes
        if self.needs == "fewer tokens":
            return next.total_tokens < rejected.total_tokens
        changed = (next.digests, next.system) != (rejected.digests, rejected.system)
        return self.needs is not None and changed


def recover(
    call: Call, state: CallState, sent: History, failure: Failure, sends_left: int, now: float
) -> Recovery:
    """Learn what can be learned from the failure of `sent`."""
    is_largest = sent.bytes > max(_LARGE, *_accepted(state, "limit"))
    if isinstance(failure, Disconnected):
        return _after_outage(call, state, sent, is_largest)
    status, body = failure.status, _own_words(state, sent, failure)
    refusal = classify_error(status, body)
    if refusal is None and status == 502:
        return _after_outage(call, state, sent, is_largest)
    if state.overrides.outages:
        state = state.knowing(call.history, outages=0)

    if refusal and _is_about_bytes(refusal, state, sent):
        refusal = Refusal("body_too_large")
    lesson = _Lesson(call, state, sent, refusal or Refusal("body_too_large", local=True), now)
    fault = media_fault(status, body)
    if sent.has_surrogate and mentions("surrogate", status, body):
        kind, learned = "surrogate", state.knowing(call.history, rejects_surrogates=True)
    elif refusal and refusal.kind != "bad_image" and (limited := lesson.limit()):
        kind, learned = lesson.refusal.kind, limited
    elif (fault := _fault(refusal, fault)) and (
        blamed := blame(call, state, sent, fault, str(body), sends_left)
    ):
        kind, learned = refusal.kind if refusal else "bad_media", blamed
    elif not refusal and is_largest and mentions("garbled", status, body):
        kind, learned = "body_too_large", lesson.lower("limit", certainly=False) or state
    else:
        return Recovery(state, refusal.kind if refusal else "bad_media" if fault else "")
    id = learned.overrides.id or _conversation(call)
    learned = learned.knowing(call.history, id=id, edited_at=call.length)
    return Recovery(learned, kind, _NEEDS.get(kind, "a change"))


def distrusting(call: Call, state: CallState, rejected: History) -> CallState:
    """For an overflow that has made no difference, since the estimate is low.

    A summary goes by the provider's token count, but every other edit goes by the estimate.
    """
    scale = max(state.overrides.scale, state.tokens(rejected) / rejected.total_tokens)
    return state.knowing(call.history, scale=round(1.1 * scale, 2))


def giving_up(call: Call, recovery: Recovery) -> CallState:
    """Note that the caller has heard of the rejection, which shows a paste to be one."""
    state = recovery.state
    if recovery.kind in ("", "suspected_size") or call.length in state.overrides.rejected_at:
        return state
    return state.knowing(call.history, rejected_at=(*state.overrides.rejected_at[-2:], call.length))


def describe(before: CallState, recovery: Recovery, sent: History, failure: Failure) -> Event:
    """For the log: the status, the size, and the limit that is now in use."""
    settings, learned = recovery.state.settings, recovery.state.learned[len(before.learned) :]
    if isinstance(failure, Disconnected):
        how = "closed the connection on"
    else:
        how = f"answered {failure.status or 'with an error inside a 200'} to"
    message = f"The provider {how} a request of {show_size(sent.bytes)} ({recovery.kind})."
    if recovery.kind == "suspected_size":
        message += f" So did the {_OUTAGES} calls before it, so content is left out to try again."
    keys = [limit.setting for limit in learned] or ["limit"]
    values = {key: value for key in keys if (value := getattr(settings, key)) is not None}
    if values:
        shown = (f"{k} = {show_size(v) if k in SIZES else v}" for k, v in values.items())
        message += f" This conversation now uses {', '.join(shown)}."
    else:
        message += " No size limit is in use."
    if values and learned:
        keywords = ", ".join(f"{key}={value}" for key, value in values.items())
        message += f" To make that a setting, pass {keywords}."
    trigger = next(iter(values.values()), None) if learned else None
    return Event("recover", recovery.kind, message, bytes_before=sent.bytes, trigger=trigger)


def _is_about_bytes(refusal: Refusal, state: CallState, sent: History) -> bool:
    """Some gateways word their byte cap as a token overflow."""
    if refusal.kind != "context_overflow" or refusal.figure:
        return False
    tokens = state.tokens(sent)
    few = tokens < 0.8 * (state.settings.window or 200_000)
    return few and sent.bytes > max(2**20, _BYTES_A_TOKEN * tokens)


def _conversation(call: Call) -> bytes:
    return call.keys.chain[-1][:8] + call.keys.prompt[:4]


def _accepted(state: CallState, key: str) -> list[int]:
    """What the endpoint has taken of late, and from this conversation."""
    own = {
        "limit": [t.bytes for t in state.traces],
        "window": [t.tokens or 0 for t in state.traces],
    }
    return [state.peak.get(key, 0), *own.get(key, ())]


def _own_words(state: CallState, sent: History, failure: Rejected) -> Any:
    """The error, without what it only quotes from the request."""
    status, body = failure.status, failure.body
    refusal = classify_error(status, body)
    if not (refusal or media_fault(status, body) or mentions("garbled", status, body)):
        return body
    tokens, figure = state.tokens(sent), refusal.figure if refusal else None
    if refusal and refusal.unit == "tokens" and figure:
        is_plausible = tokens + sent.format.allowance(sent.frame.request) > figure / 2
        is_plausible &= tokens < 2 * figure or figure > _FEW_TOKENS
    else:
        is_plausible = tokens > _FEW_TOKENS or sent.bytes > (figure or _LARGE)
    files = {id(media.data) for media in sent.media}
    texts = (text for text in _strings(sent.request) if id(text) not in files)
    return without_echo(status, body, texts, is_plausible)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _after_outage(call: Call, state: CallState, sent: History, is_largest: bool) -> Recovery:
    """A 502 or a closed connection is an outage, unless it goes on and on for one large body."""
    if not is_largest or state.suspects_size:
        return Recovery(state)
    before = state.overrides.outages
    state = replace(state.knowing(call.history, outages=before + 1), suspects_size=True)
    if before < _OUTAGES or state.summary_failure:
        return Recovery(state)
    limit = guess(sent.bytes >> (before - _OUTAGES), ())
    limit = max(limit, _LARGE, *_accepted(state, "limit"))
    limits = state.overrides.limits | {"limit": limit}
    state = state.knowing(call.history, certainly=False, limits=limits, edited_at=call.length)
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


class _Lesson(NamedTuple):
    """One rejection, and the state before it. Each method gives the state after, or None."""

    call: Call
    state: CallState
    sent: History
    refusal: Refusal
    now: float

    def limit(self) -> CallState | None:
        match self.refusal.kind:
            case "body_too_large":
                return self.lower("limit")
            case "context_overflow":
                return self._window()
            case "too_many_images":
                return self._image_count()
            case "image_too_large":
                return self._one_file("max_image_bytes", "image")
            case "image_dimensions":
                return self._pixels()
            case "document_too_large":
                return self._documents()
            case "thinking_mismatch":
                return self._with("bound_thinking", True).state
            case "bad_image":
                return None

    def lower(self, key: str, had: int | None = None, certainly: bool = True) -> CallState | None:
        """Hold a setting below what the request `had`: to the stated figure, or to a guess."""
        state, figure = self.state, self.refusal.figure
        had = figures_of(self.sent, state.settings, None).get(key, 0) if had is None else had
        if key == "limit":
            state = replace(state, rejected_bytes=min(state.rejected_bytes, had))
        value = figure if figure and figure < had else guess(had, _accepted(state, key))
        if not 0 < value < had:
            return None
        return self._replace(state=state)._with(key, value, had, certainly).state

    def _with(self, key: str, value: int, had: int = 0, certainly: bool = True) -> "_Lesson":
        call, state, refusal = self.call, self.state, self.refusal
        value = min(value, state.overrides.limits.get(key, value), state.shared.get(key, value))
        id = state.overrides.id or _conversation(call)
        stated = value is True or value == refusal.figure
        limit = LearnedLimit(value, refusal.kind, stated, self.now, key, had, id, refusal.local)
        limits = state.overrides.limits | {key: value}
        rejected = state.overrides.rejected | {key: 0 if stated else had}
        facts = {"limits": limits, "rejected": rejected, "learned_at": self.now}
        state = state.knowing(call.history, certainly, **facts)
        return self._replace(state=replace(state, learned=(*state.learned, limit)))

    def _window(self) -> CallState | None:
        call, state, sent, figure = self.call, self.state, self.sent, self.refusal.figure
        tokens, output_cap = state.tokens(sent), sent.format.allowance(sent.frame.request)
        rolls = state.settings.strategy == "rolling"
        if sent.is_partial or (rolls and state.least_tail) or tokens < (figure or 0) <= output_cap:
            return None
        if figure:
            after: CallState | None = self._with("window", figure, max(tokens, figure + 1)).state
        else:
            after = self.lower("window", tokens)
        if after and tokens <= (after.settings.window or 0):
            # By our count it fitted. Either the reply's allowance takes up the rest, which will
            # last, or the estimate was low, which the next reported count mends.
            room = max(1, guess(tokens, _accepted(state, "window")))
            lasts = bool(state.anchored_tokens(sent)) or state.settings.strategy == "offload"
            after = after.knowing(call.history, room=room, output_cap=output_cap if lasts else None)
        return after and replace(after, least_tail=rolls)

    def _image_count(self) -> CallState | None:
        lesson, images, figure = self, len(self.sent.images), self.refusal.figure
        documents = sum(m.kind == "document" and m.text is None for m in self.sent.media)
        if documents and (figure or images) >= images:
            lesson = lesson._with("documents_count_as_images", True)
            if figure and figure >= images + documents:  # so it is their pages that count
                lesson = lesson._with("max_pdf_pages", figure)
        return lesson.lower("max_images")

    def _one_file(self, key: str, kind: str) -> CallState | None:
        """None if no inline file can be the one that is too large."""
        media = [item for item in self.sent.media if item.kind == kind and item.text is None]
        is_all_inline = all(item.data for item in media)
        least = self.refusal.figure or (0 if is_all_inline else _SMALL_FILE)
        largest = max(lengths(media), default=0)
        if largest <= least and not (is_all_inline and largest):
            return None
        return None if kind == "image" and self.state.settings.images == "off" else self.lower(key)

    def _pixels(self) -> CallState | None:
        refusal, images = self.refusal, self.sent.images
        key = "max_image_patches" if refusal.unit == "patches" else "max_image_edge"
        had = figures_of(self.sent, self.state.settings, None).get(key, 0)
        could_be_remote = had <= (refusal.figure or 2000) and not all(item.data for item in images)
        if could_be_remote or self.state.settings.images == "off":
            return None
        if refusal.many and key == "max_image_edge":
            many = max(1, min(_MANY_IMAGES, len(images) - 1))
            return self._with("many_images", many).lower("many_images_edge", had)
        return self.lower(key, had)

    def _documents(self) -> CallState | None:
        figure, documents = (
            self.refusal.figure or 0,
            [m for m in self.sent.media if m.kind == "document"],
        )
        if self.refusal.unit == "documents":
            return self.lower("max_documents", len(documents))
        if self.refusal.unit == "pages":
            pages = sum(map(self.sent.pages_of, documents))
            return self.lower("max_pdf_pages", pages) if pages > figure else None
        if max(lengths(documents), default=0) <= figure < sum(lengths(documents)):
            return self.lower("max_documents_bytes")
        return self._one_file("max_document_bytes", "document")
