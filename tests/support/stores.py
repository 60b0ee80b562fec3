"""Fixtures that run a test on each kind of store."""

import time

import pytest
from bytebudget import Guard
from bytebudget._store import Store, open_store

SHARED = ["sqlite", pytest.param("redis", marks=pytest.mark.servers)]


def _spec(request):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return str(request.getfixturevalue("tmp_path") / "store.db")


@pytest.fixture(params=SHARED)
def shared_spec(request):
    """The `store` setting of an empty store that processes can share."""
    return _spec(request)


@pytest.fixture(params=["memory", *SHARED])
def any_store(request):
    """Opens an empty store."""
    if request.param == "memory":
        yield Store
        return
    spec = _spec(request)
    yield lambda: open_store(spec)
    open_store(spec).flush()  # before its server goes


def reopen(spec):
    """The same store as another worker has it, with nothing shared in memory."""
    if "://" in spec:
        return open_store(f"{spec}{time.time_ns()}")
    from bytebudget._store.sqlite import SQLite

    return Store(SQLite(spec))


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def worker(spec, **options):
    """A guard that shares nothing with the others but the store, as in another process."""
    guard = Guard(**options)
    object.__setattr__(guard._context, "store", reopen(spec) if spec else Store())
    return guard
