"""What the `call` of `Guard.send` returns: any client's reply, a dict, or a plain iterator."""

from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from bytebudget._adapters import boto, genai, stainless
from bytebudget._adapters.receiving import Opened
from bytebudget._adapters.responses import body_of
from bytebudget._adapters.tap import Tap
from bytebudget._engine.effects import Send


def open_reply(reply: Any, send: Send, is_async: bool) -> Opened:
    if isinstance(reply, dict) or type(reply).__module__.startswith("botocore"):
        return boto.open_reply(reply, send, is_async)
    if hasattr(type(reply), "model_dump"):
        return Opened(reply, [reply])
    if hasattr(reply, "async_segments"):
        return genai.open_reply(reply, send, is_async)
    if hasattr(reply, "completion_stream"):
        return Opened(*_litellm(reply, is_async))
    if (opened := stainless.open_reply(reply, send, is_async)).body is not None:
        return opened
    if (body := body_of(reply, is_async)) is not None or hasattr(reply, "status_code"):
        return Opened(reply, body, reply)
    # Another iterator can take the place of one that has nothing to offer but its events.
    is_plain = send.summary or type(reply).__module__ in ("builtins", "itertools")
    if is_plain and isinstance(reply, Iterator | AsyncIterator):
        return Opened(*_iterator(reply))
    return Opened(reply, None)


def _litellm(wrapper: Any, is_async: bool) -> tuple[Any, Tap]:
    """Callers test its type, so they get a view of it under a subclass."""
    events, tap = _iterator(wrapper, is_async)
    view: Any = object.__new__(_view_of(wrapper.__class__))
    view.__dict__, view._tapped = vars(wrapper), (events, tap, wrapper)
    return view, tap


@cache
def _view_of(base: type) -> type:
    class View(base):  # type: ignore[misc]
        __slots__ = ("_tapped",)

        def __next__(self) -> Any:
            events, tap, wrapper = self._tapped
            if tap.is_async:  # a sync call under `asend`
                return tap.ahead.popleft() if tap.ahead else next(wrapper)
            return next(events)

        async def __anext__(self) -> Any:
            events, tap, wrapper = self._tapped
            if not tap.is_async:
                return tap.ahead.popleft() if tap.ahead else await anext(wrapper)
            return await anext(events)

        def close(self) -> None:
            self._tapped[1].finish()
            self._tapped[2].close()

        async def aclose(self) -> None:
            await self._tapped[1].aclose()

        def __del__(self) -> None:
            pass

    View.__name__ = base.__name__
    return View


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
