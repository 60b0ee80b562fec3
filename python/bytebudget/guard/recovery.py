"""What to change after a refusal, so that the next send may pass."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from msgspec.structs import replace

from bytebudget.events import Event
from bytebudget.formats.media import Media
from bytebudget.guard.call import Call
from bytebudget.guard.replies import failure, is_hang_up
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.images import repair
from bytebudget.images.header import base64_length
from bytebudget.limits.learned import Lesson
from bytebudget.limits.refusals import Refusal, classify_error, is_garbled

MOST_SENDS = 6

_LARGE = 64_000
"""Below this many bytes, a vague error is not put down to size."""
_BYTES_A_TOKEN = 100
"""Text has about four. At this many, a request is nearly all media."""
_MANY_IMAGES = 20
_MOST_REFUSED = 256

_Need = Literal["fewer bytes", "fewer tokens", "a change", "nothing"]
_NEEDS: dict[str, _Need] = {"body_too_large": "fewer bytes", "context_overflow": "fewer tokens"}


@dataclass(frozen=True)
class Retry:
    """What makes another send worth while."""

    refused: History
    needs: _Need

    def is_met_by(self, next: History) -> bool:
        if self.needs == "fewer bytes":
            return next.bytes < self.refused.bytes
        if self.needs == "fewer tokens":
            return next.total_tokens < self.refused.total_tokens
        return self.needs == "nothing" or next.digests != self.refused.digests


class Recovery:
    """One call's refusals, and what they have taught."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.lessons: dict[str, Lesson] = {}
        """To be stored once a request passes under them."""
        self.refused_bytes: float = inf
        """The smallest request refused for its bytes."""
        self.summary_failed = False
        self._vague_errors = 0

    def learn(self, error: Exception) -> Retry | None:
        """Act on the error that the last send met. None if it is one that no edit could cure."""
        call, sent = self.call, self.call.last_sent
        status, body = failure(error)
        unproven = sent.bytes > max(_LARGE, call.records.peak.bytes)
        refusal = classify_error(status, body)
        if refusal is None and unproven and is_garbled(status, body):
            refusal = Refusal("body_too_large", local=True)
        if refusal is None:
            vague = status == 502 or (status is None and is_hang_up(error))
            return self._vague(sent) if vague and unproven and sent.media else None
        if refusal.kind == "context_overflow" and self._is_about_bytes(refusal, sent):
            refusal = Refusal("body_too_large")
        remedy = getattr(self, f"_{refusal.kind}")
        if not remedy(refusal, sent):
            return None
        message = f"The provider refused the request ({refusal.kind}); refitting it."
        call.emit(
            Event("recover", refusal.kind, message, bytes_before=sent.bytes, trigger=refusal.figure)
        )
        return Retry(sent, _NEEDS.get(refusal.kind, "a change"))

    def accepted(self) -> None:
        if self.lessons:
            self.call.records.note_lessons(self.call.endpoint.host, self.lessons)
        if self.summary_failed:  # only now is it known to be no outage of the whole provider
            self.call.records.note_attempt(failed=True)

    def _lower(self, key: str, refusal: Refusal, had: int, *accepted: int) -> bool:
        """Hold a setting below what the refused request `had`: to the stated figure, or a guess."""
        stated = refusal.figure is not None and refusal.figure < had
        value = refusal.figure or 0 if stated else _below(had, *accepted)
        if value >= had or (value < 1 and not stated):
            return False
        # An endpoint that has taken more than this was objecting to something else.
        if key in ("limit", "window") and (refusal.local or (accepted and had <= max(accepted))):
            self._keep_to(key, value)
        else:
            self._teach(key, value, refusal, stated)
        return True

    def _keep_to(self, key: str, value: int, allowance: int = 0) -> None:
        """Lower the limit or the window for this conversation alone."""
        call = self.call
        call.tighten({key: value})
        own = {"window": value, "allowance": allowance} if key == "window" else {"limit": value}
        call.quirks = replace(call.quirks, **own)

    def _teach(self, key: str, value: int, refusal: Refusal, stated: bool) -> None:
        self.lessons[key] = Lesson(value, refusal.kind, stated)
        self.call.tighten({key: value})

    def _accepted_bytes(self) -> list[int]:
        records = self.call.records
        return [records.peak.bytes, *(trace.bytes for trace in records.traces)]

    def _vague(self, sent: History) -> Retry:
        """A 502 or a closed connection: by chance the first time, perhaps for size the second."""
        self._vague_errors += 1
        if self._vague_errors == 1:
            return Retry(sent, "nothing")
        if self.call.settings.strategy == "compact":  # no text is given up on a suspicion
            self.call.settings = replace(self.call.settings, strategy="offload")
        self.call.tighten({"limit": _below(sent.bytes, *self._accepted_bytes())})
        message = "The connection failed twice on the largest request yet; offloading media."
        self.call.emit(Event("recover", "suspected_size", message, bytes_before=sent.bytes))
        return Retry(sent, "fewer bytes")

    def _is_about_bytes(self, refusal: Refusal, sent: History) -> bool:
        tokens, window = self.call.tokens(sent), self.call.settings.window
        few = refusal.figure is None and tokens < 0.8 * (window or 200_000)
        return few and sent.bytes > max(2**20, _BYTES_A_TOKEN * tokens)

    def _body_too_large(self, refusal: Refusal, sent: History) -> bool:
        self.refused_bytes = min(self.refused_bytes, sent.bytes)
        return self._lower("limit", refusal, sent.bytes, *self._accepted_bytes())

    def _context_overflow(self, refusal: Refusal, sent: History) -> bool:
        call = self.call
        if sent.is_partial:
            return False
        tokens, anchored = call.tokens(sent), call.records.anchored_tokens(sent)
        accepted = [call.records.peak.tokens, *(t.tokens or 0 for t in call.records.traces)]
        if call.settings.strategy == "rolling":
            if call.extremes.least_tail:
                return False
            call.go_to_extremes(least_tail=True)
        if refusal.figure is None:
            if not self._lower("window", refusal, tokens, *accepted):
                return False
        else:
            self._teach("window", refusal.figure, refusal, stated=True)
        if tokens <= (call.settings.window or 0):
            # By our count it fitted. Either the reply's allowance takes up the rest, which will
            # last, or the estimate was low, which the next reported count mends.
            room = max(1, tokens * 3 // 4, _below(tokens, *accepted))
            call.tighten({"window": room})
            if anchored or call.settings.strategy == "offload":
                self._keep_to("window", room, call.allowance)
        return True

    def distrust_estimate(self, refused: History) -> None:
        """For an overflow that has made no difference, since the estimate is low.

        A summary goes by the provider's token count, but every other edit goes by the estimate.
        """
        call = self.call
        scale = max(call.quirks.scale, call.tokens(refused) / refused.total_tokens)
        call.quirks = replace(call.quirks, scale=round(1.1 * scale, 2))

    def _too_many_images(self, refusal: Refusal, sent: History) -> bool:
        count = len(sent.images)
        documents = [m for m in sent.media if m.kind == "document" and m.text is None]
        if documents and (cap := refusal.figure or count) >= count:
            self._teach("documents_count_as_images", True, refusal, stated=False)
            if refusal.figure and cap >= count + len(documents):  # so it is their pages that count
                self._teach("max_pdf_pages", cap, refusal, stated=False)
            count = sum(sent.images_in(media, self.call.settings) for media in sent.media)
        return self._lower("max_images", refusal, count, self.call.records.peak.images)

    def _image_too_large(self, refusal: Refusal, sent: History) -> bool:
        suspects = self._suspects(refusal, sent)
        lengths = [base64_length(m.data) for m in suspects if m.data and m.repairable]
        if lengths and self.call.settings.images != "off":
            return self._lower("max_image_bytes", refusal, max(lengths))
        return self._blame([media for media in suspects if not media.data] or suspects)

    def _image_dimensions(self, refusal: Refusal, sent: History) -> bool:
        suspects = sent.images if refusal.many else self._suspects(refusal, sent)
        sizes = [(h.width, h.height) for h in map(sent.header, suspects) if h]
        if not sizes or self.call.settings.images == "off":
            return self._blame(self._suspects(refusal, sent))
        if refusal.unit == "patches":
            patches = max(-(-width // 32) * -(-height // 32) for width, height in sizes)
            return self._lower("max_image_patches", refusal, patches)
        if refusal.many:
            many = max(1, min(_MANY_IMAGES, len(sent.images) - 1))
            self._teach("many_images", many, refusal, stated=False)
        key = "many_images_edge" if refusal.many else "max_image_edge"
        return self._lower(key, refusal, max(map(max, sizes)))

    def _bad_image(self, refusal: Refusal, sent: History) -> bool:
        suspects = self._suspects(refusal, sent)
        broken = [
            media
            for media in suspects
            if media.data is not None
            and repair.mend(media.data, repair.suspect(media.data, sent.header(media))) is None
        ]
        if not broken and suspects and not (refusal.where or self.call.records.last):
            # With no accepted request to go by, the newest first, then the newer half of the rest.
            broken = (
                suspects[-1:] if not self.call.quirks.refused else suspects[len(suspects) // 2 :]
            )
        return self._blame(broken or suspects)

    def _document_too_large(self, refusal: Refusal, sent: History) -> bool:
        documents = [media for media in sent.media if media.kind == "document"]
        if refusal.unit == "documents":
            return self._lower("max_documents", refusal, len(documents))
        pages = sum(map(sent.pages_of, documents))
        if refusal.unit == "pages" and pages > (refusal.figure or 0):
            return self._lower("max_pdf_pages", refusal, pages)
        lengths = [base64_length(media.data) for media in documents if media.data]
        if refusal.unit != "pages" and lengths:
            if max(lengths) <= (refusal.figure or 0) < sum(lengths):
                return self._lower("max_documents_bytes", refusal, sum(lengths))
            return self._lower("max_document_bytes", refusal, max(lengths))
        return self._blame([m for m in documents if not sent.pages_of(m)][-1:])

    def _thinking_mismatch(self, refusal: Refusal, sent: History) -> bool:
        call, history = self.call, self.call.history
        self._teach("bound_thinking", True, refusal, stated=True)
        call.quirks = replace(call.quirks, unsigned=len(history.messages) - history.lead)
        return True

    def _suspects(self, refusal: Refusal, sent: History) -> list[Media]:
        """The images that the error names, or else those since the last accepted request."""
        images = [media for media in sent.images if media.removable]
        indices = {m: tuple(k for k in m.path if isinstance(k, int)) for m in images}
        for depth in range(len(refusal.where), 0, -1):
            if named := [m for m in images if indices[m][:depth] == refusal.where[:depth]]:
                return named
        history, last = self.call.history, self.call.records.last
        new = len(history.messages) - history.lead - last.given if last else inf
        return [m for m in images if m.path[0] >= len(sent.messages) - new] or images

    def _blame(self, culprits: list[Media]) -> bool:
        """Leave these out, here and on this conversation's later calls."""
        call = self.call
        ids = [notes.content_id(media) for media in culprits]
        call.quirks = replace(call.quirks, refused=(*call.quirks.refused, *ids)[-_MOST_REFUSED:])
        return bool(ids)


def _below(refused: int, *accepted: int) -> int:
    """Half of what was refused, or the largest smaller figure accepted if that is more."""
    return max(refused // 2, *(figure for figure in accepted if figure < refused), 0)
