"""From the `store` setting to the process's one `Store` for it."""

import os
import re
import threading
from functools import partial

from bytebudget._forking import at_fork
from bytebudget._store.backend import Backend
from bytebudget._store.front import Store
from bytebudget.errors import SettingsError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_REDIS_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "unix")

_lock = threading.RLock()
_stores: dict[str | None, Store] = {None: Store()}


def open_store(spec: str | os.PathLike[str] | None, *, create: bool = True) -> Store:
    """The store that `spec` names: None for memory, a path for SQLite, a URL for Redis.

    With `create=False`, a file that does not exist is an error.
    """
    if spec is None:
        return _stores[None]
    name = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
    if not isinstance(name, str) or name in ("", ":memory:") or "\0" in name:
        raise SettingsError("store: give a path, a redis:// URL, or None for memory", "store")
    url = _URL.match(name)
    if not url:
        if re.search(r"://|^(rediss?|valkeys?):/", name):  # not quoted: it may hold a password
            raise SettingsError("store: give a URL as a string that starts with redis://", "store")
        name = os.path.abspath(os.path.expanduser(name))
    if name not in _stores:
        with _lock:
            if name not in _stores:
                _stores[name] = Store(_redis(name, url[1]) if url else _sqlite(name, create))
    return _stores[name]


def _sqlite(path: str, create: bool) -> Backend:
    from bytebudget._store.sqlite import SQLite

    if not (create or (os.path.exists(path) and os.path.getsize(path))):
        raise SettingsError(f"store: there is no store at {path}", "store")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise SettingsError(f"store: the folder {folder} does not exist", "store")
    return SQLite(path)


def _redis(url: str, scheme: str) -> Backend:
    if scheme not in _REDIS_SCHEMES:
        known = ", ".join(f"{name}://" for name in _REDIS_SCHEMES)
        raise SettingsError(
            f"store: unknown scheme {scheme}://. Give a file's path for SQLite, or one of {known}",
            "store",
        )
    try:
        from bytebudget._store.redis import Redis
    except ModuleNotFoundError as error:
        raise SettingsError(
            "store: Redis needs the redis extra: pip install '.[redis]' in a clone", "store"
        ) from error
    return Redis(url)


def _before_fork() -> None:
    _lock.acquire()
    for store in _stores.values():
        store.before_fork()


def _after_fork(child: bool) -> None:
    for store in _stores.values():
        store.after_fork(child)
    _lock.release()


at_fork(
    before=_before_fork,
    after_in_parent=partial(_after_fork, child=False),
    after_in_child=partial(_after_fork, child=True),
)
