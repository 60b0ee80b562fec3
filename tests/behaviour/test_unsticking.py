"""No single item or error fails every later call of a conversation."""

import logging

import anthropic
import openai
import pytest
from bytebudget import Guard

from tests.support.clients import in_loop, kinds, streamed_or_not
from tests.support.pictures import pdf
from tests.support.provider import (
    Provider,
    Rejection,
    StreamFailure,
    count_tokens,
    grow,
    over,
    reading,
    refusing,
    screenshots,
)
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    RESPONSES,
    b64,
    files_in,
    images_in,
    notes_in,
    png,
    text_in,
    words,
)

OVERFLOW = "Your input exceeds the context window of this model."


def after(wire, *history):
    """The model has answered `history`, and the user has written again."""
    return wire.request([*history, wire.answer("I see."), wire.user("And now?")])


# Overflows


def overflowing(tokens, delay=0):
    def rule(got):
        if count_tokens(got.request) > tokens:
            raise StreamFailure(OVERFLOW, delay)

    return rule


@kinds("chat", "responses", "anthropic", "gemini", "httpx")
@in_loop
async def test_an_overflow_inside_a_200_stream_is_retried_unseen(kind, gateway):
    gateway.rule = overflowing(9000)
    async with kind.client(gateway.guard()) as client:
        said = await kind.say(client, kind.wire.agent(20, text=2000), stream=True)
    assert "Done." in said
    assert OVERFLOW not in said


@kinds("responses", "anthropic")
@in_loop
async def test_an_overflow_that_comes_late_makes_the_next_call_smaller(kind, gateway, monkeypatch):
    monkeypatch.setattr("bytebudget._adapters.receiving.HOLD_SECONDS", 0.05)
    gateway.rule, history = overflowing(9900, delay=0.4), kind.wire.agent(20, text=2000)
    async with kind.client(gateway.guard()) as client:
        try:
            said = await kind.say(client, history, stream=True)
        except anthropic.APIError as error:
            said = str(error)
        assert OVERFLOW in said
        gateway.rule = overflowing(9900)
        assert "Done." in await kind.say(client, history, stream=True)
    assert gateway.received[1].body != gateway.received[0].body


@pytest.mark.parametrize(
    ("status", "message", "window"),
    [
        (
            413,
            "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested "
            "9000, please reduce your message size and try again.",
            6000,
        ),
        (
            429,
            "Request too large for gpt-5 in organization org-1 on tokens per min (TPM): Limit "
            "6000, Requested 9000. The input or output tokens must be reduced.",
            6000,
        ),
        (
            400,
            "Trying to keep the first 111490 tokens when context the overflows. However, the "
            "model is loaded with context length of only 8192 tokens, which is not enough.",
            8192,
        ),
    ],
)
def test_the_window_is_read_from_the_error(wire, status, message, window, events):
    rule = refusing(status, message, lambda got: count_tokens(got.request) > window)
    provider = Provider(wire, rule=rule)
    grow(Guard(on_event=events.append), provider, 40, reading(wire))
    assert [event.trigger for event in events.of("recover")] == [window]


def test_an_unreadable_body_is_put_down_to_size_only_if_it_is_the_largest_yet(wire):
    provider = Provider(wire, rule=refusing(400, "failed to read request body", over(300_000)))
    grow(guard := Guard(), provider, 30, screenshots(wire))
    assert len(provider.refused) == 1
    provider = Provider(wire, rule=refusing(400, "failed to read request body"))
    with pytest.raises(Rejection):
        guard.send(wire.request(wire.agent(5, 20_000, first=50)), provider)
    assert len(provider.received) == 1


def test_a_history_resumed_just_over_an_unknown_cap_goes_on_using_most_of_it(wire):
    history, provider = wire.agent(39, 20_000, first=100), Provider(wire, limit=10**6)
    grow(Guard(strategy="offload"), provider, 40, screenshots(wire), messages=history)
    assert max(len(got.body) for got in provider.calls) > 0.75 * provider.limit


@kinds("chat", "anthropic")
@in_loop
async def test_an_outage_costs_at_most_twice_the_bare_clients_sends(kind, gateway, monkeypatch):
    gateway.rule = refusing(502, "Bad Gateway")
    async with kind.client(gateway.guard()) as client:
        monkeypatch.setattr(type(client), "_calculate_retry_timeout", lambda *_, **__: 0)
        for _ in range(6):
            gateway.received.clear()
            with pytest.raises((openai.APIError, anthropic.APIError), match="Bad Gateway"):
                await kind.say(client, kind.wire.agent(20, 20_000))
            assert 3 <= len(gateway.received) <= 6


def test_a_server_that_truncates_silently_gets_one_warning(wire, events):
    provider = Provider(wire, rule=lambda got: {"tokens": min(16_387, count_tokens(got.request))})
    grow(Guard(on_event=events.append), provider, 70, reading(wire))
    (warning,) = events.of("warning")
    assert "window=" in warning.message


# One item


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "messages[1]: unknown variant `image_url`, expected `text` at line 1 column 300"),
        (404, "No endpoints found that support image input"),
    ],
)
def test_an_old_image_and_a_model_without_vision(wire, status, message):
    provider = Provider(wire, rule=refusing(status, message, lambda got: images_in(got.request)))
    history = after(wire, wire.user("Look.", wire.image(png(500))))[wire.key][wire is CHAT :]
    grow(Guard(), provider, 4, reading(wire), messages=history)
    assert len(provider.refused) == 1
    assert "image" in notes_in(provider.calls[-1].request)[0]


def test_a_new_image_for_a_model_without_vision_is_the_callers_error(wire):
    message = "No endpoints found that support image input"
    provider = Provider(wire, rule=refusing(404, message, lambda got: images_in(got.request)))
    with pytest.raises(Rejection, match="404"):
        Guard().send(wire.request([wire.user("Look.", wire.image(png(500)))]), provider)
    assert len(provider.received) == 1


@pytest.mark.parametrize(
    "message", ["The PDF specified was not valid.", "The PDF specified is password protected."]
)
def test_an_old_pdf_that_is_rejected_goes_alone(wire, message):
    rule = refusing(400, message, lambda got: any(files_in(got.request, b"%PDF")))
    provider, guard = Provider(wire, rule=rule), Guard()
    request = after(wire, wire.user("Read.", wire.pdf(pdf(1)), wire.image(png(500))))
    for _ in range(2):
        guard.send(request, provider)
    assert (len(provider.refused), len(images_in(provider.calls[-1].request))) == (1, 1)


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, ANTHROPIC], ids=repr)
def test_an_image_url_that_is_too_large_goes_and_the_inline_image_stays(wire):
    message = "image exceeds 5 MB maximum: 9000000 bytes > 5242880 bytes"
    provider = Provider(wire, rule=refusing(400, message, lambda got: b'"https://a' in got.body))
    parts = wire.remote("https://a.example/big.png"), wire.image(png(20_000))
    Guard().send(after(wire, wire.user("Look.", *parts)), provider)
    assert len(provider.received) == 2
    assert images_in(provider.calls[0].request) == [b64(png(20_000))]


@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
@pytest.mark.parametrize("told", [True, False])
def test_a_rejected_paste_is_cut_once_the_user_has_written_again(wire, strategy, told):
    provider = Provider(wire, limit=2**20)
    guard = Guard(strategy=strategy, limit=2**20 if told else None)
    history = [wire.user("Hi."), wire.answer("Hello."), wire.user(words(2 * 2**20))]
    with pytest.raises(Rejection, match="413"):
        guard.send(wire.request(history), provider)
    assert all(words(2 * 2**20) in text_in(got.request) for got in provider.refused)
    if wire is BEDROCK:  # roles alternate
        history.append(wire.answer("(error)"))
    guard.send(wire.request([*history, wire.user("hello?")]), provider)
    guard.flush()
    assert "hello?" in text_in(provider.calls[0].history[-1])


def test_a_paste_and_its_question_are_not_parted_but_two_later_messages_cut_it():
    history, guard = [CHAT.user(words(300_000)), CHAT.user("What is wrong?")], Guard(limit=100_000)
    assert guard.fit(CHAT.request(history)).bytes > 300_000
    fitted = guard.fit(CHAT.request([*history, CHAT.user("hello?")]))
    assert fitted.bytes < 100_000
    assert [(e.reason, e.level) for e in fitted.actions] == [("paste", logging.WARNING)]


@kinds("chat", "responses", "anthropic")
@streamed_or_not
@in_loop
async def test_a_lone_surrogate_is_replaced(kind, stream, gateway, events):
    history = [kind.wire.user("Go."), *kind.wire.step(0, "bad \udc97 byte")]
    async with kind.client(gateway.guard(on_event=events.append)) as client:
        await kind.say(client, history, stream)
    assert "bad \ufffd byte" in text_in(gateway.calls[0].request)
    assert events.of("repair", "surrogate")


LONG = words(300_000)
BLOCKS = [ANTHROPIC.text(LONG)]
MCP = [
    {"type": "mcp_tool_use", "id": "mcp_1", "name": "read", "server_name": "s", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "mcp_1", "content": BLOCKS},
]


@pytest.mark.parametrize(
    ("wire", "step"),
    [
        (ANTHROPIC, ANTHROPIC.step(0, "ok", {"type": "search_result", "content": BLOCKS})),
        (
            ANTHROPIC,
            ANTHROPIC.step(
                0, "ok", {"type": "document", "source": {"type": "content", "content": BLOCKS}}
            ),
        ),
        (ANTHROPIC, [{"role": "assistant", "content": MCP}, ANTHROPIC.user("And?")]),
        (RESPONSES, [{"type": "mcp_call", "id": "mcp_1", "output": LONG}, RESPONSES.user("And?")]),
    ],
    ids=["search_result", "document", "mcp_tool_result", "mcp_call"],
)
def test_every_kind_of_oversized_result_is_cut(wire, step):
    fitted = Guard(limit=100_000).fit(wire.request([wire.user("Go."), *step]))
    assert fitted.bytes < 100_000
    assert "characters left out, id " in text_in(fitted.request)


URI = f"data:application/pdf;base64,{b64(pdf(1) + bytes(100_000))}"


@pytest.mark.parametrize(
    ("wire", "messages"),
    [
        (CHAT, [CHAT.user("Read.", {"type": "document_url", "document_url": URI})]),
        (CHAT, [CHAT.user("Read.", {"type": "novel", "novel": {"source": URI}})]),
        (BEDROCK, [BEDROCK.user("Look.", {"guardContent": BEDROCK.image(png(100_000))})]),
        (
            CHAT,
            [
                CHAT.user("Draw."),
                CHAT.answer("Here.") | {"images": [CHAT.image(png(100_000))]},
                CHAT.user("Nice."),
            ],
        ),
    ],
    ids=["document_url", "unknown", "guardContent", "images"],
)
def test_any_part_that_holds_a_file_is_media(wire, messages):
    fitted = Guard(limit=50_000, strategy="offload", images="off").fit(after(wire, *messages))
    assert fitted.bytes < 5000
    assert "left out" in text_in(fitted.request)


def test_litellms_thinking_blocks_go_after_an_edit():
    def step(n):
        call, *rest = screenshots(CHAT)(n)
        thinking = [{"type": "thinking", "thinking": "Hm.", "signature": f"sig{n}"}]
        return [call | {"thinking_blocks": thinking}, *rest]

    def is_stale(got):
        return notes_in(got.request) and b"sig0" in got.body

    message = "Invalid `signature` in `thinking` block. It is bound to a different conversation."
    provider = Provider(rule=refusing(400, message, is_stale))
    grow(Guard(limit=200_000, strategy="offload"), provider, 20, step)
    assert len(provider.refused) == 1
    assert b"sig19" in provider.calls[-1].body


def test_an_offloaded_generated_image_goes_with_its_id_and_its_reasoning():
    made = {"type": "image_generation_call", "id": "ig_1", "result": b64(png(100_000))}
    request = after(RESPONSES, RESPONSES.user("Draw."), RESPONSES.reasoning(1), made)
    sent = Guard(limit=50_000, strategy="offload").fit(request | {"store": False}).request
    RESPONSES.check(sent)
    assert not {"ig_1", "rs_1"} & {item.get("id") for item in sent["input"]}
    assert notes_in(sent)


@pytest.mark.parametrize("what", ["paste", "pdf"])
def test_later_messages_that_a_framework_merges_into_the_rejected_one(wire, what):
    locked = refusing(400, "The PDF is password protected.", lambda got: b"JVBE" in got.body)
    provider, guard = Provider(wire, limit=100_000, rule=locked), Guard()
    parts = [wire.text(words(300_000)) if what == "paste" else wire.pdf(pdf(1))]
    for _ in range(2):  # a retry is not the user moving on
        with pytest.raises(Rejection):
            guard.send(wire.request([wire.user("Read.", *parts)]), provider)
    history = [wire.user("Read.", *parts, wire.text("hello?"))]
    guard.send(wire.request(history), provider)
    guard.send(after(wire, *history), provider)
    assert "hello?" in text_in(provider.calls[0].request)


@pytest.mark.parametrize("wire", [CHAT, ANTHROPIC], ids=repr)
def test_a_paste_beside_a_tool_result_is_cut_too(wire):
    history, provider, guard = wire.agent(2, 500), Provider(wire, limit=100_000), Guard()
    history[-1]["content"].append(wire.text(words(300_000)))
    with pytest.raises(Rejection, match="413"):
        guard.send(wire.request(history), provider)
    guard.send(wire.request([*history, wire.user("hello?")]), provider)
    assert "characters left out" in text_in(provider.calls[0].request)


@pytest.mark.parametrize(
    "message",
    [
        "Received 403 status code when fetching image from URL: https://a.example/0.png",
        "404 Client Error: Not Found for url: https://a.example/0.png",
        "403, message='Forbidden', url='https://a.example/0.png'",
        "Error while downloading an image.",
    ],
)
def test_two_expired_urls_take_few_of_the_others_with_them(message):
    dead = refusing(400, message, lambda got: b'/0.png"' in got.body or b'/1.png"' in got.body)
    steps = (CHAT.step(n, "ok", CHAT.remote(f"https://a.example/{n}.png")) for n in range(12))
    provider = Provider(rule=dead)
    Guard().send(CHAT.request([CHAT.user("Go."), *(m for step in steps for m in step)]), provider)
    assert provider.calls[0].body.count(b'"url"') >= 7
