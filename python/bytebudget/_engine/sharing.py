"""Callers in one process that need the same summary wait for the first, and share its request."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import NamedTuple

from bytebudget._forking import at_fork

_LONGEST_WAIT = 300
_POLL = 0.01

Release = Callable[[], None]


class _Lease(NamedTuple):
    thread: int
    done: Future[None]


_leases: dict[Hashable, _Lease] = {}
at_fork(after_in_child=_leases.clear)


def join(key: Hashable) -> Release | None:
    """The function to call when done; or None, after waiting for another who had `key`."""
    lease, release = _take(key)
    # The holder may be a task of the event loop that this call is blocking.
    if not release and lease.thread != threading.get_ident():
        wait([lease.done], _LONGEST_WAIT)
    return release


async def ajoin(key: Hashable) -> Release | None:
    import anyio

    lease, release = _take(key)
    with anyio.move_on_after(_LONGEST_WAIT):
        while not (release or lease.done.done()):  # the holder may be on any thread or loop
            await anyio.sleep(_POLL)
    return release


def _take(key: Hashable) -> tuple[_Lease, Release | None]:
    own = _Lease(threading.get_ident(), Future())
    if (lease := _leases.setdefault(key, own)) is not own:
        return lease, None

    def release() -> None:
        _leases.pop(key, None)
        own.done.set_result(None)

    return own, release
