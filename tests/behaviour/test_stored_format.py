"""What version 0.1 stored has to open whole for ever: the .sql files are never written again.

They were written with the clock at the year 2100, so nothing in them has expired.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from bytebudget import Guard, usage_report

from tests.support.provider import Provider
from tests.support.wires import CHAT, text_in, words

WRITTEN = 4102444800


@pytest.fixture
def restore(tmp_path):
    def restore(name):
        with closing(sqlite3.connect(tmp_path / "store.db")) as database:
            database.executescript(Path(__file__).with_name(name).read_text())
        return tmp_path / "store.db"

    return restore


def conversation():
    messages = [{"role": "system", "content": "Be brief."}]
    for n in range(6):
        messages += [
            {"role": "user", "content": f"Question {n}: 你好? " + "why " * 150},
            {"role": "assistant", "content": f"Answer {n}."},
        ]
    return {"model": "gpt-5", "messages": [*messages, {"role": "user", "content": "And?"}]}


def test_a_checkpoint_a_token_count_and_usage(restore):
    store = restore("store_v1.sql")
    with Guard(store=store, namespace="tenant") as guard:
        fitted = guard.fit(conversation(), url="a.example")
    assert "Stored by version 1." in fitted.request["messages"][1]["content"]
    assert fitted.tokens == 777
    reply = usage_report(store).calls[0]
    assert (reply.model, reply.input_tokens, reply.read_tokens) == ("gpt-5", 777, 700)
    assert [event.kind for event in reply.events] == ["recover", "compact"]


def test_a_limit_counts_as_one_rejection(restore):
    provider, limits = Provider(limit=4000), []
    with Guard(store=restore("store_v1.sql"), namespace="tenant", strategy="offload") as guard:
        for n in range(3):
            request = CHAT.request(CHAT.agent(6, 600, first=10 * n)) | {"model": "gpt-5"}
            limits.append(guard.fit(request, url="a.example").limit)
            guard.send(request, provider, url="a.example")
    assert [limit is not None for limit in limits] == [False, False, True]


def chat(**more):
    turns = [m for n in range(4) for m in (CHAT.user(f"Q{n}"), CHAT.answer(words(900, n)))]
    return CHAT.request([*turns, CHAT.user("And?")], "For Ada", **more)


@pytest.mark.parametrize(
    ("body", "serves"),
    [(CHAT.request(CHAT.agent(4), "For Ada"), True), (chat(user="ada"), True), (chat(), False)],
    ids=["a provider's ids", "a named user", "neither"],
)
def test_a_checkpoint_that_records_no_prompt(restore, body, serves, monkeypatch):
    def expiries():
        with closing(sqlite3.connect(store)) as database:
            return database.execute("SELECT expires FROM entries WHERE kind = X'63'").fetchall()

    store = restore("store_v1_no_prompt.sql")
    before = expiries()
    monkeypatch.setattr(time, "time", lambda: WRITTEN + 20 * 24 * 3600)
    with Guard(store=store) as guard:
        assert ("Stored by version 1." in text_in(guard.fit(body).request)) is serves
    assert expiries() == before
