"""A SQLite file, for the processes of one machine.

Reads and writes have a connection each, so a read never queues behind a write. SQLite cannot
carry an open file across a fork, so both are closed first and opened again on use.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from errno import EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, EPERM
from pathlib import Path
from time import monotonic, sleep, time

from bytebudget._store.backend import (
    RECENT_ROWS,
    SHARED,
    TOTALS_SECONDS,
    VERSION,
    Batch,
    Changes,
    Period,
)
from bytebudget.errors import SettingsError, StoreError

_APPLICATION_ID = int.from_bytes(b"byBu")
_WAIT = 2.0
"""Seconds to wait for another process's lock."""
_KEYS_A_QUERY = 512
_PRUNE_SECONDS = 600
_PRUNE_SHARE = 0.02
"""A kind is counted again once a process has written this share of its bounds."""

_SCHEMA = (
    "CREATE TABLE entries (key BLOB PRIMARY KEY, kind BLOB, expires REAL, size INT, value BLOB)",
    "CREATE INDEX by_expiry ON entries (kind, expires, size)",
    "CREATE TABLE recent (id INTEGER PRIMARY KEY, row BLOB)",
    "CREATE TABLE totals (start INT, length INT, name TEXT, total INT,"
    " PRIMARY KEY (start, length, name)) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_PUT = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)"
_ADD = """INSERT INTO entries VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET expires = excluded.expires, size = excluded.size, value = excluded.value
    WHERE expires <= ?"""
_EVICT = """DELETE FROM entries WHERE rowid IN (
    SELECT id FROM (
        SELECT rowid AS id, count(*) OVER newer AS entries, sum(size) OVER newer AS size
        FROM entries WHERE kind = ?
        WINDOW newer AS (ORDER BY expires DESC ROWS UNBOUNDED PRECEDING))
    WHERE entries > ? OR (size > ? AND entries > 1))"""
_COUNT = """INSERT INTO totals VALUES (?, ?, ?, ?)
    ON CONFLICT (start, length, name) DO UPDATE SET total = total + excluded.total"""


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_bad_setting(error: Exception, path: str) -> bool:
    """Whether the path is at fault. Any other error may pass, as a full or failing disk does."""
    if isinstance(error, OSError):
        return error.errno in (EACCES, EPERM, ENOENT, ENOTDIR, ELOOP, ENAMETOOLONG)
    if _code(error) in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
        # SQLite has the same codes for a missing permission and for a read-only disk.
        real = os.path.realpath(path)
        allowed = all(os.access(p, os.R_OK | os.W_OK) for p in (real, os.path.dirname(real)))
        return not (allowed or (hasattr(os, "statvfs") and os.statvfs(real).f_flag & os.ST_RDONLY))
    return isinstance(error, StoreError) or _code(error) == sqlite3.SQLITE_NOTADB


def _check(path: str) -> None:
    """Raises if the file is not ours, even on a disk with no room for SQLite's other files."""
    try:
        _connect(path).close()
    except sqlite3.OperationalError as error:
        if _is_bad_setting(error, path):
            raise
        uri = f"{Path(path).absolute().as_uri()}?immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as db:
            _is_new(db)


def _is_new(db: sqlite3.Connection) -> bool:
    """Whether the file is still empty. Raises if it is not ours to use."""
    owner, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (owner or version or tables):
        return True
    if owner != _APPLICATION_ID:
        raise StoreError("it is another program's database")
    if version != VERSION:
        raise StoreError(f"it has version {version}, and this bytebudget reads {VERSION}")
    return False


def _connect(path: str) -> sqlite3.Connection:
    with suppress(FileExistsError):
        # SQLite gives its -wal and -shm files the mode of this one.
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL, 0o600))
    if not os.path.isfile(path):
        raise StoreError("it is not a file")
    db = sqlite3.connect(path, timeout=_WAIT, isolation_level=None, check_same_thread=False)
    try:
        if _is_new(db):
            os.chmod(path, 0o600)
            _start_wal(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA if _is_new(db) else ():
                    db.execute(statement)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA journal_size_limit = {2**23}")
    except BaseException:
        db.close()
        raise
    return db


def _start_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for the lock that this takes, and workers start together."""
    deadline = monotonic() + _WAIT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                raise
            sleep(0.005)


class _Connection:
    """Opened on use, by one thread at a time."""

    def __init__(self, path: str) -> None:
        self.lock = threading.RLock()
        self._path = path
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        if not self.lock.acquire(timeout=_WAIT):
            raise StoreError("database is locked")
        try:
            self._db = self._db or _connect(self._path)
            yield self._db
        except (sqlite3.Error, OSError) as error:
            self.close()  # the next try sees a file that was repaired or replaced
            raise StoreError(str(error)) from error
        finally:
            self.lock.release()

    def close(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()


class SQLite:
    def __init__(self, path: str) -> None:
        self.name = path
        self._reader = _Connection(path)
        self._writer = _Connection(path)
        self._unpruned = dict.fromkeys(SHARED, 0.0)
        self._next_prune = 0.0
        try:
            _check(path)
        except (StoreError, sqlite3.Error, OSError) as error:
            if _is_bad_setting(error, path):
                raise SettingsError(f"store: cannot use {path}: {error}", "store") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._writer.use() as db, db:
                db.execute("BEGIN IMMEDIATE")
                yield db
        except StoreError:
            # A reader that was opened on a read-only disk keeps the whole process from writing.
            with self._reader.lock:
                self._reader.close()
            raise

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        with self._reader.use() as db:
            for start in range(0, len(keys), _KEYS_A_QUERY):
                some = keys[start : start + _KEYS_A_QUERY]
                marks = ",".join("?" * len(some))
                query = f"SELECT key, value FROM entries WHERE key IN ({marks}) AND expires > ?"
                found.update(db.execute(query, (*some, time())))
        return found

    def expiry(self, key: bytes) -> float:
        with self._reader.use() as db:
            row = db.execute("SELECT expires FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else 0

    def add(self, key: bytes, value: bytes) -> bytes:
        with self._transaction() as db:
            db.execute(_ADD, (*self._entry(key, value), time()))
            query = "SELECT value FROM entries WHERE key = ?"
            winner: bytes = db.execute(query, (key,)).fetchone()[0]
            self._prune(db, time())
            return winner

    def write(self, changes: Changes) -> None:
        with self._transaction() as db:
            now = time()
            db.executemany(_PUT, [self._entry(*item) for item in changes.put.items()])
            db.executemany(_ADD, [(*self._entry(*item), now) for item in changes.added.items()])
            db.executemany("DELETE FROM entries WHERE key = ?", zip(changes.deleted))
            db.executemany(
                "UPDATE entries SET expires = ? WHERE key = ? AND expires > ?",
                [(now + SHARED[key[:1]].seconds, key, now) for key in changes.renewed],
            )
            self._prune(db, now)

    def _entry(self, key: bytes, value: bytes) -> tuple[bytes, bytes, float, int, bytes]:
        kind = key[:1]
        seconds, entries, size = SHARED[kind]
        self._unpruned[kind] += max(1 / entries, len(value) / size)
        return key, kind, time() + seconds, len(value), value

    def _prune(self, db: sqlite3.Connection, now: float) -> None:
        if due := now >= self._next_prune:
            self._next_prune = now + _PRUNE_SECONDS
        for kind, (_, entries, size) in SHARED.items():
            if due or self._unpruned[kind] >= _PRUNE_SHARE:
                self._unpruned[kind] = 0
                db.execute("DELETE FROM entries WHERE kind = ? AND expires <= ?", (kind, now))
                query = "SELECT count(*) > ? OR sum(size) > ? FROM entries WHERE kind = ?"
                if db.execute(query, (entries, size, kind)).fetchone()[0]:
                    db.execute(_EVICT, (kind, entries, size))

    def scan(self, kind: bytes) -> dict[bytes, bytes]:
        with self._reader.use() as db:
            query = "SELECT key, value FROM entries WHERE kind = ? AND expires > ?"
            return dict(db.execute(query, (kind, time())))

    def append(self, batch: Batch) -> None:
        counts = [(*at, *item) for at, totals in batch.totals.items() for item in totals.items()]
        with self._transaction() as db:
            db.executemany("INSERT INTO recent (row) VALUES (?)", zip(batch.rows))
            db.execute(
                "DELETE FROM recent WHERE id <= (SELECT max(id) FROM recent) - ?", (RECENT_ROWS,)
            )
            db.executemany(_COUNT, counts)
            db.execute("DELETE FROM totals WHERE start < ?", (time() - TOTALS_SECONDS,))

    def recent(self, count: int) -> list[bytes]:
        with self._reader.use() as db:
            query = "SELECT row FROM recent ORDER BY id DESC LIMIT ?"
            return [row for (row,) in db.execute(query, (count,))]

    def totals(self, periods: Sequence[Period]) -> list[Mapping[str, int]]:
        with self._reader.use() as db:
            query = "SELECT name, total FROM totals WHERE start = ? AND length = ?"
            return [dict(db.execute(query, period)) for period in periods]

    def before_fork(self) -> None:
        for connection in (self._writer, self._reader):
            connection.lock.acquire()
            connection.close()

    def after_fork(self, child: bool) -> None:
        self._reader.lock.release()
        self._writer.lock.release()
