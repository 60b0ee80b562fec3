"""From what a client returned or raised to an `Outcome`."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from bytebudget.formats.draft import dig
from bytebudget.formats.errors import is_lifecycle, is_ping
from bytebudget.guard.codec import as_object
from bytebudget.guard.effects import Send, off_loop
from bytebudget.guard.outcomes import Accepted, Disconnected, Failure, Outcome, Rejected, Response
from bytebudget.guard.streams import Tap
from bytebudget.guard.taps import body_of, is_lazy, response_of

HOLD_SECONDS = 2.0
"""For how long a stream is kept from its reader, in case a size error comes first."""
_PING_SECONDS = 0.05
"""A ping ends the hold, unless more is already on its way."""

_HANG_UPS = (
    *("ReadError", "WriteError", "RemoteProtocolError"),
    *("ConnectionClosedError", "ServerDisconnectedError"),
)
_RESPONSE_FIELDS = ("response", "body", "details", "request_info", "fp")


def receive(reply: Any, send: Send) -> Outcome:
    manager = reply if _is_manager(reply, "__enter__") else None
    reading = _Reading(manager.__enter__() if manager else reply, send, manager, False)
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


async def areceive(reply: Any, send: Send) -> Outcome:
    manager = reply if _is_manager(reply, "__aenter__") else None
    reading = _Reading(await manager.__aenter__() if manager else reply, send, manager, True)
    if tap := reading.tap:
        try:
            for stage in reading.stages(tap):
                read = partial(tap.aread_ahead if tap.is_async else tap.read_ahead, *stage)
                await (read() if tap.is_async else off_loop(read))  # type: ignore[misc]
        except BaseException:
            await reading.aclose()
            raise
    outcome = reading.outcome()
    if send.summary:
        await reading.aclose()
    return outcome


class _Reading:
    """One reply, from its arrival until it is known to be accepted or not."""

    def __init__(self, reply: Any, send: Send, manager: Any, is_async: bool) -> None:
        self.send, self.manager, self.is_async = send, manager, is_async
        self.is_lazy = is_lazy(reply)
        self.reply, body = body_of(reply, send.summary, is_async)
        self.tap = body if isinstance(body, Tap) else None
        self.events = body if isinstance(body, list) else []
        self.status = None
        if not isinstance(reply, dict) and not hasattr(type(reply), "model_dump"):
            self.status = _status(getattr(reply, "status_code", None))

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

        sees_pings = response_of(self.reply) is self.reply  # the SDKs' streams swallow them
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


def failure_of(error: Exception) -> Failure | None:
    """What a client's exception says of the provider. None for the application's own."""
    if any(kind.__name__ == "HTTPException" for kind in type(error).__mro__):
        return _hang_up(error)  # web frameworks raise these to answer their own clients
    response = getattr(error, "response", None)
    if isinstance(response, Mapping) and "Error" in response:  # botocore's
        status = _status(dig(response, "ResponseMetadata", "HTTPStatusCode"))
        return Rejected(status, response["Error"], error)
    is_response = any(hasattr(error, name) for name in _RESPONSE_FIELDS)
    names = ("status_code", "code", "status") if is_response else ("status_code",)
    codes = (getattr(response, "status_code", None), *(getattr(error, n, None) for n in names))
    status = next(filter(None, map(_status, codes)), None)
    body = getattr(error, "body", None)
    if not status and not (body and hasattr(error, "request")):  # an SDK's, from inside a stream
        return _hang_up(error)
    with suppress(Exception):  # a streamed body may not have been read
        text = getattr(response, "text", None)
        body = text if text and isinstance(text, str) else body
    return Rejected(status, body or getattr(error, "details", None) or str(error), error)


def _status(code: object) -> int | None:
    return code if isinstance(code, int) and 400 <= code < 600 else None


def _hang_up(error: Exception) -> Disconnected | None:
    cause: BaseException | None = error
    for _ in range(8):
        if cause is None:
            break
        if type(cause).__name__ in _HANG_UPS or isinstance(
            cause, ConnectionResetError | BrokenPipeError
        ):
            return Disconnected(error)
        cause = cause.__cause__ or cause.__context__
    return None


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
