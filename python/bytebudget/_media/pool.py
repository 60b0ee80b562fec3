"""The process's threads for pictures. Their number bounds the memory that decoding takes.

A call queues only as many jobs as there are threads, so calls take turns. Huge pictures and work
done ahead have a thread each, so no call waits behind them.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Lock
from typing import TypeVar

from bytebudget._forking import at_fork

T = TypeVar("T")

_THREADS = min(16, os.cpu_count() or 1)
_MAX_AHEAD = 64
"""Jobs that may wait. Each keeps an image alive, and one that is left out is only done later."""


class _Pool:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._usual = ThreadPoolExecutor(_THREADS, "bytebudget-image")
        self._huge = ThreadPoolExecutor(1, "bytebudget-huge-image")
        self._ahead = ThreadPoolExecutor(1, "bytebudget-image-ahead")
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._lock = Lock()

    def run(self, jobs: Iterable[tuple[Callable[[], T], bool]]) -> list[T]:
        """Each job comes with whether its picture is huge."""
        futures, running = list[Future[T]](), set[Future[T]]()
        for job, is_huge in jobs:
            if len(running) >= _THREADS:
                running = wait(running, return_when=FIRST_COMPLETED).not_done
            try:
                future = (self._huge if is_huge else self._usual).submit(job)
            except RuntimeError:  # the main thread has ended, or no thread can be started
                future = Future()
                future.set_result(job())
            futures.append(future)
            running.add(future)
        return [future.result() for future in futures]

    def run_ahead(self, jobs: Mapping[Hashable, Callable[[], object]]) -> None:
        """Returns at once. Only one job is ever queued, so only that one can hold up exit."""
        with self._lock:
            was_idle = not self._waiting
            for key, job in jobs.items():
                if len(self._waiting) < _MAX_AHEAD:
                    self._waiting.setdefault(key, job)
            if was_idle:
                self._queue_next()

    def _queue_next(self) -> None:
        if self._waiting:
            try:
                self._ahead.submit(self._run_next, *next(iter(self._waiting.items())))
            except RuntimeError:
                self._waiting.clear()

    def _run_next(self, key: Hashable, job: Callable[[], object]) -> None:
        with suppress(Exception):  # the call that needs it will try again
            job()
        with self._lock:
            self._waiting.pop(key, None)
            self._queue_next()


pool = _Pool()
at_fork(after_in_child=pool.start_afresh)
