"""Sizing beside the fastest encoders. Every timing is of strings that nothing has seen before."""

import ctypes
import itertools
import json
import platform
import re
import statistics
import threading
import time
from pathlib import Path

import msgspec
import orjson
import pytest
from bytebudget import estimate, measure
from bytebudget._core import Schema, index, sweep

from benches import shapes

# Each shape, and how many times faster than orjson `estimate` must be on it.
SHAPES = {
    "reference_workload": 100,
    "bare_base64": 100,
    "code": 40,
    "chinese": 40,
    "json_in_strings": 40,
    "clustered_escapes": 40,
    "many_messages": 6,
}
# How many memchr passes `measure` has been brought down to, where that is not about 1.3.
PASSES = {"code": 1.7, "many_messages": 3.5}
CHAT = Schema(nests=["content"], media_types=["image_url"], marker_keys=["cache_control"])


def indexed(request):
    return index(request["messages"], CHAT, False, (",", ":"))


def by_orjson(request):
    return len(orjson.dumps(request))


def by_msgspec(request):
    return len(msgspec.json.encode(request))


def by_json(request):
    return len(shapes.dumps(request))


class Shape:
    def __init__(self, name):
        self.name = name
        self.body = shapes.dumps(getattr(shapes, name)())

    def fresh(self):
        sweep()
        return msgspec.json.decode(self.body)

    def memchr(self, request):
        """One pass over as many bytes, which is the least that reading them all can take."""
        assert self.body.find(0) < 0


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return Shape(request.param)


@pytest.fixture(scope="module")
def measure_speedups():
    return {}


def test_speed(shape, race, targets, measure_speedups):
    seconds = race(
        measure,
        setup=shape.fresh,
        estimate=estimate,
        index=indexed,
        orjson=by_orjson,
        memchr=shape.memchr,
    )
    name, request = shape.name, shape.fresh()
    assert measure(request) == len(shape.body)
    assert 0.99 <= estimate(request) / len(shape.body) <= 1.05

    if len(request["messages"]) <= 2000:
        targets.at_most(f"{name}: estimate", seconds["estimate"] * 1e3, 2, " ms")
    speedup = {key: seconds["orjson"] / value for key, value in seconds.items()}
    targets.at_least(f"{name}: estimate against orjson", speedup["estimate"], SHAPES[name], "x")
    targets.at_least(f"{name}: measure against orjson", speedup["ours"], 3, "x")
    targets.at_least(f"{name}: cold index against orjson", speedup["index"], 1, "x")

    passes = seconds["ours"] / seconds["memchr"]
    targets.at_most(
        f"{name}: measure against one memchr pass", passes, 2, "x", PASSES.get(name, 1.3)
    )

    measure_speedups[name] = speedup["ours"]
    if len(measure_speedups) == len(SHAPES):
        mean = statistics.geometric_mean(measure_speedups.values())
        targets.at_least("geometric mean: measure against orjson", mean, 4, "x")


def test_other_encoders(shape, race, targets):
    seconds = race(measure, setup=shape.fresh, rounds=2, msgspec=by_msgspec, json=by_json)
    for peer in ("msgspec", "json"):
        targets.note(f"{shape.name}: measure against {peer}", seconds[peer] / seconds["ours"], "x")


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def extra_memory(function, request):
    """The rise in peak resident memory, which counts Rust's allocations as well as Python's."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    function(request)
    return resident("VmHWM") - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux and glibc")
def test_extra_memory(shape, targets):
    assert extra_memory(by_json, shape.fresh()) > 40e6, "the gauge must see an encoder's buffer"
    sizing = max(extra_memory(function, shape.fresh()) for function in (measure, estimate))
    targets.at_most(f"{shape.name}: extra memory", sizing / 1e6, 1, " MB")
    indexing = extra_memory(indexed, shape.fresh())
    targets.note(f"{shape.name}: index's memory, results included", indexing / 1e6, " MB")


def longest_wait(function, request):
    """The longest that a thread which wakes all the time is kept waiting during the call."""
    ticks, done = [], threading.Event()

    def tick():
        while not done.is_set():
            time.sleep(0.0001)
            ticks.append(time.perf_counter())

    thread = threading.Thread(target=tick)
    thread.start()
    start = time.perf_counter()
    function(request)
    end = time.perf_counter()
    done.set()
    thread.join()
    moments = [start, *(moment for moment in ticks if start < moment < end), end]
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def test_other_threads_keep_running(shape, targets):
    wait = max(
        min(longest_wait(function, shape.fresh()) for _ in range(5))
        for function in (measure, indexed)
    )
    targets.at_most(f"{shape.name}: longest wait of another thread", wait * 1e3, 2, " ms")


def test_small_request(race, targets):
    request = json.loads(shapes.dumps(shapes.small()))
    seconds = race(
        measure,
        setup=lambda: request,
        rounds=50,
        calls=200,
        estimate=estimate,
        index=indexed,
        orjson=by_orjson,
    )
    targets.at_least("4 KB: measure against orjson", seconds["orjson"] / seconds["ours"], 1, "x")
    speedup = seconds["orjson"] / seconds["estimate"]
    targets.at_least("4 KB: estimate against orjson", speedup, 1, "x")
    targets.note("4 KB: warm index", seconds["index"] * 1e6, " µs")


def test_warm_index(race, targets):
    request = shapes.reference_workload()
    assert len(indexed(request).media) == 54
    seconds = race(lambda: indexed(request), rounds=50)
    targets.note("reference_workload: warm index", seconds["ours"] * 1e3, " ms")
