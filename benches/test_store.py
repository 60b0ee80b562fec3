"""What the stores and the ledger cost, each against a peer in the same run."""

import json
import os
import time
import timeit
from typing import NamedTuple

import pytest
from bytebudget import usage_report
from bytebudget._observe.usage import record
from bytebudget._store import Kind, Row, Store

from benches.test_guard import EACH_SIZE, REPLY, SIZES, agent, guard, reloader
from tests.support.redis_server import redis_server  # noqa: F401
from tests.support.stores import any_store, shared_spec  # noqa: F401
from tests.unit.observe.test_usage_report import DAY, call, chat

SMALL_CALL = {"model": "m", "messages": [{"role": "user", "content": "word " * 40}] * 20}
shared = pytest.mark.parametrize("any_store", ["sqlite", "redis"], indirect=True)


def fastest(work, number):
    return min(timeit.repeat(work, number=number, repeat=7)) / number


def keys(count):
    return [Kind.CHECKPOINT + os.urandom(32) for _ in range(count)]


def test_a_small_call_s_work_in_memory_against_encoding_the_call(race, targets):
    store, wanted, key, entry = Store(), keys(19), Kind.CALL + os.urandom(32), call(chat(5))
    store.put(wanted[0], b"summary")
    wanted.append(key)

    def work():
        store.get(wanted)
        store.put(key, b"record")
        record(store, entry)

    seconds = race(work, peer=lambda: json.dumps(SMALL_CALL), calls=2000)
    what = "the memory store's part in a small call, against json.dumps of it"
    targets.at_most(what, seconds["ours"] / seconds["peer"], 0.25, "x", reached=0.2)


@shared
def test_writing_behind_against_waiting(race, targets, request, any_store):  # noqa: F811
    store, entry = any_store(), call(chat(5))

    def work():
        store.put(Kind.CALL, b"record")
        record(store, entry)

    seconds = race(work, peer=lambda: (work(), store.flush()), calls=20)
    what = f"{request.node.callspec.id}: writing behind, against waiting"
    targets.at_most(what, seconds["ours"] / seconds["peer"], 0.05, "x")


def test_ten_times_the_keys(race, targets, request, any_store):  # noqa: F811
    store, few, many = any_store(), keys(2000), keys(20_000)
    seconds = race(lambda: store.get(many), peer=lambda: store.get(few), calls=2)
    what = f"{request.node.callspec.id}: ten times the keys"
    targets.at_most(what, seconds["ours"] / seconds["peer"], 15, "x", reached=11)


@pytest.mark.parametrize("size", EACH_SIZE)
def test_send_through_a_shared_store(race, targets, request, shared_spec, size):  # noqa: F811
    history = agent(SIZES[size])
    with guard(limit="16MiB", strategy="offload", store=shared_spec) as ours:

        def send(body):
            ours.send(body, lambda _: REPLY)

        rounds = 2 if size == "500MB" else 20
        send(history)
        ours.flush()
        seconds = race(send, setup=reloader(history), rounds=rounds, warm=lambda _: send(history))
    for state, key in (("warm", "warm"), ("cold", "ours")):
        targets.note(f"send, {request.node.callspec.id}-{state}", seconds[key] * 1000, " ms")


class Priced(NamedTuple):
    """A call that is priced already, since pricing a million would take minutes."""

    priced: Row
    time: float

    def row(self):
        return self.priced._replace(time=self.time)


@shared
def test_a_report_of_a_million_calls(benchmark, targets, request, any_store):  # noqa: F811
    store, now = any_store(), time.time()
    rows = [call(chat(5), model=f"gpt-4o-{n}").row() for n in range(20)]

    def fill(count):
        for n in range(count):
            store.note(Priced(rows[n % 20], now - 29 * DAY * (1 - n / count)))
            if n % 5000 == 0:
                store.flush()

    fill(10_000)
    small = fastest(lambda: usage_report(store), 1)
    fill(990_000)
    report = benchmark.pedantic(usage_report, (store,), rounds=7)
    assert sum(line.calls for line in report.last_30_days) == 1_000_000
    what = f"{request.node.callspec.id}: a report of a million calls, against one of 10,000"
    targets.at_most(what, fastest(lambda: usage_report(store), 1) / small, 3, "x")
