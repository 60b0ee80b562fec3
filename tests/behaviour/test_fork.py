"""A guard made before `fork` works in the child, whatever other threads were doing."""

import faulthandler
import itertools
import os
import subprocess
import sys
import threading
import traceback
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import bytebudget
import openai
import pytest
from bytebudget._media import compress
from bytebudget._request import index as model

from tests.support.provider import Provider, grow
from tests.support.wires import CHAT, png, words

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"),
]

LIMIT = 100_000
numbers = itertools.count()


def in_child(work):
    """Fails, with the child's traceback on stderr, if `work` raises or hangs there."""
    if not (child := os.fork()):
        try:
            watchdog = threading.Timer(20, give_up)
            watchdog.start()
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def give_up():
    faulthandler.dump_traceback(2)
    os._exit(2)


def converse(guard):
    """A new conversation that outgrows the limit, with images that need repair."""
    first, provider = 100 * next(numbers) + 10**9 * os.getpid(), Provider(limit=LIMIT)

    def step(n):
        mislabelled = CHAT.image(png(5000, first + n), "image/jpeg")
        return [CHAT.answer(words(1500, first + n)), CHAT.user("And this?", mislabelled)]

    grow(guard, provider, 14, step)
    guard.flush()
    assert len(provider.calls) == 14
    return provider


@contextmanager
def meanwhile(work, threads):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work()

    workers = [threading.Thread(target=repeat) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        stop.set()
        for worker in workers:
            worker.join()


def fork_among_calls(strategy, store):
    guard = bytebudget.Guard(limit=LIMIT, strategy=strategy, store=store)

    def check():
        summaries = converse(guard).summaries
        assert bool(summaries) == (strategy != "offload")
        assert bytebudget.usage_report(store).calls

    check()
    with meanwhile(lambda: converse(guard), threads=3):
        for _ in range(4):
            in_child(check)
    check()


every_strategy = pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])


@every_strategy
def test_with_the_default_store(strategy):
    fork_among_calls(strategy, None)


@every_strategy
def test_with_a_shared_store(strategy, shared_spec):
    fork_among_calls(strategy, shared_spec)


def test_a_wrapped_client():
    with Provider(limit=LIMIT, received=deque(maxlen=0)).serve() as url:
        client = bytebudget.wrap(openai.OpenAI(base_url=f"{url}/v1", api_key="none"), limit=LIMIT)
        with client:
            in_child(lambda: client.chat.completions.create(**CHAT.request(CHAT.agent(9, 20_000))))


@pytest.mark.parametrize(
    ("module", "name", "work"),
    [
        (model, "image_tokens", lambda: converse(bytebudget.Guard(limit=LIMIT))),
        (compress, "content_bytes", lambda: bytebudget.compress_image(png(1000)).data),
    ],
    ids=["history", "compress"],
)
def test_a_thread_that_is_working_out_a_cached_property(monkeypatch, module, name, work):
    original, inside, forked = getattr(module, name), threading.Event(), threading.Event()

    def pause(*arguments):
        frames = traceback.extract_stack()
        if not inside.is_set() and any(frame.name == "__get__" for frame in frames):
            inside.set()
            forked.wait()
        return original(*arguments)

    monkeypatch.setattr(module, name, pause)
    with meanwhile(work, threads=1):
        try:
            assert inside.wait(20)
            in_child(work)
        finally:
            forked.set()


def test_a_thread_that_is_loading_pillow_for_the_first_image():
    script = """if True:
        import time
        from tests.behaviour.test_fork import *
        guard = bytebudget.Guard(max_image_edge=100)
        request = CHAT.request(CHAT.agent(1, 1000))
        def fit():
            assert guard.fit(request).actions[0].kind == "repair"
        assert "PIL" not in sys.modules
        with meanwhile(fit, threads=1):
            while "PIL.Image" not in sys.modules:
                time.sleep(0.0001)
            in_child(fit)
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
