"""The default backend. It is also each process's local copy of another one."""

import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import islice
from time import time

from bytebudget.store.backend import (
    LOCAL,
    RECENT_ROWS,
    TOTALS_SECONDS,
    Batch,
    Changes,
    Period,
    Retention,
)


class _Shelf:
    """The keys of one kind, in the order in which they were written or renewed."""

    __slots__ = ("entries", "expiry", "seconds", "space")

    def __init__(self, retention: Retention) -> None:
        self.seconds, self.entries, self.space = retention
        self.expiry: OrderedDict[bytes, float] = OrderedDict()


class Memory:
    name = "memory"

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # One dict for all kinds, so that a miss is one lookup and takes no lock.
        self._values: dict[bytes, bytes] = {}
        self._shelves = {kind[0]: _Shelf(retention) for kind, retention in LOCAL.items()}
        self._rows: deque[bytes] = deque(maxlen=RECENT_ROWS)
        self._totals: defaultdict[Period, Counter[str]] = defaultdict(Counter)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        values = self._values
        found: dict[bytes, bytes] = {}
        if hits := values.keys() & keys:
            now = time()
            with self._lock:
                for key in hits:
                    if self._shelves[key[0]].expiry.get(key, 0) > now:
                        found[key] = values[key]
        return found

    def expiry(self, key: bytes) -> float:
        return self._shelves[key[0]].expiry.get(key, 0)

    def renew(self, key: bytes) -> None:
        shelf, now = self._shelves[key[0]], time()
        with self._lock:
            if shelf.expiry.get(key, 0) > now:
                shelf.expiry[key] = now + shelf.seconds
                shelf.expiry.move_to_end(key)

    def put(self, key: bytes, value: bytes, expires: float | None = None) -> None:
        shelf = self._shelves[key[0]]
        with self._lock:
            if key in self._values:
                self.delete(key)
            self._values[key] = value
            shelf.expiry[key] = time() + shelf.seconds if expires is None else expires
            shelf.space -= len(value)
            # The newest stays whatever its size: losing it would only have it made again.
            while len(shelf.expiry) > (1 if shelf.space < 0 else shelf.entries):
                shelf.space += len(self._values.pop(shelf.expiry.popitem(False)[0]))

    def delete(self, key: bytes) -> None:
        shelf = self._shelves[key[0]]
        with self._lock:
            if shelf.expiry.pop(key, None) is not None:
                shelf.space += len(self._values.pop(key))

    def add(self, key: bytes, value: bytes) -> bytes:
        with self._lock:
            if found := self.get([key]):
                return found[key]
            self.put(key, value)
            return value

    def write(self, changes: Changes) -> None:
        for key, value in changes.put.items():
            self.put(key, value)
        for key, value in changes.added.items():
            self.add(key, value)
        for key in changes.deleted:
            self.delete(key)
        for key in changes.renewed:
            self.renew(key)

    def scan(self, kind: bytes) -> dict[bytes, bytes]:
        now = time()
        with self._lock:
            expiry = self._shelves[kind[0]].expiry
            return {key: self._values[key] for key, end in expiry.items() if end > now}

    def append(self, batch: Batch) -> None:
        with self._lock:
            self._rows.extend(batch.rows)
            for period, counts in batch.totals.items():
                self._totals[period].update(counts)
            oldest = time() - TOTALS_SECONDS
            for period in [period for period in self._totals if period.start < oldest]:
                del self._totals[period]

    def recent(self, count: int) -> list[bytes]:
        with self._lock:
            return list(islice(reversed(self._rows), count))

    def totals(self, periods: Sequence[Period]) -> list[Mapping[str, int]]:
        with self._lock:
            return [dict(self._totals.get(period, {})) for period in periods]

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, child: bool) -> None:
        self._lock.release()
