"""Reading what a call gave back, whichever client made it, without holding any of it up."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any
from weakref import ref

import msgspec

from bytebudget.formats import FORMATS, read_reply
from bytebudget.formats.base import Format, Reply
from bytebudget.formats.draft import Json, dig

_KEPT_BYTES = 4_000_000
"""Of a longer stream, the first chunk and this much of the end are kept."""
_USAGE_EVENTS = 4
_ALIKE = {"openai-chat": "choices", "anthropic": "type"}
_HANG_UPS = ("ReadError", "WriteError", "RemoteProtocolError", "ConnectionClosedError")


class Refused(Exception):
    """An error response that `call` returned, where an SDK would have raised."""

    def __init__(self, response: Any) -> None:
        self.response = response


def failure(error: Exception) -> tuple[int | None, Any]:
    """The HTTP status and the body of an error that any of the usual clients raised."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore
        return dig(response, "ResponseMetadata", "HTTPStatusCode"), response.get("Error") or ""
    statuses = (getattr(error, name, None) for name in ("status_code", "code", "status"))
    found = (s for s in (getattr(response, "status_code", None), *statuses) if isinstance(s, int))
    text = None
    with suppress(Exception):  # a streamed body may not have been read
        text = getattr(response, "text", None)
    body = text if text and isinstance(text, str) else getattr(error, "body", None)
    return next(found, None), body or getattr(error, "details", None) or str(error)


def is_hang_up(error: BaseException | None) -> bool:
    """Whether the connection was made and then closed."""
    for _ in range(8):
        if error is None:
            break
        if type(error).__name__ in _HANG_UPS or isinstance(
            error, ConnectionResetError | BrokenPipeError
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


@dataclass(slots=True)
class Heard:
    """A finished reply: a body, or a stream's events, parsed only as far as they are needed."""

    body: Json | None = None
    events: list[Any] | None = None

    def usage(self, format: Format) -> Json | None:
        if self.events is None:
            return format.usage(self.body) if self.body else None
        ends = self.events[:1] + self.events[1:][-_USAGE_EVENTS:]
        found = filter(None, map(format.usage, _parsed(ends)))
        # Later events give running totals, or null for what has not changed.
        return {k: v for usage in found for k, v in usage.items() if v is not None} or None

    def reply(self, format: Format) -> Reply | None:
        if self.events is not None:
            return format.streamed(_parsed(self.events))
        return read_reply(self.body) if self.body else None

    def format(self, guess: Format) -> Format:
        """A request of plain text can be Chat or Anthropic alike. Its reply tells which."""
        if guess.name not in _ALIKE:
            return guess
        body = self.body or dig(_parsed((self.events or [])[:1]), 0) or {}
        return next((FORMATS[name] for name, key in _ALIKE.items() if key in body), guess)


def _parsed(events: list[Any]) -> list[Json]:
    bodies = [_object(e) if isinstance(e, bytes) else _plain(e) for e in events]
    return list(filter(None, bodies))


def _object(text: bytes) -> Json | None:
    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        return None


def _plain(reply: Any) -> Json | None:
    if isinstance(reply, dict):
        return reply
    if hasattr(reply, "model_dump"):
        body: Json = reply.model_dump(by_alias=True, exclude_none=True, warnings=False)
        return body
    return None


def watch(reply: Any, done: Callable[[Heard], None]) -> bool:
    """Call `done` once `reply` is whole. Returns whether that is still to come."""
    if body := _plain(reply):
        done(Heard(body))
        return False
    # A raw response has it as `http_response`, a stream as `response`; or it is one itself.
    response = getattr(reply, "http_response", None) or getattr(reply, "response", reply)
    if getattr(response, "is_stream_consumed", True) is False and not response.is_closed:
        _Tap(response, done)
        return True
    content = getattr(response, "_content", None)  # `.content` could read a stream to its end
    done(_heard(content) if isinstance(content, bytes) else Heard())
    return False


def _heard(content: bytes) -> Heard:
    if content.lstrip()[:1] == b"{":
        return Heard(_object(content))
    return Heard(events=[line[5:] for line in content.splitlines() if line.startswith(b"data:")])


class _Tap:
    """Notes an HTTP response's chunks as its reader takes them, until it is closed."""

    _HOOKS = ("iter_bytes", "aiter_bytes", "close", "aclose")

    def __init__(self, response: Any, done: Callable[[Heard], None]) -> None:
        self._response = ref(response)  # a cycle would keep the request's body in memory
        self._done: Callable[[Heard], None] | None = done
        self._first, self._chunks, self._kept = b"", deque[bytes](), 0
        for name in self._HOOKS:
            setattr(response, name, getattr(self, name))

    def _original(self, name: str, *args: Any, **kwargs: Any) -> Any:
        response = self._response()
        return getattr(type(response), name)(response, *args, **kwargs)

    def _note(self, chunk: bytes) -> bytes:
        self._chunks.append(chunk)
        self._kept += len(chunk)
        while self._kept > _KEPT_BYTES and len(self._chunks) > 1:
            oldest = self._chunks.popleft()
            self._kept -= len(oldest)
            self._first = self._first or oldest + b"\n"
        return chunk

    def _finish(self) -> None:
        if done := self._done:
            self._done = None
            done(_heard(b"".join([self._first, *self._chunks])))
            self._chunks.clear()

    def iter_bytes(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        return (self._note(chunk) for chunk in self._original("iter_bytes", *args, **kwargs))

    def aiter_bytes(self, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        return self._anote(self._original("aiter_bytes", *args, **kwargs))

    async def _anote(self, chunks: Any) -> AsyncIterator[bytes]:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield self._note(chunk)

    def close(self) -> None:
        self._original("close")
        self._finish()

    async def aclose(self) -> None:
        await self._original("aclose")
        self._finish()
