"""Where each kind of client keeps a reply's body, and how a tap gets onto one that is unread."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cache
from inspect import isasyncgen, isgenerator
from io import BytesIO
from typing import Any
from weakref import proxy

from bytebudget.guard.framing import events_in
from bytebudget.guard.streams import Tap

Body = Tap | list[Any] | None
"""A tap, or the events of a body that has been read, or None if there is no telling."""


def body_of(reply: Any, is_ours: bool, is_async: bool) -> tuple[Any, Body]:
    """`reply` as its reader is to get it, and its body.

    Args:
        is_ours: Whether only the guard will read it, so that its type does not matter.
        is_async: How to read a stream that can be read either way.
    """
    if isinstance(reply, dict):
        stream = reply.get("stream") or reply.get("body")
        return reply, _botocore(stream) if hasattr(stream, "_raw_stream") else [reply]
    if hasattr(type(reply), "model_dump"):
        return reply, [reply]
    if hasattr(reply, "_raw_stream") and type(reply).__module__.startswith("botocore"):
        return reply, _botocore(reply)
    if hasattr(reply, "async_segments"):
        return reply, _genai(reply, is_async)
    if hasattr(reply, "completion_stream"):
        return _litellm(reply, is_async)
    response = response_of(reply)
    content = getattr(response, "_content", None)  # `.content` could read a stream to its end
    if isinstance(content, bytes):
        return reply, events_in(content)
    if content is False:  # how requests marks a stream
        response.raw = _Urllib3(response.raw)
        return reply, response.raw.tap
    if hasattr(response, "iter_raw") and not (response.is_stream_consumed or response.is_closed):
        return reply, _httpx(response, is_async)
    if isinstance(reply, Iterator | AsyncIterator) and (is_ours or is_plain_iterator(reply)):
        return _iterator(reply)
    return reply, None


def is_plain_iterator(reply: object) -> bool:
    """Whether it has nothing to offer but its events, so that another can take its place."""
    return type(reply).__module__ in ("builtins", "itertools")


def is_lazy(reply: object) -> bool:
    """Whether it sends its request only when its first event is asked for."""
    return isgenerator(reply) or isasyncgen(reply)


def response_of(reply: Any) -> Any:
    """The HTTP response under an SDK's raw response or stream, or else `reply` itself."""
    found = (getattr(reply, name, None) for name in ("http_response", "response", "_response"))
    return next((response for response in found if response is not None), reply)


def _reads_async(stream: object, if_either: bool) -> bool:
    return hasattr(stream, "__aiter__") and (if_either or not hasattr(stream, "__iter__"))


def _httpx(response: Any, is_async: bool) -> Tap:
    """Below the response's own readers, so that all of them work as they did."""
    source, sync, asynchronous = response.stream, *_byte_streams(response.__class__)
    is_async = _reads_async(source, is_async)
    decode = None
    if response.headers.get("content-encoding", "identity") != "identity":
        decoder = type(response)(200, headers=response.headers)._get_content_decoder()

        def decode(piece: bytes) -> Iterable[bytes]:
            plain = decoder.decode(piece)  # httpx2 gives pieces
            return [plain] if isinstance(plain, bytes) else plain

    tap = Tap(lambda: source, source.aclose if is_async else source.close, is_async, decode)
    response.stream = (asynchronous if is_async else sync)(tap, source)
    return tap


@cache
def _byte_streams(kind: type) -> tuple[type, type]:
    """httpx and httpx2 each take only their own classes."""
    base = next(base for base in kind.__mro__ if base.__module__.startswith("httpx"))
    library: Any = sys.modules[base.__module__.partition(".")[0]]

    class Tapped:
        def __init__(self, tap: Tap, source: Any) -> None:
            self._tap, self._source, self.close, self.aclose = tap, source, tap.close, tap.aclose

        def __getattr__(self, name: str) -> Any:  # such as `elapsed`
            return getattr(self._source, name)

    class Stream(Tapped, library.SyncByteStream):  # type: ignore[misc]
        def __iter__(self) -> Iterator[bytes]:
            return self._tap.iterate()

    class AsyncStream(Tapped, library.AsyncByteStream):  # type: ignore[misc]
        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._tap.aiterate()

    return Stream, AsyncStream


class _Urllib3:
    """Stands for the response under requests and botocore."""

    def __init__(self, raw: Any) -> None:
        def pieces(*args: Any, **kwargs: Any) -> Any:
            return raw.stream(*args, **{"decode_content": True} | kwargs)

        self._raw, self.tap = raw, Tap(pieces, raw.close, is_async=False)
        self.stream, self.close = self.tap.iterate, self.tap.close

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        tap = self.tap
        tap.reader = tap.reader and tap.reader.join()
        if not (tap.ahead or tap.ended):
            return self._raw.read(amt, *args, **kwargs)
        held = b"".join(tap.ahead if amt else tap.iterate())
        tap.ahead.clear()
        tap.ahead.extend(filter(None, [held[amt:] if amt else b""]))
        return held[:amt]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)


def _botocore(stream: Any) -> Body:
    if not hasattr(stream, "read"):
        stream._raw_stream = _Urllib3(stream._raw_stream)
        tap: Tap = stream._raw_stream.tap
        return tap
    # The whole of `invoke_model`'s reply is on its way by now.
    content = stream._raw_stream.read()
    stream._raw_stream = BytesIO(content)
    return events_in(content)


def _genai(reply: Any, is_async: bool) -> Body:
    """What google-genai passes between its API client and its models."""
    if isinstance(source := reply.response_stream, list):
        return events_in("".join(source).encode())
    if hasattr(source, "stream"):  # httpx, and not requests or aiohttp
        is_async = _reads_async(source.stream, is_async)
    else:
        is_async = not hasattr(source, "iter_content")
    if is_async:
        tap = Tap(reply.async_segments, getattr(source, "aclose", source.close), is_async)
        reply.async_segments = tap.aiterate
    else:
        tap = Tap(reply.segments, source.close, is_async)
        reply.segments = tap.iterate
    return tap


def _litellm(wrapper: Any, is_async: bool) -> tuple[Any, Body]:
    """Callers test its type, so it stays their object, under a subclass until it has ended."""
    base: Any = type(wrapper)
    wrapper._tapped, tap = _iterator(_Untapped(base, proxy(wrapper)), is_async)
    wrapper.__class__ = _tapping(base)
    return wrapper, tap


class _Untapped(Iterator[Any], AsyncIterator[Any]):
    def __init__(self, base: Any, wrapper: Any) -> None:
        self._base, self._wrapper = base, wrapper

    def __next__(self) -> Any:
        return self._base.__next__(self._wrapper)

    def __anext__(self) -> Any:
        return self._base.__anext__(self._wrapper)

    def close(self) -> Any:
        return self._base.close(self._wrapper)

    def aclose(self) -> Any:
        return self._base.aclose(self._wrapper)


@cache
def _tapping(base: type) -> type:
    class Tapping(base):  # type: ignore[misc]
        def __next__(self) -> Any:
            if (tap := self._tapped._tap).is_async:  # a sync call under `asend`
                return tap.ahead.popleft() if tap.ahead else super().__next__()
            try:
                return next(self._tapped)
            except StopIteration:
                self.__class__ = base
                raise

        async def __anext__(self) -> Any:
            if not (tap := self._tapped._tap).is_async:
                return tap.ahead.popleft() if tap.ahead else await super().__anext__()
            try:
                return await anext(self._tapped)
            except StopAsyncIteration:
                self.__class__ = base
                raise

        def close(self) -> None:
            self._tapped._tap.finish()
            super().close()

        async def aclose(self) -> None:
            await self._tapped._tap.aclose()

    Tapping.__name__ = base.__name__
    return Tapping


def _iterator(source: Any, is_async: bool | None = None) -> tuple["_Events", Tap]:
    is_async = not isinstance(source, Iterator) if is_async is None else is_async
    close = getattr(source, "aclose" if is_async else "close", lambda: None)

    def stop() -> Any:
        # A generator cannot be closed while a thread is in it, and ends when that lets go.
        return None if getattr(source, "gi_running", False) else close()

    tap = Tap(lambda: source, stop, is_async)
    return (_AsyncEvents if is_async else _SyncEvents)(tap), tap


class _Events:
    def __init__(self, tap: Tap) -> None:
        self._tap, self._rest = tap, tap.aiterate() if tap.is_async else tap.iterate()

    def __del__(self) -> None:
        self._tap.finish()


class _SyncEvents(_Events, Iterator[Any]):
    _rest: Any

    def __next__(self) -> Any:
        return next(self._rest)

    def close(self) -> None:
        self._rest.close()
        self._tap.close()


class _AsyncEvents(_Events, AsyncIterator[Any]):
    _rest: Any

    async def __anext__(self) -> Any:
        return await anext(self._rest)

    async def aclose(self) -> None:
        await self._rest.aclose()
        await self._tap.aclose()
