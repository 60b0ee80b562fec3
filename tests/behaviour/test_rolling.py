import asyncio
import re
import subprocess
import sys
import threading

import pytest
from bytebudget import Guard

from tests.support.provider import SUMMARY, Provider, Rejection, grow
from tests.support.stores import until
from tests.support.wires import CHAT, notes_in, text_in, unmarked, words


def rolling(**settings):
    return Guard(strategy="rolling", **settings)


def chat(wire, turns, answer=1900, question=100, first=0):
    """Finished turns of 2,000 characters, then the current question."""
    messages = []
    for n in range(first, first + turns):
        messages += [
            wire.user(f"Q{n:03}{words(question - 4, n)}"),
            wire.answer(f"A{n:03}{words(answer - 4, n)}"),
        ]
    return [*messages, wire.user(f"Q{first + turns:03}{words(question - 4, first + turns)}")]


def says(text):
    return lambda got: None if got.is_summary else {"text": text}


def turns_in(request):
    return [int(number) for number in re.findall(r"Q(\d{3})", text_in(request))]


def send(guard, provider, messages):
    guard.send(provider.wire.request(messages), provider)
    guard.flush()


@pytest.mark.parametrize(("chars", "summaries"), [(16_000, 0), (16_001, 1)])
def test_the_history_has_to_pass_tail_chars(wire, chars, summaries):
    provider = Provider(wire, rule=says("x" * (chars - 14_100)))
    send(rolling(), provider, chat(wire, 7))
    assert len(provider.summaries) == summaries


def test_the_summary_goes_into_the_current_question(wire, events):
    provider, guard = Provider(wire), rolling(on_event=events.append, breakpoints=False)
    for turns in (8, 9, 10):
        send(guard, provider, chat(wire, turns))
    (summary,) = provider.summaries
    assert turns_in(summary.request) == list(range(8))
    assert "A008" not in text_in(summary.request)
    assert not summary.request.keys() & {"tools", "toolConfig", "system", "instructions"}
    _, second, third = provider.calls
    assert second.history[-3:-1] == third.history[-5:-3] == chat(wire, 9)[-3:-1]
    assert turns_in(third.request) == [8, 9, 10]
    question = text_in(third.history[-1])
    assert (
        question.index("summary of the earlier") < question.index(SUMMARY) < question.index("Q010")
    )
    assert len(events.of("roll")) == 1
    assert [(e.reason, e.source) for e in events.of("prefix")] == [
        ("message", "guard"),
        ("tail_rewritten", "guard"),
    ]
    assert guard.fit(third.request).request is third.request


def test_the_next_summary_reads_the_last_one_and_only_questions_and_answers(wire):
    provider, guard = Provider(wire), rolling()
    send(guard, provider, chat(wire, 8))
    messages = chat(wire, 17)
    messages[21:21] = wire.step(1, "TOOL OUTPUT")
    send(guard, provider, messages)
    read = text_in(provider.summaries[1].request)
    assert SUMMARY in read
    assert turns_in(provider.summaries[1].request) == list(range(8, 17))
    assert "TOOL OUTPUT" not in read
    assert all(section in read for section in ("questions", "conclusions", "facts", "open points"))


@pytest.mark.parametrize(
    ("window", "budget"),
    [(128_000, 40_000), (64_000, 6000), (32_000, 4000), (None, 40_000), (10**6, 40_000)],
)
def test_the_history_budget(wire, window, budget):
    guard, turns = rolling(window=window), budget // 2000
    assert turns_in(guard.fit(wire.request(chat(wire, turns))).request)[0] == 0
    messages = chat(wire, turns)
    messages[0] = wire.user("Q000" + "x" * 97)
    fitted = guard.fit(wire.request(messages))
    wire.check(fitted.request)
    assert turns_in(fitted.request) == list(range(1, turns + 1))
    assert "2 earlier messages were left out" in notes_in(fitted.request)[0]


def test_a_budget_below_tail_chars_triggers_the_summary():
    provider = Provider()
    send(rolling(window=64_000), provider, chat(CHAT, 3))
    assert len(provider.summaries) == 1


def test_the_last_question_and_answer_always_stay_and_calls_go_with_their_results(wire):
    question, answer, current = chat(wire, 1, answer=9000)
    steps = [message for n in range(3) for message in wire.step(n, words(3000))]
    sent = (
        rolling(window=32_000, breakpoints=False)
        .fit(wire.request([question, *steps, answer, current]))
        .request
    )
    wire.check(sent)
    assert sent[wire.key][-3:-1] == [question, answer]


def test_a_long_history_message_is_cut_with_a_count(wire):
    text = words(20_000)
    messages = [wire.user("Tell me."), wire.answer(text), wire.user(text)]
    sent = rolling(breakpoints=False).fit(wire.request(messages)).request
    cut = text_in(sent[wire.key][-2]).split("\n", 1)[1]
    head, count, tail = re.split(r"\n\[bytebudget: (\d+) characters left out, id .*]\n", cut)
    assert 11_990 <= len(cut) <= 12_000
    assert len(head) + int(count) + len(tail) == 20_000
    assert text.startswith(head)
    assert text.endswith(tail)
    assert sent[wire.key][-1] is messages[-1]


def test_a_message_of_exactly_message_chars_is_not_cut():
    request = CHAT.request([CHAT.user("Tell me."), CHAT.answer(words(12_000)), CHAT.user("And?")])
    assert rolling().fit(request).request is request


def test_a_question_followed_by_forty_tool_steps_is_neither_summarised_nor_cut(wire):
    provider = Provider(wire, rule=lambda got: {"tool": True})
    with rolling(breakpoints=False) as guard:
        messages = grow(
            guard, provider, 40, lambda n: wire.step(n, words(15_000, n)), messages=chat(wire, 7)
        )
    assert not provider.summaries
    assert provider.calls[-1].history[-len(messages) :] == messages


def summary_after(text, **settings):
    provider = Provider(rule=lambda got: {"text": text} if got.is_summary else None)
    guard = rolling(**settings)
    send(guard, provider, chat(CHAT, 8))
    return notes_in(guard.fit(CHAT.request(chat(CHAT, 9))).request)[0].split("\n")[1]


def test_the_summary_has_at_most_summary_chars():
    assert len(summary_after(words(3000))) == 800


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        (
            "dates",
            [
                "2027-01-02",
                "1/2/27",
                "02.01.2027",
                "January 2nd, 2027",
                "2 Jan 2027",
                "2027年1月2日",
            ],
        ),
        ("times", ["09:30", "9:30:15 pm", "5pm", "3点半"]),
        ("emails", ["ada.l+x@mail.example.org"]),
        (r"ORD-\d+", ["ORD-991"]),
        (re.compile(r"ord-\d+", re.IGNORECASE), ["ORD-991"]),
    ],
)
def test_redaction(pattern, found):
    kept = "Version 1.2.3 may cost 20"
    scrubbed = summary_after(", ".join([kept, *found]), redact=[pattern])
    assert scrubbed == ", ".join([kept, *["[redacted]"] * len(found)])


def test_the_summary_model_is_used_if_it_can_be_reached():
    def rule(got):
        if got.request["model"] == "gone":
            raise Rejection(404, "No such model")

    for name, models in (("small", ["small"]), ("gone", ["gone", "test-model"])):
        provider = Provider(rule=rule)
        send(rolling(summary_model=name, namespace=name), provider, chat(CHAT, 8))
        assert [got.request["model"] for got in provider.summaries] == models


@pytest.fixture
def held():
    """A provider whose summaries wait until `release` is set."""
    provider, release = Provider(), threading.Event()
    provider.rule = lambda got: (release.wait(30) and None) if got.is_summary else None
    provider.release = release
    yield provider
    release.set()
    # Slots are the process's, so the next test needs them all back.
    until(lambda: all(thread.name != "bytebudget-summary" for thread in threading.enumerate()))


def test_the_reply_does_not_wait_and_one_conversation_runs_one_summary(held):
    with rolling() as guard:
        for turns in (8, 9, 10):
            guard.send(CHAT.request(chat(CHAT, turns)), held)
        assert turns_in(held.calls[-1].request) == list(range(11))
        held.release.set()
    assert len(held.summaries) == 1


def test_background_summaries_are_bounded_in_number(held):
    with rolling() as guard:
        for n in range(40):  # with turns in common, they would pass for one trimmed conversation
            guard.send(CHAT.request(chat(CHAT, 8, first=10 * n)), held)
        held.release.set()
    assert len(held.summaries) == 16


def test_a_summary_that_times_out_warns_and_the_next_call_tries_again(held, events):
    guard = rolling(summary_timeout=0.05, on_event=events.append)
    send(guard, held, chat(CHAT, 8))
    assert "timed out" in events.of("warning", "summary_failed")[0].message
    held.rule = None
    send(rolling(), held, chat(CHAT, 9))
    held.release.set()
    assert turns_in(guard.fit(CHAT.request(chat(CHAT, 10))).request) == [9, 10]


def test_the_timeout_is_15_seconds():
    assert rolling()._context.config.resolve("", "", "", print).settings.summary_timeout == 15


def test_async_summaries_are_tasks_that_time_out_and_can_be_awaited(events):
    provider, slow = Provider(), [60, 0]

    async def call(request):
        if "tools" not in request:
            await asyncio.sleep(slow.pop(0))
        return provider(request)

    async def main():
        async with rolling(summary_timeout=0.2, on_event=events.append) as guard:
            for turns in (8, 9):
                await guard.asend(CHAT.request(chat(CHAT, turns)), call)
                await guard.aflush()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert [event.kind for event in events] == ["warning", "roll"]


def test_a_closed_guard_starts_no_summary():
    provider, guard = Provider(), rolling()
    guard.close()
    send(guard, provider, chat(CHAT, 8))
    assert not provider.summaries


@pytest.mark.parametrize(
    "run",
    [
        "guard.send(request, lambda r: Provider()(r) if 'tools' in r else time.sleep(600))",
        "asyncio.run(guard.asend(request, "
        "lambda r: Provider().acall(r) if 'tools' in r else asyncio.sleep(600)))",
    ],
    ids=["thread", "task"],
)
def test_a_hung_summary_does_not_hold_up_exit(run):
    code = "from tests.behaviour.test_rolling import *; import time; "
    code += "guard = rolling(summary_timeout=600); "
    code += f"request = CHAT.request(chat(CHAT, 8)); {run}"
    done = subprocess.run([sys.executable, "-c", code], timeout=60, capture_output=True, check=True)
    assert b"Traceback" not in done.stderr


def test_of_two_racing_checkpoints_the_first_wins(held):
    guard = rolling(summary_timeout=30)
    guard.send(CHAT.request(chat(CHAT, 8)), held)
    until(lambda: held.summaries)
    from bytebudget._engine import background

    other_process = Provider(
        rule=lambda got: {"text": f"The first. {SUMMARY}"} if got.is_summary else None
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "_slots", background._Slots())
        send(rolling(), other_process, chat(CHAT, 8))
    held.release.set()
    guard.flush()
    assert f"The first. {SUMMARY}" in notes_in(guard.fit(CHAT.request(chat(CHAT, 9))).request)[0]


def test_on_overflow_it_retries_once_with_the_summary_and_the_last_pair(wire):
    guard = rolling(breakpoints=False)
    send(guard, Provider(wire), chat(wire, 8))
    provider = Provider(wire, window=1200)
    send(guard, provider, chat(wire, 12))
    refused, (accepted,) = provider.refused[0], provider.calls
    assert (turns_in(refused.request), turns_in(accepted.request)) == ([8, 9, 10, 11, 12], [11, 12])
    assert SUMMARY in text_in(accepted.request)


def test_a_second_overflow_is_the_providers_own_error():
    provider = Provider(window=150)
    with pytest.raises(Rejection, match="prompt is too long"):
        send(rolling(), provider, chat(CHAT, 5))
    assert len(provider.received) == 2


def test_asking_again_gives_the_same_request():
    provider, guard = Provider(), rolling()
    for _ in range(2):
        send(guard, provider, chat(CHAT, 8))
    assert unmarked(provider.calls[0].request) == unmarked(provider.calls[1].request)


@pytest.mark.parametrize("summarised", [True, False], ids=["summarised", "dropped"])
def test_an_instruction_in_mid_history_outlives_its_turn(summarised):
    guard, rule = rolling(window=64_000), {"role": "developer", "content": "Never name prices."}
    messages = chat(CHAT, 9)
    messages.insert(3, rule)
    if summarised:
        send(guard, Provider(), messages[:-2])
    sent = guard.fit(CHAT.request(messages)).request
    assert [message["role"] for message in sent["messages"][:3]] == ["system", "user", "developer"]
    assert guard.fit(sent).request is sent


def test_a_caller_that_trims_does_not_pay_for_a_summary_on_every_turn(events):
    provider, guard = Provider(), rolling(on_event=events.append)
    for n in range(24):
        send(guard, provider, chat(CHAT, 10, first=n))
    assert len(provider.summaries) == 4
    assert events.of("warning", "checkpoint_missed")


def test_a_chat_that_is_mostly_tool_results_is_summarised_too(events):
    provider = Provider(rule=lambda got: {"text": words(500)} if got.is_summary else None)
    messages = []
    for n in range(3):
        messages += [CHAT.user("Look."), *CHAT.step(n, words(9000)), CHAT.answer("Seen.")]
    send(rolling(on_event=events.append), provider, [*messages, CHAT.user("And?")])
    assert events.of("roll")


def test_one_hung_conversation_does_not_take_every_slot(held, events):
    guard = rolling(summary_timeout=0.01, on_event=events.append)
    for turns in range(8, 14):
        send(guard, held, chat(CHAT, turns))
    assert len(held.summaries) <= 2
    assert len(events.of("warning", "summary_failed")) == 6
