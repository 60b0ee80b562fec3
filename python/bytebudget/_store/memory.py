"""The default backend. It is also each process's local copy of another one."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import islice
from time import time

from cachetools import FIFOCache

from bytebudget._store.backend import (
    LOCAL,
    RECENT_ROWS,
    TOTALS_SECONDS,
    Batch,
    Changes,
    Period,
    Retention,
)


class _Shelf(FIFOCache[bytes, tuple[bytes, float]]):
    """The values of one kind with their expiries, in the order in which they were written."""

    def __init__(self, retention: Retention) -> None:
        self.seconds, self.entries, size = retention
        # The newest stays whatever its size: losing it would only have it made again.
        super().__init__(size, lambda entry: min(size, len(entry[0])))


class Memory:
    name = "memory"

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shelves = {kind[0]: _Shelf(retention) for kind, retention in LOCAL.items()}
        self._rows: deque[bytes] = deque(maxlen=RECENT_ROWS)
        self._totals: defaultdict[Period, Counter[str]] = defaultdict(Counter)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found, shelves, now = {}, self._shelves, time()
        with self._lock:
            for key in keys:
                if key in (shelf := shelves[key[0]]) and (entry := shelf[key])[1] > now:
                    found[key] = entry[0]
        return found

    def expiry(self, key: bytes) -> float:
        with self._lock:
            return self._shelves[key[0]].get(key, (b"", 0))[1]

    def renew(self, key: bytes) -> None:
        with self._lock:
            for value in self.get([key]).values():
                self.put(key, value)

    def put(self, key: bytes, value: bytes, expires: float | None = None) -> None:
        shelf = self._shelves[key[0]]
        with self._lock:
            shelf[key] = value, time() + shelf.seconds if expires is None else expires
            if len(shelf) > shelf.entries:
                shelf.popitem()

    def delete(self, key: bytes) -> None:
        with self._lock:
            self._shelves[key[0]].pop(key, None)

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
        with self._lock:
            return self.get(list(self._shelves[kind[0]]))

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
