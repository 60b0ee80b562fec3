"""Which media to leave out.

There is no state. The history is replayed call by call, and each call's decision depends only on
what that call held, so any process gets the decisions that the earlier calls made.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import sub

from bytebudget import _core
from bytebudget.forking import cached_property
from bytebudget.formats.media import Media
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.images.header import base64_length
from bytebudget.limits.settings import Settings
from bytebudget.limits.vision import image_tokens

_STAND_IN_BYTES = 256  # the tiny image, and the message around the note
_PART_TOKENS = 12
_SMALLEST_IMAGE = 8_000  # base64 characters; below that a screenshot tells the model nothing


@dataclass
class Plan:
    """What offload decided."""

    out: dict[Media, str] = field(default_factory=dict)
    """The media to leave out, each with its placeholder."""
    with_call: set[Media] = field(default_factory=set)
    """Those among them whose tool call goes too."""
    shrunk: dict[Media, int] = field(default_factory=dict)
    """The images to compress, each with the base64 length it may have."""
    causes: dict[str, int] = field(default_factory=dict)
    """Each limit that made media go, with the end of the last call at which it did."""
    exceeded: list[str] = field(default_factory=list)
    """The count caps that the request is over all the same."""
    newest_harmed: bool = False
    """Whether this call's newest image had to shrink or go."""


class _Gauge:
    """One thing that is capped, as it stood at each call."""

    def __init__(
        self,
        name: str,
        per_message: Iterable[int],
        gain: Callable[[Media], int],
        cap: int,
        ceiling: int | None = None,
        base: int = 0,
    ) -> None:
        self.name = name
        self.totals = list(accumulate(per_message, initial=base))
        self.gain = gain
        """What leaving out one piece of media frees."""
        self.cap = cap
        """Past this, a batch goes."""
        self.ceiling = cap if ceiling is None else ceiling
        """Past this, protected media go too."""
        self.freed = 0
        self.queues: tuple[deque[Media], deque[Media]] = (deque(), deque())
        """The images and the other media that a batch may take, oldest first."""

    def discount(self, gains: Mapping[Media, int]) -> None:
        """Take off what never went out, from the call at which it came."""
        if gains:
            less = [0] * len(self.totals)
            for media, gain in gains.items():
                less[media.path[0] + 1] += gain
            self.totals = list(map(sub, self.totals, accumulate(less)))

    def load(self, end: int) -> int:
        return self.totals[end] - self.freed


def plan_offload(
    history: History,
    settings: Settings,
    growth: Mapping[Media, int],
    unwanted: Mapping[Media, str],
    window: int | None,
) -> Plan:
    """Decide for the last call of `history`, by way of every call before it.

    Args:
        growth: The bytes that repair will add to an image, or take from it, at most.
        unwanted: Media that go whatever the size, each with the reason to give.
        window: A cap on the estimated tokens.
    """
    replay = _Replay(history, settings, growth)
    plan = replay.run(unwanted, window)
    replay.gauges.clear()  # they refer back to it, and a cycle would keep the history in memory
    return plan


class _Replay:
    def __init__(self, history: History, settings: Settings, growth: Mapping[Media, int]) -> None:
        self.history = history
        self.settings = settings
        self.growth = dict(growth)
        self.plan = Plan()
        self.placeholders: dict[Media, str] = {}
        self.left: dict[Media, int] = {}
        """The bytes that stay where each piece of media was."""
        self.gauges: list[_Gauge] = []

    def run(self, unwanted: Mapping[Media, str], window: int | None) -> Plan:
        history = self.history
        gauges = list(self._gauges(window))
        for media, why in unwanted.items():
            self._placeholder(media, why)
        for gauge in gauges:
            gauge.discount({media: self._freed(gauge, media, False) for media in unwanted})
        self.plan.out = {media: self._placeholder(media) for media in unwanted}
        # A cap that the whole history is within never took part in any decision.
        self.gauges = [gauge for gauge in gauges if gauge.totals[-1] > gauge.cap]
        if not self.gauges:
            return self.plan
        ends = history.ends
        for gauge in self.gauges:
            for media in self.candidates:
                if media.path[0] not in self.task:
                    gauge.queues[media.kind != "image"].append(media)
        for call, end in enumerate(ends):
            self.plan.newest_harmed = False
            for gauge in self.gauges:
                if gauge.load(end) > gauge.cap:
                    self._batch(gauge, ends, call)
                if gauge.load(end) > gauge.ceiling:
                    self._last_resort(gauge, ends, call)
        over = (gauge.name for gauge in self.gauges if gauge.load(ends[-1]) > gauge.cap)
        self.plan.exceeded = [name for name in over if name not in ("limit", "window")]
        return self.plan

    @cached_property
    def candidates(self) -> list[Media]:
        return [m for m in self.history.media if m.removable and not notes.is_ours(m.text)]

    @cached_property
    def task(self) -> range:
        """The first user turn."""
        first = self.history.questions[:1]
        return range(first[0], self.history.call_of(first[0])) if first else range(0)

    def _gauges(self, window: int | None) -> Iterable[_Gauge]:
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
                yield _Gauge(name, self._spread(weigh), weigh, cap)
        yield self._bytes()
        if window:
            yield _Gauge("window", history.tokens, self._tokens, window, base=history.frame.tokens)

    def _spread(self, weigh: Callable[[Media], int]) -> list[int]:
        weights = [0] * len(self.history.messages)
        for media in self.history.media:
            if not notes.is_ours(media.text):
                weights[media.path[0]] += weigh(media)
        return weights

    def _bytes(self) -> _Gauge:
        history, settings = self.history, self.settings
        sizes = [size + history.comma for size in history.sizes]
        # The system prompt and the cache markers change from call to call. Counted exactly,
        # they would move the decisions of the calls before.
        fixed = history.frame.bytes + sum(sizes[: history.lead])
        sizes[: history.lead] = [0] * history.lead
        grain = max(1, settings.headroom // 2)
        base = fixed // grain * grain
        uncounted = history.bytes - base - sum(sizes)
        for media, change in self.growth.items():
            sizes[media.path[0]] += change
        ceiling = settings.limit - max(grain - 1, uncounted) if settings.limit else None
        cap = settings.budget if ceiling is None else min(settings.budget, ceiling)
        return _Gauge("limit", sizes, self._saving, cap, ceiling, base)

    def _placeholder(self, media: Media, why: str = notes.TO_SAVE_ROOM) -> str:
        if media not in self.placeholders:
            header, most = self.history.header(media), self.settings.placeholder_bytes
            self.placeholders[media] = notes.placeholder(media, header, why, most)
        return self.placeholders[media]

    def _saving(self, media: Media) -> int:
        if media not in self.left:
            part = self.history.format.text_part(self._placeholder(media))
            nested = media.stand_in or not media.repairable or media.kind != "image"
            self.left[media] = self.history.measure(part) + (_STAND_IN_BYTES if nested else 0)
        return media.size + self.growth.get(media, 0) - self.left[media]

    def _tokens(self, media: Media) -> int:
        left = _core.tokens(self._placeholder(media)) + _PART_TOKENS
        if media.stand_in:
            left += image_tokens(self.history.frame.model, 32, 32)
        return self.history.tokens_of(media) - left

    def _gain(self, gauge: _Gauge, media: Media) -> int:
        """What `media` can still free. A stand-in is an image until its call goes."""
        if media not in self.plan.out:
            return gauge.gain(media)
        stands_in = media.stand_in and media not in self.plan.with_call
        return stands_in and gauge.name == "max_images"

    def _freed(self, gauge: _Gauge, media: Media, with_call: bool) -> int:
        stays = media.stand_in and gauge.name == "max_images" and not with_call
        return 0 if stays else self._gain(gauge, media)

    def _leave_out(self, media: Media, cause: _Gauge, end: int) -> None:
        with_call = media.stand_in and cause.name == "max_images"
        for gauge in self.gauges:
            gauge.freed += self._freed(gauge, media, with_call)
        self.plan.out[media] = self._placeholder(media)
        self.plan.shrunk.pop(media, None)
        if with_call:
            self.plan.with_call.add(media)
        self.plan.causes[cause.name] = end

    def _batch(self, gauge: _Gauge, ends: list[int], call: int) -> None:
        """Leave out the oldest unprotected media, down to the target."""
        end, target = ends[call], self._target(gauge, ends, call)
        protected = ends[max(0, call - self.settings.protected_turns)]
        for queue in gauge.queues:
            while queue and queue[0].path[0] < protected and gauge.load(end) > target:
                media = queue.popleft()
                if self._gain(gauge, media) > 0:
                    self._leave_out(media, gauge, end)

    def _target(self, gauge: _Gauge, ends: list[int], call: int) -> float:
        settings = self.settings
        floor = settings.min_fill * gauge.cap
        if settings.target_turns is None:
            return floor
        calls = min(settings.growth_window, call)
        grown = gauge.totals[ends[call]] - gauge.totals[ends[call - calls]]
        return max(floor, gauge.cap - settings.target_turns * grown / max(1, calls))

    def _last_resort(self, gauge: _Gauge, ends: list[int], call: int) -> None:
        """Give up as little of the protected media as makes the request fit."""
        end, newest_step = ends[call], ends[max(0, call - 1)]
        recent = dict.fromkeys(media for queue in gauge.queues for media in _before(queue, end))
        task = [m for m in _before(self.candidates, min(end, self.task.stop)) if m not in recent]
        order = [m for m in recent if m.path[0] < newest_step] + task
        order += [m for m in recent if m.path[0] >= newest_step]
        gains = {media: gain for media in order if (gain := self._gain(gauge, media)) > 0}
        images = [media for media in gains if media.kind == "image"]
        newest = max(reversed(images), key=lambda media: media.path[0], default=None)
        if newest:
            gains[newest] = gains.pop(newest)

        # What cannot fit even alone must not take the others with it.
        room = gauge.ceiling - (gauge.load(end) - sum(gains.values()))
        if room < 0 and gauge.name == "max_images":
            return  # the provider refuses it whatever goes
        for media in sorted(gains, key=lambda media: gains[media] <= room):
            if gauge.load(end) <= gauge.ceiling:
                break
            self.plan.newest_harmed |= media is newest
            if not (media is newest and self._shrink(gauge, media, room, end)):
                self._leave_out(media, gauge, end)
        for queue in gauge.queues:
            while queue and queue[0].path[0] < end and self._gain(gauge, queue[0]) <= 0:
                queue.popleft()

    def _shrink(self, gauge: _Gauge, media: Media, room: int, end: int) -> bool:
        settings = self.settings
        can = settings.images != "off" and media.repairable and self.history.header(media)
        room -= gauge.ceiling - gauge.cap + notes.RESCALED_BYTES
        length = min(room, settings.image_target * 4 // 3)
        if gauge.name != "limit" or not can or not media.data or length < _SMALLEST_IMAGE:
            return False
        change = length - base64_length(media.data) + notes.RESCALED_BYTES
        gauge.freed += self.growth.get(media, 0) - change
        self.growth[media] = change
        self.plan.shrunk[media] = length
        self.plan.causes[gauge.name] = end
        return True


def _document_bytes(media: Media) -> int:
    return base64_length(media.data) if media.kind == "document" and media.data else 0


def _before(media: Iterable[Media], end: int) -> list[Media]:
    found = []
    for item in media:
        if item.path[0] >= end:
            break
        found.append(item)
    return found
