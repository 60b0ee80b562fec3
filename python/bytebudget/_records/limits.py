"""Limits that rejections have shown, and when they hold for a whole endpoint.

One rejection binds only its own conversation. A wrong limit costs other people their content,
while finding a limit out again costs one upload.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from bytebudget._config.settings import Settings

HOUR = 3600
LIFETIME = 7 * 24 * HOUR
"""For how long the console lists a rejection."""
WITNESSES = 3
"""How many conversations must meet a limit within an hour for it to bind all the others."""

_MAX_KEPT = 32
_BUCKET = 600

Figures = Mapping[str, int]
"""By the name of the setting that caps each."""


class LearnedLimit(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one rejection showed."""

    value: int | bool
    kind: str = msgspec.field(name="refusal")
    stated: bool
    """Whether the error gave the figure. If not, it is a guess below the rejected one."""
    time: float
    setting: str = ""
    rejected: int = 0
    """The figure of the request that was rejected."""
    conversation: bytes = b""
    """Empty if version 0.1 stored it."""
    doubted: bool = False
    """Whether it may be about something else than the endpoint's limit."""
    marks: tuple[bytes, ...] = ()
    """Short hashes by which to know the same conversation after its messages were edited."""


class EndpointLimits(msgspec.Struct, frozen=True, omit_defaults=True):
    """As stored."""

    host: str
    model: str
    rejections: tuple[LearnedLimit, ...] = ()
    lessons: dict[str, LearnedLimit] = {}
    """Version 0.1 stored these instead, by setting."""
    forgotten: dict[str, float] = {}
    """When someone last had each setting forgotten, which conversations that met it obey too."""

    def current(self, now: float) -> list[LearnedLimit]:
        """Without what has expired, or is about a setting that only a later release has."""
        old = (msgspec.structs.replace(limit, setting=key) for key, limit in self.lessons.items())
        return [
            limit
            for limit in (*old, *self.rejections)
            if limit.time + LIFETIME > now and limit.setting in Settings.__struct_fields__
        ]


class HighWaterMarks(msgspec.Struct, frozen=True):
    """The most that an endpoint has accepted, in each ten minutes of the last hour."""

    buckets: dict[int, dict[str, int]] = {}

    def highest(self, now: float) -> dict[str, int]:
        high_water: dict[str, int] = {}
        for figures in self._recent(now).values():
            high_water = _higher(high_water, figures)
        return high_water

    def raised(self, figures: Figures, now: float) -> "HighWaterMarks | None":
        """With an accepted request counted in. None if that changes nothing."""
        had = self.buckets.get(bucket := int(now // _BUCKET), {})
        higher = _higher(had, figures)
        return None if higher == had else HighWaterMarks(self._recent(now) | {bucket: higher})

    def _recent(self, now: float) -> dict[int, dict[str, int]]:
        return {
            at: high_water
            for at, high_water in self.buckets.items()
            if at >= (now - HOUR) // _BUCKET
        }


def _higher(first: Figures, second: Figures) -> dict[str, int]:
    return {**first, **{key: value for key, value in second.items() if value > first.get(key, 0)}}


def binding(
    limits: Iterable[LearnedLimit], high_water: Figures, now: float
) -> dict[str, LearnedLimit]:
    """The limits that hold for every conversation. The time of each is when it began to."""
    by_setting = defaultdict[str, list[LearnedLimit]](list)
    for limit in limits:
        if _is_witness(limit, high_water):
            by_setting[limit.setting].append(limit)
    bound = {}
    for setting, found in by_setting.items():
        newest = max((limit.time for limit in found if limit.conversation), default=0)
        recent = (each for each in found if each.time > newest - HOUR or not each.conversation)
        lowest = {each.conversation: each for each in sorted(recent, key=lambda e: -e.value)}
        if newest > now - HOUR and len(lowest) >= WITNESSES:
            # The lowest that enough of them agree on, so that no stray one sets it.
            limit = sorted(lowest.values(), key=lambda each: each.value)[WITNESSES - 1]
            value = max(limit.value, high_water.get(setting, 0))
            bound[setting] = msgspec.structs.replace(limit, value=value, time=newest)
    return bound


def with_rejections(
    record: EndpointLimits, new: Iterable[LearnedLimit], high_water: Figures, now: float
) -> EndpointLimits:
    """With more rejections. Those that `high_water` contradicts stay so when it has lapsed."""
    latest = {(limit.conversation, limit.setting): limit for limit in (*record.rejections, *new)}
    kept = [
        msgspec.structs.replace(limit, doubted=not _is_witness(limit, high_water))
        for limit in sorted(latest.values(), key=lambda limit: limit.time)[-_MAX_KEPT:]
        if limit.time + LIFETIME > now
    ]
    return msgspec.structs.replace(record, rejections=tuple(kept))


def _is_witness(limit: LearnedLimit, high_water: Figures) -> bool:
    rejected = limit.rejected or limit.value + 1
    return not limit.doubted and rejected > high_water.get(limit.setting, 0)


def guess(rejected: int, accepted: Iterable[int]) -> int:
    """Leans high: a later rejection corrects a guess that is too high, and nothing the reverse."""
    return max(rejected * 4 // 5, *(figure for figure in accepted if figure < rejected), 0)


def tightened(settings: Settings, values: Figures) -> Settings:
    """`settings` with each of `values` that it has, and that is stricter."""
    stricter = {
        key: value
        for key, value in values.items()
        if key in Settings.__struct_fields__
        and (value is True or (own := getattr(settings, key)) is None or value < own)
    }
    return msgspec.structs.replace(settings, **stricter) if stricter else settings
