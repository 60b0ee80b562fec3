"""Requests whose objects change them, lie about themselves or nest deeply while they are read."""

import gc
import random
from contextlib import suppress

import pytest
from bytebudget import Guard, RequestError, estimate, measure
from bytebudget._core import digest, plain

from tests.support.wires import CHAT, png
from tests.unit.core.test_size_boundary import nested, surveyed

pytestmark = pytest.mark.degrades


def unruly(seed):
    rng, containers = random.Random(seed), []

    def meddle():
        victim = rng.choice(containers)
        if rng.random() < 0.5:
            victim.clear()
            gc.collect(0)
        elif isinstance(victim, dict):
            victim.update(dict.fromkeys(map(str, range(rng.randrange(50)))))
        else:
            victim.insert(0, "é" * rng.randrange(500))

    def meddler(base, *methods):
        def after_meddling(name):
            return lambda *args, **kwargs: meddle() or getattr(base, name)(*args, **kwargs)

        body = {name: after_meddling(name) for name in methods}
        return type("Meddler", (base,), body | {"__del__": lambda _: meddle()})

    class Model:
        def model_dump(self, **_):
            return meddle() or value(2)

    class Liar(list):
        def __len__(self):
            return rng.choice([0, 1, 10**6])

    text = meddler(str, "__hash__", "__len__", "__str__")
    dicts = dict, dict, meddler(dict, "items", "__len__")
    lists = list, list, Liar, meddler(list, "__iter__", "__len__")
    keys = "content", "type", "text", "cache_control", "image_url", text("content"), 1, None

    def value(depth):
        kind = rng.randrange(5 if depth else 2)
        if kind == 0:
            return rng.choice([str, text])(rng.choice("a中😀") * rng.choice([1, 200, 70_000]))
        if kind == 1:
            return rng.choice([Model(), bytearray(300), 1.5, "image_url", CHAT.image(png(200))])
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        if kind == 2:
            containers.append(rng.choice(dicts)((rng.choice(keys), item) for item in items))
        else:
            containers.append(rng.choice(lists)(items))
        return containers[-1]

    messages = []
    containers.append(messages)
    messages += [{"role": "user", "content": value(3)} for _ in range(4)]
    if seed % 10 == 0:
        messages.append(nested(rng.choice([990, 100_000])))
    return {"model": "test", "messages": messages}


def fit(request):
    return Guard(limit=50_000).fit(request)


@pytest.mark.parametrize("walk", [measure, estimate, plain, digest, surveyed, fit])
def test_each_walk_gives_an_answer_or_a_request_error(walk):
    answers = []
    for seed in range(100):
        with suppress(RequestError):
            answers.append(bool(walk(unruly(seed))))
    assert sum(answers) > 50
