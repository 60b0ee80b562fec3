"""Request bodies: read, decompressed and held within bounds."""

import asyncio
import gzip
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO, Any, NamedTuple

import zstandard

from bytebudget._engine.drivers import off_loop

MAX_BYTES = 2**30
_CHUNK = 2**18
_DECOMPRESSED_AT_ONCE = 2**22


class TooLarge(Exception):
    pass


class Coding(NamedTuple):
    open: Callable[[IO[bytes]], Any]
    compress: Callable[[bytes], bytes]


def _zstd_reader(file: IO[bytes]) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


CODINGS = {
    "gzip": Coding(gzip.open, lambda data: gzip.compress(data, 1, mtime=0)),
    "zstd": Coding(_zstd_reader, zstandard.compress),
}


class Memory:
    """Shares out the bytes that bodies may take.

    The request that has been here longest may always go over, so that they cannot all end up
    waiting for each other with half a body.
    """

    def __init__(self, capacity: int) -> None:
        self._free, self._held = capacity, dict[object, int]()
        self._waiting = list[asyncio.Future[None]]()

    @contextmanager
    def lease(self) -> Iterator["Lease"]:
        self._held[lease := Lease(self)] = 0
        try:
            yield lease
        finally:
            self._free += self._held.pop(lease)
            waiting, self._waiting = self._waiting, []
            for future in waiting:
                if not future.done():
                    future.set_result(None)

    async def hold(self, lease: "Lease", size: int) -> None:
        """Wait until `lease` has `size` bytes in all."""
        while (more := size - self._held[lease]) > 0:
            if more <= self._free or lease is next(iter(self._held)):
                self._free, self._held[lease] = self._free - more, size
            else:
                self._waiting.append(future := asyncio.get_running_loop().create_future())
                await future


class Lease:
    """One request's share."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def read(self, chunks: AsyncIterator[bytes], declared: int, beside: int = 0) -> bytes:
        """`beside` is what the request holds already."""
        if declared > MAX_BYTES:
            raise TooLarge
        await self._memory.hold(self, beside + declared)
        body = BytesIO()  # whose value is then had without a copy
        async for chunk in chunks:
            if (size := body.tell() + len(chunk)) > MAX_BYTES:
                raise TooLarge
            if size > declared:
                await self._memory.hold(self, beside + size)
            body.write(chunk)
        return body.getvalue()

    async def decompressed(self, body: bytes, coding: Coding) -> bytes | None:
        """None if it is damaged."""
        file = coding.open(BytesIO(body))

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await off_loop(lambda: file.read(_DECOMPRESSED_AT_ONCE)):
                yield chunk

        try:
            return await self.read(chunks(), 0, len(body))
        except (OSError, EOFError, zlib.error, zstandard.ZstdError):
            return None


async def in_chunks(body: bytes) -> AsyncIterator[bytes]:
    """Sent whole, it would be copied twice, with every other stream waiting."""
    for start in range(0, len(body), _CHUNK):
        yield body[start : start + _CHUNK]
