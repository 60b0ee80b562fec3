"""A cache for slow work: bounded in bytes, and safe to share between threads."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from bytebudget.forking import at_fork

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
        self._capacity = capacity
        self._weigh = weigh
        self._usable = usable
        self._storable = storable
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._weight = 0
        self._new_locks()
        at_fork(after_in_child=self._new_locks)

    def _new_locks(self) -> None:
        self._lock = Lock()
        self._jobs: WeakValueDictionary[Hashable, Lock] = WeakValueDictionary()

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return self._ready(key)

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
        weight = _OVERHEAD + self._weigh(value)
        with self._lock:
            self._drop(key)
            if self._storable(value) and weight <= self._capacity:
                self._values[key] = value
                self._weight += weight
            while self._weight > self._capacity:
                self._drop(next(iter(self._values)))
        return value

    def _ready(self, key: Hashable) -> bool:
        if key not in self._values:
            return False
        self._values.move_to_end(key)
        return self._usable(self._values[key])

    def _drop(self, key: Hashable) -> None:
        if key in self._values:
            self._weight -= _OVERHEAD + self._weigh(self._values.pop(key))
