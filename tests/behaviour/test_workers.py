"""Worker processes that take turns on one conversation, and share only a store."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import bytebudget
import pytest

from tests.support.wires import CHAT

LIMIT, STEPS = 200_000, 48


@cache
def worker_client(store, namespace):
    from openai import OpenAI

    guard = bytebudget.Guard(store=store, namespace=namespace)
    return guard, bytebudget.wrap(OpenAI(), guard=guard)


def take_turn(store, namespace, steps, flush=True):
    """The history is built afresh, as if loaded from a database. The limit has to be learned."""
    guard, client = worker_client(store, namespace)
    reply = client.chat.completions.create(**CHAT.request(CHAT.agent(steps, 9_000)))
    if flush:
        guard.flush()
    return os.getpid(), reply.choices[0].message.content


@contextmanager
def workers():
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(4)]


def converse(pools, store, namespace, steps=range(1, STEPS + 1), **how):
    turns = [
        pools[n % len(pools)].submit(take_turn, store, namespace, n, **how).result(60)
        for n in steps
    ]
    assert {text for _, text in turns} == {"Done."}
    assert len({pid for pid, _ in turns}) == len(pools)


@pytest.mark.servers
@pytest.mark.heavy
def test_four_workers_send_what_one_does(redis_server, gateway):
    gateway.limit, store = LIMIT, redis_server.url
    with workers() as pools:
        converse(pools[:1], store, "alone")
        alone, gateway.received = gateway.received, []
        converse(pools, store, "in turns")
    assert [got.body for got in gateway.received] == [got.body for got in alone]
    assert len(gateway.summaries) >= 3
    assert len(gateway.refused) == 1
    [model] = bytebudget.usage_report(store).last_7_days
    assert model.summary_calls == 2 * len(gateway.summaries)
    assert model.calls == 2 * STEPS + model.summary_calls


@pytest.mark.servers
@pytest.mark.heavy
@pytest.mark.degrades
def test_every_call_is_answered_when_redis_is_killed_midway(redis_server, gateway):
    gateway.limit, half = LIMIT, STEPS // 2
    with workers() as pools:
        converse(pools, redis_server.url, "a", range(1, half + 1), flush=False)
        assert gateway.summaries
        redis_server.kill()
        # In its place, a port that takes connections and never answers: each costs a timeout.
        with socket.create_server(("127.0.0.1", redis_server.port), backlog=STEPS) as silent:
            converse(pools, redis_server.url, "a", range(half + 1, STEPS + 1), flush=False)
            silent.setblocking(False)
            attempts = 0
            with suppress(BlockingIOError):
                while True:
                    silent.accept()[0].close()
                    attempts += 1
    assert len(gateway.calls) == STEPS
    assert attempts <= half // 2
