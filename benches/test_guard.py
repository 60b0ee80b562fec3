"""`fit` and `send`: warm (one step appended since the last call) and cold (reloaded from JSON)."""

import asyncio
import json
import subprocess
import sys
import time
import tracemalloc
import uuid
from functools import partial

import orjson
import pytest
from bytebudget import Guard

from benches import shapes
from tests.support.wires import CHAT, WIRES, png

MB = 10**6
SIZES = {"4KB": 4000, "1MB": MB, "50MB": 50 * MB, "500MB": 500 * MB}
EACH_SIZE = [pytest.param(name, marks=[pytest.mark.slow] * (name == "500MB")) for name in SIZES]
PASSES = {"warm": (1, "x", 1.1), "cold": (5, "x", 5.5)}
"""For `fit`, against one memchr pass: the target, the unit, and what has been reached."""
AS_THEY_ARE = {"images": "repair"}
"""For the reference workload, whose padded blank pictures would re-encode to next to nothing."""
REPLY = CHAT.reply("Done.", 1000, 900)


def guard(**settings):
    return Guard(namespace=uuid.uuid4().hex, **settings)


@pytest.fixture(scope="module")
def reference():
    return shapes.reference_workload()


def reloader(request):
    saved = orjson.dumps(request)
    return lambda: orjson.loads(saved)


def appender(request, run):
    """Each request has a new last step. `run` has just seen the one before it, untimed."""
    key = next(key for key in ("messages", "input", "contents") if key in request)
    step = min(3, len(request[key]) - 1)
    earlier = request | {key: request[key][:-step]}

    def setup():
        run(earlier)
        return earlier | {key: earlier[key] + shapes.reloaded(request[key][-step:])}

    return setup


def agent(size, wire=CHAT):
    """Mostly screenshots of 700 KB, with 3 KB of text a step."""
    if size < MB:
        return shapes.small()
    return wire.request(wire.agent(size // 930_000, 693_000, text=3000))


@pytest.mark.parametrize("state", ["warm", "cold"])
def test_fit_the_reference_workload(race, targets, reference, state):
    fit = guard(limit="16MiB", **AS_THEY_ARE).fit
    setup = reloader(reference) if state == "cold" else appender(reference, fit)
    body, rounds = orjson.dumps(reference), 8 if state == "cold" else 30
    seconds = race(
        fit, setup=setup, rounds=rounds, orjson=orjson.dumps, memchr=lambda _: body.find(0)
    )
    what = f"fit, the reference workload under 16 MiB, {state}"
    targets.note(what, seconds["ours"] * 1000, " ms")
    passes = seconds["ours"] / seconds["memchr"]
    targets.at_most(f"{what}, against one memchr pass", passes, *PASSES[state])
    goal = 15 if state == "warm" else 1
    targets.at_least(
        f"{what}, against orjson.dumps", seconds["orjson"] / seconds["ours"], goal, "x"
    )


@pytest.mark.parametrize("state", ["warm", "cold"])
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_fit_and_send_at_each_size(race, targets, request, size, state):
    history, ours = agent(size), guard(limit="16MiB", strategy="offload")
    setup = reloader(history) if state == "cold" else appender(history, ours.fit)
    seconds = race(
        lambda body: ours.send(body, lambda _: REPLY),
        setup=setup,
        rounds=2 if size > 50 * MB else 10 if size > MB else 200,
        fit=ours.fit,
        orjson=orjson.dumps,
    )
    for name, key in (("send", "ours"), ("fit", "fit"), ("orjson.dumps", "orjson")):
        targets.note(f"{name}, {request.node.callspec.id}", seconds[key] * 1000, " ms")


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_fit_in_each_format(race, targets, wire):
    history, fit = agent(50 * MB, wire), guard(limit="16MiB").fit
    seconds = race(fit, setup=appender(history, fit))
    targets.note(f"fit, 50 MB of {wire}, warm", seconds["ours"] * 1000, " ms")


@pytest.mark.parametrize(
    ("shape", "strategy"),
    [("images", "offload"), ("album", "offload"), ("text", "compact"), ("text", "rolling")],
)
def test_ten_times_the_history(race, targets, shape, strategy):
    def history(steps):
        if shape == "images":
            return CHAT.request(CHAT.agent(steps, 20_000))
        if shape == "album":
            task = CHAT.user("Sort these.", *(CHAT.image(png(20_000, -n)) for n in range(steps)))
            return CHAT.request([task, *CHAT.agent(steps)[1:]])
        turns = ([CHAT.user(f"Question {n}"), CHAT.answer(f"{n} " * 200)] for n in range(steps))
        return CHAT.request([*(message for turn in turns for message in turn), CHAT.user("And?")])

    short, long, fit = history(300), history(3000), guard(limit="4MB", strategy=strategy).fit
    seconds = race(lambda: fit(long), rounds=10, short=lambda: fit(short))
    what = f"fit, ten times the steps ({shape}, {strategy})"
    targets.at_most(what, seconds["ours"] / seconds["short"], 12, "x", reached=10)


def test_extra_memory(targets, reference):
    fit, request = guard(limit="16MiB", **AS_THEY_ARE).fit, reloader(reference)()
    fit(shapes.small())
    tracemalloc.start()
    fit(request)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    targets.at_most("fit, Python memory beside the request", 100 * peak / 50_390_000, 5, "%")


def longest_stall(make_call):
    """The median, over nine calls, of the longest that an event loop goes without a turn."""

    async def once(call):
        running = asyncio.ensure_future(call())
        longest, last = 0, time.perf_counter()
        while not running.done():
            await asyncio.sleep(0.0002)
            longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
        running.result()
        return longest

    with asyncio.Runner() as runner:
        return sorted(runner.run(once(make_call())) for _ in range(9))[4]


@pytest.mark.parametrize("state", ["warm", "cold"])
def test_the_event_loop_keeps_turning(targets, reference, state):
    ours = guard(limit="16MiB", strategy="offload", **AS_THEY_ARE)
    load = reloader(reference) if state == "cold" else appender(reference, ours.fit)

    async def call(_):
        return REPLY

    stall = longest_stall(lambda: partial(ours.asend, load(), call))
    targets.at_most(f"asend, 50 MB, {state}: longest stall of the loop", stall * 1000, 2, " ms")


def test_import_and_one_estimate(targets):
    code = "import time; t = time.perf_counter(); import bytebudget; "
    code += "bytebudget.estimate({'messages': []}); print(time.perf_counter() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    targets.at_most("import bytebudget and one estimate", seconds * 1000, 30, " ms")


def test_a_small_call_against_the_standard_library(race, targets):
    ours, request = guard(), CHAT.request(CHAT.agent(3, text=1000))
    seconds = race(
        lambda: ours.send(request, lambda _: REPLY),
        json=lambda: json.dumps(request),
        rounds=20,
        calls=100,
    )
    targets.at_most(
        "send, 4 KB, against json.dumps", seconds["ours"] / seconds["json"], 2, "x", reached=5.5
    )
