"""Fifty conversations at once, with the real SDK and no limit set, through nginx's 1 MiB cap."""

import asyncio
import ctypes
import gc
import mmap
import multiprocessing
import platform
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import bytebudget
import openai
import pytest

from tests.support.provider import Provider
from tests.support.real_servers import nginx
from tests.support.wires import CHAT, png, words

pytestmark = [
    pytest.mark.servers,
    pytest.mark.heavy,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux and glibc"),
]

THREADS = TASKS = 25
SCREENSHOT_BYTES = 45_000
EARLIER_STEPS = 14
"""Each conversation is resumed with this many, a little under the cap."""
RECORD_BYTES = 3000
"""What the default store and the monitor keep of a call, until they reach their bounds."""


def resident():
    """The process's memory, less what malloc has been given back."""
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def requests(history, number, steps):
    """Grows `history` by a new screenshot a call. A third of the conversations are streamed."""
    history.append(CHAT.user(f"Fix page {number}."))
    for step in range(-EARLIER_STEPS, steps):
        n = 1000 * (number + 1) + step
        screenshot = CHAT.image(png.__wrapped__(SCREENSHOT_BYTES, n))
        history += CHAT.step(n, words(300, n), screenshot)
        if step >= 0:
            yield CHAT.request(history, stream=number % 3 == 0)


def converse(client, number, steps):
    history = []
    for request in requests(history, number, steps):
        reply = client.chat.completions.create(**request)
        assert list(reply) if request["stream"] else reply.choices
    return history


async def aconverse(client, number, steps):
    history = []
    for request in requests(history, number, steps):
        reply = await client.chat.completions.create(**request)
        assert [chunk async for chunk in reply] if request["stream"] else reply.choices
    return history


async def soak(url, waves, steps):
    """The events, and the memory: once warm, with each wave's histories held, and at the end."""
    events, loop = Counter(), asyncio.get_running_loop()
    guard = bytebudget.Guard(on_event=lambda event: events.update([(event.kind, event.reason)]))
    options = {"base_url": f"{url}/v1", "api_key": "none", "max_retries": 0}
    client = bytebudget.wrap(openai.OpenAI(**options), guard=guard)
    aclient = bytebudget.wrap(openai.AsyncOpenAI(**options), guard=guard)
    threads, numbers = ThreadPoolExecutor(THREADS), iter(range(10**6))

    def wave(steps):
        return asyncio.gather(
            *(
                loop.run_in_executor(threads, converse, client, next(numbers), steps)
                for _ in range(THREADS)
            ),
            *(aconverse(aclient, next(numbers), steps) for _ in range(TASKS)),
        )

    async def idle():
        await asyncio.sleep(0.1)  # the loop lets go of its last results
        gc.collect()
        return resident()

    await wave(1)
    before, held = await idle(), []
    for _ in range(waves):
        histories = await wave(steps)
        held.append(resident())
        del histories
    return events, before, held, await idle()


def run(*arguments):
    try:
        return asyncio.run(soak(*arguments))
    except openai.APIError as error:  # which cannot be unpickled
        raise AssertionError(f"a caller got {error!r}") from error


@pytest.fixture
def one_heap(monkeypatch):
    """`malloc_trim` leaves some free memory in each thread's own heap."""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


@pytest.mark.usefixtures("one_heap")
@pytest.mark.parametrize(("waves", "steps"), [(2, 6), pytest.param(5, 20, marks=pytest.mark.slow)])
def test_no_size_error_reaches_a_caller_and_memory_comes_back(tmp_path, waves, steps):
    provider = Provider(received=deque(maxlen=0))
    with (
        provider.serve() as upstream,
        nginx(upstream, tmp_path) as url,
        # A process of its own, whose memory is the callers' alone
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        events, before, held, after = process.submit(run, url, waves, steps).result()
    print(events, "MB:", [size // 10**6 for size in (before, *held, after)])

    assert events["recover", "body_too_large"]
    assert events["compact", "payload"] >= (THREADS + TASKS) * waves
    # One conversation may teach a limit just under what another has already sent.
    warnings = {reason for kind, reason in events if kind == "warning"}
    assert warnings <= {"summary_without_images", "store", "learned_limit"}
    one_wave = (THREADS + TASKS) * (EARLIER_STEPS + steps) * SCREENSHOT_BYTES * 4 / 3
    allowed = one_wave / 6 + RECORD_BYTES * (THREADS + TASKS) * steps * waves
    assert max(held) < held[0] + allowed
    assert after < before + allowed
