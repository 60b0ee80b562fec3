"""Carrying out a flow's effects. The async driver differs only where something waits."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any

from bytebudget.errors import CompactionError
from bytebudget.guard import sharing
from bytebudget.guard.context import Context
from bytebudget.guard.effects import (
    Add,
    Discard,
    Effect,
    Flow,
    Join,
    Load,
    Send,
    Spawn,
    Summarize,
    T,
    Then,
    Work,
    off_loop,
)
from bytebudget.guard.outcomes import Failure
from bytebudget.guard.replies import areceive, failure_of, receive

Transport = Callable[[Send], Any]


class Driver:
    __slots__ = ("context", "transport")

    def __init__(self, context: Context, transport: Transport) -> None:
        self.context, self.transport = context, transport

    def run(self, flow: Flow[T]) -> T:
        try:
            effect = next(flow)
            while True:
                try:
                    answer = self._perform(effect)
                except Exception as error:
                    effect = _throw(flow, effect, error)
                else:
                    effect = flow.send(answer)
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            flow.close()

    def _perform(self, effect: Effect) -> Any:
        store = self.context.store
        match effect:
            case Work():
                return effect.run()
            case Load():
                return store.peek(effect.keys) if effect.local else store.get(effect.keys)
            case Send():
                return receive(self.transport(effect), effect)
            case Then(accepted=accepted, flow=flow):
                if accepted.listen:
                    return accepted.listen(lambda response: self.run(flow(response)))
                return accepted.response and self.run(flow(accepted.response))
            case Add():
                return store.add(effect.key, effect.value)
            case Summarize():
                if iscoroutine(answer := self._summarize(effect)):
                    answer.close()
                    raise CompactionError(
                        "an async summariser needs asend, acompact or an async client"
                    )
                return answer
            case Discard():
                with suppress(Exception):
                    return effect.failure.close and effect.failure.close()
            case Join():
                return sharing.join((id(store), effect.key))
            case Spawn():
                return self._spawn(effect)

    def _summarize(self, effect: Summarize) -> Any:
        assert self.context.summarize
        return self.context.summarize(effect.request)

    def _spawn(self, job: Spawn) -> None:
        self.context.background.in_thread(job, partial(self.run, job.flow))


class AsyncDriver(Driver):
    __slots__ = ()

    async def arun(self, flow: Flow[T]) -> T:
        try:
            effect = next(flow)
            while True:
                try:
                    answer = await self._aperform(effect)
                except Exception as error:
                    effect = _throw(flow, effect, error)
                else:
                    effect = flow.send(answer)
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            flow.close()

    async def _aperform(self, effect: Effect) -> Any:
        store = self.context.store
        match effect:
            case Work() if effect.is_slow():
                return await off_loop(effect.run)
            case Load(local=False) | Add() if store.blocking:
                return await off_loop(partial(self._perform, effect))
            case Send():
                return await areceive(await _settled(self.transport(effect)), effect)
            case Summarize():
                return await _settled(await off_loop(partial(self._summarize, effect)))
            case Discard():
                with suppress(Exception):
                    return await _settled(self._perform(effect))
            case Join():
                return await sharing.ajoin((id(store), effect.key))
            case _:
                return self._perform(effect)

    def _spawn(self, job: Spawn) -> None:
        self.context.background.in_task(job, partial(self.arun, job.flow))


def _throw(flow: Flow[Any], effect: Effect, error: Exception) -> Effect:
    """A provider's error is an answer. Any other is the flow's to handle, or its caller's."""
    failure: Failure | None = failure_of(error) if isinstance(effect, Send | Summarize) else None
    return flow.send(failure) if failure else flow.throw(error)


async def _settled(value: Any) -> Any:
    return await value if isawaitable(value) else value
