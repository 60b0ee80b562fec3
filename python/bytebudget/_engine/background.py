"""Summaries that run after the reply: bounded in number and time, and never holding up exit."""

import contextvars
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from bytebudget._engine.effects import Spawn
from bytebudget._forking import at_fork

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_POLL = 0.01
MAX_AT_ONCE = 16
"""In one process. A summary that finds no room is tried again on the conversation's next call."""

_own_job = contextvars.ContextVar[Future[None] | None]("bytebudget_job", default=None)


class _Slots:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.deadlines: dict[Future[None], tuple[bytes, float]] = {}
        self.loops: dict[Future[None], AbstractEventLoop] = {}
        self.tasks: set[object] = set()  # a loop holds its tasks only weakly

    def take(self, job: Spawn) -> Future[None] | None:
        """None if its work is under way. A thread past its deadline gets one successor.

        Raises:
            OverflowError: There is no room.
        """
        with self.lock:
            ends = [end for key, end in self.deadlines.values() if key in job.related]
            if any(end > time.monotonic() for end in ends):
                return None
            if len(self.deadlines) >= MAX_AT_ONCE or len(ends) > 1:
                raise OverflowError
            over: Future[None] = Future()
            self.deadlines[over] = job.key, time.monotonic() + job.timeout
            return over

    def release(self, over: Future[None]) -> None:
        with self.lock:
            self.deadlines.pop(over, None)
            self.loops.pop(over, None)

    def can_go_on(self, over: Future[None], blocked: object) -> bool:
        """Not if it is the asker's own job, or a task whose loop is stopped or `blocked`."""
        if (loop := self.loops.get(over)) is not None:
            return loop.is_running() and loop is not blocked
        return over is not _own_job.get()

    def is_running(self, keys: Collection[bytes], blocked: object) -> bool:
        with self.lock:
            return any(
                key in keys and end > time.monotonic() and self.can_go_on(over, blocked)
                for over, (key, end) in self.deadlines.items()
            )


_slots = _Slots()
at_fork(after_in_child=_slots.start_afresh)


def _blocked_loop() -> object:
    """The event loop that waiting in this thread would stop."""
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop()


def wait_for(keys: Collection[bytes]) -> None:
    while _slots.is_running(keys, _blocked_loop()):
        time.sleep(_POLL)


async def await_for(keys: Collection[bytes]) -> None:
    import anyio

    while _slots.is_running(keys, None):
        await anyio.sleep(_POLL)


class Background:
    """One guard's jobs."""

    def __init__(self) -> None:
        self.closed = False
        self._running: set[Future[None]] = set()

    def _start(self, job: Spawn) -> tuple[Future[None], Callable[[str | None], None]] | None:
        """A slot, and the function that ends the job. Only the first end counts."""
        try:
            over = None if self.closed else _slots.take(job)
        except OverflowError:
            job.warn("too many are still running")
            return None
        if over is None:
            return None
        self._running.add(over)
        first = threading.Lock()

        def end(problem: str | None) -> None:
            if first.acquire(blocking=False):
                if problem:
                    job.warn(problem)
                self._running.discard(over)
                over.set_result(None)

        return over, end

    def in_thread(self, job: Spawn, work: Callable[[], str | None]) -> None:
        if not (started := self._start(job)):
            return
        over, end = started
        timer = threading.Timer(job.timeout, end, ["timed out"])
        timer.daemon = True

        def run() -> None:
            problem: str | None = "an internal error"
            _own_job.set(over)
            try:
                timer.start()
                problem = work()
            finally:
                timer.cancel()
                _slots.release(over)
                end(problem)

        context = contextvars.copy_context()
        try:
            threading.Thread(None, context.run, "bytebudget-summary", [run], daemon=True).start()
        except RuntimeError:
            _slots.release(over)
            end("no thread could be started")

    def in_task(self, job: Spawn, work: Callable[[], Awaitable[str | None]]) -> None:
        import asyncio  # slow to import, and already loaded if it is in use

        loop = asyncio.get_running_loop()
        if not (started := self._start(job)):
            return
        over, end = started
        _slots.loops[over] = loop

        async def run() -> None:
            try:
                async with asyncio.timeout(job.timeout):
                    problem = await work()
            except TimeoutError:
                problem = "timed out"
            _slots.release(over)
            end(problem)

        def clean_up(task: asyncio.Task[None]) -> None:
            _slots.tasks.discard(task)
            _slots.release(over)
            end("its event loop ended first" if task.cancelled() else "an internal error")

        task = loop.create_task(run(), name="bytebudget-summary")
        _slots.tasks.add(task)
        task.add_done_callback(clean_up)

    def wait(self) -> None:
        """Until each job is over or past its deadline, if this thread is not what holds it up."""
        for over in list(self._running):
            if (held := _slots.deadlines.get(over)) and _slots.can_go_on(over, _blocked_loop()):
                wait([over], max(0, held[1] - time.monotonic()) + 1)
