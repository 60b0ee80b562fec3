"""How a tap gets onto the HTTP responses that all the clients are built on."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cache
from typing import Any

from bytebudget._adapters.framing import events_in
from bytebudget._adapters.tap import Tap


def body_of(response: Any, is_async: bool) -> Tap | list[Any] | None:
    """For a response of httpx2, httpx or requests."""
    content = getattr(response, "_content", None)  # `.content` could read a stream to its end
    if isinstance(content, bytes):
        return events_in(content)
    if content is False:  # how requests marks a stream
        response.raw = raw = TappedUrllib3(response.raw)
        return raw.tap
    if hasattr(response, "iter_raw") and not (response.is_stream_consumed or response.is_closed):
        return _httpx(response, is_async)
    return None


def reads_async(stream: object, if_either: bool) -> bool:
    return hasattr(stream, "__aiter__") and (if_either or not hasattr(stream, "__iter__"))


def _httpx(response: Any, is_async: bool) -> Tap:
    """Below the response's own readers, so that all of them work as they did."""
    source, sync, asynchronous = response.stream, *_byte_streams(response.__class__)
    is_async = reads_async(source, is_async)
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


class TappedUrllib3:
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
