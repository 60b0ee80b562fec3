"""The pipeline does no I/O: it is a generator that yields what it needs. Two drivers provide it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class Send:
    """Send a request, and give back the reply or throw in the error."""

    request: Any
    summary: bool = False
    """Whether the reply is the guard's own to read, and not the caller's."""
    timeout: float | None = None
    via: Callable[[Any], Any] | None = None
    """The caller's own summariser, to be called in place of the transport."""

    def over(self, transport: "Transport") -> Any:
        return self.via(self.request) if self.via else transport(self)


@dataclass(slots=True)
class Work:
    """Call a function that may block: on the store, on an image, or on a long scan."""

    run: Callable[[], Any]
    is_slow: Callable[[], bool]
    """Whether it has to leave an event loop. Only the async driver asks."""


Flow = Generator[Send | Work, Any, T]
Transport = Callable[[Send], Any]


def work(run: Callable[[], T], is_slow: Callable[[], bool]) -> Flow[T]:
    result: T = yield Work(run, is_slow)
    return result


def drive(flow: Flow[T], transport: Transport) -> T:
    try:
        need = next(flow)
        while True:
            try:
                answer = need.run() if isinstance(need, Work) else need.over(transport)
            except Exception as error:
                need = flow.throw(error)
            else:
                need = flow.send(answer)
    except StopIteration as done:
        result: T = done.value
        return result
    finally:
        flow.close()


async def adrive(flow: Flow[T], transport: Transport) -> T:
    try:
        need = next(flow)
        while True:
            try:
                answer = await _provide(need, transport)
            except Exception as error:
                need = flow.throw(error)
            else:
                need = flow.send(answer)
    except StopIteration as done:
        result: T = done.value
        return result
    finally:
        flow.close()


async def _provide(need: Send | Work, transport: Transport) -> Any:
    if isinstance(need, Work):
        return await off_loop(need.run) if need.is_slow() else need.run()
    answer = await off_loop(lambda: need.over(transport)) if need.via else transport(need)
    return await answer if isawaitable(answer) else answer


async def off_loop(run: Callable[[], T]) -> T:
    from anyio import to_thread

    return await to_thread.run_sync(run, abandon_on_cancel=True)
