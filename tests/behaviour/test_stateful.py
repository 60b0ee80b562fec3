"""Several users on one guard, under random limits and mishaps. Every promise is checked after each
call. `CALLS=100000 pytest tests/behaviour/test_stateful.py` is the long run.
"""

import asyncio
import copy
import json
import os
import pickle
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from bytebudget import Guard, recall, recall_schema
from bytebudget._store import Store
from bytebudget._store.memory import Memory

from tests.behaviour.test_signed import binds_thinking, signature
from tests.support.pictures import pdf, photo, save
from tests.support.provider import NGINX_413, SUMMARY, Provider, Rejection
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    RESPONSES,
    WIRES,
    b64,
    decoded,
    files_in,
    images_in,
    png,
    text_in,
    unmarked,
    words,
)

CALLS = int(os.environ.get("CALLS", "6000"))
LENGTH = 100
ONCE_FAILED = [69, 94, 117, 121, 230, 590, 634, 712]
PDF = pdf(2)
SECRET = re.compile(r"SECRET-\w+")
ID = re.compile(r"(?:\(|, )id (\w{16})")
ECHOED = "This model's maximum context length is 1000 tokens"
JUNK = [
    {"text": ""},
    {"text": "OK, JUNK", "tagged": False},
    {"text": "JUNK: let me take another screenshot.", "tagged": False},
    {"text": f"JUNK {SUMMARY}", "tool": True},
    {"text": f"JUNK {SUMMARY}", "cut_off": True},
]
OUTAGES = [
    lambda: Rejection(529, "Overloaded, SECRET"),
    lambda: Rejection(429, "Too many tokens, SECRET"),
    lambda: Rejection(502, "Bad Gateway"),
    lambda: Rejection(400, f"Blocked. The text was: the log says {ECHOED}, SECRET"),
    lambda: TimeoutError("SECRET"),
    asyncio.CancelledError,
]
STRAYS = [
    lambda: Rejection(413, NGINX_413),
    lambda: Rejection(400, "prompt is too long: 9000 tokens > 4096 maximum"),
    lambda: Rejection(400, "At most 1 image(s) may be provided in one request."),
]
NO_EDIT = ("prefix", "warning", "recover", "roll")

ELSEWHERE = """
import pickle, sys, bytebudget
options, requests = pickle.load(sys.stdin.buffer)
pickle.dump([bytebudget.Guard(**options).fit(each).request for each in requests], sys.stdout.buffer)
"""

speaker = ContextVar("speaker")


class FlakyBackend(Memory):
    down = False

    def get(self, keys):
        if self.down:
            raise OSError("SECRET")
        return super().get(keys)


class World:
    def __init__(self, seed, images_shrink, recalls=False):
        self.rng = rng = random.Random(seed)
        self.wire = wire = WIRES[seed % len(WIRES)]
        self.strategy = ("compact", "offload", "rolling")[seed // len(WIRES) % 3]
        self.caps = {"limit": rng.randrange(60_000, 200_000)}
        if rng.random() < 0.3:
            self.caps["max_images"] = rng.randrange(2, 12)
        if rng.random() < 0.4 and self.strategy == "compact":
            self.caps["window"] = rng.randrange(8000, 30_000)
        # What the guard is not told, it has to learn.
        self.told = {key: cap for key, cap in self.caps.items() if rng.random() < 0.6}
        self.images_shrink, self.rejects_webp = images_shrink, False
        if images_shrink and rng.random() < 0.7:
            self.told["image_formats"] = ["png", "jpeg", "webp"]
            self.rejects_webp = rng.random() < 0.4
        if images_shrink and wire is ANTHROPIC:
            self.told["bound_thinking"] = True
        self.recalls = recalls
        """Whether results are long under every strategy, and the model asks for what has gone."""
        if recalls and rng.random() < 0.5:
            self.told["background"] = True
        self.backend = FlakyBackend()
        self.store = Store(self.backend if rng.random() < 0.3 else None)
        self.is_bound = False
        """Whether enough conversations have met a limit for it to hold for all."""
        most = 2500 if self.strategy == "compact" else 300
        self.opening = [
            message
            for n in range(rng.choice([0, 1, 3, 12]))
            for message in (wire.user(f"Example {n}"), wire.answer(words(most, n)))
        ]
        self.users = [User(self, f"u{n}") for n in range(rng.randrange(2, 5))]
        self.restart()

    def restart(self):
        self.guard = Guard(strategy=self.strategy, on_event=self.note, **self.told)
        object.__setattr__(self.guard._context, "store", self.store)

    def note(self, event):
        assert "SECRET" not in repr(event)
        self.is_bound |= event.reason == "learned_limit"
        if user := speaker.get(None):
            user.events.append(event)

    def live(self):
        calls = 0
        while calls < LENGTH:
            luck = self.rng.random()
            if luck < 0.05:
                self.restart()
            elif luck < 0.1:
                self.backend.down = not self.backend.down
            if luck > 0.9:
                with ThreadPoolExecutor() as pool:
                    calls += len(list(pool.map(User.act, self.users)))
                continue
            user, other = self.rng.sample(self.users, 2)
            before = self.guard.fit(other.request()).request
            user.act()
            calls += 1
            if user.provider.refused and not self.is_bound:
                assert self.guard.fit(other.request()).request == before
        self.backend.down = False

    def check_another_process(self):
        """One that has encoded nothing yet."""
        options = {"strategy": self.strategy, "namespace": "with no records", **self.told}
        requests = [user.request() for user in self.users]
        printed = subprocess.check_output(
            [sys.executable, "-c", ELSEWHERE], input=pickle.dumps((options, requests))
        )
        assert pickle.loads(printed) == [Guard(**options).fit(each).request for each in requests]


class User:
    def __init__(self, world, name):
        self.world, self.wire, self.secret = world, world.wire, f"SECRET-{name}"
        self.rng = rng = random.Random(world.rng.random())
        self.provider = Provider(self.wire, rule=self.rule, **world.caps)
        self.has_clock = rng.random() < 0.25
        self.where = {"namespace": name} if rng.random() < 0.2 else {}
        self.events, self.count, self.previous = [], 0, None
        self.outage = self.stray = self.paste = self.signature = self.wanted = None
        self.ids = []
        self.is_unlucky = self.has_strayed = False
        self.messages = [*world.opening, self.wire.user("Help me.")]
        self.ends = [len(self.messages)]

    @property
    def prompt(self):
        return f"You work for {self.secret}. {f'It is {self.count}.' * self.has_clock}"

    def request(self):
        request = self.wire.request(list(self.messages), self.prompt)
        is_offered = self.world.recalls
        return self.wire.offering(request, recall_schema(self.wire.name)) if is_offered else request

    def rule(self, got):
        if got.is_summary and self.rng.random() < 0.25:
            self.is_unlucky = True
            if junk := self.rng.choice([*JUNK, None]):
                return dict(junk)
            raise OUTAGES[0]()
        if not (got.is_summary and self.world.strategy == "rolling"):
            error, self.stray = self.outage or self.stray, None
            if error:
                raise error
        if self.world.rejects_webp and any(files_in(got.request, b"RIFF")):
            raise Rejection(400, "Failed to load image or audio file")
        if "bound_thinking" in self.world.told and "system" in got.request:
            binds_thinking(got)
        return {"text": " ".join([SUMMARY, *sorted(set(SECRET.findall(text_in(got.request))))])}

    def media(self):
        rng, wire = self.rng, self.wire
        return [
            wire.pdf(PDF + rng.randbytes(rng.randrange(9000)))
            if rng.random() < 0.1
            else wire.image(self.picture())
            for _ in range(rng.choice([0, 1, 1, 1, 2]))
        ]

    def picture(self):
        rng = self.rng
        if self.world.images_shrink and rng.random() < 0.8:
            return save(photo.__wrapped__(rng.randrange(40, 130), 80, rng.randrange(2**30)))
        return png(rng.randrange(300, 12_000), rng.random(), 640, 480)

    def think(self, at):
        """Give the reply at this place thinking that is bound to the request it answered."""
        if self.signature and at < len(self.messages) and self.messages[at]["role"] == "assistant":
            [reply] = unmarked(self.messages[at : at + 1])
            thought = {"type": "thinking", "thinking": "Hm.", "signature": self.signature}
            self.messages[at] = reply | {"content": [thought, *reply["content"]]}

    def grow(self):
        rng, wire, strategy = self.rng, self.wire, self.world.strategy
        most = 3000 if strategy == "compact" else 200  # only compaction can shed text
        text = f"{self.secret} {self.count} the log says {ECHOED}, "
        text += words(rng.randrange(1, most), self.count)
        kind, self.newest, self.wanted = rng.random(), None, None
        if self.paste:  # the app has kept it
            self.newest, self.paste = wire.user(f"{self.secret} hello?"), None
            self.messages += [wire.answer("(error)")] * (wire is BEDROCK)
        elif kind < 0.02 and len(self.ends) > 2:
            self.newest = self.paste = wire.user(text + words(250_000), *self.media())
            self.messages.append(wire.answer("Yes?"))
        elif kind < 0.1 and wire is RESPONSES:
            self.messages += wire.computer_step(self.count, png(9000, self.count, 640, 480))
        elif kind < 0.25 and self.ids:
            user = self if rng.random() < 0.8 else rng.choice(self.world.users)
            id = rng.choice(user.ids or self.ids)
            self.wanted = id if id in self.ids else None
            self.messages += wire.step_with(self.count, "recall", {"id": id}, recall(id))
        elif kind < 0.6:
            if self.world.recalls:
                text += words(rng.randrange(9000), self.count)
                text += f" {b64(rng.randbytes(rng.randrange(2000, 9000)))}" * (rng.random() < 0.2)
            self.messages += wire.step(self.count, text, *self.media())
            if wire is CHAT and any(files_in(self.messages[-1], b"%PDF")):  # no tool's, there
                self.newest = self.messages.pop()
        else:
            self.newest = wire.user(text, *self.media())
            self.messages.append(wire.answer(text + words(2000 * (strategy == "rolling"))))
        self.messages += [self.newest] if self.newest else []
        self.ends += [] if self.paste else [len(self.messages)]

    def act(self):
        rng, luck, self.count = self.rng, self.rng.random(), self.count + 1
        self.outage = rng.choice(OUTAGES)() if luck > 0.92 and not self.paste else None
        self.stray = rng.choice(STRAYS)() if 0.91 < luck <= 0.92 else None
        self.has_strayed |= bool(self.stray)
        if luck < 0.03 and not self.paste:
            del self.ends[rng.randrange(len(self.ends)) + 1 :]
            self.messages, self.previous, self.ids = self.messages[: self.ends[-1]], None, []
        elif luck < 0.13 and self.wire is not BEDROCK:
            self.messages = json.loads(json.dumps(self.messages))
        self.signature = self.previous and self.signature
        before = len(self.messages)
        self.grow()
        self.think(before)
        if self.paste:
            self.outage = self.stray = None
        token = speaker.set(self)
        try:
            self.call()
        finally:
            speaker.reset(token)

    def call(self):
        request = self.request()
        original, may_fail = copy.deepcopy(request), self.outage or self.stray or self.paste
        self.events.clear()
        self.provider.received.clear()
        try:
            self.send(request)
        except (Rejection, TimeoutError, asyncio.CancelledError):
            is_full = self.world.strategy != "compact" and self.text_alone_is_too_much()
            assert may_fail or self.is_unlucky or is_full
            self.previous = None
        else:
            assert (self.outage, self.paste) == (None, None)
            self.check_accepted(request)
        self.is_unlucky &= bool(self.previous is None)
        assert request == original
        self.check_every_send()

    def text_alone_is_too_much(self):
        last, newest = self.provider.received[-1], files(self.newest or {})
        others = sum(len(b64(decoded(file))) for file in files(last.request) if file not in newest)
        size = len(last.body) - others
        return 0.95 * self.world.caps["limit"] < size < 250_000  # so no paste is whole

    def send(self, request):
        guard = self.world.guard

        async def asend():
            try:
                return await guard.asend(request, self.provider.acall, **self.where)
            finally:
                await guard.aflush()

        if self.rng.random() < 0.1 or isinstance(self.outage, asyncio.CancelledError):
            return asyncio.run(asend())
        reply = guard.send(request, self.provider, **self.where)
        guard.flush()
        return reply

    def check_every_send(self):
        told, own = self.world.told, [g for g in self.provider.received if not g.is_summary]
        assert len(own) <= 6
        assert sum(event.kind == "compact" for event in self.events) <= 1
        is_over = any(event.reason == "over_limit" for event in self.events)
        for got in self.provider.received:
            self.wire.check(got.request)
            assert set(SECRET.findall(text := text_in(got.request))) <= {self.secret}
            assert "JUNK" not in text
            assert is_over or len(got.body) <= told.get("limit", len(got.body))
            assert is_over or len(images_in(got.request)) <= told.get("max_images", 999)
        for got in own:
            assert self.prompt in text_in(got.request)
            if self.newest:
                sent = got.history[-1]
                assert said(self.newest) in text_in(sent)
                assert len(files(sent)) == len(files(self.newest))

    def check_accepted(self, request):
        world, key = self.world, self.wire.key
        (got,) = self.provider.calls
        edits = [event for event in self.events if event.kind not in NO_EDIT]
        if not edits:
            assert unmarked(got.request) == unmarked(request)
            assert got.request is request or world.strategy == "rolling"
        elif any(event.kind not in ("repair", "unsign") for event in edits):
            assert "[bytebudget:" in text_in(got.request)

        history = got.history[self.wire is CHAT :]
        done = {("checkpoint" if e.kind == "compact" else e.kind, e.count) for e in edits}
        settled = all(event.repeated for event in edits) and len(self.provider.received) == 1
        # A limit may come from other conversations, or go when it proves to have been a stray.
        is_steady = not (world.is_bound or self.has_strayed)
        if self.previous and settled and world.strategy != "rolling" and is_steady:
            was, had = self.previous
            if had == done:
                assert history[: len(was)] == was
        self.previous = history, done
        text = text_in(got.request)
        if self.wanted:
            assert recall(self.wanted) not in text
            assert f"has the id {self.wanted}" not in text
        self.ids = ID.findall(text) if world.recalls else []
        if "bound_thinking" in world.told and not self.has_clock:
            self.signature = signature(unmarked(got.request), None)

        if "window" not in world.caps and is_steady and not self.provider.summaries:
            again = world.guard.fit(got.request, **self.where)
            assert unmarked(again.request[key]) == unmarked(got.history)


def said(message):
    content = message.get("content") or message["parts"]
    return content if isinstance(content, str) else content[0]["text"]


def files(message):
    return [*images_in(message), *files_in(message, b"%PDF")]


@pytest.mark.parametrize(
    ("seed", "images_shrink"),
    [(seed, False) for seed in sorted({*range(CALLS // LENGTH // 2), *ONCE_FAILED})]
    + [(seed, True) for seed in range(CALLS // LENGTH // 2)],
)
def test_every_promise_after_every_call(seed, images_shrink, caplog):
    world = World(seed, images_shrink)
    world.live()
    if images_shrink and seed % 4 == 1:
        world.check_another_process()
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("seed", range(CALLS // LENGTH // 2))
def test_with_clearing_recall_and_background_summaries(seed, caplog):
    World(seed, images_shrink=seed % 2 == 0, recalls=True).live()
    assert "SECRET" not in caplog.text
