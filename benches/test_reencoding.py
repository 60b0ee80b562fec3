"""`images="auto"` on Chromium's screenshots, with default settings and only `limit` given."""

import base64
import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import pyvips
from bytebudget._config.settings import MiB, Settings
from bytebudget._formats import FORMATS
from bytebudget._media import work
from bytebudget._request.kinds import ObjectRequest
from bytebudget._simulate.replay import Replay
from PIL import Image

from benches.test_guard import REPLY, appender, guard
from tests.behaviour.test_reencoding import files_of, wait_for_work_ahead
from tests.support.pages import CHROMIUM, FULL_HD, RETINA, TESSERACT, screenshots, words_in
from tests.support.pictures import load, psnr
from tests.support.wires import ANTHROPIC, png, words

pytestmark = pytest.mark.skipif(not (CHROMIUM and TESSERACT), reason="needs Chromium and tesseract")

SONNET, EVERY_PIXEL, UNKNOWN = "claude-sonnet-4-5", "gpt-5.6", "qwen3-vl"
SEEN = (1389, 868)
"""The size at which Sonnet sees a retina screenshot."""
slow = pytest.mark.slow


def request_of(files, model=SONNET):
    messages = ANTHROPIC.agent(0)
    for number, file in enumerate(files):
        messages += ANTHROPIC.step(number, words(300, number), ANTHROPIC.image(file))
    return ANTHROPIC.request(messages, model=model)


def replay_of(files, model, limit):
    format, request = FORMATS["anthropic"], ObjectRequest(request_of(files, model))
    history = request.index(format, format.dialect, model, lambda _: None)
    return Replay(history, Settings(limit=limit), None, None)


def reencoded(files, limit, model=SONNET):
    """As the guard sends them, each in a request of its own that is too large."""
    fit, ballast = guard(limit=limit).fit, png(limit, width=8, height=8)
    return [files_of(fit(request_of([ballast, file], model)).request)[-1] for file in files]


def forget():
    """As a process that has encoded nothing."""
    wait_for_work_ahead()
    for memo in (work._repaired, work._lengths):
        memo._values.clear()


@pytest.mark.parametrize(
    ("size", "model", "mebibytes", "visible", "rewrites"),
    [
        (RETINA, SONNET, 10, 22, 2),
        (RETINA, EVERY_PIXEL, 10, 12, 6),
        (RETINA, SONNET, 1, 4, 13),
        pytest.param(RETINA, UNKNOWN, 10, None, None, marks=slow),
        pytest.param(FULL_HD, SONNET, 10, None, None, marks=slow),
        pytest.param(FULL_HD, SONNET, 1, None, None, marks=slow),
    ],
)
def test_64_steps(targets, size, model, mebibytes, visible, rewrites):
    replay = replay_of(screenshots(64, size), model, mebibytes * MiB)
    what, ours = f"{size[0]} px, {model}, {mebibytes} MiB", replay.run("compact").figures
    if visible:
        targets.at_least(f"{what}: images visible", ours["images_visible"], visible, "", visible)
        targets.at_most(f"{what}: rewrites", ours["rewrites"], rewrites, "", rewrites)
    for policy in ("compact", "offload", "no re-encoding", "last three images"):
        run = replay.run(policy).figures
        cost = f", ${run['cost']:.2f}" if run["cost"] else ""
        counts = ", ".join(f"{run[name]} {name}" for name in ("rewrites", "summaries", "refusals"))
        targets.note(f"{what}, {policy}: {counts}{cost}; visible", run["images_visible"])


@slow
@pytest.mark.parametrize(("model", "mebibytes"), [(SONNET, 10), (EVERY_PIXEL, 10), (SONNET, 1)])
def test_real_sizes_against_an_allowance(targets, model, mebibytes):
    """An allowance that blurs no page has to be what the densest one needs."""
    limit = mebibytes * MiB
    allowance = max(map(len, reencoded(screenshots(10), limit, model)))
    replay = replay_of([png(allowance, n) for n in range(64)], model, limit)
    run = replay.run("compact").figures
    what = f"{model}, {mebibytes} MiB, {allowance // 1000} KB each"
    targets.note(f"{what}: {run['rewrites']} rewrites; visible", run["images_visible"])


@pytest.mark.parametrize(
    ("size", "model", "mebibytes"),
    [
        pytest.param(RETINA, SONNET, 1, marks=slow),
        (FULL_HD, SONNET, 1),
        pytest.param(RETINA, SONNET, 10, marks=slow),
        pytest.param(RETINA, EVERY_PIXEL, 1, marks=slow),
        pytest.param(FULL_HD, EVERY_PIXEL, 1, marks=slow),
        pytest.param(FULL_HD, UNKNOWN, 1, marks=slow),
    ],
)
def test_small_text(targets, size, model, mebibytes):
    def words_read(file, sent):
        """Of the lossless picture at the size that was sent, and of those, in what was sent."""
        sent = load(sent)
        lossless = words_in(load(file).resize(sent.size, Image.Resampling.BICUBIC))
        return lossless.total(), (lossless & words_in(sent)).total()

    files = screenshots(10, size)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        counts = threads.map(words_read, files, reencoded(files, mebibytes * MiB, model))
    before, after = map(sum, zip(*counts, strict=True))
    what = f"{size[0]} px, {model}, {mebibytes} MiB: words that tesseract still reads"
    targets.at_least(what, 100 * after / before, 95, "%")


def test_a_batch_against_libvips(race, targets):
    """Both go from base64 to base64 on every core. libvips gets the quality that matches ours."""
    files = screenshots(10)
    request, fit = request_of(files), guard(limit="10MiB").fit
    texts = [base64.b64encode(file) for file in files]
    lossless = [load(file).resize(SEEN, Image.Resampling.LANCZOS) for file in files]
    pyvips.cache_set_max(0)

    def libvips(effort, quality):
        def shrink(text):
            image = pyvips.Image.thumbnail_buffer(base64.b64decode(text), SEEN[0], height=SEEN[1])
            return base64.b64encode(image.webpsave_buffer(Q=quality, effort=effort, strip=True))

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(shrink, texts))

    def weigh(results):
        pairs = zip(map(load, results), lossless, strict=True)
        return sum(map(len, results)), sum(psnr(*pair) for pair in pairs) / len(results)

    size, decibels = weigh(files_of(fit(request).request))
    targets.note(f"re-encoded for Sonnet at 10 MiB: {decibels:.1f} dB", size / 10_000, " KB")
    peers = {}
    for effort in (2, 4):
        for quality in range(45, 100, 5):
            theirs = weigh(list(map(base64.b64decode, libvips(effort, quality))))
            if theirs[1] >= decibels - 0.1:
                break
        peers[f"effort {effort}"] = lambda _, chosen=(effort, quality): libvips(*chosen)
        what = f"bytes, against libvips at effort {effort}, Q {quality}, {theirs[1]:.1f} dB"
        targets.at_most(what, size / theirs[0], 1, "x")
    seconds = race(lambda _: fit(request), setup=forget, rounds=4, **peers)
    targets.note("re-encoding ten retina screenshots", seconds["ours"] * 1000, " ms")
    for name, reached in (("effort 2", 1.4), ("effort 4", 2.1)):
        speedup = seconds[name] / seconds["ours"]
        targets.at_least(f"a batch, against libvips at {name}", speedup, 1.5, "x", reached)


@pytest.mark.parametrize("limit", ["10MiB", None])
def test_the_call_that_first_reencodes(targets, limit):
    """The model takes 100 ms to answer, which is all the time there is to work ahead."""
    files, events, seconds = screenshots(64)[:28], [], []
    ours, whole = guard(limit=limit, on_event=events.append), request_of(files)
    reencoded(files[-1:], 10 * MiB)  # so that the codec is loaded
    forget()
    for end in range(1, len(whole["messages"]) + 1, 2):
        start = time.perf_counter()
        ours.send(whole | {"messages": whole["messages"][:end]}, lambda _: REPLY)
        seconds.append((time.perf_counter() - start, any(e.reason == "reencode" for e in events)))
        time.sleep(0.1)
    first, *later = (took for took, is_reencoded in seconds if is_reencoded)
    one = sum(later) / len(later)
    targets.note(f"a later call, with its one new image (limit {limit})", one * 1000, " ms")
    targets.at_most("  the call that first re-encodes, against that", first / one, 2, "x")


def test_a_warm_fit(race, targets):
    request = request_of(screenshots(64))
    auto, repair = guard(limit="10MiB").fit, guard(limit="10MiB", images="repair").fit
    setup = appender(request, lambda earlier: (auto(earlier), repair(earlier)))
    auto(request)
    seconds = race(auto, setup=setup, rounds=30, repair=repair)
    targets.note(
        "a warm fit of 64 retina screenshots, all re-encoded", seconds["ours"] * 1e3, " ms"
    )
    what = '  against images="repair", which sends three of them'
    targets.at_most(what, seconds["ours"] / seconds["repair"], 1.5, "x", reached=1.2)


WORKER = """
import json, sys, time, bytebudget
request, guard = json.load(sys.stdin), bytebudget.Guard(**json.loads(sys.argv[1]))
start = time.perf_counter()
guard.fit(request)
print(time.perf_counter() - start)
"""


@slow
@pytest.mark.parametrize("limit", ["10MiB", "1MiB"])
def test_a_cold_worker(targets, tmp_path, limit):
    options = {"limit": limit, "strategy": "offload", "store": str(tmp_path / "store.db")}
    body = json.dumps(request_of(screenshots(64))).encode()
    for store in ("an empty store", "a store that knows the sizes"):
        took = subprocess.check_output(
            [sys.executable, "-c", WORKER, json.dumps(options)], input=body
        )
        targets.note(f"a new worker's first call, 64 images, {limit}, {store}", float(took), " s")


CROWD = """
import pickle, resource, sys, bytebudget
from concurrent.futures import ThreadPoolExecutor
from benches.test_reencoding import request_of
files, guard = pickle.load(sys.stdin.buffer), bytebudget.Guard(limit="2MiB")
users = [request_of([file + bytes([n, k]) for k, file in enumerate(files)]) for n in range(200)]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with ThreadPoolExecutor(200) as threads:
    assert all(threads.map(lambda request: guard.fit(request).actions, users))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000)
"""


@slow
def test_memory_with_200_conversations_at_once(targets):
    files = pickle.dumps(screenshots(10)[:5])
    grown = subprocess.check_output([sys.executable, "-c", CROWD], input=files)
    targets.at_most("peak memory added by 200 conversations of 5 images", float(grown), 512, " MB")
