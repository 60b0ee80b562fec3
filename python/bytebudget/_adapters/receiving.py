"""The transport: it has a client send a request, and turns what comes back into an `Outcome`."""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from inspect import isasyncgen, isgenerator
from typing import Any, NamedTuple

from bytebudget._adapters.failures import error_status, failure_of
from bytebudget._adapters.tap import Tap
from bytebudget._engine.drivers import off_loop, settled
from bytebudget._engine.effects import Send
from bytebudget._formats.stream_events import is_lifecycle, is_ping
from bytebudget._plan.outcomes import Accepted, Failure, Outcome, Rejected, Response
from bytebudget._request.codec import as_object

HOLD_SECONDS = 2.0
"""For how long a stream is kept from its reader, in case a size error comes first."""
_PING_SECONDS = 0.05
"""A ping ends the hold, unless more is already on its way."""

is_guarded = ContextVar("bytebudget_is_guarded", default=False)
"""Set during a wrapped SDK's send, so that a wrapped HTTP client under it does nothing."""


class Opened(NamedTuple):
    """What an adapter finds in its client's reply."""

    reply: Any
    """As its reader is to get it."""
    body: Tap | list[Any] | None
    """A tap, or the events of a body that has been read, or None if there is no telling."""
    response: Any = None
    """The HTTP response, if the caller reads that itself, and so gets its errors and pings."""


Opener = Callable[[Any, Send, bool], Opened]
"""Takes a reply, its `Send`, and whether to read asynchronously what can be read either way."""


class Sender(NamedTuple):
    call: Callable[[Send], Any]
    open: Opener
    shields: bool = True
    """Whether a wrapped HTTP client under this one is to leave the request alone."""

    def failure_of(self, error: Exception) -> Failure | None:
        return failure_of(error)

    def send(self, send: Send) -> Outcome:
        token = is_guarded.set(self.shields or is_guarded.get())
        try:
            reply = self.call(send)
        finally:
            is_guarded.reset(token)
        manager = reply if _is_manager(reply, "__enter__") else None
        reading = _Reading(
            manager.__enter__() if manager else reply, self.open, send, manager, False
        )
        if tap := reading.tap:
            try:
                for enough, seconds in () if tap.is_async else reading.stages(tap):
                    tap.read_ahead(enough, seconds)
            except BaseException:
                reading.close()
                raise
        outcome = reading.outcome()
        if send.summary:
            reading.close()
        return outcome

    async def asend(self, send: Send) -> Outcome:
        token = is_guarded.set(self.shields or is_guarded.get())
        try:
            reply = await settled(self.call(send))
        finally:
            is_guarded.reset(token)
        manager = reply if _is_manager(reply, "__aenter__") else None
        reply = await manager.__aenter__() if manager else reply
        reading = _Reading(reply, self.open, send, manager, True)
        if tap := reading.tap:
            try:
                for stage in reading.stages(tap):
                    if tap.is_async:
                        await tap.aread_ahead(*stage)
                    else:
                        await off_loop(partial(tap.read_ahead, *stage))
            except BaseException:
                await reading.aclose()
                raise
        outcome = reading.outcome()
        if send.summary:
            await reading.aclose()
        return outcome


class _Reading:
    """One reply, from its arrival until it is known to be accepted or not."""

    def __init__(self, reply: Any, open: Opener, send: Send, manager: Any, is_async: bool) -> None:
        self.send, self.manager, self.is_async = send, manager, is_async
        self.reply, body, self.response = open(reply, send, is_async)
        self.tap = body if isinstance(body, Tap) else None
        self.events = body if isinstance(body, list) else []
        self.is_lazy = self.tap is not None and (isgenerator(reply) or isasyncgen(reply))
        """Whether it sends its request only when its first event is asked for."""
        self.status = error_status(getattr(self.response, "status_code", None))

    def stages(self, tap: Tap) -> Iterator[tuple[Callable[[], bool], float | None]]:
        """How far to read ahead of the caller, and for how long at most."""
        if self.send.summary or self.status:
            yield (lambda: False), None
            return
        if self.is_lazy:
            yield (lambda: bool(tap.ahead)), None
        if not self.send.hold:
            return

        def seen() -> Iterator[Any]:
            return (as_object(event) or {} for event in tap.events())

        def answered() -> bool:
            return tap.content().lstrip()[:1] in (b"{", b"[") or not all(map(is_lifecycle, seen()))

        sees_pings = self.response is not None  # the SDKs' streams swallow them
        deadline = time.monotonic() + HOLD_SECONDS
        yield (lambda: answered() or (sees_pings and any(map(is_ping, seen())))), HOLD_SECONDS
        if not (tap.reader or tap.ended or answered()):
            yield answered, min(_PING_SECONDS, max(0, deadline - time.monotonic()))

    def outcome(self) -> Outcome:
        tap, entered = self.tap, _AsyncEntered if self.is_async else _Entered
        reply = entered(self.manager, self.reply) if self.manager else self.reply
        if self.status:
            body = tap.content() if tap else getattr(self.reply, "text", "")
            return self._rejected(Rejected(self.status, body), reply)
        if tap and tap.reader:
            return Accepted(reply, listen=tap.listen)
        if tap and tap.error and (self.send.summary or (self.is_lazy and not tap.ahead)):
            raise tap.error
        response = Response(tap.events() if tap else self.events)
        failure = failure_of(tap.error) if tap and tap.error else response.rejection()
        if isinstance(failure, Rejected):
            return self._rejected(failure, reply)
        if tap and not self.send.summary:
            return Accepted(reply, listen=tap.listen)
        return Accepted(reply, response)

    def _rejected(self, failure: Rejected, reply: Any) -> Rejected:
        """If the caller gets it after all, the error comes out of `reply` as it would have."""
        close = None if self.send.summary else self.aclose if self.is_async else self.close
        return Rejected(failure.status, failure.body, reply=reply, close=close)

    def close(self) -> None:
        if self.manager:
            self.manager.__exit__(None, None, None)
        if self.tap and not self.tap.is_async:
            self.tap.close()

    async def aclose(self) -> None:
        if self.manager:
            await self.manager.__aexit__(None, None, None)
        if self.tap:
            await self.tap.aclose()


def _is_manager(reply: object, enter: str) -> bool:
    """Those of the SDKs and of contextlib. Responses and streams can be entered too."""
    return type(reply).__name__.endswith("Manager") and hasattr(reply, enter)


class _Entered:
    """A context manager that has been entered, since it sends its request only then."""

    def __init__(self, manager: Any, stream: Any) -> None:
        self._manager, self._stream = manager, stream

    def __enter__(self) -> Any:
        return self._stream

    def __exit__(self, *error: object) -> Any:
        return self._manager.__exit__(*error)


class _AsyncEntered(_Entered):
    async def __aenter__(self) -> Any:
        return self._stream

    async def __aexit__(self, *error: object) -> Any:
        return await self._manager.__aexit__(*error)
