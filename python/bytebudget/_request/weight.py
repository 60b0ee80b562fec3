"""Bytes and tokens together, since most decisions have to hold for both."""

from dataclasses import dataclass
from math import inf

GRAIN = 0.02
"""The share of a cap to which a fixed part is rounded up."""


@dataclass(frozen=True, slots=True)
class Weight:
    bytes: float
    tokens: float

    @classmethod
    def cap(cls, limit: int | None, window: int | None) -> "Weight":
        return cls(limit or inf, window or inf)

    def __add__(self, other: "Weight") -> "Weight":
        return Weight(self.bytes + other.bytes, self.tokens + other.tokens)

    def __sub__(self, other: "Weight") -> "Weight":
        return Weight(self.bytes - other.bytes, self.tokens - other.tokens)

    def __mul__(self, factor: float) -> "Weight":
        return Weight(self.bytes * factor, self.tokens * factor)

    def at_most(self, other: "Weight") -> "Weight":
        return Weight(min(self.bytes, other.bytes), min(self.tokens, other.tokens))

    def at_least(self, other: "Weight") -> "Weight":
        return Weight(max(self.bytes, other.bytes), max(self.tokens, other.tokens))

    def share_of(self, room: "Weight") -> float:
        """How much of `room` this takes, by the fuller measure. Over 1, it does not fit."""
        if room.bytes <= 0 or room.tokens <= 0:
            return inf
        return max(self.bytes / room.bytes, self.tokens / room.tokens)

    def left_by(self, fixed: "Weight") -> "Weight":
        """The room under this cap, in whole grains, so that a varying prompt gives one figure."""

        def up(value: float, step: float) -> float:
            return value if step == inf else -(-value // step) * step

        grain = self * GRAIN
        return self - Weight(up(fixed.bytes, grain.bytes), up(fixed.tokens, grain.tokens))


NOTHING = Weight(0, 0)
