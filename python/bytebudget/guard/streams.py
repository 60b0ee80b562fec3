"""Listening to a stream as its reader takes it. Only `begun` and an error's peek read ahead."""

import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing, suppress
from functools import cache, partial
from inspect import isasyncgen, isgenerator
from struct import unpack_from
from typing import Any

import msgspec

_KEPT_BYTES = 4_000_000
_KEPT_EVENTS = 20_000
"""Of a longer stream, the first event and about this much of the end are kept."""
_EVENT_TYPE = re.compile(rb":event-type\x07..(\w+)", re.DOTALL)


class Tap:
    """Collects a reply's events: each as JSON text, or as the object that its reader was given."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._unsplit, self._split_at = bytearray(), _KEPT_BYTES
        self._done: Callable[[list[Any]], None] | None = None
        self._over = self._pulling = False
        self._unhook: list[Callable[[], object]] = []

    def listen(self, done: Callable[[list[Any]], None]) -> bool:
        """Call `done` with the events when the stream ends. Returns whether that is to come."""
        if self._over:
            done(self._events)
        else:
            self._done = done
        return not self._over

    def on(self, source: Any, **hooks: Callable[..., Any]) -> "Tap":
        """Until the end, send these methods of one object through methods of this class."""
        for name, hook in hooks.items():
            setattr(source, name, partial(hook, self, getattr(source, name)))
            self._unhook.append(partial(vars(source).pop, name, None))
        return self

    def on_iterator(self, source: Any) -> "Tap":
        """`on`, for an object that is its own iterator."""
        closers = {"close": Tap.close, "aclose": Tap.aclose}
        self.on(source, **{name: hook for name, hook in closers.items() if hasattr(source, name)})
        self.on(source, __next__=Tap.step, __anext__=Tap.astep)
        self._unhook.append(partial(setattr, source, "__class__", type(source)))
        source.__class__ = _hookable(source.__class__)
        return self

    def step(self, method: Callable[[], Any]) -> Any:
        try:
            return self._note(method())
        except BaseException:
            self._finish()
            raise

    async def astep(self, method: Callable[[], Any]) -> Any:
        try:
            return self._note(await method())
        except BaseException:
            self._finish()
            raise

    def iterate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Generator[Any]:
        try:
            with closing(method(*args, **kwargs)) as pieces:
                self._pulling = True
                for piece in pieces:
                    yield self._note(piece)
                    self._pulling = True
        finally:
            self._finish()

    async def aiterate(
        self, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any]:
        try:
            async with aclosing(method(*args, **kwargs)) as pieces:
                self._pulling = True
                async for piece in pieces:
                    yield self._note(piece)
                    self._pulling = True
        finally:
            self._finish()

    def read(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a urllib3 response, which counts what is left."""
        chunk = self._note(method(*args, **kwargs))
        if not chunk or method.__self__.closed:  # type: ignore[attr-defined]
            self._finish()
        return chunk

    def close(self, method: Callable[[], None]) -> None:
        try:
            method()
        finally:
            self._closed()

    async def aclose(self, method: Callable[[], Any]) -> None:
        try:
            await method()
        finally:
            self._closed()

    def _closed(self) -> None:
        if not self._pulling:  # a response closes itself before it hands over its last piece
            self._finish()

    def _note(self, piece: Any) -> Any:
        self._pulling = False
        if isinstance(piece, bytes):
            self._unsplit += piece
            if len(self._unsplit) > self._split_at:
                del self._events[1:-_KEPT_EVENTS]
                self._split()
        else:
            self._events.append(piece)
            if len(self._events) > 2 * _KEPT_EVENTS:
                del self._events[1:-_KEPT_EVENTS]
        return piece

    def _split(self) -> None:
        events, rest = split(bytes(self._unsplit))
        self._events += events
        self._unsplit, self._split_at = bytearray(rest), 2 * len(rest) + _KEPT_BYTES

    def _finish(self) -> None:
        if self._over:
            return
        self._over = True
        while self._unhook:  # they make a cycle, which would keep the request in memory
            self._unhook.pop()()
        self._events += events_in(bytes(self._unsplit))
        self._unsplit.clear()
        done, self._done = self._done, None
        if done:
            done(self._events)


@cache
def _hookable(base: type) -> type:
    """Python looks for special methods on the class, so this one passes them to the instance."""
    methods = {
        "__next__": lambda self: vars(self)["__next__"](),
        "__anext__": lambda self: vars(self)["__anext__"](),
    }
    return type(base.__name__, (base,), methods)


def events_in(content: bytes) -> list[bytes]:
    """The events in the whole of a reply. One that is not streamed is a single event."""
    match content.lstrip()[:1]:
        case b"{":
            return [content]
        case b"[":  # Gemini streams an array unless it is asked for server-sent events
            with suppress(msgspec.DecodeError):
                return list(map(bytes, msgspec.json.decode(content, type=list[msgspec.Raw])))
    return split(content + b"\n")[0]


def split(data: bytes) -> tuple[list[bytes], bytes]:
    """The whole events at the start of a stream, and the rest of it."""
    first = data.lstrip()[:1]
    if first == b"\0":
        return _aws_events(data)
    if first in b"{[":
        return [], data
    whole, _, rest = data.rpartition(b"\n")
    return [line[5:] for line in whole.splitlines() if line.startswith(b"data:")], rest


class _Chunk(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes")


def _aws_events(data: bytes) -> tuple[list[bytes], bytes]:
    """Each frame has its length, its headers' length, a CRC, the headers, JSON and a CRC."""
    events, at = [], 0
    while at + 12 <= len(data):
        length, headers = unpack_from(">II", data, at)
        if length < 16 or at + length > len(data):
            break
        body = at + 12 + headers
        payload, named = data[body : at + length - 4], _EVENT_TYPE.search(data, at + 12, body)
        if named and named[1] == b"chunk":  # InvokeModel passes on the model's own events
            with suppress(msgspec.DecodeError):
                events.append(msgspec.json.decode(payload, type=_Chunk).data)
        elif named:
            events.append(b'{"%s":%s}' % (named[1], payload))
        at += length
    return events, data[at:]


def response_of(reply: Any) -> Any:
    """The HTTP response under an SDK's raw response or stream, or else `reply` itself."""
    found = (getattr(reply, name, None) for name in ("http_response", "response", "_response"))
    return next(filter(None, found), reply)


def peek_at_error(response: Any) -> Any:
    """Read an httpx error, whose body says whether it is about size, and leave it to be read."""
    if _is_unread_error(response):
        _refill(response, b"".join(response.iter_raw()))
    return response


async def apeek_at_error(response: Any) -> Any:
    if _is_unread_error(response):
        _refill(response, b"".join([piece async for piece in response.aiter_raw()]))
    return response


def _is_unread_error(response: Any) -> bool:
    return getattr(response, "is_error", False) is True and not response.is_closed


def _refill(response: Any, raw: bytes) -> None:
    kind = type(response)
    with suppress(Exception):  # a body that does not decode is for its reader to find
        response._content = kind(200, headers=response.headers, content=raw).content
    response.stream = kind(200, content=raw).stream
    response.is_stream_consumed = response.is_closed = False


class Entered:
    """A context manager that has been entered, since it sends its request only then."""

    def __init__(self, manager: Any, stream: Any) -> None:
        self._manager, self.stream = manager, stream

    @property
    def status_code(self) -> Any:
        return getattr(self.stream, "status_code", None)

    @property
    def text(self) -> Any:
        return self.stream.text


class _Entered(Entered):
    def __enter__(self) -> Any:
        return self.stream

    def __exit__(self, *error: object) -> Any:
        return self._manager.__exit__(*error)


class _AsyncEntered(Entered):
    async def __aenter__(self) -> Any:
        return self.stream

    async def __aexit__(self, *error: object) -> Any:
        return await self._manager.__aexit__(*error)


def _is_manager(reply: object, enter: str) -> bool:
    """Those of the SDKs and of contextlib. Responses and streams can be entered too."""
    return type(reply).__name__.endswith("Manager") and hasattr(reply, enter)


class Begun:
    """A generator that has given its first event, and so is known to have been accepted."""

    def __init__(self, generator: Any, hook: Callable[..., Any]) -> None:
        self.tap = Tap()
        self.ahead = deque[Any]()
        self.rest = hook(self.tap, lambda: generator)


class _Events(Begun, Iterator[Any]):
    def __next__(self) -> Any:
        return self.ahead.popleft() if self.ahead else next(self.rest)

    def close(self) -> None:
        self.ahead.clear()
        self.rest.close()


class _AsyncEvents(Begun, AsyncIterator[Any]):
    async def __anext__(self) -> Any:
        return self.ahead.popleft() if self.ahead else await anext(self.rest)

    async def aclose(self) -> None:
        self.ahead.clear()
        await self.rest.aclose()


def begun(reply: Any, whole: bool) -> Any:
    """Have a generator or a context manager send its request now, while it can be resent.

    With `whole`, any stream is read to its end, since no one else will read it.
    """
    if _is_manager(reply, "__enter__"):
        if not whole:
            return _Entered(reply, peek_at_error(reply.__enter__()))
        with reply as opened:
            if not hasattr(response := response_of(opened), "iter_raw"):
                return begun(opened, whole)
            response.read()
            return response
    if whole and isinstance(stream := reply, Iterator):
        reply = (event for event in stream)
    if not isgenerator(reply):
        return reply
    events = _Events(reply, Tap.iterate)
    for event in events.rest:
        events.ahead.append(event)
        if not whole:
            break
    return events


async def abegun(reply: Any, whole: bool) -> Any:
    if _is_manager(reply, "__aenter__"):
        if not whole:
            return _AsyncEntered(reply, await apeek_at_error(await reply.__aenter__()))
        async with reply as opened:
            if not hasattr(response := response_of(opened), "aiter_raw"):
                return await abegun(opened, whole)
            await response.aread()
            return response
    if whole and isinstance(stream := reply, AsyncIterator):
        reply = (event async for event in stream)
    if not isasyncgen(reply):
        return reply
    events = _AsyncEvents(reply, Tap.aiterate)
    async for event in events.rest:
        events.ahead.append(event)
        if not whole:
            break
    return events
