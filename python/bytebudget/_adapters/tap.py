"""Listening to a stream as its reader takes it, and reading ahead of that reader.

What was read ahead is handed to the reader unchanged, and so is an exception that came then.
"""

import contextvars
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from inspect import isawaitable
from typing import Any

from bytebudget._adapters.framing import events_in, split
from bytebudget._formats.stream_events import MAY_BE_ERROR
from bytebudget._plan.outcomes import Response

_KEPT_BYTES = 4_000_000
_KEPT_EVENTS = 20_000
"""Of a longer stream, the first event and about this much of the end are kept."""


class Tap:
    """Collects a stream's events: each as JSON text, or as the object that its reader is given.

    Args:
        open: Gives an iterator, sync or async, over the stream's pieces.
        close: Ends the stream at its source.
        decode: Undoes the content encoding of a piece.
    """

    def __init__(
        self,
        open: Callable[..., Any],
        close: Callable[[], Any],
        is_async: bool,
        decode: Callable[[bytes], Iterable[bytes]] | None = None,
    ) -> None:
        self._open, self._close, self.is_async, self._decode = open, close, is_async, decode
        self._pieces: Any = None
        self.ahead = deque[Any]()
        self.ended = False
        self.error: Exception | None = None
        """What the source raised."""
        self.reader: Any = None
        """The thread or task that is still waiting for a piece after a hold has timed out."""
        self._events: list[Any] = []
        self._unsplit, self._split_at = bytearray(), _KEPT_BYTES
        self._may_have_failed = self._finished = False
        self._listener: Callable[[Response], None] | None = None

    def events(self) -> list[Any]:
        """All so far, if it is safe to look: no `reader` is running."""
        if self.ended or self._finished:
            return self._events + events_in(bytes(self._unsplit))
        self._split()
        return self._events

    def content(self) -> bytes:
        """The bytes of a short body that has no events."""
        return bytes(self._unsplit)

    def listen(self, listener: Callable[[Response], None]) -> None:
        """Call `listener` once: at the stream's end, at an error in it, or when it is closed."""
        self._listener = listener

    # For the reader

    def iterate(self, *args: Any, **kwargs: Any) -> Generator[Any]:
        try:
            while self.ahead or self.reader or not self.ended:
                if self.ahead:
                    yield self._hand_over()
                elif self.reader:
                    self.reader = self.reader.join()
                else:
                    self._pull(*args, **kwargs)
            self._raise()
        finally:
            self.finish()
            if hasattr(self._pieces, "close") and not self.reader:
                self._pieces.close()

    async def aiterate(self) -> AsyncGenerator[Any]:
        try:
            while self.ahead or self.reader or not self.ended:
                if self.ahead:
                    yield self._hand_over()
                elif self.reader:
                    self.reader = await self.reader
                else:
                    await self._apull()
            self._raise()
        finally:
            self.finish()
            await self._stop_task()
            if hasattr(self._pieces, "aclose"):
                await self._pieces.aclose()

    def close(self) -> None:
        self.finish()
        self._close()

    async def aclose(self) -> None:
        self.finish()
        await self._stop_task()
        if isawaitable(closing := self._close()):
            await closing

    # For the guard

    def read_ahead(self, enough: Callable[[], bool], seconds: float | None) -> None:
        """Read until there is `enough`, the stream has ended or the time is up."""
        late = False

        def read() -> None:
            while not (late or self.ended or enough()):
                self._pull()

        if seconds is None:
            return read()
        # A blocked read cannot be given a timeout and then be resumed.
        run = contextvars.copy_context().run
        thread = threading.Thread(None, run, "bytebudget-stream", [read], daemon=True)
        try:
            thread.start()
        except RuntimeError:  # out of threads, so nothing is held
            return None
        try:
            thread.join(seconds)
        finally:
            late, self.reader = True, thread if thread.is_alive() else None
        return None

    async def aread_ahead(self, enough: Callable[[], bool], seconds: float | None) -> None:
        import asyncio  # slow to import, and already loaded if it is in use

        late = False

        async def read() -> None:
            while not (late or self.ended or enough()):
                await self._apull()

        if seconds is None:
            return await read()
        try:
            task = asyncio.get_running_loop().create_task(read())
        except RuntimeError:  # trio has no task that could outlive this call
            return None
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            late, self.reader = True, None if task.done() else task
        return None

    def _pull(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._pieces = self._pieces or iter(self._open(*args, **kwargs))
            self._note(next(self._pieces))
        except Exception as error:
            self._end(error)

    async def _apull(self) -> None:
        try:
            self._pieces = self._pieces or aiter(self._open())
            self._note(await anext(self._pieces))
        except Exception as error:
            self._end(error)

    def _end(self, error: Exception) -> None:
        self.error = None if isinstance(error, StopIteration | StopAsyncIteration) else error
        self.ended = True

    def _raise(self) -> None:
        if self.error:
            raise self.error

    async def _stop_task(self) -> None:
        if self.is_async and (task := self.reader):
            import asyncio

            self.reader = None
            task.cancel()
            await asyncio.wait([task])

    def _note(self, piece: Any) -> None:
        if isinstance(piece, bytes):
            for plain in self._decoded(piece):
                self._unsplit += plain
                self._may_have_failed |= bool(MAY_BE_ERROR.search(plain))
            if len(self._unsplit) > self._split_at:
                del self._events[1:-_KEPT_EVENTS]
                self._split()
        else:
            self._events.append(piece)
            tag = piece.get("type") if isinstance(piece, dict) else getattr(piece, "type", None)
            self._may_have_failed |= tag in ("error", "response.failed")
            if len(self._events) > 2 * _KEPT_EVENTS:
                del self._events[1:-_KEPT_EVENTS]
        self.ahead.append(piece)

    def _decoded(self, piece: bytes) -> Iterable[bytes]:
        try:
            return list(self._decode(piece)) if self._decode else [piece]
        except Exception:  # a body that does not decode is for its reader to find
            return []

    def _split(self) -> None:
        events, rest = split(bytes(self._unsplit))
        self._events += events
        self._unsplit, self._split_at = bytearray(rest), 2 * len(rest) + _KEPT_BYTES

    def _hand_over(self) -> Any:
        # A reader that meets an error may well drop the stream without closing it.
        if self._may_have_failed and self._listener:
            self._may_have_failed = False
            if Response(self.events()).rejection():
                self.finish()
        return self.ahead.popleft()

    def finish(self) -> None:
        self._finished = True
        listener, self._listener = self._listener, None
        if listener:
            listener(Response(self.events()))
