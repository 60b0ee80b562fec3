"""What version 1 stored has to open whole for ever: store_v1.sql is never written again."""

import sqlite3
from contextlib import closing
from contextvars import Context
from pathlib import Path

from bytebudget import Guard, usage_report


def conversation():
    messages = [{"role": "system", "content": "Be brief."}]
    for n in range(6):
        messages += [
            {"role": "user", "content": f"Question {n}: 你好? " + "why " * 150},
            {"role": "assistant", "content": f"Answer {n}."},
        ]
    return {"model": "gpt-5", "messages": [*messages, {"role": "user", "content": "And?"}]}


def test_a_version_1_store(tmp_path):
    """It was written with the clock at the year 2100, so nothing in it has expired."""
    store = tmp_path / "store.db"
    with closing(sqlite3.connect(store)) as database:
        database.executescript(Path(__file__).with_name("store_v1.sql").read_text())
    with Guard(store=store, namespace="tenant") as guard:
        # Outside the namespace that each test is given
        fitted = Context().run(guard.fit, conversation(), url="a.example")
    assert fitted.limit == 4000
    assert "Stored by version 1." in fitted.request["messages"][1]["content"]
    assert fitted.tokens == 777
    reply = usage_report(store).calls[0]
    assert (reply.model, reply.input_tokens, reply.read_tokens) == ("gpt-5", 777, 700)
    assert [event.kind for event in reply.events] == ["recover", "compact"]
