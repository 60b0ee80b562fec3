"""A call leaves nothing of its history behind."""

import gc

import bytebudget
import pytest
from bytebudget._request.index import Index

from tests.support.provider import Provider, grow
from tests.support.stores import until
from tests.support.wires import CHAT, png, words


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
@pytest.mark.parametrize("limit", [100_000, None], ids=["known", "learned"])
def test_no_cycle_holds_a_history(strategy, limit):
    def histories():
        return sum(type(thing) is Index for thing in gc.get_objects())

    def step(n):
        return [CHAT.answer(words(1500, n)), CHAT.user("And this?", CHAT.image(png(5000, n)))]

    before = histories()
    with bytebudget.Guard(strategy=strategy, limit=limit) as guard:
        grow(guard, Provider(limit=100_000), 16, step)
    until(lambda: histories() <= before, seconds=5)  # a summary's thread may still be ending
