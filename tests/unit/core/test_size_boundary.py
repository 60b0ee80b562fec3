"""The native boundary: bad input, limits, callbacks, threads and reference counts."""

import collections.abc
import contextlib
import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from bytebudget import RequestError, estimate, measure
from bytebudget._core import Schema, digest, index, plain, sweep, tokens


def surveyed(value):
    return index([value], Schema(nests=["content"]), False, (",", ":"))


every_walk = pytest.mark.parametrize("walk", [measure, estimate, plain, digest, surveyed])


class Callback:
    """Looks like a pydantic model, and runs `action` in the middle of a walk."""

    def __init__(self, action):
        self.action = action

    def model_dump(self, **_):
        return self.action()


def nested(depth):
    value = "core"
    for level in range(depth):
        value = [value] if level % 2 else {"content": value}
    return value


def run_python(script):
    """In a process of its own, where a crash or a hang fails just this test."""
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=root)


@every_walk
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "is of type set"),
        (object(), "is of type object"),
        ({(1, 2): 3}, "has a key of type tuple"),
        ({b"key": 3}, "has a key of type bytes"),
        (Callback(lambda: 1 / 0), "raised ZeroDivisionError"),
        (range(10**12), "is past the limit of 10000000 values"),
    ],
)
def test_errors_name_the_path(walk, value, message):
    with pytest.raises(RequestError, match=rf"\.messages\[1\]\.content {message}"):
        walk({"messages": [{}, {"role": "user", "content": value}]})


def test_an_int_too_long_for_json_dumps():
    with pytest.raises(RequestError, match=r"request\.seed raised ValueError") as caught:
        measure({"seed": 10**5000})
    assert "digits" in str(caught.value.__cause__)


def test_errors_quote_no_text():
    def fail():
        raise ValueError("a secret")

    with pytest.raises(RequestError) as caught:
        measure({"input": {"a": 1, "a secret": Callback(fail)}})
    assert str(caught.value) == "request.input[key 1] raised ValueError when it was read"


def test_survey_names_the_item_at_fault_after_new_strings():
    items = ["old", "new" * 100, {"content": {1}}]
    with pytest.raises(RequestError, match=r"^items\[2\]\.content is of type set"):
        index(items, Schema(), False, (",", ":"))


@every_walk
def test_an_interrupt_is_not_wrapped(walk):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        walk([Callback(interrupt)])


@every_walk
def test_an_iterator_is_not_consumed(walk):
    messages = (number for number in range(3))
    with pytest.raises(RequestError, match="messages is an iterator"):
        walk({"messages": messages})
    assert list(messages) == [0, 1, 2]


@every_walk
@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_cycle(walk, kind):
    message = kind()
    message["content"] = [1, (message,)]
    with pytest.raises(RequestError, match=r"\.messages\[0\]\.content\[1\]\[0\] refers back"):
        walk({"messages": [message]})


@every_walk
def test_the_depth_limit(walk):
    walk(nested(999))
    with pytest.raises(RequestError, match="more than 1000 levels") as caught:
        walk(nested(1001))
    assert len(str(caught.value)) < 200


@every_walk
def test_shared_lists_cannot_multiply_the_work(walk):
    laughs = [None]
    for _ in range(30):
        laughs = [laughs] * 10
    with pytest.raises(RequestError, match="limit of 10000000 values"):
        walk(laughs)


@every_walk
def test_a_shared_string_cannot_multiply_the_work(walk):
    with pytest.raises(RequestError, match="limit of 8000000000 characters"):
        walk(["x" * 10**7] * 10**6)


def test_a_size_past_32_bits():
    assert measure([bytes(3 * 10**6)] * 2000) == 2000 * (4 * 10**6 + 3) + 1


def test_a_sequence_that_never_ends():
    class Endless(collections.abc.Sequence):
        __len__ = staticmethod(lambda: 1)
        __getitem__ = None
        __iter__ = staticmethod(lambda: iter(int, 1))

    with pytest.raises(RequestError, match="limit of 10000000 values"):
        measure(Endless())


@every_walk
@pytest.mark.parametrize("change", ["clear", "grow", "re-enter"])
def test_a_callback_that_changes_the_request(walk, change):
    def action():
        if change == "clear":
            request["content"].clear()
            request.clear()
            sweep()
            gc.collect()
        elif change == "grow":
            request.update(dict.fromkeys(range(1000)))
        else:
            assert measure("é" * 100_000) == 200_002
            surveyed("é" * len(request) * 1000)
        return "dumped"

    long = "x" * 100_000
    request = {"a": long + "a", "content": [long + "b", Callback(action), long + "c"], "z": 1}
    assert walk(request)


@every_walk
def test_another_thread_that_changes_the_request(walk):
    request = {"content": []}
    stop = threading.Event()

    def churn():
        while not stop.wait(0.0001):
            request["content"][:] = [{"content": str(n) * 2000} for n in range(1500)]
            request[len(request)] = None
            sweep()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        while len(request) < 20:
            assert walk(request)
    finally:
        stop.set()
        thread.join()


def test_deep_nesting_on_a_small_stack():
    run_python("""if True:
        import threading
        from tests.unit.core.test_size_boundary import *
        value, done = nested(999), []
        walks = measure, estimate, plain, digest, surveyed
        try:
            threading.stack_size(64 * 1024)
        except ValueError:  # the least that Linux on Arm allows
            threading.stack_size(128 * 1024)
        thread = threading.Thread(target=lambda: done.extend(walk(value) for walk in walks))
        thread.start()
        thread.join()
        assert len(done) == 5
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_two_threads_still_work_after_a_fork():
    run_python("""if True:
        import os
        from bytebudget._core import digest, measure
        def work():
            text = "é" * int("20000000")
            return measure(text), digest(text)
        before = work()
        if os.fork() == 0:
            os._exit(work() != before)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("walk", [measure, estimate, plain, digest, surveyed, tokens])
@pytest.mark.parametrize("length", [5, 500, 1_000_000])
@pytest.mark.parametrize("character", "é中😀")
def test_no_utf8_copy_is_left_in_a_string(walk, length, character):
    text = character * length
    size = sys.getsizeof(text)
    walk(text if walk is tokens else {text: text})
    assert sys.getsizeof(text) == size


@every_walk
@pytest.mark.parametrize("last", [None, object()], ids=["success", "error"])
def test_no_reference_is_leaked(walk, last):
    key, inner = "key" * len("abc"), [1.5, "x" * len("abc")]
    request = {key: (inner, Callback(lambda: inner)), "last": last}
    watched = [key, inner, *inner, request]
    before = list(map(sys.getrefcount, watched))
    with contextlib.suppress(RequestError):
        walk(request)
    assert list(map(sys.getrefcount, watched)) == before
