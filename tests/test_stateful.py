"""Conversations under random limits and mishaps, with every promise checked after each call.

`CALLS=100000 pytest tests/test_stateful.py` is the long run.
"""

import asyncio
import copy
import json
import os
import random

import pytest
from bytebudget import Guard
from bytebudget.store import Store
from bytebudget.store.memory import Memory

from tests.pictures import pdf
from tests.provider import Provider, Refusal
from tests.wires import BEDROCK, RESPONSES, WIRES, images_in, notes_in, png, unmarked, words

CALLS = int(os.environ.get("CALLS", "2500"))
LENGTH = 50
ONCE_FAILED = [552]
PDF = pdf(2)
MISHAPS = {
    "overloaded": lambda: Refusal(529, "Overloaded, SECRET"),
    "rate limit": lambda: Refusal(429, "Too many tokens, SECRET"),
    "timeout": lambda: TimeoutError("SECRET"),
    "cancelled": asyncio.CancelledError,
}


class FlakyBackend(Memory):
    down = False

    def get(self, keys):
        if self.down:
            raise OSError("SECRET")
        return super().get(keys)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.wire = WIRES[seed % len(WIRES)]
        self.strategy = ("compact", "offload", "rolling")[seed // len(WIRES) % 3]
        caps = {"limit": rng.randrange(60_000, 200_000)}
        if rng.random() < 0.3:
            caps["max_images"] = rng.randrange(1, 12)
        if rng.random() < 0.4 and self.strategy == "compact":
            caps["window"] = rng.randrange(8000, 30_000)
        self.provider = Provider(self.wire, rule=self.rule, **caps)
        # What the guard is not told, it has to learn.
        self.told = {key: cap for key, cap in caps.items() if rng.random() < 0.6}
        self.backend = FlakyBackend()
        self.store = Store(self.backend if rng.random() < 0.3 else None)
        self.events, self.count, self.mishap = [], 0, None
        self.messages = [self.wire.user("SECRET task", *self.media())]
        self.previous = None
        self.restart()

    def restart(self):
        self.guard = Guard(strategy=self.strategy, on_event=self.events.append, **self.told)
        object.__setattr__(self.guard._context, "store", self.store)

    def rule(self, got):
        if got.is_summary and self.rng.random() < 0.25:
            failure = self.rng.choice([{"text": ""}, {"tool": True}, {"cut_off": True}, None])
            if failure is None:
                raise MISHAPS["overloaded"]()
            return failure
        if self.mishap and not (got.is_summary and self.strategy == "rolling"):
            raise self.mishap
        return {"text": "SECRET summary" if got.is_summary else "SECRET reply"}

    def media(self):
        rng, wire = self.rng, self.wire
        return [
            wire.pdf(PDF + rng.randbytes(rng.randrange(9000)))
            if rng.random() < 0.1
            else wire.image(png(rng.randrange(300, 12_000), rng.random(), 640, 480))
            for _ in range(rng.choice([0, 1, 1, 1, 2]))
        ]

    def grow(self):
        rng, wire, self.count = self.rng, self.wire, self.count + 1
        most = 3000 if self.strategy == "compact" else 200  # only compaction can shed text
        text = f"SECRET {self.count} " + words(rng.randrange(1, most), self.count)
        kind = rng.random()
        if kind < 0.1 and wire is RESPONSES:
            self.messages += wire.computer_step(self.count, png(9000, self.count, 640, 480))
        elif kind < 0.6:
            self.messages += wire.step(self.count, text, *self.media())
        else:
            answer = text + words(2000 * (self.strategy == "rolling"), self.count)
            self.messages += [wire.answer(answer), wire.user(text, *self.media())]
        return len(self.messages)

    def live(self):
        ends = [1]
        for _ in range(LENGTH):
            luck = self.rng.random()
            if luck < 0.05:
                del ends[self.rng.randrange(len(ends)) + 1 :]
                self.messages, self.previous = self.messages[: ends[-1]], None
            elif luck < 0.15:
                self.restart()
                if self.wire is not BEDROCK:
                    self.messages = json.loads(json.dumps(self.messages))
            elif luck < 0.2:
                self.backend.down = not self.backend.down
            ends.append(self.grow())
            self.mishap = self.rng.choice(list(MISHAPS.values()))() if luck > 0.92 else None
            self.call()
        self.backend.down = False

    def call(self):
        request = self.wire.request(list(self.messages))
        original = copy.deepcopy(request)
        self.events.clear()
        self.provider.received.clear()
        if self.mishap:
            with pytest.raises(type(self.mishap)):
                self.send(request)
            self.previous = None
        else:
            assert self.send(request)
            self.check(request)
        assert request == original
        assert "SECRET" not in repr(self.events)

    def send(self, request):
        async def asend():
            async with self.guard:
                return await self.guard.asend(request, self.provider.acall)

        if self.rng.random() < 0.1 or isinstance(self.mishap, asyncio.CancelledError):
            try:
                return asyncio.run(asend())
            finally:
                self.restart()
        reply = self.guard.send(request, self.provider)
        self.guard.flush()
        return reply

    def check(self, request):
        provider, key = self.provider, self.wire.key
        (got,) = provider.calls
        own = [each for each in provider.received if not each.is_summary]
        edits = [e for e in self.events if e.kind not in ("prefix", "warning", "recover", "roll")]

        if not edits:
            assert unmarked(got.request) == unmarked(request)
            assert got.request is request or self.strategy == "rolling"
        else:
            assert notes_in(got.request)

        for each in provider.received:
            self.wire.check(each.request)
            assert len(each.body) <= self.told.get("limit", len(each.body))
            assert len(images_in(each.request)) <= self.told.get("max_images", 999)
        assert len(own) <= 6
        assert sum(event.kind == "compact" for event in self.events) <= 1

        settled = all(event.repeated for event in edits) and len(own) == 1
        if self.previous and settled and self.strategy != "rolling":
            was, had = self.previous
            if had == {event.kind for event in edits}:
                assert got.history[: len(was)] == was
        self.previous = (
            got.history,
            {"checkpoint" if e.kind == "compact" else e.kind for e in edits},
        )

        if not provider.window:
            again = self.guard.fit(got.request)
            assert again.request is got.request or again.request[key] == got.history


@pytest.mark.parametrize("seed", sorted({*range(CALLS // LENGTH), *ONCE_FAILED}))
def test_every_promise_after_every_call(seed, caplog):
    World(seed).live()
    assert "SECRET" not in caplog.text
