"""Which limit a rejection lowers, and to what."""

from typing import NamedTuple

from msgspec.structs import replace

from bytebudget._plan.call import Call
from bytebudget._plan.state import CallState
from bytebudget._records.limits import LearnedLimit, guess
from bytebudget._rejections.classify import Refusal
from bytebudget._request.index import Index
from bytebudget._request.measures import lengths, measures_of

_MANY_IMAGES = 20
_SMALL_FILE = 500_000
"""No provider's cap on one file is known to be lower."""


def conversation_id(call: Call) -> bytes:
    return call.keys.chain[-1][:8] + call.keys.prompt[:4]


def accepted_values(state: CallState, key: str) -> list[int]:
    """What the endpoint has taken of late, and from this conversation."""
    own = {
        "limit": [t.bytes for t in state.accepted],
        "window": [t.tokens or 0 for t in state.accepted],
    }
    return [state.high_water.get(key, 0), *own.get(key, ())]


class Learning(NamedTuple):
    """One rejection, and the state before it. Each method gives the state after, or None."""

    call: Call
    state: CallState
    sent: Index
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
        state, stated_limit = self.state, self.refusal.figure
        had = measures_of(self.sent, state.settings, None).get(key, 0) if had is None else had
        if key == "limit":
            state = replace(state, rejected_bytes=min(state.rejected_bytes, had))
        value = (
            stated_limit
            if stated_limit and stated_limit < had
            else guess(had, accepted_values(state, key))
        )
        if not 0 < value < had:
            return None
        return self._replace(state=state)._with(key, value, had, certainly).state

    def _with(self, key: str, value: int, had: int = 0, certainly: bool = True) -> "Learning":
        call, state, refusal = self.call, self.state, self.refusal
        value = min(value, state.overrides.limits.get(key, value), state.shared.get(key, value))
        id = state.overrides.id or conversation_id(call)
        stated = value is True or value == refusal.figure
        limit = LearnedLimit(value, refusal.kind, stated, self.now, key, had, id, refusal.local)
        limits = state.overrides.limits | {key: value}
        rejected = state.overrides.rejected | {key: 0 if stated else had}
        facts = {"limits": limits, "rejected": rejected, "learned_at": self.now}
        state = state.knowing(call.index, certainly, **facts)
        return self._replace(state=replace(state, learned=(*state.learned, limit)))

    def _window(self) -> CallState | None:
        call, state, sent, stated_limit = self.call, self.state, self.sent, self.refusal.figure
        tokens, output_cap = state.tokens(sent), sent.format.max_output_tokens(sent.envelope.fields)
        rolls = state.settings.strategy == "rolling"
        if (
            sent.is_partial
            or (rolls and state.least_tail)
            or tokens < (stated_limit or 0) <= output_cap
        ):
            return None
        if stated_limit:
            after: CallState | None = self._with(
                "window", stated_limit, max(tokens, stated_limit + 1)
            ).state
        else:
            after = self.lower("window", tokens)
        if after and tokens <= (after.settings.window or 0):
            # By our count it fitted. Either the reply's allowance takes up the rest, which will
            # last, or the estimate was low, which the next reported count corrects.
            room = max(1, guess(tokens, accepted_values(state, "window")))
            lasts = bool(state.anchored_tokens(sent)) or state.settings.strategy == "offload"
            after = after.knowing(call.index, room=room, output_cap=output_cap if lasts else None)
        return after and replace(after, least_tail=rolls)

    def _image_count(self) -> CallState | None:
        learning, images, stated_limit = self, len(self.sent.images), self.refusal.figure
        documents = sum(m.kind == "document" and m.text is None for m in self.sent.media)
        if documents and (stated_limit or images) >= images:
            learning = learning._with("documents_count_as_images", True)
            if (
                stated_limit and stated_limit >= images + documents
            ):  # so it is their pages that count
                learning = learning._with("max_pdf_pages", stated_limit)
        return learning.lower("max_images")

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
        had = measures_of(self.sent, self.state.settings, None).get(key, 0)
        could_be_remote = had <= (refusal.figure or 2000) and not all(item.data for item in images)
        if could_be_remote or self.state.settings.images == "off":
            return None
        if refusal.many and key == "max_image_edge":
            many = max(1, min(_MANY_IMAGES, len(images) - 1))
            return self._with("many_images", many).lower("many_images_edge", had)
        return self.lower(key, had)

    def _documents(self) -> CallState | None:
        stated_limit, documents = (
            self.refusal.figure or 0,
            [m for m in self.sent.media if m.kind == "document"],
        )
        if self.refusal.unit == "documents":
            return self.lower("max_documents", len(documents))
        if self.refusal.unit == "pages":
            pages = sum(map(self.sent.pages_of, documents))
            return self.lower("max_pdf_pages", pages) if pages > stated_limit else None
        if max(lengths(documents), default=0) <= stated_limit < sum(lengths(documents)):
            return self.lower("max_documents_bytes")
        return self._one_file("max_document_bytes", "document")
