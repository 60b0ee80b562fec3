"""Connections that listen while they upload.

A server may refuse a large body by its headers, and then stop reading or hang up. A client that
only writes would wait in vain, or lose that answer and see a broken connection.
"""

import asyncio
import re
import ssl
from typing import Any

import httpcore2
from anyio import CancelScope

_LARGE_WRITE = 2**15
_GO_ON = re.compile(rb"HTTP/1\.\d [12]")


class Backend(httpcore2.AsyncNetworkBackend):
    _inner = httpcore2.AnyIOBackend()

    async def connect_tcp(self, *args: Any, **kwargs: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.connect_tcp(*args, **kwargs))


class _Stream(httpcore2.AsyncNetworkStream):
    def __init__(self, inner: httpcore2.AsyncNetworkStream) -> None:
        self._inner, self._writing = inner, CancelScope()
        self._reader: asyncio.Task[bytes] | None = None
        self._is_refused = False

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not self._reader:
            if len(buffer) < _LARGE_WRITE:
                return await self._inner.write(buffer, timeout)
            self._reader = asyncio.create_task(self._listen())
        # A write that fails closes the socket, with what is unread in it.
        if not self._reader.done() and self._inner.get_extra_info("is_readable"):
            await asyncio.wait([self._reader], timeout=0.01)
        with CancelScope() as self._writing:
            if not self._is_refused:
                return await self._inner.write(buffer, timeout)
        raise httpcore2.WriteError  # on which httpcore goes on to read the response

    async def _listen(self) -> bytes:
        try:
            data = await self._inner.read(2**16)
        except httpcore2.ReadError:
            data = b""
        if not _GO_ON.match(data):
            self._is_refused = True
            self._writing.cancel()
        return data

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if not self._reader:
            return await self._inner.read(max_bytes, timeout)
        reader, self._reader = self._reader, None
        try:
            return await asyncio.wait_for(reader, timeout)
        except TimeoutError:
            raise httpcore2.ReadTimeout from None
        finally:
            self._is_refused = False

    async def aclose(self) -> None:
        if self._reader:
            self._reader.cancel()
        await self._inner.aclose()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.start_tls(ssl_context, server_hostname, timeout))

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)
