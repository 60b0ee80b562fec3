"""A cache for slow work: bounded in bytes, and safe to share between threads."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from threading import Lock
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from bytebudget._forking import at_fork

T = TypeVar("T")

_OVERHEAD = 512
"""What an entry and its key weigh, roughly, so that empty answers are bounded too."""


class Memo(Generic[T]):
    """Keeps the most recently used values. Threads that want the same key share one job."""

    def __init__(
        self,
        capacity: int,
        weigh: Callable[[T], int] = lambda _: 0,
        usable: Callable[[T], bool] = lambda _: True,
        storable: Callable[[T], bool] = lambda _: True,
    ) -> None:
        self._values = LRUCache[Hashable, T](capacity, lambda value: _OVERHEAD + weigh(value))
        self._usable, self._storable = usable, storable
        self._new_locks()
        at_fork(after_in_child=self._new_locks)

    def _new_locks(self) -> None:
        self._lock = Lock()
        self._jobs: WeakValueDictionary[Hashable, Lock] = WeakValueDictionary()

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return self._ready(key)

    def peek(self, keys: Iterable[Hashable]) -> dict[int, T]:
        """The values that are at hand, each by the number of its key."""
        values, found = self._values, dict[int, T]()
        with self._lock:
            for number, key in enumerate(keys):
                try:
                    if self._usable(value := values[key]):
                        found[number] = value
                except KeyError:
                    continue
        return found

    def keep(self, values: Mapping[Hashable, T]) -> None:
        with self._lock:
            self._values.update(values)

    def get(self, key: Hashable, make: Callable[[T | None], T]) -> T:
        """The value for `key`. `make` is given the one that is no longer usable, if any."""
        with self._lock:
            if self._ready(key):
                return self._values[key]
            job = self._jobs.setdefault(key, Lock())
            first = not job.locked()
        with job:
            if first:
                return self._make(key, make)
        # If that job left nothing usable, those who waited for it do not queue again.
        return self._make(key, make)

    def _make(self, key: Hashable, make: Callable[[T | None], T]) -> T:
        with self._lock:
            if self._ready(key):
                return self._values[key]
            old = self._values.get(key)
        value = make(old)
        with self._lock, suppress(ValueError):  # raised for one that is larger than the cache
            self._values.pop(key, None)
            if self._storable(value):
                self._values[key] = value
        return value

    def _ready(self, key: Hashable) -> bool:
        return key in self._values and self._usable(self._values[key])
