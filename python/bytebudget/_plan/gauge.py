"""What the replay keeps track of for each cap."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from operator import sub

from bytebudget._formats.media import Media
from bytebudget._request.weight import Weight


class Gauge:
    """One thing that is capped, as it stood at each call."""

    def __init__(
        self,
        name: str,
        per_message: Iterable[int],
        gain: Callable[[Media], int],
        cap: int,
        ceiling: float | None = None,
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
        self.freed = 0.0
        self.cleared = 0.0
        """The part of that which was tool results."""
        self.offered = self.counted = 0
        """What the first `counted` candidates could free in all."""
        self.queues: tuple[list[int], list[int]] = ([], [])
        """The images and the other media that a batch may take, as heaps of candidates."""
        self.first, self.latest = deque[int](), deque[int]()
        """What came with the user's first and latest turns, which no batch takes."""

    def discount(self, gains: Mapping[Media, int]) -> None:
        """Take off what never went out, from the call at which it came."""
        if gains:
            less = [0] * len(self.totals)
            for media, gain in gains.items():
                less[media.path[0] + 1] += gain
            self.totals = list(map(sub, self.totals, accumulate(less)))

    def load(self, end: int) -> float:
        return self.totals[end] - self.freed

    def of(self, weight: Weight) -> float:
        return {"limit": weight.bytes, "window": weight.tokens}.get(self.name, 0)
