"""One request from an agent and its response, in ASGI's terms."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, MutableMapping
from typing import Any

import httpx2

from bytebudget._request.codec import encoded
from bytebudget.proxy.upstream import Headers, end_to_end

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STALLED = 60
"""Seconds after which an upload that has stopped no longer holds its share of memory."""


class Gone(Exception):
    """The agent has hung up, or has stopped sending."""


class Exchange:
    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._receive, self._send, self._is_read = receive, send, asyncio.Event()
        self.method: str = scope["method"]
        self.query: bytes = scope["query_string"]
        path = scope.get("raw_path") or scope["path"].encode()
        self.path: bytes = path.removeprefix(scope.get("root_path", "").encode())
        self.raw_headers: Headers = scope["headers"]
        self.all_headers = [(n.decode("latin-1"), v.decode("latin-1")) for n, v in self.raw_headers]
        self.headers = dict(self.all_headers)
        self.length = int(self.headers.get("content-length") or 0)
        self.has_body = bool(self.length) or "transfer-encoding" in self.headers
        self.has_answered = False
        if not self.has_body:
            self._is_read.set()

    async def body(self) -> AsyncIterator[bytes]:
        size = 0
        while not self._is_read.is_set():
            try:
                async with asyncio.timeout(_STALLED):
                    message = await self._receive()
            except TimeoutError:
                raise Gone from None
            size += len(chunk := message.get("body", b""))
            is_last = not message.get("more_body")
            if message["type"] == "http.disconnect" or (is_last and size < self.length):
                raise Gone
            if is_last:
                self._is_read.set()
            yield chunk

    async def unless_gone(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancel `work` if the agent hangs up."""

        async def watch() -> None:
            await self._is_read.wait()
            while (await self._receive())["type"] != "http.disconnect":
                pass
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    await work
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise Gone from None

    async def relay(self, response: httpx2.Response) -> None:
        """All but its end, which `finish` sends."""
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        status = response.status_code if response.status_code < 600 else 502
        # The server checks a length against the body that it is given.
        has_other_length = status in (204, 304) or "transfer-encoding" in response.headers
        try:
            dropped = b"content-length" * has_other_length
            await self._start(status, end_to_end(response.headers.raw, dropped))
            async for chunk in response.stream:
                await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            await response.stream.aclose()

    async def finish(self, last: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": last})

    async def answer(self, status: int, body: object) -> None:
        content = encoded(body)
        length = b"content-length", str(len(content)).encode()
        await self._start(status, [(b"content-type", b"application/json"), length])
        await self.finish(content)

    async def _start(self, status: int, headers: Headers) -> None:
        self.has_answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
