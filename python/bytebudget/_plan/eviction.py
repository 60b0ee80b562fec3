"""Which media and tool results to leave out.

There is no state. The history is replayed call by call, and each call's decision depends only on
what that call held, so any process gets the decisions that the earlier calls made.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf

from bytebudget import _core
from bytebudget._config.settings import Settings
from bytebudget._formats.draft import Path
from bytebudget._formats.image_tokens import image_tokens
from bytebudget._formats.media import Media
from bytebudget._media.header import base64_length
from bytebudget._plan.clearing import Clearing
from bytebudget._plan.gauge import Gauge
from bytebudget._request import notes
from bytebudget._request.edits import SetResult
from bytebudget._request.index import Index

_STAND_IN_BYTES = 256  # the tiny image, and the message around the note
_PART_TOKENS = 12
_SMALLEST_IMAGE = 8_000  # base64 characters; below that a screenshot tells the model nothing
_SMALLEST_ATTACHMENT = 32_000  # below that, the figures on a receipt would be misread


@dataclass
class Eviction:
    """What eviction decided."""

    out: dict[Media, str] = field(default_factory=dict)
    """The media to leave out, each with its placeholder."""
    with_call: set[Media] = field(default_factory=set)
    """Those among them whose tool call goes too."""
    shrunk: dict[Media, int] = field(default_factory=dict)
    """The images to compress, each with the base64 length it may have."""
    cleared: dict[Path, SetResult] = field(default_factory=dict)
    """The tool results that lose their base64, or all of their text."""
    causes: dict[str, int] = field(default_factory=dict)
    """Each limit that made something go, with the end of the last call at which it did."""
    exceeded: list[str] = field(default_factory=list)
    """The count caps that the request is over all the same."""
    newest_harmed: bool = False
    """Whether this call's newest image had to shrink or go."""
    unseen: list[Media] = field(default_factory=list)
    """The user's attachments that went before the model had seen them."""
    in_vain: list[Media] = field(default_factory=list)
    """The user's newest attachments, if nothing can make them fit."""
    stopped_at: int = 0
    """The end of the first call that reached `stop_at`. Nothing is decided from there on."""


def plan_eviction(
    history: Index,
    settings: Settings,
    growth: Mapping[Media, int],
    unwanted: Mapping[Media, str],
    window: int | None,
    moved_on: Path = (),
    was_rejected: bool = False,
    stop_at: int | None = None,
    may_clear: bool = True,
) -> Eviction:
    """Decide for the last call of `history`, by way of every call before it.

    Args:
        growth: The bytes that repair will add to an image, or take from it, at most.
        unwanted: Media that go whatever the size, each with the reason to give.
        window: A cap on the estimated tokens.
        moved_on: The place before which an attachment that cannot fit may go unseen.
        was_rejected: Whether to give up what may go even if the request still does not fit.
        stop_at: A size in bytes at which to stop, before anything is given up for bytes.
        may_clear: Whether tool results may go too.
    """
    replay = _Replay(history, may_clear, settings, growth, unwanted, moved_on)
    result = replay.run(window, was_rejected, stop_at or inf)
    replay.gauges.clear()  # they refer back to it, and a cycle would keep the history in memory
    return result


class _Replay:
    def __init__(
        self,
        history: Index,
        may_clear: bool,
        settings: Settings,
        growth: Mapping[Media, int],
        unwanted: Mapping[Media, str],
        moved_on: Path,
    ) -> None:
        self.history, self.settings = history, settings
        self.growth, self.unwanted, self.moved_on = dict(growth), unwanted, moved_on
        self.candidates = [
            media
            for media in history.media
            if media.removable and not notes.is_ours(media.text)
            if not media.is_instruction or (settings.max_images == 0 and media.kind == "image")
        ]
        self.result = Eviction()
        self.placeholders: dict[Media, str] = {}
        self.left: dict[Media, int] = {}
        """The bytes that stay where each piece of media was."""
        self.gauges: list[Gauge] = []
        self.clearing = Clearing(history, may_clear, settings, self.gauges, self.result.causes)
        self.result.cleared = self.clearing.edits
        self.marker_bytes = sum(history.marker_sizes)
        self.uncounted = 0
        """The bytes that the gauge for them leaves out."""

    def run(self, window: int | None, was_rejected: bool, stop_at: float) -> Eviction:
        history, unwanted = self.history, self.unwanted
        gauges = list(self._gauges(window))
        for media, why in unwanted.items():
            self._placeholder(media, why)
        for gauge in gauges:
            gauge.discount({media: self._freed(gauge, media, False) for media in unwanted})
        self.result.out = {media: self._placeholder(media) for media in unwanted}
        # A cap that the whole history is within never took part in any decision.
        self.gauges += [
            gauge
            for gauge in gauges
            if gauge.totals[-1] > gauge.cap or self._reaches(gauge, len(history.messages), stop_at)
        ]
        if not self.gauges:
            return self.result
        ends = [
            *history.starts[: bisect_right(history.starts, history.answered)],
            len(history.messages),
        ]
        places = [media.path[0] for media in self.candidates]
        arrived = turns = 0
        for call, end in enumerate(ends):
            new = range(arrived, arrived := bisect_left(places, end, arrived))
            earlier, turns = turns, bisect_left(history.user_turns, end, turns)
            self.result.newest_harmed = False
            for gauge in self.gauges:
                if turns > earlier:
                    self._new_turn(gauge, end)
                for number in new:
                    if history.roles[places[number]] == "user":
                        gauge.latest.append(number)
                    else:
                        self._queue(gauge, number, end)
                if stop_at < inf and self._reaches(gauge, end, stop_at):
                    self.result.stopped_at = end
                    return self.result
                if gauge.load(end) > gauge.cap:
                    self._batch(gauge, ends, call)
                if gauge.load(end) > gauge.ceiling:
                    self._last_resort(gauge, ends, call, new, was_rejected and end == ends[-1])
        over = (gauge.name for gauge in self.gauges if gauge.load(ends[-1]) > gauge.cap)
        self.result.exceeded = [name for name in over if name not in ("limit", "window")]
        return self.result

    def _reaches(self, gauge: Gauge, end: int, size: float) -> bool:
        """By its exact size, as a summary's trigger goes. A first call has only its limit."""
        history, load = self.history, gauge.load(end)
        if gauge.name != "limit":
            return False
        if not history.starts or end <= history.starts[0]:
            return load > gauge.ceiling
        markers = 0 if end == len(history.messages) else self.marker_bytes
        return load > gauge.cap or load + self.uncounted - markers >= size

    def _queue(self, gauge: Gauge, number: int, end: int) -> None:
        media = self.candidates[number]
        is_file = media.kind != "image"
        if is_file and gauge.name == "limit" and self._gain(gauge, media) > gauge.ceiling:
            # At once, before a batch takes the others in vain.
            self._leave_out(media, gauge, end, notes.TOO_LARGE)
        else:
            heappush(gauge.queues[is_file], number)

    def _new_turn(self, gauge: Gauge, end: int) -> None:
        task_end = self.history.call_of(self.history.user_turns[0])
        while gauge.latest:
            if self.candidates[number := gauge.latest.popleft()].path[0] < task_end:
                gauge.first.append(number)
            else:
                self._queue(gauge, number, end)

    def _gauges(self, window: int | None) -> Iterable[Gauge]:
        history, settings = self.history, self.settings
        documents = any(media.kind == "document" for media in history.media)

        def images(media: Media) -> int:
            return history.images_in(media, settings)

        counts = (
            ("max_images", settings.max_images, images),
            ("max_documents", settings.max_documents, lambda media: media.kind == "document"),
            ("max_documents_bytes", settings.max_documents_bytes, _document_bytes),
            ("max_pdf_pages", settings.max_pdf_pages, history.pages_of),
        )
        for name, cap, weigh in counts:
            if cap is not None and (documents or weigh is images):
                yield Gauge(name, self._spread(weigh), weigh, cap)
        yield self._bytes()
        if window:
            yield Gauge(
                "window", history.tokens, self._tokens, window, base=history.envelope.tokens
            )

    def _spread(self, weigh: Callable[[Media], int]) -> list[int]:
        weights = [0] * len(self.history.messages)
        for media in self.history.media:
            if not notes.is_ours(media.text):
                weights[media.path[0]] += weigh(media)
        return weights

    def _bytes(self) -> Gauge:
        history, settings = self.history, self.settings
        sizes = history.sizes_with_commas()
        # The system prompt and the cache markers change from call to call. Counted exactly,
        # they would move the decisions of the calls before.
        fixed = history.envelope.bytes + sum(sizes[: history.system_count])
        sizes[: history.system_count] = [0] * history.system_count
        grain = max(1, settings.headroom // 2)
        base = fixed // grain * grain
        self.uncounted = history.bytes - base - sum(sizes)
        for media, change in self.growth.items():
            sizes[media.path[0]] += change
        # With no limit known, nothing says that protected media would be rejected.
        ceiling = settings.limit - max(grain - 1, self.uncounted) if settings.limit else inf
        return Gauge(
            "limit", sizes, self._saving, int(min(settings.budget, ceiling)), ceiling, base
        )

    def _placeholder(self, media: Media, why: str = notes.TO_SAVE_ROOM) -> str:
        if media not in self.placeholders:
            self.placeholders[media] = notes.placeholder(
                media, why, self.settings.placeholder_bytes, self.history.recall_tool
            )
        return self.placeholders[media]

    def _saving(self, media: Media) -> int:
        if media not in self.left:
            part = self.history.format.text_part(self._placeholder(media))
            nested = media.stand_in or not media.repairable or media.kind != "image"
            self.left[media] = self.history.envelope.dialect.measure(part) + (
                _STAND_IN_BYTES if nested else 0
            )
        return media.size + self.growth.get(media, 0) - self.left[media]

    def _tokens(self, media: Media) -> int:
        left = _core.tokens(self._placeholder(media)) + _PART_TOKENS
        if media.stand_in:
            left += image_tokens(self.history.envelope.model, 32, 32)
        return self.history.tokens_of(media) - left

    def _gain(self, gauge: Gauge, media: Media) -> int:
        """What `media` can still free. A stand-in is an image until its call goes."""
        if media not in self.result.out:
            return gauge.gain(media)
        stands_in = media.stand_in and media not in self.result.with_call
        return stands_in and gauge.name == "max_images"

    def _freed(self, gauge: Gauge, media: Media, with_call: bool) -> int:
        stays = media.stand_in and gauge.name == "max_images" and not with_call
        return 0 if stays else self._gain(gauge, media)

    def _leave_out(self, media: Media, cause: Gauge, end: int, why: str = "") -> None:
        with_call = media.stand_in and cause.name == "max_images"
        for gauge in self.gauges:
            gauge.freed += self._freed(gauge, media, with_call)
        note = why and notes.placeholder(media, why, self.settings.placeholder_bytes)
        self.result.out[media] = note or self._placeholder(media)
        self.result.shrunk.pop(media, None)
        if with_call:
            self.result.with_call.add(media)
        self.result.causes[cause.name] = end

    def _batch(self, gauge: Gauge, ends: list[int], call: int) -> None:
        """Leave out the oldest unprotected media, and results if need be, down to the target."""
        end, target = ends[call], self._target(gauge, ends, call)
        protected = ends[max(0, call - self.settings.protected_turns)]
        for queue in gauge.queues:
            while queue and gauge.load(end) > target:
                if (media := self.candidates[queue[0]]).path[0] >= protected:
                    break
                heappop(queue)
                if self._gain(gauge, media) > 0:
                    self._leave_out(media, gauge, end)
        self.clearing.batch(gauge, end, protected, target)

    def _target(self, gauge: Gauge, ends: list[int], call: int) -> float:
        settings = self.settings
        floor = settings.min_fill * gauge.cap
        if settings.target_turns is None:
            return floor
        calls = min(settings.growth_window, call)
        grown = gauge.totals[ends[call]] - gauge.totals[ends[call - calls]]
        return max(floor, gauge.cap - settings.target_turns * grown / max(1, calls))

    def _last_resort(
        self, gauge: Gauge, ends: list[int], call: int, arrivals: range, even_in_vain: bool
    ) -> None:
        """Give up as little of what is protected as makes the request fit."""
        end = ends[call]
        for media in self.candidates[gauge.counted : arrivals.stop]:
            gain = self._gain(gauge, media) if media in self.unwanted else gauge.gain(media)
            gauge.offered += max(0, gain)
        gauge.counted = arrivals.stop

        new = [
            m for m in self.candidates[arrivals.start : arrivals.stop] if self._gain(gauge, m) > 0
        ]
        asks_for_removal = gauge.name == "max_images" and gauge.cap == 0
        kept = [media for media in new if media.from_user and not asks_for_removal]
        room = self._room(gauge, ends, call, new)
        if self._least(gauge, kept) > room:
            kept = [media for media in kept if media.path >= self.moved_on]
        # Gains are counted low, so a near miss is worth a try.
        in_vain = self._least(gauge, kept) > room + gauge.cap // 50 and (
            kept or gauge.name == "max_images"
        )
        if in_vain and not even_in_vain:
            if gauge.name == "limit" and end == len(self.history.messages):
                self.result.in_vain = kept
            return  # nothing that may go would help, so the provider decides
        self._shrink(gauge, kept, room, end, _SMALLEST_ATTACHMENT)
        room -= sum(self._gain(gauge, media) for media in kept)

        rest = dict.fromkeys(new)
        for media in kept:
            del rest[media]
        images = [media for media in rest if media.kind == "image"]
        newest = max(reversed(images), key=lambda media: media.path[0], default=None)
        last = sorted(rest, key=lambda media: media is newest)
        # What cannot fit even alone must not take the others with it.
        too_large = [media for media in last if self._gain(gauge, media) > room]
        for media in self._in_order(gauge, too_large, arrivals.start, last, end):
            if self._gain(gauge, media) > 0:
                self.result.newest_harmed |= media is newest
                if not (
                    media is newest and self._shrink(gauge, [media], room, end, _SMALLEST_IMAGE)
                ):
                    self._leave_out(media, gauge, end, notes.TOO_LARGE * (media in rest))
                    self.result.unseen += [media] * (media.from_user and media in rest)
            if gauge.load(end) <= gauge.ceiling:
                break

    def _room(self, gauge: Gauge, ends: list[int], call: int, new: list[Media]) -> float:
        """What is left for media, once old results have given way to those that matter most."""
        end = ends[call]

        def room() -> float:
            return gauge.ceiling - (gauge.totals[end] - gauge.offered - gauge.cleared)

        def shortfalls() -> Iterator[float]:
            users = [self.candidates[number] for number in (*gauge.first, *gauge.latest)]
            newest = [media for media in new if media.from_user] or new[-1:]
            for wanted in (list({*users, *newest}), newest, []):
                yield self._least(gauge, wanted) - room()

        protected = ends[max(0, call - self.settings.protected_turns)]
        target, newest = self._target(gauge, ends, call), ends[max(0, call - 1)]
        self.clearing.make_room(gauge, end, protected, newest, target, shortfalls())
        return room()

    def _in_order(
        self, gauge: Gauge, first: list[Media], new: int, last: list[Media], end: int
    ) -> Iterator[Media]:
        """What the last resort takes: `first`, the candidates before `new`, and `last`."""
        if gauge.load(end) <= gauge.ceiling:
            return
        yield from first
        for queue in gauge.queues:
            while queue and queue[0] < new:
                yield self.candidates[heappop(queue)]
        while gauge.first:
            yield self.candidates[gauge.first.popleft()]
        # The model is still working on the user's latest turn: a smaller copy beats none.
        if gauge.name == "limit" and 0 < len(gauge.latest) < gauge.cap / _SMALLEST_ATTACHMENT:
            latest = [self.candidates[number] for number in gauge.latest if number < new]
            latest = [media for media in latest if media not in self.result.out]
            excess = gauge.load(end) - gauge.ceiling
            room = sum(self._gain(gauge, media) for media in latest) - excess
            if self._shrink(gauge, latest, room, end, _SMALLEST_ATTACHMENT):
                return
        while gauge.latest and gauge.latest[0] < new:
            yield self.candidates[gauge.latest.popleft()]
        yield from last

    def _can_shrink(self, gauge: Gauge, media: Media) -> bool:
        can = gauge.name == "limit" and self.settings.images != "off" and media.repairable
        return can and media.header is not None

    def _least(self, gauge: Gauge, media: list[Media], smallest: int = _SMALLEST_ATTACHMENT) -> int:
        """What these weigh with each image at its smallest."""
        gains = ((self._gain(gauge, item), self._can_shrink(gauge, item)) for item in media)
        return sum(min(gain, smallest) if shrinks else gain for gain, shrinks in gains)

    def _shrink(
        self, gauge: Gauge, media: list[Media], room: float, end: int, smallest: int
    ) -> bool:
        """Compress the images among `media` so that all fit in `room`, if that can be done."""
        gains = {item: self._gain(gauge, item) for item in media}
        if sum(gains.values()) <= room:
            return True
        if self._least(gauge, media, smallest) > room:
            return False
        images = [item for item in media if self._can_shrink(gauge, item)]
        room -= sum(gains.values()) - sum(map(gains.__getitem__, images))
        share = notes.fair_share(
            [gains[item] for item in images], int(room - gauge.ceiling + gauge.cap)
        )
        share = max(smallest, min(share, self.settings.image_target * 4 // 3))
        for item in images:
            if gains[item] > share and item.data:
                length = share - notes.RESCALED_BYTES
                change = length - base64_length(item.data) + notes.RESCALED_BYTES
                gauge.freed += self.growth.get(item, 0) - change
                self.growth[item], self.result.shrunk[item] = change, length
                self.result.causes[gauge.name] = end
        return True


def _document_bytes(media: Media) -> int:
    return base64_length(media.data) if media.kind == "document" and media.data else 0
