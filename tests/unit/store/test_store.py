"""What every store promises, on memory, SQLite and Redis alike."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from bytebudget._store import Kind, Row, backend, open_store

from tests.support.stores import reopen, until

C, T, L = Kind.CHECKPOINT, Kind.CALL, Kind.LIMIT
HOUR, DAY = 3600, 86400


class Note(NamedTuple):
    time: float
    data: bytes = b"row"

    def row(self):
        return Row(self.time, {"n": 1}, self.data)


@pytest.fixture
def retain(monkeypatch):
    """Changes a kind's retention. Name it before the store, which reads it when made."""

    def change(kind, **bounds):
        for table in (backend.SHARED, backend.LOCAL):
            monkeypatch.setitem(table, kind, table[kind]._replace(**bounds))

    return change


def test_get_gives_only_what_is_there(any_store):
    store = any_store()
    odd = {C + bytes(range(256)): b"\0\xff", T + b"": b"", L + b"*[": b"x" * 1_000_000}
    for key, value in odd.items():
        store.put(key, value)
    keys = [*(C + b"%d" % n for n in range(20_000)), *odd, *odd]
    assert store.get(keys) == odd
    assert store.flush()
    assert store.get(keys) == odd
    assert store.get([]) == {}
    assert not store.degraded


def test_it_behaves_as_a_dict_whenever_the_writer_runs(any_store):
    store, model, rng = any_store(), {}, random.Random(1)
    keys = [kind + b"%d" % n for kind in (C, T, L) for n in range(3)]
    for step in range(1500):
        key, value = rng.choice(keys), b"%d" % step
        match rng.choice(["put", "put", "add", "delete", "scan"]):
            case "put":
                store.put(key, value)
                model[key] = value
            case "add":
                assert store.add(key, value) == model.setdefault(key, value)
            case "delete":
                store.delete(key)
                model.pop(key, None)
            case "scan":
                assert store.scan(key[:1]) == {k: v for k, v in model.items() if k[0] == key[0]}
        assert store.get(keys) == model
    assert not store.degraded


def test_the_first_of_racing_threads_wins(any_store):
    store = any_store()

    def race(n):
        return [store.add(C + b"%d" % key, b"%d" % n) for key in range(50)]

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(race, range(8))
    assert all(other == first for other in others)


def test_each_thread_reads_its_own_last_write(any_store):
    store = any_store()

    def work(n):
        key = T + b"%d" % n
        for step in range(200):
            store.put(key, b"%d" % step)
            assert store.get([key]) == {key: b"%d" % step}
        return key

    with ThreadPoolExecutor(4) as pool:
        keys = list(pool.map(work, range(4)))
    assert store.scan(T) == dict.fromkeys(keys, b"199")


def test_renewing_keeps_a_key_alive_and_reading_does_not(any_store, retain):
    retain(C, seconds=1)
    retain(L, seconds=1)
    store = any_store()
    store.add(C + b"read", b"1")
    store.add(C + b"used", b"2")
    store.put(L + b"read", b"3")
    keys = [C + b"read", C + b"used", L + b"read"]
    until(lambda: store.renew(C + b"used") or store.get(keys) == {C + b"used": b"2"})
    store.renew(C + b"read")  # too late
    store.renew(C + b"absent")
    assert store.scan(C) == {C + b"used": b"2"}
    assert store.scan(L) == {}
    assert store.add(C + b"read", b"again") == b"again"


def test_a_copy_expires_with_the_checkpoint_that_it_was_read_from(shared_spec, retain):
    ours = open_store(shared_spec)
    retain(C, seconds=1)
    reopen(shared_spec).add(C + b"read", b"1")
    reopen(shared_spec).add(C + b"raced", b"2")
    assert ours.get([C + b"read"])
    assert ours.add(C + b"raced", b"late") == b"2"
    until(lambda: not ours.get([C + b"read", C + b"raced"]))


def test_peek_gives_what_this_process_wrote_or_read(shared_spec, monkeypatch):
    ours, keys = open_store(shared_spec), [C + b"read", C + b"unread", T + b"written"]
    for key in keys[:2]:
        reopen(shared_spec).add(key, b"theirs")
    ours.get([C + b"read"])
    ours.put(T + b"written", b"ours")
    assert ours.flush()
    monkeypatch.setattr(ours, "_backend", None)
    assert ours.peek(keys) == {C + b"read": b"theirs", T + b"written": b"ours"}
    assert not ours.degraded


def test_kinds_are_bounded_apart(any_store, retain):
    retain(T, entries=20)
    retain(C, entries=3)
    store = any_store()
    for name in (b"a", b"b", b"c"):
        store.add(C + name, name)
        store.flush()
    for n in range(100):
        store.put(T + b"%d" % n, b"")
        store.flush()
    assert store.scan(T).keys() == {T + b"%d" % n for n in range(80, 100)}
    assert store.get([T + b"0"]) == {}

    store.renew(C + b"a")
    store.get([C + b"b"])
    store.flush()
    store.add(C + b"d", b"d")
    store.flush()
    assert store.scan(C).keys() == {C + b"a", C + b"c", C + b"d"}


@pytest.mark.parametrize("any_store", ["memory", "sqlite"], indirect=True)
def test_bytes_are_bounded_too(any_store, retain):
    retain(C, size=1000)
    store = any_store()
    for n in range(10):
        store.add(C + b"%d" % n, b"x" * 300)
        store.flush()
    assert store.scan(C).keys() == {C + b"7", C + b"8", C + b"9"}


def test_totals_are_those_of_the_rows_in_the_window(any_store):
    store, rng, now = any_store(), random.Random(2), time.time()
    times = [now - rng.uniform(0, 31 * DAY) for _ in range(500)]
    for at in times:
        store.note(Note(at))
    for start in (now - rng.uniform(0, 30 * DAY) for _ in range(20)):
        first_hour = -(-start // HOUR) * HOUR
        assert store.totals(start, now)["n"] == sum(at >= first_hour for at in times)


def test_the_list_of_rows_is_bounded_and_the_totals_are_whole(any_store):
    store, now = any_store(), time.time()
    for n in range(12_000):
        store.note(Note(now, b"%d" % n))
        if n % 5000 == 0:
            store.recent(0)
    assert store.recent(2) == [b"11999", b"11998"]
    assert len(store.recent(50_000)) == 10_000
    assert store.totals(now - DAY, now) == {"n": 12_000}


def test_an_entry_that_fails_is_counted_and_spoils_nothing(any_store):
    store, now = any_store(), time.time()
    store.note(object())
    store.note(Note(now))
    assert store.totals(now - DAY, now + HOUR) == {"n": 1, "dropped": 1}
    assert not store.degraded


def test_another_worker_sees_writes_without_a_flush(shared_spec):
    ours, theirs = open_store(shared_spec), reopen(shared_spec)
    ours.put(L + b"k", b"v")
    until(lambda: theirs.get([L + b"k"]))
    assert theirs.add(L + b"k", b"late") == b"v"


def test_a_limit_that_another_worker_deletes_is_gone_at_once(shared_spec):
    ours, theirs = open_store(shared_spec), reopen(shared_spec)
    ours.put(L + b"k", b"v")
    assert ours.flush()
    assert ours.get([L + b"k"])
    theirs.delete(L + b"k")
    assert theirs.flush()
    ours.renew(L + b"k")
    assert ours.flush()
    assert ours.get([L + b"k"]) == ours.peek([L + b"k"]) == {}
