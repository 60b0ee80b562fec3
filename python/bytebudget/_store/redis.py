"""Redis or Valkey, for workers on many hosts. Every key expires.

Each kind has an index of its keys by expiry, which lists them and bounds their number.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import time
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bytebudget._store.backend import (
    DAY,
    RECENT_ROWS,
    SHARED,
    TOTALS_SECONDS,
    VERSION,
    Batch,
    Changes,
    Period,
)
from bytebudget.errors import SettingsError, StoreError

_PREFIX = b"bytebudget:%d:" % VERSION
_ENTRY = _PREFIX + b"entry:"
_INDEX = _PREFIX + b"index:"
_RECENT = _PREFIX + b"recent"
_TOTALS = _PREFIX + b"totals:%d+%d"
_WAIT = 1.0
"""Seconds to wait for the server, unless the URL sets socket_timeout."""


def _milliseconds(key: bytes) -> int:
    return int(SHARED[key[:1]].seconds * 1000)


class Redis:
    def __init__(self, url: str) -> None:
        self._url = re.sub("^valkey", "redis", url)
        try:
            self._start()
            pool = self._client.connection_pool
            server = pool.connection_class(**pool.connection_kwargs)  # checks, does not connect
        except (ValueError, TypeError, redis.RedisError):
            # The cause may quote a piece of the password.
            raise SettingsError(
                "store: the URL has a bad port or option. Write redis://user:password@host:6379/0,"
                " with any / ? # or @ in the password percent-encoded",
                "store",
            ) from None
        self.name = f"Redis at {getattr(server, 'path', None) or f'{server.host}:{server.port}'}"

    def _start(self) -> None:
        self._client: Any = redis.Redis.from_url(
            self._url,
            socket_timeout=_WAIT,
            socket_connect_timeout=_WAIT,
            retry=Retry(NoBackoff(), 0),
        )
        self._client.connection_pool.connection_kwargs["decode_responses"] = False
        self._last_batch = _PREFIX + b"writer:" + os.urandom(8).hex().encode()

    @contextmanager
    def _use(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            # Its message may quote the command, and so a summary or the password.
            raise StoreError(type(error).__name__) from None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        with self._use() as client:
            values = client.mget([_ENTRY + key for key in keys]) if keys else ()
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def expiry(self, key: bytes) -> float:
        with self._use() as client:
            milliseconds: int = client.pttl(_ENTRY + key)  # negative if there is no such key
        return time() + milliseconds / 1000

    def add(self, key: bytes, value: bytes) -> bytes:
        with self._use() as client, client.pipeline() as pipe:
            pipe.set(_ENTRY + key, value, px=_milliseconds(key), nx=True).get(_ENTRY + key)
            winner: bytes = self._index_and_run(pipe, [key])[1]
            return winner

    def write(self, changes: Changes) -> None:
        with self._use() as client, client.pipeline() as pipe:
            for key, value in (*changes.put.items(), *changes.added.items()):
                pipe.set(_ENTRY + key, value, px=_milliseconds(key), nx=key in changes.added)
            for key in changes.deleted:
                pipe.delete(_ENTRY + key).zrem(_INDEX + key[:1], key)
            for key in changes.renewed:
                pipe.pexpire(_ENTRY + key, _milliseconds(key))
            self._index_and_run(pipe, [*changes.put, *changes.added, *changes.renewed])

    def _index_and_run(self, pipe: Any, keys: Sequence[bytes]) -> list[Any]:
        now = time()
        kinds = list({key[:1] for key in keys})
        for kind in kinds:
            expires = now + SHARED[kind].seconds
            pipe.zadd(_INDEX + kind, {key: expires for key in keys if key[:1] == kind})
            pipe.zremrangebyscore(_INDEX + kind, 0, now).pexpire(_INDEX + kind, _milliseconds(kind))
        for kind in kinds:
            pipe.zrange(_INDEX + kind, 0, -1 - SHARED[kind].entries)
        replies: list[Any] = pipe.execute()
        for kind, excess in zip(kinds, replies[len(replies) - len(kinds) :], strict=True):
            if excess:
                pipe.delete(*(_ENTRY + key for key in excess)).zrem(_INDEX + kind, *excess)
        pipe.execute()  # no round trip when there is nothing to evict
        return replies

    def scan(self, kind: bytes) -> dict[bytes, bytes]:
        with self._use() as client:
            return self.get(client.zrange(_INDEX + kind, 0, -1))

    def append(self, batch: Batch) -> None:
        with self._use() as client, client.pipeline() as pipe:
            # A server that hung may have carried out the try that timed out.
            if client.get(self._last_batch) == batch.id:
                return
            pipe.set(self._last_batch, batch.id, ex=DAY)
            if batch.rows:
                pipe.lpush(_RECENT, *batch.rows).ltrim(_RECENT, 0, RECENT_ROWS - 1)
                pipe.expire(_RECENT, TOTALS_SECONDS)
            for period, totals in batch.totals.items():
                for name, count in totals.items():
                    pipe.hincrby(_TOTALS % period, name, count)
                pipe.expireat(_TOTALS % period, period.start + TOTALS_SECONDS)
            pipe.execute()

    def recent(self, count: int) -> list[bytes]:
        with self._use() as client:
            return client.lrange(_RECENT, 0, count - 1) if count else []

    def totals(self, periods: Sequence[Period]) -> list[Mapping[str, int]]:
        with self._use() as client, client.pipeline(transaction=False) as pipe:
            for period in periods:
                pipe.hgetall(_TOTALS % period)
            return [{k.decode(): int(n) for k, n in totals.items()} for totals in pipe.execute()]

    def before_fork(self) -> None:
        pass

    def after_fork(self, child: bool) -> None:
        if child:
            self._start()
