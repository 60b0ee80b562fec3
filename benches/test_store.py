"""What the stores and the ledger cost, each against a peer in the same run."""

import json
import os
import time
import timeit
from typing import NamedTuple

import pytest
from bytebudget import usage_report
from bytebudget.cache.usage import record
from bytebudget.store import Kind, Row, Store

from tests.redis_server import redis_server  # noqa: F401
from tests.stores import any_store  # noqa: F401
from tests.test_usage_report import DAY, call, chat

SMALL_CALL = {"model": "m", "messages": [{"role": "user", "content": "word " * 40}] * 20}
shared = pytest.mark.parametrize("any_store", ["sqlite", "redis"], indirect=True)


def fastest(work, number):
    return min(timeit.repeat(work, number=number, repeat=7)) / number


def ratio(benchmark, work, peer, number):
    benchmark.pedantic(work, rounds=7, iterations=number)
    ours, theirs = fastest(work, number), fastest(peer, number)
    benchmark.extra_info.update(seconds=ours, peer_seconds=theirs)
    return ours / theirs


def keys(count):
    return [Kind.CHECKPOINT + os.urandom(32) for _ in range(count)]


def test_a_small_call_s_work_in_memory_against_encoding_the_call(benchmark):
    store, wanted, trace, entry = Store(), keys(19), Kind.TRACE + os.urandom(32), call(chat(5))
    store.put(wanted[0], b"summary")
    wanted.append(trace)

    def work():
        store.get(wanted)
        store.put(trace, b"trace")
        record(store, entry)

    assert ratio(benchmark, work, lambda: json.dumps(SMALL_CALL), 2000) < 0.25


@shared
def test_writing_behind_against_waiting(benchmark, any_store):  # noqa: F811
    store, entry = any_store(), call(chat(5))

    def work():
        store.put(Kind.TRACE, b"trace")
        record(store, entry)

    assert ratio(benchmark, work, lambda: (work(), store.flush()), 20) < 0.05


def test_ten_times_the_keys(benchmark, any_store):  # noqa: F811
    store, few, many = any_store(), keys(2000), keys(20_000)
    assert ratio(benchmark, lambda: store.get(many), lambda: store.get(few), 2) < 15


class Priced(NamedTuple):
    """A call that is priced already, since pricing a million would take minutes."""

    priced: Row
    time: float

    def row(self):
        return self.priced._replace(time=self.time)


@shared
def test_a_report_of_a_million_calls_against_one_of_ten_thousand(benchmark, any_store):  # noqa: F811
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
    assert fastest(lambda: usage_report(store), 1) < 3 * small
