"""The arithmetic of the ledger: rows add up by hour and by day.

A report then reads some fifty periods, however many rows there were.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from bytebudget._store.backend import DAY, HOUR, Batch, Period

DROPPED = "dropped"
"""The total of entries that never became rows."""


class Row(NamedTuple):
    time: float
    counts: Mapping[str, int]
    """What it adds to the totals, by name."""
    data: bytes | None
    """Its line in the list of recent rows."""


class Entry(Protocol):
    def row(self) -> Row:
        """Called once, away from the caller's path: it may be slow."""


def batch_of(rows: Iterable[Row]) -> Batch:
    lines = []
    totals: defaultdict[Period, Counter[str]] = defaultdict(Counter)
    for time, counts, data in rows:
        if data is not None:
            lines.append(data)
        for length in (HOUR, DAY):
            totals[Period(int(time // length) * length, length)].update(counts)
    return Batch(os.urandom(8), lines, totals)


def periods_between(start: float, end: float) -> list[Period]:
    """From the first full hour after `start` to the end of the day of `end`."""
    hour = int(-(-start // HOUR)) * HOUR
    midnight = -(-hour // DAY) * DAY
    return [
        *(Period(at, HOUR) for at in range(hour, midnight, HOUR)),
        *(Period(at, DAY) for at in range(midnight, int(end) + 1, DAY)),
    ]
