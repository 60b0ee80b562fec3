"""Bytes and tokens together, since most decisions have to hold for both."""

from dataclasses import dataclass
from math import inf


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

    def share_of(self, room: "Weight") -> float:
        """How much of `room` this takes, by the fuller measure. Over 1, it does not fit."""
        if room.bytes <= 0 or room.tokens <= 0:
            return inf
        return max(self.bytes / room.bytes, self.tokens / room.tokens)

    def rounded_up(self, grain: "Weight") -> "Weight":
        """To whole grains, so that a prompt of varying length gives one figure."""

        def up(value: float, step: float) -> float:
            return value if step == inf else -(-value // step) * step

        return Weight(up(self.bytes, grain.bytes), up(self.tokens, grain.tokens))


NOTHING = Weight(0, 0)
