import asyncio
import json
import logging
import threading
from functools import partial
from itertools import pairwise

import pytest
from bytebudget import CompactionError, Guard, compaction_request, namespace
from bytebudget._store import Store
from openai import OpenAI

from benches.shapes import reference_workload
from tests.support.provider import (
    SUMMARY,
    Provider,
    Rejection,
    count_tokens,
    grow,
    reading,
    rewrites,
    screenshots,
    tagged,
    talking,
)
from tests.support.stores import worker
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    RESPONSES,
    call_id,
    images_in,
    notes_in,
    png,
    text_in,
    unmarked,
    words,
)

MB = 10**6


def assert_aligned(provider):
    """Each request for a summary is the request before it, plus one instruction."""
    assert provider.summaries
    wire = provider.wire
    for previous, got in pairwise(provider.received):
        if got.is_summary:
            *history, instruction = got.history
            if wire is BEDROCK:  # roles alternate, so the instruction joins the last message
                history.append({**instruction, "content": instruction["content"][:-1]})
            assert history == previous.history
            caps = ("max_tokens", "max_completion_tokens", "max_output_tokens")
            own = (wire.key, "generationConfig", "inferenceConfig", *caps)
            rest = [{k: v for k, v in r.request.items() if k not in own} for r in (previous, got)]
            assert rest[0] == rest[1]


def test_a_small_conversation_gets_no_extra_call_and_the_same_bytes(wire):
    provider, request = Provider(wire), wire.request(wire.agent(3, 5000))
    Guard().send(request, provider)
    assert [got.request for got in provider.received] == [request]
    assert provider.received[0].request is request


@pytest.mark.parametrize("settings", [{}, {"limit": "50MB"}], ids=["no settings", "a limit"])
@pytest.mark.parametrize(("images", "summaries"), [("auto", 0), ("repair", 1)])
def test_the_reference_workload_gets_its_answer_cold(settings, images, summaries):
    provider, request = Provider(limit=50 * MB), reference_workload()
    reply = Guard(**settings, images=images).send(request, provider)
    assert reply["choices"][0]["message"]["content"] == "Done."
    assert (len(provider.summaries), provider.refused) == (summaries, [])
    assert len(provider.calls[0].body) < 2 * MB
    assert summaries or len(images_in(provider.calls[0].request)) == 54


def test_the_reference_workload_grown_step_by_step_never_meets_the_cap(events):
    whole, sizes, asked = reference_workload(), [], []
    messages = whole["messages"]

    def call(request):
        asked.append(request["messages"])
        return CHAT.reply(tagged(), 0, 0)

    guard = Guard(limit="50MB", images="repair", on_event=events.append)
    for end in [i for i, m in enumerate(messages) if m["role"] == "assistant"] + [len(messages)]:
        request = {**whole, "messages": messages[:end]}
        guard.send(request, call)
        sizes.append(guard.fit(request).bytes)
    assert max(sizes) < 40 * MB
    (event,) = events.of("compact")
    assert (event.reason, event.trigger, event.source) == ("payload", 40 * MB, "limit")
    assert event.bytes_before >= 40 * MB > 2 * MB > event.bytes_after
    assert event.tokens_before > event.tokens_after
    assert not event.cache_lost
    (at,) = [i for i, sent in enumerate(asked) if "about to be replaced" in text_in(sent[-1])]
    assert asked[at][:-1] == asked[at - 1]


def test_a_growing_agent_is_compacted_from_its_cached_prefix(wire):
    provider = Provider(wire, limit=400_000)
    messages = grow(Guard(limit=400_000), provider, 40, screenshots(wire))
    assert (len(provider.summaries), provider.refused) == (3, [])
    assert_aligned(provider)
    assert rewrites([got.history for got in provider.calls]) == 3
    assert len(images_in(messages)) == 40


def test_the_new_history_is_system_summary_requests_and_the_newest_step(wire):
    messages = [*wire.agent(5, task="First: fix it."), wire.answer("Fixed."), wire.user("Middle.")]
    messages += [wire.answer("Yes."), wire.user("Latest: test it."), *wire.step(7, "ok")]
    newest = wire.step(8, "newest", wire.image(png(500)))
    request = wire.request(messages + newest)
    sent = Guard().compact(request, Provider(wire)).request
    wire.check(sent)
    (summary,) = notes_in(sent)
    assert sent == wire.request([wire.user(summary), *newest])
    places = list(map(summary.index, [SUMMARY, "First: fix it.", "Middle.", "Latest: test it."]))
    assert places == sorted(places)


def test_a_request_too_long_to_quote_says_that_it_is_cut():
    request = CHAT.request(CHAT.agent(3, task=words(100_000)))
    fitted = Guard(limit=200_000).compact(request, Provider())
    (summary,) = notes_in(fitted.request)
    assert 40_000 < len(summary) < 51_000
    assert "with its middle cut.]" in summary
    assert "word for word" not in summary
    assert ("cut", "request") in [(event.kind, event.reason) for event in fitted.actions]


@pytest.mark.parametrize(
    ("settings", "trigger", "source"),
    [
        ({"limit": "32MB"}, 25_600_000, "limit"),
        ({}, 41_943_040, "trigger_bytes"),
        ({"trigger_bytes": "10MB"}, 10 * MB, "trigger_bytes"),
    ],
)
def test_the_byte_trigger(settings, trigger, source, events):
    def request(size):
        messages = CHAT.agent(trigger // 1_400_000, MB)
        padding = size - len(CHAT.dumps(CHAT.request(messages)))
        return CHAT.request([CHAT.user(messages[0]["content"] + "x" * padding), *messages[1:]])

    guard = Guard(**settings, on_event=events.append)
    for size, compactions in ((trigger - 1, 0), (trigger, 1)):
        guard.send(request(size), lambda request: CHAT.reply(tagged(), 0, 0))
        assert [(e.trigger, e.source) for e in events.of("compact")] == [
            (trigger, source)
        ] * compactions


def test_trigger_bytes_zero_leaves_the_backstop_on():
    provider = Provider(limit=400_000)
    grow(Guard(limit=400_000, trigger_bytes=0), provider, 30, screenshots(CHAT))
    assert (provider.summaries, provider.refused) == ([], [])


def test_the_token_trigger_follows_what_the_provider_counts(wire, events):
    """This provider counts three times what the estimate says."""
    provider = Provider(wire, rule=lambda got: {"tokens": 3 * count_tokens(got.request)})
    grow(Guard(window=40_000, on_event=events.append), provider, 30, reading(wire))
    (event,) = events.of("compact")
    assert (event.reason, event.trigger, event.source) == ("tokens", 32_000, "window")
    assert 30_000 < 3 * max(count_tokens(got.request) for got in provider.calls) < 33_500
    assert_aligned(provider)


def test_the_reason_can_be_both(events):
    request = CHAT.request(CHAT.agent(20, text=2000))
    tokens = Guard().fit(request).tokens
    guard = Guard(limit=50_000, window=int(tokens * 1.2), on_event=events.append)
    guard.send(request, Provider())
    assert events.of("compact", "both")


def test_mid_loop_tokens_false_waits_for_the_users_turn():
    messages, provider = CHAT.agent(20, text=2000), Provider()
    window = int(1.15 * Guard().fit(CHAT.request(messages)).tokens)
    guard = Guard(window=window, mid_loop_tokens=False)
    provider.rule = lambda got: {"tokens": 0}
    guard.send(CHAT.request(messages), provider)
    assert not provider.summaries
    guard.send(CHAT.request([*messages, CHAT.answer("Done."), CHAT.user("More.")]), provider)
    assert len(provider.summaries) == 1


def test_sixty_2_mb_images_are_summarised_once_without_them(events):
    provider, guard = Provider(limit=50 * MB), Guard(limit="50MB", on_event=events.append)
    grow(guard, provider, 3, screenshots(CHAT), messages=CHAT.agent(60, 2 * MB, first=100))
    (summary,) = provider.summaries
    assert not images_in(summary.request)
    assert (len(provider.calls), provider.refused) == (3, [])
    assert events.of("warning", "summary_without_images")
    assert events.of("compact")[0].cache_lost


def test_thirty_1_mb_images_go_into_the_summary_as_they_are():
    provider, messages = Provider(limit=50 * MB), CHAT.agent(30, MB)
    Guard(limit="50MB").send(CHAT.request(messages), provider)
    assert images_in(provider.summaries[0].request) == images_in(messages)[:-1]


def test_the_same_history_built_twice_gives_the_same_bytes(wire):
    runs = []
    for name in "ab":
        provider = Provider(wire)
        with namespace(name):
            grow(Guard(limit=300_000), provider, 25, screenshots(wire))
        runs.append([got.body for got in provider.received])
    assert runs[0] == runs[1]


def test_a_text_only_history_over_the_byte_cap_gets_through(wire):
    provider = Provider(wire, limit=100_000)
    Guard(limit=100_000).send(wire.request(wire.agent(60, text=5000)), provider)
    assert (len(provider.calls), provider.refused) == (1, [])
    read = [text_in(got.request) for got in provider.summaries]
    assert 3 <= len(read) <= 5
    assert words(5000, 0) in read[0]
    assert words(5000, 58) in read[-1]
    assert all(SUMMARY in piece for piece in read[1:])


@pytest.mark.parametrize("told", [True, False])
def test_a_history_three_times_the_window_gets_through(wire, told):
    provider = Provider(wire, window=20_000)
    Guard(window=20_000 if told else None).send(wire.request(wire.agent(60, text=4000)), provider)
    assert len(provider.calls) == 1
    assert SUMMARY in text_in(provider.calls[0].request)
    assert len(provider.refused) <= (0 if told else 1) + 1


def test_the_number_of_pieces_is_capped():
    provider = Provider(limit=20_000)
    Guard(limit=20_000).send(CHAT.request(CHAT.agent(400, text=5000)), provider)
    assert (len(provider.summaries) <= 16, len(provider.calls)) == (True, 1)
    assert "characters left out]" in text_in(provider.summaries[0].request)


def test_a_summary_request_near_the_window_leaves_room_for_its_answer():
    provider = Provider(window=121_600)
    messages = CHAT.agent(40, text=11_700)
    guard = Guard(window=121_600, trigger_ratio=0.99)
    guard.send(CHAT.request(messages), provider)
    guard.send(CHAT.request([*messages, *CHAT.step(99, words(40_000))]), provider)
    assert not provider.refused
    (summary,) = provider.summaries
    assert count_tokens(summary.request) + summary.request["max_completion_tokens"] <= 121_600
    assert summary.history[:-1] == provider.calls[0].history[: len(summary.history) - 1]


def test_a_count_cap_holds_for_the_summary_too():
    provider = Provider(max_images=100)
    fitted = Guard(max_images=100).compact(CHAT.request(CHAT.agent(102, 300)), provider)
    assert not provider.refused
    assert SUMMARY in text_in(fitted.request)


def test_manual_compaction_gets_past_the_413_that_stopped_the_conversation(wire):
    provider = Provider(wire, limit=200_000)
    request = wire.request(wire.agent(20, 20_000))
    guard = Guard()
    assert guard.compact(request, provider).bytes < 50_000
    guard.send(request, provider)
    assert all(got.is_summary for got in provider.refused)


@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
def test_a_manual_checkpoint_applies_to_later_calls(strategy, events):
    guard, provider, messages = Guard(strategy=strategy), Provider(), CHAT.agent(5)
    fitted = asyncio.run(guard.acompact(CHAT.request(messages), provider.acall))
    assert fitted.actions[0].reason == "manual"
    later = guard.fit(CHAT.request([*messages, *CHAT.step(9, "ok")]))
    assert later.request["messages"] == fitted.request["messages"] + CHAT.step(9, "ok")
    assert guard.fit(later.request).request is later.request


def test_what_was_offloaded_stays_so_after_a_compaction():
    guard = Guard(max_images=1)
    step = CHAT.step(5, "ok", CHAT.image(png(500, 1)), CHAT.image(png(500, 2)))
    messages = [*CHAT.agent(4), *step]
    guard.compact(CHAT.request(messages), Provider())
    assert len(images_in(Guard().fit(CHAT.request(messages)).request)) == 1


# No summary on every call


def test_a_caller_that_trims_its_own_history(events):
    provider, guard = Provider(limit=400_000), Guard(limit=400_000, on_event=events.append)
    for n in range(30):
        guard.send(CHAT.request(CHAT.agent(13, 20_000, first=n)), provider)
    assert (len(provider.summaries), provider.refused) == (5, [])
    assert "trimmed" in events.of("warning", "checkpoint_missed")[0].message


def test_a_caller_that_trims_text_to_more_than_the_limit():
    provider, guard = Provider(limit=50_000), Guard(limit=50_000)
    for n in range(18):
        guard.send(CHAT.request(CHAT.agent(26, text=2000, first=n)), provider)
    assert len(provider.calls) == 18
    assert all(SUMMARY in text_in(got.request) for got in provider.calls)  # no step is dropped


def test_a_new_guard_for_each_request():
    provider, messages = Provider(limit=400_000), CHAT.agent(0)
    for n in range(30):
        messages += screenshots(CHAT)(n)
        Guard(limit=400_000).send(CHAT.request(messages), provider)
    assert len(provider.summaries) == 2


def test_a_timestamp_in_the_system_prompt(wire):
    provider = Provider(wire, limit=400_000)
    grow(Guard(limit=400_000), provider, 30, screenshots(wire), lambda n: f"It is 10:{n:02}.")
    assert len(provider.summaries) == 2
    assert SUMMARY in text_in(provider.calls[-1].request)


def test_a_timestamp_in_the_system_prompt_of_a_chat_without_ids():
    provider = Provider(limit=400_000)

    def turn(n):
        return [CHAT.answer("I see."), CHAT.user("Now this.", CHAT.image(png(20_000, n)))]

    grow(Guard(limit=400_000), provider, 30, turn, lambda n: f"It is 10:{n:02}.")
    assert len(provider.summaries) <= 4
    assert not provider.refused


def failing(error):
    def rule(got):
        if got.is_summary:
            raise error

    return rule


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (screenshots(CHAT), 503),
        (talking(CHAT, 25_000), 403),
    ],
    ids=["images", "replies"],
)
def test_a_summariser_that_always_fails(step, status, events):
    provider = Provider(limit=400_000, rule=failing(Rejection(status, "no: secret")))
    grow(Guard(limit=400_000, on_event=events.append), provider, 42, step)
    assert len(provider.calls) == 42
    assert 1 <= len(provider.summaries) <= 6
    assert rewrites([got.history for got in provider.calls]) <= 4
    assert "Fix the checkout page." in text_in(provider.calls[-1].request)
    assert "secret" not in events.of("warning", "summary_failed")[0].message


def test_a_fixed_prompt_that_fills_the_window():
    provider = Provider(window=10_000)
    grow(Guard(window=10_000), provider, 12, reading(CHAT, 200), system=words(34_000))
    assert (len(provider.calls), provider.summaries) == (12, [])


def test_a_fixed_prompt_that_nearly_fills_the_window_still_gets_through():
    provider = Provider(window=10_000)
    grow(Guard(window=10_000), provider, 60, reading(CHAT, 400), system=words(34_000))
    assert len(provider.calls) == 60
    assert len(provider.summaries) <= 10


def test_steps_so_large_that_offload_serves():
    provider = Provider(limit=400_000)
    grow(Guard(limit=400_000), provider, 20, screenshots(CHAT, 60_000))
    assert (provider.summaries, provider.refused) == ([], [])


# Whose summary it is


def chat_about_screens(count):
    messages = [CHAT.user("Hello.")]
    for n in range(count):
        messages += [CHAT.answer("I see."), CHAT.user("And this?", CHAT.image(png(20_000, n)))]
    return messages


def test_two_users_with_different_system_prompts_never_share_a_summary():
    def rule(got):
        return {"text": f"About {got.history[0]['content']}. {SUMMARY}"} if got.is_summary else None

    provider, guard = Provider(rule=rule), Guard(limit=400_000)
    for name in ("Ada", "Bo", "Ada", "Bo"):
        guard.send(CHAT.request(chat_about_screens(13), system=name), provider)
        (summary,) = notes_in(provider.calls[-1].request)
        assert f"About {name}" in summary
    assert len(provider.summaries) == 2


@pytest.mark.parametrize("other", [{"namespace": "b"}, {"url": "https://b.example"}, {"user": "b"}])
def test_a_checkpoint_stays_in_its_namespace(other):
    guard, messages = Guard(), CHAT.agent(5)
    guard.compact(CHAT.request(messages), Provider())
    assert guard.fit(CHAT.request(messages)).actions
    user = {"user": other.pop("user")} if "user" in other else {}
    assert not guard.fit(CHAT.request(messages, **user), **other).actions


def test_a_fork_finds_only_what_its_own_history_produced():
    guard, messages = Guard(), CHAT.agent(6)
    guard.compact(CHAT.request(messages), Provider())
    assert guard.fit(CHAT.request([*messages, *CHAT.step(50, "onwards")])).actions
    assert not guard.fit(CHAT.request([*messages[:-2], *CHAT.step(50, "another way")])).actions


def test_a_checkpoint_outlives_moved_markers_key_order_and_text_blocks():
    guard, messages = Guard(), ANTHROPIC.agent(5)
    guard.compact(ANTHROPIC.request(messages), Provider(ANTHROPIC))
    moved = json.loads(json.dumps(unmarked(messages), sort_keys=True))
    moved[2]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert guard.fit(ANTHROPIC.request(moved)).actions[0].kind == "checkpoint"


def test_two_racing_workers_store_one_checkpoint(shared_spec):
    barrier, sent = threading.Barrier(2), []
    request = CHAT.request(CHAT.agent(21, text=20_000))  # so large that neither can go without

    def run(name):
        def rule(got):
            if got.is_summary:
                barrier.wait(10)
                return {"text": f"By {name}. {SUMMARY}"}
            return sent.append(got.body)

        with worker(shared_spec, limit=400_000) as guard:
            guard.send(request, Provider(rule=rule))

    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sent[0] == sent[1]
    assert b"By " in sent[0]


# The request for a summary


@pytest.mark.parametrize(
    "bad", [{"text": " "}, {"cut_off": True}, {"tool": True}, {"text": words(100_000)}], ids=list
)
def test_a_bad_reply_is_no_summary_and_the_second_try_turns_tools_off(wire, bad, events):
    provider = Provider(wire, rule=lambda got: bad if len(provider.received) == 1 else None)
    fitted = Guard().compact(wire.request(wire.agent(5)), provider)
    first, second = provider.summaries
    assert SUMMARY in text_in(fitted.request)
    assert fitted.actions[0].cache_lost
    off = second.request.get("tool_choice") in ("none", {"type": "none"})
    assert off or not second.request.keys() & {"tools", "toolConfig"}
    assert "tool_choice" not in first.request


def test_two_bad_replies_leave_the_history_whole():
    provider, request = Provider(rule=lambda got: {"text": ""}), CHAT.request(CHAT.agent(5))
    fitted = Guard().compact(request, provider)
    assert (fitted.request, len(provider.summaries)) == (request, 2)
    assert fitted.actions[0].reason == "summary_failed"


def test_manual_compaction_raises_the_providers_own_error():
    with pytest.raises(Rejection, match="bad key"):
        Guard().compact(
            CHAT.request(CHAT.agent(5)), Provider(rule=failing(Rejection(401, "bad key")))
        )


def test_a_server_that_refuses_our_output_cap_gets_a_request_without_it():
    def rule(got):
        if "max_completion_tokens" in got.request:
            raise Rejection(422, "Extra inputs are not permitted")

    assert SUMMARY in text_in(
        Guard().compact(CHAT.request(CHAT.agent(5)), Provider(rule=rule)).request
    )


@pytest.mark.parametrize(
    ("wire", "more"),
    [
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"response_format": {"type": "json_object"}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}),
        (RESPONSES, {"tools": [{"type": "web_search"}]}),
        (ANTHROPIC, {"tool_choice": {"type": "any"}}),
        (ANTHROPIC, {"output_config": {"format": {"type": "json_schema"}}}),
    ],
)
def test_a_forced_tool_a_schema_or_a_hosted_tool_is_turned_off_at_once(wire, more):
    provider = Provider(wire)
    Guard().compact(wire.request(wire.agent(5), **more), provider)
    (got,) = provider.summaries
    assert got.request["tool_choice"] in ("none", {"type": "none"})
    assert b"json_" not in got.body


def test_the_summary_is_not_streamed_and_drops_stop_and_n():
    more = {"stream": True, "stream_options": {}, "stop": ["."], "n": 3, "prompt_cache_key": "k"}
    asked = compaction_request(CHAT.request(CHAT.agent(2), max_tokens=5, **more))
    assert asked.keys() == {"model", "messages", "tools", "prompt_cache_key", "max_tokens"}
    assert (asked["max_tokens"], asked["messages"][1:-1]) == (8192, CHAT.agent(2))


def test_a_prefill_is_dropped_and_the_thinking_budget_kept():
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    request = ANTHROPIC.request([*ANTHROPIC.agent(2), ANTHROPIC.answer("{")], thinking=thinking)
    asked = compaction_request(request)
    assert asked["messages"][:-1] == ANTHROPIC.agent(2)
    assert (asked["thinking"], asked["max_tokens"]) == (thinking, 18_192)


def test_compaction_request_loses_images_only_near_the_limit(wire, caplog):
    request = wire.request(wire.agent(10, 100_000))
    size = len(wire.dumps(request))
    assert images_in(compaction_request(request, limit=size + 64_001)) == images_in(request)
    assert not caplog.records
    stripped = compaction_request(request, limit=size + 64_000)
    wire.check(stripped)
    assert not images_in(stripped)
    assert caplog.records[0].levelno == logging.WARNING


def test_compaction_request_raises_only_for_a_known_limit():
    with pytest.raises(CompactionError, match="over the limit"):
        compaction_request(CHAT.request(CHAT.agent(5, text=5000)), limit="10KB")
    assert compaction_request(CHAT.request([CHAT.user("x" * 42 * 2**20)]))


def test_the_callers_cache_marker_is_where_the_previous_call_had_it():
    provider, guard, messages = Provider(ANTHROPIC), Guard(limit=400_000), ANTHROPIC.agent(0)
    for n in range(13):
        messages += screenshots(ANTHROPIC)(n)
        *rest, last = messages
        marked = [last["content"][0] | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}]
        guard.send(ANTHROPIC.request([*rest, last | {"content": marked}]), provider)
    assert_aligned(provider)


def test_another_summary_model_warns_of_the_cache(events):
    provider = Provider()
    Guard(summary_model="small", on_event=events.append).compact(
        CHAT.request(CHAT.agent(5)), provider
    )
    assert provider.summaries[0].request["model"] == "small"
    assert events.of("warning", "summary_model")


def test_the_callers_own_summariser_sync_or_async():
    async def summarize(request):
        return f"Mine, of {len(request['messages'])}."

    provider, request = Provider(), CHAT.request(CHAT.agent(13, 20_000))
    asyncio.run(Guard(limit=400_000, summarize=summarize).asend(request, provider.acall))
    with namespace("sync"):
        Guard(limit=400_000, summarize=lambda request: "Mine, too.").send(request, provider)
    assert ["Mine, " in text_in(got.request) for got in provider.received] == [True, True]


# Structure


def test_a_tool_result_too_large_by_itself_is_cut_in_the_middle(wire, events):
    provider, guard = Provider(wire, limit=100_000), Guard(limit=100_000, on_event=events.append)
    result = f"START {words(300_000)} END"
    messages = grow(guard, provider, 3, lambda n: wire.step(n, "ok" if n else result))
    cut = next(
        line for line in text_in(provider.calls[0].request).split("\n") if "left out" in line
    )
    assert 250_000 < int(cut.split()[1]) < 280_000
    assert all(word in text_in(provider.calls[0].request) for word in ("START", "END"))
    assert rewrites([got.history for got in provider.calls]) == 0
    assert (provider.summaries, provider.refused) == ([], [])
    assert result in text_in(messages)
    assert [event.repeated for event in events.of("cut")] == [False, True, True]


def test_user_text_is_never_cut_and_the_providers_error_comes_through():
    provider = Provider(limit=100_000)
    request = CHAT.request([*CHAT.agent(3), CHAT.answer("Yes?"), CHAT.user(words(300_000))])
    with pytest.raises(Rejection, match="413"):
        Guard(limit=100_000).send(request, provider)
    assert [got.request for got in provider.received] == [request]


def test_a_running_call_stays_through_two_compactions():
    def result(status):
        return {
            "type": "tool_result",
            "tool_use_id": call_id(0),
            "content": status,
            "status": status,
        }

    start = [ANTHROPIC.step(0, "")[0], {"role": "user", "content": [result("running")]}]
    provider = Provider(ANTHROPIC, limit=400_000)

    def step(n):
        call, answer = screenshots(ANTHROPIC)(n + 1)
        return [
            call,
            answer | {"content": [*answer["content"], *[result("completed")] * (n == 28)]},
        ]

    grow(Guard(limit=400_000), provider, 45, step, messages=[ANTHROPIC.user("Go."), *start])
    assert (len(provider.summaries), provider.refused) == (4, [])
    assert call_id(0) not in text_in(provider.calls[-1].request)


def test_an_instruction_in_mid_history_outlives_the_summary():
    rule = {"role": "developer", "content": "From now on, answer in French."}
    messages = [*CHAT.agent(2), rule, *CHAT.agent(3, first=5)[1:]]
    assert rule in Guard().compact(CHAT.request(messages), Provider()).request["messages"]


def test_with_server_side_state_the_body_is_fitted_and_not_summarised():
    provider = Provider(RESPONSES, limit=200_000)
    items = RESPONSES.agent(13, 20_000)[3:]  # opens with a result whose call the server holds
    request = RESPONSES.request(items, previous_response_id="resp_0")
    Guard(limit=200_000, window=1000).send(request, provider)
    assert (provider.summaries, provider.refused) == ([], [])
    assert Guard().compact(request, provider).actions[0].reason == "server_state"


def test_a_common_last_step_does_not_tie_two_conversations():
    provider, guard = Provider(), Guard(limit=50_000)
    for first in (0, 100):
        ending = [CHAT.answer("Shall I go ahead?"), CHAT.user("Yes.")]
        guard.send(CHAT.request([*CHAT.agent(26, text=2000, first=first), *ending]), provider)
        assert SUMMARY in text_in(provider.calls[-1].request)


def test_a_caller_that_comes_second_by_a_moment_uses_the_checkpoint(monkeypatch):
    request, first, second = CHAT.request(CHAT.agent(26, text=2000)), Provider(), Provider()
    get = Store.get

    def overtaken(store, keys):
        monkeypatch.setattr(Store, "get", get)
        found = get(store, keys)
        Guard(limit=50_000).send(request, first)
        return found

    monkeypatch.setattr(Store, "get", overtaken)
    Guard(limit=50_000).send(request, second)
    assert [got.body for got in second.received] == [first.calls[0].body]


def test_a_canned_greeting_and_example_do_not_make_a_history_unique():
    opening = [CHAT.answer(words(500)), CHAT.user("For example?"), CHAT.answer(words(500, 1))]
    messages = [*opening, *chat_about_screens(2)]
    Guard().compact(CHAT.request(messages, system="Ada"), Provider())
    assert not Guard().fit(CHAT.request(messages, system="Bo")).actions


def test_user_text_beside_a_tool_result_is_quoted_too():
    messages = ANTHROPIC.agent(4)
    messages[4]["content"].append(ANTHROPIC.text("Leave the header alone."))
    fitted = Guard().compact(ANTHROPIC.request(messages), Provider(ANTHROPIC))
    assert notes_in(fitted.request)[0].endswith("Leave the header alone.")


def test_a_lone_surrogate_in_a_quoted_request():
    request = CHAT.request(CHAT.agent(3, task="Fix \ud83d it."))
    fitted = Guard().compact(request, lambda _: CHAT.reply(tagged(), 0, 0))
    assert notes_in(fitted.request)[0].endswith("Fix \ufffd it.")


def test_an_async_summariser_under_a_sync_call_is_named_as_the_cause():
    with pytest.raises(CompactionError, match="async summariser"):
        Guard(summarize=Provider().acall).compact(CHAT.request(CHAT.agent(3)), Provider())


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_call_that_always_streams_gets_its_summary(cut_off):
    provider = Provider(rule=lambda got: {"cut_off": cut_off})
    with provider.serve() as url, OpenAI(base_url=url, api_key="none") as client:
        call = partial(client.chat.completions.create, stream=True)
        fitted = Guard().compact(CHAT.request(CHAT.agent(5)), lambda request: call(**request))
    assert (SUMMARY in text_in(fitted.request)) is not cut_off
