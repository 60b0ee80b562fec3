"""What a store keeps, for how long, and what a backend must do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from bytebudget._records import Kind

VERSION = 1
"""Of everything stored. A SQLite file carries it in its header, Redis in each key."""

HOUR = 3600
DAY = 24 * HOUR


NEVER_DELETED = (Kind.CHECKPOINT, Kind.CALL)
"""A backend that lacks one of these has lost it, so a process's own copy still holds."""


class Retention(NamedTuple):
    """How much of one kind is kept. Past either bound, what would expire first goes."""

    seconds: float
    entries: int
    size: int


SHARED = {
    Kind.CHECKPOINT: Retention(30 * DAY, 100_000, 2**30),
    Kind.CALL: Retention(DAY, 200_000, 2**27),
    Kind.LIMIT: Retention(7 * DAY, 10_000, 2**24),
}
LOCAL = {
    Kind.CHECKPOINT: SHARED[Kind.CHECKPOINT]._replace(entries=10_000, size=2**26),
    Kind.CALL: SHARED[Kind.CALL]._replace(entries=20_000, size=2**24),
    Kind.LIMIT: SHARED[Kind.LIMIT],
}
RECENT_ROWS = 10_000
TOTALS_SECONDS = 32 * DAY


class Changes(NamedTuple):
    """Writes that go together. A key is in at most one of the first three."""

    put: Mapping[bytes, bytes]
    added: Mapping[bytes, bytes]
    """Written only where the key is free."""
    deleted: Sequence[bytes]
    renewed: Sequence[bytes]
    """Keys whose lifetime starts again, unless it is over."""


class Period(NamedTuple):
    """An hour or a day, in seconds since the epoch."""

    start: int
    length: int


class Batch(NamedTuple):
    """Rows for the ledger, oldest first, and what they add to each period's totals."""

    id: bytes
    rows: Sequence[bytes]
    totals: Mapping[Period, Mapping[str, int]]


class Backend(Protocol):
    """Plain storage, safe across threads. Any method may raise; none may wait without end."""

    name: str
    """For messages: never holds a password."""

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]: ...

    def expiry(self, key: bytes) -> float:
        """When `key` expires, in seconds since the epoch. It is past if there is no such key."""

    def add(self, key: bytes, value: bytes) -> bytes: ...

    def write(self, changes: Changes) -> None: ...

    def scan(self, kind: bytes) -> dict[bytes, bytes]: ...

    def append(self, batch: Batch) -> None:
        """After an error the same batch comes again, and must count once."""

    def recent(self, count: int) -> list[bytes]:
        """The last `count` rows, newest first."""

    def totals(self, periods: Sequence[Period]) -> list[Mapping[str, int]]: ...

    def before_fork(self) -> None:
        """Reach a state that a child can inherit, and hold it."""

    def after_fork(self, child: bool) -> None: ...
