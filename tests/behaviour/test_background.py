"""`background=True`: no call waits for a summary while its request fits."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import bytebudget
import openai
import pytest
from bytebudget import Guard

from tests.behaviour.test_clearing import coding, history, whole
from tests.behaviour.test_rolling import until
from tests.behaviour.test_signed import binds_thinking, think, thinking_in
from tests.support.clients import in_loop, kinds
from tests.support.provider import SUMMARY, Provider, Rejection, grow, rewrites
from tests.support.stores import worker
from tests.support.wires import ANTHROPIC, CHAT, text_in, unmarked, words

LIMIT = 200_000
DUE, FULL = 40, 48
"""The steps at which a Chat history is past the trigger, and past the limit."""


def background(**settings):
    return Guard(limit=LIMIT, background=True, **settings)


def slow_summaries(wire=CHAT):
    """A provider whose summaries take until `release` is set."""

    def rule(got):
        assert not got.is_summary or provider.release.wait(30)

    provider = Provider(wire, limit=LIMIT, rule=rule)
    provider.release = threading.Event()
    return provider


def request_at(steps):
    return CHAT.request(history(CHAT, steps))


@pytest.mark.parametrize("lag", [0, 3, 6])
def test_no_call_waits_and_each_summary_costs_one_rewrite(wire, lag, events):
    guard = Guard(limit=2 * LIMIT, background=True, on_event=events.append)
    provider, messages, started_at = slow_summaries(wire), [wire.user("Fix it.")], None
    provider.limit = 2 * LIMIT
    for n in range(170):
        messages += coding(wire)(n)
        guard.send(wire.request(list(messages)), provider)  # one that waited would never return
        if started_at is None and guard._context.background._running:
            started_at = n
        if started_at is not None and n == started_at + lag:
            provider.release.set()
            guard.flush()
            provider.release.clear()
            started_at = None
    assert not provider.refused
    assert rewrites([got.history for got in provider.calls]) == len(provider.summaries) == 2
    assert [event.reason for event in events.of("compact")] == ["payload"] * 2
    assert not events.of("offload") + events.of("warning")
    kept = whole(provider.calls[-1].request, 170)
    assert kept == list(range(kept[0], 170))


def test_the_summary_is_of_the_request_that_was_just_cached():
    guard, provider = background(), Provider()
    for steps in range(DUE + 2):
        guard.send(request_at(steps), provider)
        guard.flush()
    [(call, summary)] = [pair for pair in pairwise(provider.received) if pair[1].is_summary]
    assert unmarked(summary.history[:-1]) == unmarked(call.history)
    assert SUMMARY in text_in(provider.calls[-1].request)


def test_a_call_that_would_lose_something_waits_for_the_running_summary(events):
    guard, provider = background(on_event=events.append), slow_summaries()
    guard.send(request_at(DUE), provider)
    until(lambda: provider.summaries)
    with ThreadPoolExecutor() as thread:
        waiting = thread.submit(guard.send, request_at(FULL), provider)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        provider.release.set()
        waiting.result()
    assert len(provider.summaries) == 1
    assert whole(provider.calls[-1].request, FULL) == list(range(DUE, FULL))


@in_loop
async def test_an_async_call_waits_without_blocking_its_loop():
    guard, provider, release = background(), Provider(limit=LIMIT), asyncio.Event()

    async def call(request):
        if "The conversation so far" in text_in(request["messages"][-1]):
            await release.wait()
        return provider(request)

    await guard.asend(request_at(DUE), call)
    waiting = asyncio.create_task(guard.asend(request_at(FULL), call))
    await asyncio.sleep(0.1)
    assert not waiting.done()
    release.set()
    await waiting
    assert (len(provider.summaries), provider.refused) == (1, [])


def test_with_none_running_a_call_that_cannot_fit_makes_its_own():
    background().send(request_at(FULL), provider := Provider(limit=LIMIT))
    assert SUMMARY in text_in(provider.calls[0].request)


def test_a_summary_that_fails_costs_only_a_warning_and_is_tried_again(events):
    def rule(got):
        if got.is_summary and len(provider.summaries) == 1:
            raise Rejection(529, "Overloaded")

    guard, provider = background(on_event=events.append), Provider(limit=LIMIT, rule=rule)
    for steps in range(FULL):
        guard.send(request_at(steps), provider)
        guard.flush()
    assert [got.status for got in provider.summaries] == [529, 200]
    assert len(events.of("warning", "summary_failed")) == 1
    assert not events.of("offload")


@pytest.mark.parametrize("lag", [0, 2])
def test_bound_thinking_is_left_out_up_to_the_call_that_first_used_the_summary(lag, shared_spec):
    provider, waited = slow_summaries(ANTHROPIC), []
    wait = provider.rule
    provider.rule = lambda got: wait(got) or binds_thinking(got)
    guard = worker(shared_spec, limit=LIMIT, background=True)

    def step(n):
        waited.extend(guard._context.background._running)
        if len(waited) > lag:
            provider.release.set()
            guard.flush()
        return coding(ANTHROPIC)(n)

    messages = think(provider, guard, 45, "claude-fable-5-1", step)
    guard.flush()
    think(provider, worker(shared_spec, limit=LIMIT), 3, "claude-fable-5-1", step, messages)
    assert (len(provider.summaries), provider.refused) == (1, [])
    assert len(thinking_in(provider.calls[-1].request)) > 3


def test_users_with_one_opening_get_their_own_summaries():
    def rule(got):
        return {"text": f"{SUMMARY} {got.history[0]['content']}"}

    guard, provider = background(), Provider(rule=rule)
    for steps in (DUE, DUE + 1):
        for user in ("For Ada.", "For Bob."):
            guard.send(CHAT.request(history(CHAT, steps), user), provider)
            guard.flush()
    assert "Ada" not in text_in(provider.calls[-1].request)


@kinds("chat", "responses", "anthropic", "gemini", "converse", "invoke", "httpx2")
@pytest.mark.parametrize("stream", [False, True])
@in_loop
async def test_through_each_client(kind, stream, gateway):
    guard = gateway.guard(limit=LIMIT, background=True)
    async with kind.client(guard) as client:
        for steps in (DUE, DUE + 1):
            await kind.say(client, history(kind.wire, steps), stream)
            await guard.aflush()
    assert [got.is_summary for got in gateway.received] == [False, True, False]
    assert SUMMARY in text_in(gateway.calls[-1].request)


def test_closing_the_client_loses_only_the_summary(events):
    provider, guard = slow_summaries(), background(on_event=events.append)
    with provider.serve() as url:
        for steps in (DUE, DUE + 1):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            with bytebudget.wrap(client, guard=guard) as wrapped:
                wrapped.chat.completions.create(**request_at(steps))
        provider.release.set()
        guard.flush()
    assert [len(whole(got.request, DUE + 1)) for got in provider.calls] == [DUE, DUE + 1]


def test_leaving_the_loop_loses_only_the_summary(events):
    guard, provider = background(on_event=events.append), Provider(limit=LIMIT)

    async def call(request):
        if "The conversation so far" in text_in(request["messages"][-1]):
            await asyncio.sleep(600)
        return provider(request)

    asyncio.run(guard.asend(request_at(DUE), call))
    assert "loop ended" in events.of("warning", "summary_failed")[0].message
    guard.send(request_at(FULL), provider)
    assert SUMMARY in text_in(provider.calls[-1].request)


def test_a_sync_call_does_not_wait_for_a_task_of_the_loop_that_it_blocks():
    guard, provider = background(), Provider(limit=LIMIT)

    async def main():
        await guard.asend(request_at(DUE), provider.acall)
        guard.send(request_at(FULL), provider)

    asyncio.run(main())
    assert SUMMARY in text_in(provider.calls[-1].request)


def test_a_running_summary_does_not_hold_up_exit():
    code = "from tests.behaviour.test_background import *\n"
    code += "background().send(request_at(DUE), slow_summaries())"
    done = subprocess.run([sys.executable, "-c", code], timeout=25, capture_output=True, check=True)
    assert b"Traceback" not in done.stderr


def test_it_is_off_by_default():
    provider = Provider()
    grow(Guard(limit=LIMIT), provider, DUE, lambda n: CHAT.step(n, words(4100, n)))
    assert SUMMARY in text_in(provider.calls[-1].request)


@pytest.mark.parametrize("strategy", ["compact", "rolling"])
@in_loop
async def test_a_summary_does_not_read_what_the_caller_writes_into_its_dicts_later(strategy):
    guard, provider = background(strategy=strategy), Provider()
    request = CHAT.request([*history(CHAT, DUE), CHAT.answer("Done."), CHAT.user("Thanks.")])
    await guard.asend(request, provider.acall)
    for message in request["messages"][:2]:
        message["content"] = "Bob's secret"
    await guard.aflush()
    assert [b"Bob" in got.body for got in provider.summaries] == [False]


def test_flushing_never_waits_for_itself():
    async def main():
        with background() as guard:
            await guard.asend(request_at(DUE), Provider().acall)

    asyncio.run(main())
    provider = Provider()
    guard = background(namespace="another", on_event=lambda event: guard.flush())
    guard.send(request_at(DUE), provider)
    guard.flush()
    assert len(provider.summaries) == 1
