"""Summaries that run after the reply: bounded in number and time, and never holding up exit."""

import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait

from bytebudget._engine.effects import Spawn
from bytebudget._forking import at_fork

MAX_AT_ONCE = 16
"""In one process. A summary that finds no room is tried again on the conversation's next call."""


class _Slots:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.deadlines: dict[Future[None], tuple[bytes, float]] = {}
        self.tasks: set[object] = set()  # a loop holds its tasks only weakly

    def take(self, job: Spawn) -> Future[None] | None:
        """None if its work is under way. A thread past its deadline gets one successor.

        Raises:
            OverflowError: There is no room.
        """
        with self.lock:
            ends = [end for key, end in self.deadlines.values() if key == job.key]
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


_slots = _Slots()
at_fork(after_in_child=_slots.start_afresh)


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
        """Until each job is over, or past its deadline."""
        for over in list(self._running):
            if held := _slots.deadlines.get(over):
                wait([over], max(0, held[1] - time.monotonic()) + 1)
