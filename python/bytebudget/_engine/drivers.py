"""Carrying out a flow's effects. The async driver differs only where something waits."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any, NamedTuple, Protocol

from bytebudget._engine import background, sharing
from bytebudget._engine.context import Context
from bytebudget._engine.effects import (
    Add,
    Await,
    Discard,
    Effect,
    Flow,
    Join,
    Load,
    OnComplete,
    Save,
    Send,
    Spawn,
    Summarize,
    T,
    Unblock,
)
from bytebudget._engine.lengths import encoded_lengths
from bytebudget._media import work
from bytebudget._observe.observer import Observer
from bytebudget._plan.needs import Encode, EncodeAhead, Fetch
from bytebudget._plan.outcomes import Accepted, Failure, Outcome, Response
from bytebudget.errors import CompactionError


class Transport(Protocol):
    """How one kind of client sends a request and reads what comes back."""

    def send(self, send: Send) -> Outcome: ...

    def asend(self, send: Send) -> Awaitable[Outcome]: ...

    def failure_of(self, error: Exception) -> Failure | None:
        """What an exception says of the provider. None for the application's own."""


class Driver:
    __slots__ = ("_downloads", "context", "observer", "transport")

    def __init__(self, context: Context, transport: Transport) -> None:
        self.context, self.transport = context, transport
        self.observer = Observer(context.listener, context.store)
        self._downloads: dict[str, str | None] = {}

    def run(self, flow: Flow[T]) -> T:
        try:
            effect = next(flow)
            while True:
                effect = self._step(flow, effect)
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            flow.close()
            self.observer.deliver()

    def _step(self, flow: Flow[T], effect: Effect) -> Effect:
        try:
            answer = self._perform(effect)
        except Exception as error:
            return self._throw(flow, effect, error)
        return flow.send(answer)

    def _throw(self, flow: Flow[T], effect: Effect, error: Exception) -> Effect:
        """A provider's error is an answer. Any other is the flow's to handle, or its caller's."""
        failure = isinstance(effect, Send | Summarize) and self.transport.failure_of(error)
        return flow.send(failure) if failure else flow.throw(error)

    def _perform(self, effect: Effect) -> Any:
        store = self.context.store
        match effect:
            case Load():
                return store.peek(effect.keys) if effect.local else store.get(effect.keys)
            case Save():
                for key, value in effect.records.items():
                    store.put(key, value)
                store.nothing_below = min(store.nothing_below, effect.concerns)
                for key in effect.renew:
                    store.renew(key)
            case Send():
                self.observer.deliver()
                return self.transport.send(effect)
            case OnComplete():
                effect.listen(partial(self._complete, effect.flow))
            case Encode() if effect.lengths_only:
                return encoded_lengths(effect.images, store)
            case Encode():
                return work.Batch.of(effect.images).repaired()
            case EncodeAhead():
                work.Batch.of(effect.images).start()
            case Fetch():
                fetch = work.downloaded_lengths if effect.lengths_only else work.download_all
                return fetch(effect.urls, effect.settings, effect.scope, self._downloads)
            case Add():
                return store.add(effect.key, effect.value)
            case Summarize():
                self.observer.deliver()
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
            case Await():
                background.wait_for(effect.keys)
            case Spawn():
                self._spawn(effect)
        return None

    def _complete(self, flow: Callable[[Response], Flow[None]], response: Response) -> None:
        self.run(flow(response))

    def _summarize(self, effect: Summarize) -> Any:
        assert self.context.summarize
        return self.context.summarize(effect.request)

    def _spawn(self, job: Spawn) -> None:
        self.context.background.in_thread(job, partial(self.run, job.flow))


class _Done(NamedTuple):
    result: Any


_ON_THE_LOOP = Send | Summarize | Discard | Join | Await | OnComplete | Spawn


class AsyncDriver(Driver):
    """Runs the flow of a heavy call in a worker thread, and comes back to the loop to wait."""

    __slots__ = ()

    async def arun(self, flow: Flow[T], is_heavy: bool = True) -> T:
        resume: Callable[[], Effect] = partial(next, flow)
        in_thread = is_heavy
        try:
            while True:
                advance = partial(self._advance, flow, resume, in_thread)
                effect = await off_loop(advance) if in_thread else advance()
                self.observer.deliver()
                if isinstance(effect, _Done):
                    result: T = effect.result
                    return result
                if not isinstance(effect, _ON_THE_LOOP):
                    is_heavy |= isinstance(effect, Unblock)
                    resume, in_thread = partial(self._step, flow, effect), True
                    continue
                try:
                    answer = await self._aperform(effect)
                except Exception as error:
                    resume, in_thread = partial(self._throw, flow, effect, error), is_heavy
                else:
                    # Once a reply is on its way to the caller, little is left to do.
                    is_reply = isinstance(effect, Send) and not effect.summary
                    is_heavy &= not (is_reply and isinstance(answer, Accepted))
                    resume, in_thread = partial(flow.send, answer), is_heavy
        finally:
            with suppress(ValueError):  # after a cancellation, a thread may still be in it
                flow.close()
            self.observer.deliver()

    def _advance(
        self, flow: Flow[T], resume: Callable[[], Effect], may_block: bool
    ) -> Effect | _Done:
        """Run `flow` up to an effect that has to be carried out somewhere else."""
        try:
            effect = resume()
            while not isinstance(effect, _ON_THE_LOOP) and (may_block or not self._blocks(effect)):
                if may_block and isinstance(effect, Load) and not effect.local:
                    time.sleep(0)  # between indexing and planning, the loop gets the GIL
                effect = self._step(flow, effect)
        except StopIteration as done:
            return _Done(done.value)
        return effect

    def _blocks(self, effect: Effect) -> bool:
        is_remote = isinstance(effect, Add) or (isinstance(effect, Load) and not effect.local)
        return self.context.store.blocking if is_remote else not isinstance(effect, Load | Save)

    async def _aperform(self, effect: Effect) -> Any:
        match effect:
            case Send():
                return await self.transport.asend(effect)
            case Summarize():
                return await settled(await off_loop(partial(self._summarize, effect)))
            case Discard():
                with suppress(Exception):
                    return await settled(self._perform(effect))
            case Join():
                return await sharing.ajoin((id(self.context.store), effect.key))
            case Await():
                return await background.await_for(effect.keys)
            case _:
                return self._perform(effect)

    def _spawn(self, job: Spawn) -> None:
        self.context.background.in_task(job, partial(self.arun, job.flow))


async def off_loop(run: Callable[[], T]) -> T:
    from anyio import to_thread

    return await to_thread.run_sync(run, abandon_on_cancel=True)


async def settled(value: Any) -> Any:
    return await value if isawaitable(value) else value
