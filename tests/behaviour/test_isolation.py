"""Nothing that one conversation says or meets changes another's request."""

import copy
import logging
import time
from contextlib import suppress

import pytest
from bytebudget import Guard, namespace

from tests.support.clients import in_loop, kinds
from tests.support.provider import (
    NGINX_413,
    SUMMARY,
    Provider,
    Rejection,
    grow,
    over,
    reading,
    refusing,
    screenshots,
)
from tests.support.wires import CHAT, png, text_in, words

STRATEGIES = pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])


def tattling(got):
    """A summariser that repeats every secret that it is shown."""
    secrets = [word for word in text_in(got.request).split() if word.startswith("SECRET")]
    return {"text": " ".join([SUMMARY, *secrets])} if got.is_summary else None


def goes_untouched(guard, wire, request, **where):
    provider = Provider(wire)
    guard.send(request, provider, **where)
    return [got.request for got in provider.received] == [request]


def conversation(wire, number, steps=20):
    return wire.request(wire.agent(steps, 20_000, task=f"Task {number}.", first=100 * number))


# Summaries


def test_shared_examples_do_not_carry_her_summary_to_him(wire):
    examples = [m for n in range(3) for m in (wire.user(f"Q{n}"), wire.answer(words(3000, n)))]
    provider, guard = Provider(wire, rule=tattling), Guard(limit=14_000)
    guard.send(wire.request([*examples, wire.user(words(6000))], "For SECRET-Ada"), provider)
    assert "SECRET-Ada" in text_in(provider.calls[0].history[wire is CHAT :])
    for system in ("For Bo", "For SECRET-Ada"):
        assert goes_untouched(guard, wire, wire.request([*examples, wire.user("Hi")], system))


def test_one_thread_under_two_prompts(wire):
    provider, guard = Provider(wire, rule=tattling), Guard(limit=50_000)
    thread = wire.agent(26, text=2000)
    for name in ("Ada", "Bo", "Cy", "Ada"):
        provider.received.clear()
        grow(guard, provider, 3, reading(wire), f"For SECRET-{name}", list(thread))
        for got in provider.received:
            assert {w for w in text_in(got.request).split() if "SECRET" in w} <= {f"SECRET-{name}"}


@pytest.mark.parametrize("named", [False, True])
def test_a_summary_outlives_its_prompt_only_if_the_call_names_its_user(named):
    guard, messages, where = Guard(), CHAT.agent(5), {"namespace": "ada"} if named else {}
    guard.compact(CHAT.request(messages, "At ten."), Provider(), **where)
    assert bool(guard.fit(CHAT.request(messages, "At noon."), **where).actions) is named


def test_the_guards_own_namespace_and_an_api_key_name_no_user():
    guard, messages = Guard(namespace="shop"), CHAT.agent(5)
    guard.compact(CHAT.request(messages, "For Ada", api_key="sk"), Provider(), namespace="sk")
    assert not guard.fit(CHAT.request(messages, "For Bo", api_key="sk"), namespace="sk").actions


# Limits


@STRATEGIES
def test_one_stray_413_binds_no_other_conversation(wire, strategy):
    guard = Guard(strategy=strategy, breakpoints=False)
    stray = Provider(wire, rule=refusing(413, NGINX_413, lambda _: len(stray.received) == 1))
    guard.send(wire.request(wire.agent(4, 4000)), stray)
    assert goes_untouched(guard, wire, wire.request([wire.user("See.", wire.image(png(300_000)))]))
    assert goes_untouched(guard, wire, conversation(wire, 1))


def test_one_fallback_to_a_small_model_binds_no_other_conversation(wire):
    guard = Guard()
    assert goes_untouched(guard, wire, wire.request(wire.agent(50, text=8000)))
    guard.send(wire.request(wire.agent(20, text=2000, first=100)), Provider(wire, window=8192))
    assert goes_untouched(guard, wire, wire.request(wire.agent(40, text=8000, first=200)))


def test_three_conversations_bind_the_endpoint_for_an_hour(wire, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "bytebudget")
    guard, provider = Guard(strategy="offload"), Provider(wire, limit=500_000)
    for number in range(5):
        guard.send(conversation(wire, number), provider)
    assert len(provider.refused) == 3
    assert "for all conversations" in caplog.text
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert goes_untouched(guard, wire, conversation(wire, 9))


def test_three_rejections_of_one_conversation_bind_no_other():
    guard, provider = Guard(strategy="offload", min_fill=1), Provider(limit=200_000)
    guard.send(conversation(CHAT, 0), provider)
    assert len(provider.refused) > 3
    assert goes_untouched(guard, CHAT, conversation(CHAT, 1))


def test_three_rejections_bind_nothing_after_a_larger_request_has_passed():
    guard, provider = Guard(strategy="offload"), Provider(limit=500_000)
    guard.send(conversation(CHAT, 9, steps=30), Provider())
    for number in range(4):
        guard.send(conversation(CHAT, number), provider)
    assert len(provider.refused) == 4


def test_the_endpoint_is_the_same_whatever_the_requests_user():
    guard, provider = Guard(strategy="offload"), Provider(limit=500_000)
    for number in range(5):
        guard.send(conversation(CHAT, number) | {"user": f"u{number}"}, provider)
    assert len(provider.refused) == 3


@pytest.mark.parametrize("other", ["path", "model", "namespace"])
def test_another_endpoint_on_the_same_host_has_its_own_limit(wire, other):
    guard, small = Guard(strategy="offload"), f"https://llm.example/small{wire.path}"
    for number in range(3):
        guard.send(conversation(wire, number), Provider(wire, limit=500_000), url=small)
    request = conversation(wire, 0)
    assert guard.fit(request, url=small).actions
    if other == "path":
        assert goes_untouched(guard, wire, request, url=small.replace("small", "big"))
    elif other == "model":
        request = {k: "big" if k.startswith("model") else v for k, v in request.items()}
        assert goes_untouched(guard, wire, request, url=small.replace("test-model", "big"))
    else:
        with namespace("other"):
            assert goes_untouched(guard, wire, request, url=small)


def test_a_rejections_log_line_has_the_status_the_size_and_the_limit(caplog):
    caplog.set_level(logging.INFO, "bytebudget")
    guard, provider = Guard(strategy="offload"), Provider(limit=500_000)
    guard.send(conversation(CHAT, 0), provider)
    line, limit = caplog.messages[0], guard.fit(conversation(CHAT, 0)).limit
    assert all(fact in line for fact in ("413", "541.46 KB", f"limit={limit}"))


# What is evidence


@pytest.mark.parametrize(
    "echoed",
    [
        "This model's maximum context length is 1000 tokens",
        "413 Request Entity Too Large",
        "At most 1 image(s) may be provided in one request.",
        "Could not process image",
    ],
)
def test_words_that_an_error_echoes_are_no_evidence(wire, echoed):
    history = [*wire.agent(20, 500, text=2000), *wire.step(99, f"The log says: {echoed}")]
    message = f"Blocked by policy. The flagged text was: The log says: {echoed}"
    provider, guard = Provider(wire, rule=refusing(400, message)), Guard()
    with pytest.raises(Rejection, match="Blocked"):
        guard.send(wire.request(history), provider)
    assert len(provider.received) == 1
    assert goes_untouched(guard, wire, wire.request(history))


@pytest.mark.parametrize(
    "error",
    [
        ValueError("payload too large for the audit log"),
        RuntimeError("413: prompt is too long: 9000 tokens > 100 maximum"),
    ],
    ids=repr,
)
def test_the_applications_own_exception_is_raised_as_it_is(wire, error):
    guard, request, sent = Guard(), conversation(wire, 0), []

    def call(request):
        sent.append(request)
        raise error

    with pytest.raises(type(error)) as raised:
        guard.send(request, call)
    assert (raised.value, sent) == (error, [request])
    assert goes_untouched(guard, wire, request)


def test_a_bad_output_cap_that_mentions_the_window_is_no_overflow(wire):
    message = "max_tokens must be at most 8192 for this model; see context_window in the model list"
    provider = Provider(wire, rule=refusing(400, message))
    with pytest.raises(Rejection, match="max_tokens"):
        Guard().send(wire.request(wire.agent(20, text=2000)), provider)
    assert len(provider.received) == 1


# Keys


@kinds("chat", "responses", "anthropic")
@in_loop
async def test_a_copy_of_a_wrapped_client_sends_its_own_key(kind, gateway):
    gateway.rule = refusing(413, NGINX_413, over(100_000))
    async with kind.client(gateway.guard()) as client:
        other = copy.copy(client)
        other.api_key = "sk-other"
        await kind.say(other, kind.wire.agent(5, 20_000))
        await kind.say(client, kind.wire.agent(1))
    keys = ["sk-other" in str(got.headers) for got in gateway.received]
    assert keys == [True] * (len(keys) - 1) + [False]


# Conversations that look alike


@pytest.mark.parametrize(
    "field", ["promptVariables", "documents", "chat_template_kwargs", "data_sources", "system"]
)
def test_a_prompt_in_another_field_is_private_too(field):
    provider, guard = Provider(rule=tattling), Guard(limit=70_000)
    for name in ("Ada", "Bo"):
        request = CHAT.request(CHAT.agent(26, text=2000), **{field: f"SECRET-{name}"})
        guard.send(request, provider)
    hers, his = provider.calls
    assert "SECRET-Ada" in text_in(hers.history)
    assert b"Ada" not in his.body


def test_a_summary_in_pieces_goes_where_litellm_was_told_to_send_the_call():
    place = {"api_base": "http://llm.internal", "api_key": "sk-own", "aws_region_name": "eu-west-1"}
    provider = Provider(limit=50_000)
    Guard(limit=50_000).send(CHAT.request(CHAT.agent(60, text=3000), **place), provider)
    assert all(place.items() <= got.request.items() for got in provider.received)


@pytest.mark.parametrize(
    "message",
    ["maximum context length is 4096 tokens", "No endpoints found that support image input"],
)
def test_a_rejection_of_an_opening_does_not_follow_others_who_open_alike(wire, message):
    opening = [wire.user("Say.", wire.image(png(500, 99))), wire.answer("A cat."), wire.user("Hi")]
    guard, provider = Guard(strategy="offload"), Provider(wire)
    provider.rule = refusing(400, message, lambda _: len(provider.received) == 1)
    with suppress(Rejection):
        guard.send(wire.request(opening), provider)
    for n in range(12):
        assert goes_untouched(guard, wire, wire.request(opening))
        opening = [*opening, *screenshots(wire, 500)(n)]


@pytest.mark.parametrize(
    "variant",
    [
        lambda n: CHAT.request(CHAT.agent(5, 4000), f"It is 10:0{n}."),
        lambda n: CHAT.request(CHAT.agent(5, 4000, first=n)),
        lambda n: CHAT.request([*CHAT.agent(5, 4000), CHAT.answer("So?"), CHAT.user(f"Try {n}.")]),
    ],
    ids=["a timestamp", "a sliding window", "an edited message"],
)
def test_one_conversation_is_one_witness_however_it_varies(variant):
    guard = Guard(strategy="offload")
    for n in range(4):
        guard.send(variant(n), Provider(limit=22_000))
    assert goes_untouched(guard, CHAT, conversation(CHAT, 1))


def test_stray_rejections_do_not_bind_below_a_small_request_that_was_accepted(events):
    guard = Guard(on_event=events.append)
    guard.send(CHAT.request(CHAT.agent(5, text=1000)), Provider())
    for user in range(1, 4):
        request = CHAT.request(CHAT.agent(3, text=1000, task=f"Task {user}", first=100 * user))
        with suppress(Rejection):
            guard.send(request, Provider(limit=len(CHAT.dumps(request)) - 1))
    assert len(events.of("recover")) == 3
    assert not events.of("warning", "learned_limit")


def test_another_users_opening_does_not_pass_for_a_change_of_prompt():
    guard, provider = Guard(limit=200_000), Provider()
    messages = [CHAT.user("Fix the checkout page.")]
    for prompt in ("You work for Alice.", "You work for Bob."):
        guard.send(CHAT.request(messages, prompt), provider)
    for number in range(14):
        messages = messages + CHAT.step(number, "ok", CHAT.image(png(10_000, number)))
        guard.send(CHAT.request(messages, "You work for Alice."), provider)
    assert [b"Alice" in got.body for got in provider.summaries] == [True]
