"""A history comes again on every call, so what is worked out from a long text is kept."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class Known(dict[Hashable, T]):
    """By digest, so that it keeps no text alive. It needs no lock, and empties itself when full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
