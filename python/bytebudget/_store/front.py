"""What all stores share: writing behind, outliving an outage, fork and exit.

- Every write lands in the local copy first. The backlog holds only keys.
- A backend that answers is the truth, except for the keys in the backlog and for the checkpoints
  and call records that it has lost.
- Only writing and `renew` start a checkpoint's lifetime. A copy expires with its original.
- After a failure only the writer thread tries the backend, so no call waits on it twice.
- Locks are taken in this order: ledger, writing, state, then the backend's own.
"""

import atexit
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep, time
from typing import Literal, TypeVar

from bytebudget._records import Kind
from bytebudget._store.backend import NEVER_DELETED, Backend, Batch, Changes
from bytebudget._store.ledger import DROPPED, Entry, Row, batch_of, periods_between
from bytebudget._store.memory import Memory
from bytebudget.errors import StoreError
from bytebudget.events import log

T = TypeVar("T")
_Change = Literal["put", "add", "delete"]

_BACKLOG = 20_000
"""Call records that may wait to be written. The other kinds have as much room again."""
_QUEUED_ENTRIES = 10_000
_ENTRIES_A_BATCH = 100
_PAUSE = 0.002
"""Seconds between batches, in which the next one gathers."""
_RETRY = (0.5, 15.0)
"""Seconds between tries of a backend that is down: at first, and at most."""
_CALM = 60.0
"""Failures closer together than this many seconds are one outage, with one warning."""
_EXIT_WAIT = 3.0


class Store:
    """Keys and a ledger, on any backend. Get one from `open_store`.

    A key is bytes that start with a `Kind`. Only `scan`, `recent` and `totals` raise when the
    backend fails; the other methods go on with a local copy.
    """

    def __init__(self, backend: Backend | None = None) -> None:
        self.blocking = backend is not None
        """Whether `get` and `add` do I/O."""
        self.nothing_below = 0 if backend else inf
        """No record here concerns a request of fewer bytes. A shared store may hold any."""
        self.degraded = False
        """Whether the backend is being skipped since it failed."""
        self._local = Memory()
        self._backend = backend or self._local
        self._entries: deque[Entry] = deque(maxlen=_QUEUED_ENTRIES)
        self._ledger_lock = threading.RLock()
        self._writing_lock = threading.RLock()
        self._state_lock = threading.RLock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._backlog: dict[bytes, _Change] = {}
        self._in_flight: dict[bytes, _Change] = {}
        self._renewed: set[bytes] = set()
        self._entries.clear()
        self._dropped = 0
        self._batch: Batch | None = None
        self._writer: threading.Thread | None = None
        self._awake = False
        self._alarm: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._failed_at = -inf
        self._retry_after = _RETRY[0]
        self.degraded = False

    def __repr__(self) -> str:
        return f"<Store: {self._backend.name}>"

    # Keys

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those `keys` that have one. Reading renews nothing.

        It takes one round trip, and one more for each checkpoint that is new to this process.
        """
        if not self.blocking or self.degraded:
            return self._local.get(keys)
        # Asked before the read too: the writer may be done by the time that returns.
        ours = self._unwritten(keys)
        try:
            found = self._backend.get(keys)
            new = self._to_copy(found)
        except Exception as error:
            self._fail(error)
            return self._local.get(keys)
        with self._state_lock:
            ours |= self._unwritten(keys)
            copies = self._local.get(keys)
            for key in ours:
                found.pop(key, None)
            for key in copies.keys() - found.keys() - ours:
                if key[:1] not in NEVER_DELETED:
                    self._local.delete(key)
                    del copies[key]
            for key in new.keys() - ours:
                self._local.put(key, found[key], new[key])
        return copies | found

    def peek(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """As `get`, but only what this process has written or read. It does no I/O."""
        return self._local.get(keys)

    def renew(self, key: bytes) -> None:
        """Start the lifetime of `key` again, without waiting for the backend.

        A backend that has lost a checkpoint or a call record gets this process's copy.
        """
        self._local.renew(key)
        if self.blocking:
            with self._state_lock:
                if len(self._renewed) < _BACKLOG:
                    self._renewed.add(key)
            self._wake()

    def add(self, key: bytes, value: bytes) -> bytes:
        """Store `value` unless `key` has one, and return the value that it then has."""
        if self.blocking and not self.degraded:
            try:
                if self._unwritten([key]):
                    self._write_keys()
                winner = self._backend.add(key, value)
                new = self._to_copy({key: winner})
            except Exception as error:
                self._fail(error)
            else:
                with self._state_lock:
                    if new and not self._unwritten([key]):
                        self._local.put(key, winner, new[key])
                return winner
        with self._state_lock:
            winner = self._local.add(key, value)
            if self.blocking:
                earlier = self._backlog.get(key) or self._in_flight.get(key)
                self._queue(key, "put" if earlier in ("put", "delete") else "add")
            return winner

    def put(self, key: bytes, value: bytes) -> None:
        """Store `value`, without waiting for the backend."""
        if not self.blocking:
            self._local.put(key, value)
            return
        with self._state_lock:
            self._local.put(key, value)
            self._queue(key, "put")

    def delete(self, key: bytes) -> None:
        """Remove `key`, without waiting for the backend."""
        with self._state_lock:
            self._local.delete(key)
            if self.blocking:
                self._queue(key, "delete")

    def scan(self, kind: bytes) -> dict[bytes, bytes]:
        """Everything of one kind."""
        return self._read(self._write_keys, lambda: self._backend.scan(kind))

    def _to_copy(self, found: dict[bytes, bytes]) -> dict[bytes, float | None]:
        """The keys whose value the local copy lacks, each checkpoint with its expiry.

        A call record's is not worth a round trip: most calls find a new one, and it lasts a day.
        """
        copies = self._local.get(list(found))
        return {
            key: self._backend.expiry(key) if key[:1] == Kind.CHECKPOINT else None
            for key, value in found.items()
            if copies.get(key) != value
        }

    def _unwritten(self, keys: Sequence[bytes]) -> set[bytes]:
        with self._state_lock:
            if not (self._backlog or self._in_flight):
                return set()
            return (self._backlog.keys() & keys) | (self._in_flight.keys() & keys)

    def _queue(self, key: bytes, change: _Change) -> None:
        room = _BACKLOG if key[:1] == Kind.CALL else 2 * _BACKLOG
        if len(self._backlog) + len(self._in_flight) < room or self._unwritten([key]):
            self._backlog[key] = change
        self._wake()

    def _write_keys(self) -> None:
        with self._writing_lock:
            with self._state_lock:
                work, renewed = self._backlog, self._renewed
                if not (work or renewed):
                    return
                self._in_flight, self._backlog, self._renewed = work, {}, set()
                writes = {key: "add" for key in renewed if key[:1] in NEVER_DELETED} | work
                values = self._local.get(list(writes))
            try:
                self._backend.write(
                    Changes(
                        put={k: values[k] for k in writes if k in values and writes[k] == "put"},
                        added={k: values[k] for k in writes if k in values and writes[k] == "add"},
                        deleted=[key for key in work if work[key] == "delete"],
                        renewed=list(renewed),
                    )
                )
            except BaseException:
                with self._state_lock:
                    self._backlog = work | self._backlog
                    self._renewed |= renewed
                raise
            finally:
                with self._state_lock:
                    self._in_flight = {}

    # The ledger

    def note(self, entry: Entry) -> None:
        """Queue an entry for the ledger. In memory it stays queued until the ledger is read."""
        if len(self._entries) == _QUEUED_ENTRIES:
            self._dropped += 1
        self._entries.append(entry)
        if self.blocking and not self._awake:
            self._wake()

    def recent(self, count: int) -> list[bytes]:
        """The ledger's last rows, newest first."""
        return self._read(self._write_all, lambda: self._backend.recent(count))

    def totals(self, start: float, end: float) -> Counter[str]:
        """The rows' counts, summed from the first full hour after `start` through `end`'s day."""
        periods = periods_between(start, end)
        totals: Counter[str] = Counter()
        for counts in self._read(self._write_all, lambda: self._backend.totals(periods)):
            totals.update(counts)
        return totals

    def _write_entries(self) -> None:
        with self._ledger_lock:
            if self._batch is None:
                rows = []
                for _ in range(min(len(self._entries), _ENTRIES_A_BATCH)):
                    try:
                        rows.append(self._entries.popleft().row())
                    except Exception:
                        self._dropped += 1
                if dropped := self._dropped:
                    self._dropped -= dropped
                    rows.append(Row(time(), {DROPPED: dropped}, None))
                if not rows:
                    return
                self._batch = batch_of(rows)
            self._backend.append(self._batch)
            self._batch = None

    # Writing behind

    def flush(self) -> bool:
        """Write what is waiting, now. Returns whether the backend took it."""
        try:
            if self.blocking:
                self._write_all()
        except Exception as error:
            self._fail(error)
            return False
        return True

    def _write_all(self) -> None:
        """Write what was waiting at the start; others may go on adding."""
        if recovering := self.degraded:
            self._backend.get([Kind.LIMIT])
        # Keys get a turn after each batch of entries, since other workers wait for them.
        for _ in range(len(self._entries) // _ENTRIES_A_BATCH + 2):
            self._write_keys()
            self._write_entries()
        if recovering:
            self.degraded = False
            log.info("The store (%s) is back.", self._backend.name)

    def _read(self, write: Callable[[], None], read: Callable[[], T]) -> T:
        try:
            write()
            return read()
        except Exception as error:
            raise StoreError(f"The store ({self._backend.name}) failed: {_why(error)}") from None

    def _fail(self, error: Exception) -> None:
        with self._state_lock:
            known = self.degraded or monotonic() < self._failed_at + _CALM
            self._retry_after = min(2 * self._retry_after, _RETRY[1]) if known else _RETRY[0]
            self._failed_at = monotonic()
            self.degraded = True
        if not known:
            log.warning(
                "The store (%s) failed: %s. Until it is back, this process uses its own copy.",
                self._backend.name,
                _why(error),
            )
        self._wake()

    def _wake(self) -> None:
        if self._awake:
            return
        self._awake = True
        self._alarm.put(None)
        if self._writer is None:
            self._start_writer()

    def _start_writer(self) -> None:
        with self._state_lock:
            if self._writer is not None:
                return
            writer = threading.Thread(target=self._run, name="bytebudget-store", daemon=True)
            try:
                writer.start()
            except RuntimeError:  # out of threads, or the interpreter is closing
                self._awake = False
                return
            self._writer = writer
        atexit.register(self._finish)
        if "multiprocessing.util" in sys.modules:  # its children skip atexit
            from multiprocessing.util import Finalize  # waits, if a thread is still importing it

            Finalize(None, self._finish, exitpriority=0)

    def _run(self) -> None:
        while True:
            waiter = None
            with suppress(Empty):
                waiter = self._alarm.get(timeout=self._next_try() if self.degraded else None)
            self._awake = False
            if waiter or not (self.degraded and self._next_try()):
                self.flush()
            if waiter:
                waiter.set()
            sleep(_PAUSE)

    def _next_try(self) -> float:
        """Seconds until a backend that failed is tried again."""
        return max(self._failed_at + self._retry_after - monotonic(), 0)

    def _finish(self) -> None:
        """Give the writer a last turn. It is a daemon, so exit goes on if it hangs."""
        if self._writer is not None:
            self._writer = None
            done = threading.Event()
            self._alarm.put(done)
            done.wait(_EXIT_WAIT)

    # Fork

    def before_fork(self) -> None:
        """Wait until no thread is half way through a change, or through an import for a row."""
        for lock in (self._ledger_lock, self._writing_lock, self._state_lock):
            lock.acquire()
        for backend in {self._local, self._backend}:
            backend.before_fork()

    def after_fork(self, child: bool) -> None:
        """Go on. What was waiting stays the parent's to write."""
        for backend in {self._local, self._backend}:
            backend.after_fork(child)
        if child and self.blocking:
            self._start_afresh()
        for lock in (self._state_lock, self._writing_lock, self._ledger_lock):
            lock.release()


def _why(error: Exception) -> str:
    """Only a backend's own wording is known to hold no secret."""
    return str(error) if isinstance(error, StoreError) else type(error).__name__
