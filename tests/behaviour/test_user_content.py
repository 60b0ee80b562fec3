"""What the user sent reaches the model, or the call fails."""

import json
import logging

import pytest
from bytebudget import Guard

from tests.support.clients import in_loop, kinds, streamed_or_not
from tests.support.pictures import load, pdf, photo, save
from tests.support.provider import (
    SUMMARY,
    Provider,
    Rejection,
    grow,
    reading,
    refusing,
    screenshots,
    talking,
)
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    b64,
    call_id,
    decoded,
    images_in,
    notes_in,
    png,
    text_in,
    words,
)

MB, MiB = 10**6, 2**20
STRATEGIES = pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])


def is_summary(got):
    return got.is_summary


def untouched(request, wire=CHAT, url=None, **options):
    provider = Provider(wire)
    Guard(**options).send(request, provider, url=url)
    return [got.request for got in provider.received] == [request]


def summarised(wire, messages, **options):
    sent = Guard(**options).compact(wire.request(messages), Provider(wire)).request
    wire.check(sent)
    assert SUMMARY in text_in(sent)
    return sent


# The newest message


@pytest.fixture(scope="module")
def receipts():
    return [save(photo(1600, 1200, seed), "JPEG", quality=95) for seed in range(4)]


@STRATEGIES
@pytest.mark.parametrize("told", [True, False])
def test_four_receipts_all_reach_the_model(wire, strategy, told, receipts):
    assert sum(map(len, receipts)) > 1.5 * MiB
    provider = Provider(wire, limit=MiB)
    message = wire.user("Add these up.", *(wire.image(file, "image/jpeg") for file in receipts))
    Guard(limit=MiB if told else None, strategy=strategy).send(wire.request([message]), provider)
    seen = [load(decoded(image)) for image in images_in(provider.calls[0].request)]
    assert len(seen) == 4
    assert min(image.width for image in seen) >= 800


@STRATEGIES
@pytest.mark.parametrize(
    "options", [{"limit": 100_000}, {"max_images": 2}, {"window": 2000}, {"max_documents": 0}]
)
def test_a_newest_message_that_cannot_fit_goes_as_it_was_written(wire, strategy, options):
    files = [wire.pdf(pdf(1) + bytes(200_000)), *(wire.image(png(500, n)) for n in range(4))]
    message = wire.user(words(20_000), *files)
    request = wire.request([*wire.agent(2), wire.answer("Done."), message])
    fitted = Guard(strategy=strategy, breakpoints=False, **options).fit(request)
    assert fitted.request[wire.key][-1] == message
    assert "over_limit" in [event.reason for event in fitted.actions]


def test_a_32_mib_pdf_to_an_endpoint_with_no_cap(wire):
    assert untouched(wire.request([wire.user("Read.", wire.pdf(pdf(1) + bytes(32 * MiB)))]), wire)


@pytest.mark.parametrize(
    ("wire", "host", "parts"),
    [
        (BEDROCK, "bedrock-runtime.us-east-1.amazonaws.com", lambda w: [w.pdf(bytes(5 * MB))]),
        (ANTHROPIC, "bedrock-runtime.us-east-1.amazonaws.com", lambda w: [w.pdf(bytes(5 * MB))]),
        (
            BEDROCK,
            "bedrock-runtime.us-east-1.amazonaws.com",
            lambda w: [w.image(png(9000, n)) for n in range(29)],
        ),
        (
            GEMINI,
            "generativelanguage.googleapis.com",
            lambda w: [w.image(bytes(16 * MB), "video/mp4")],
        ),
    ],
)
def test_the_presets_leave_alone_what_their_hosts_take(wire, host, parts):
    history = [wire.user("Read.", *parts(wire)), wire.answer("Done."), wire.user("And?")]
    request = wire.request(history) | ({"modelId": "anthropic.claude"} if wire is BEDROCK else {})
    assert untouched(request, wire, host)


@pytest.mark.parametrize("label", ["application/pdf", "video/mp4", "audio/wav"])
@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=repr)
def test_another_kind_of_file_in_an_images_place(wire, label):
    history = [wire.user("Read.", wire.image(pdf(1), label)), wire.answer("Yes."), wire.user("So?")]
    assert untouched(wire.request(history), wire)


@pytest.mark.parametrize("provider", ["anthropic", "bedrock"])
@pytest.mark.parametrize("wire", [ANTHROPIC, BEDROCK], ids=repr)
def test_max_images_zero_leaves_a_pdf(wire, provider):
    history = [wire.user("Read.", wire.pdf(pdf(2))), wire.answer("Yes."), wire.user("So?")]
    assert untouched(wire.request(history), wire, provider=provider, max_images=0)


def test_an_unsupported_recording_costs_no_image():
    audio = {"type": "input_audio", "input_audio": {"data": b64(bytes(3000)), "format": "mp3"}}
    rule = refusing(400, "unsupported MIME type 'audio/mpeg'", lambda got: b"mp3" in got.body)
    history = [CHAT.user("Look.", CHAT.image(png(500)), audio)]
    guard, provider = Guard(), Provider(rule=rule)
    with pytest.raises(Rejection, match="audio"):
        guard.send(CHAT.request(history), provider)
    guard.send(CHAT.request([*history, CHAT.answer("No."), CHAT.user("Then?")]), provider)
    assert all(len(images_in(got.request)) == 1 for got in provider.received)


@kinds("chat", "responses", "anthropic", "gemini", "httpx")
@streamed_or_not
@in_loop
async def test_two_502s_cost_no_photo(kind, stream, gateway):
    wire = kind.wire
    gateway.rule = refusing(502, "Bad Gateway", lambda got: len(gateway.received) <= 2)
    photos = [wire.image(png(50_000, n)) for n in range(3)]
    for image in photos if wire is GEMINI else ():
        image["inlineData"]["data"] = decoded(image["inlineData"]["data"])
    async with kind.client(gateway.guard()) as client:
        while not gateway.calls:
            try:
                await kind.say(client, [wire.user("Compare.", *photos)], stream)
            except Exception as error:
                assert "Bad Gateway" in str(error)  # noqa: PT017
    assert [len(images_in(got.request)) for got in gateway.received] == [3, 3, 3]


@pytest.mark.degrades
def test_a_format_that_the_guard_does_not_know_is_left_alone(events):
    turns = [{"role": ("user", "assistant")[n % 2], "content": words(9000, n)} for n in range(7)]
    ollama, sent = {"model": "llama", "messages": turns, "options": {"num_ctx": 4096}}, []
    guard = Guard(window=4096, on_event=events.append)
    for _ in range(2):
        guard.send(ollama, sent.append)
    assert sent == [ollama] * 2
    assert len(events) == 1


def test_replies_in_a_format_that_it_does_not_know_cost_no_message():
    turns = [{"role": ("user", "assistant")[n % 2], "content": words(9000, n)} for n in range(7)]
    request, sent = {"model": "llama", "messages": turns}, []

    def ollama(request):
        sent.append(request)
        return {"message": {"role": "assistant", "content": SUMMARY}, "done": True}

    Guard(window=8192).send(request, ollama)
    assert sent[-1] is request


# What a checkpoint keeps


def test_words_beside_a_screenshot_after_a_tool_result_are_quoted(wire):
    stop = wire.user("STOP. Do not delete anything.", wire.image(png(500)))
    history = wire.agent(2)
    if wire is BEDROCK:  # roles alternate
        history[-1]["content"] += stop["content"]
    else:
        history.append(stop)
    sent = summarised(wire, [*history, *wire.agent(4, first=9)[1:]])
    assert "STOP. Do not delete anything." in text_in(sent)


@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=repr)
@pytest.mark.parametrize(("place", "chars"), [(0, 17_000), (5, 4500)])
def test_a_later_system_message_is_kept_whole(wire, place, chars):
    rules = {"role": "system", "content": words(chars, 77)}
    history = [wire.answer("Hello!"), *wire.agent(8, text=3000)]
    history.insert(1 if not place else len(wire.agent(place)) + 1, rules)
    assert rules in summarised(wire, history, window=32768)[wire.key]


def test_a_system_message_with_no_room_raises_a_warning(events):
    history = [*CHAT.agent(2), {"role": "system", "content": words(9000)}, *CHAT.agent(4)[1:]]
    summarised(CHAT, history, window=6000, on_event=events.append)
    assert events.of("cut", "instruction")[0].level == logging.WARNING


def test_a_6000_character_task_and_its_mock_up_stay(wire):
    task, mock_up = words(6000, 77), png(30_000, 77)
    history = [wire.user(task, wire.image(mock_up)), *wire.agent(8, 500, text=3000)[1:]]
    sent = summarised(wire, history, window=32768)
    assert task in text_in(sent)
    assert decoded(images_in(sent)[0]) == mock_up


# No summary to be had


@pytest.mark.parametrize("status", [429, 500, 529])
def test_a_summary_that_is_worth_retrying_reaches_the_caller_and_drops_nothing(wire, status):
    turns = [m for n in range(14) for m in (wire.answer(words(2000, n)), wire.user("Go on."))]
    history = [
        wire.user("Go."),
        *turns,
        wire.answer("Next?"),
        wire.user("Never touch prod."),
        *turns,
    ]
    provider = Provider(wire, limit=50_000, rule=refusing(status, "Later.", is_summary))
    guard = Guard(limit=50_000)
    for _ in range(3):
        with pytest.raises(Rejection, match=f"{status}: Later"):
            guard.send(wire.request(history), provider)
    assert not provider.calls
    provider.rule = None
    guard.send(wire.request(history), provider)
    assert "Never touch prod." in text_in(provider.calls[0].request)


def test_a_summary_that_can_never_be_had_costs_the_oldest_replies_only(wire, caplog):
    provider = Provider(wire, limit=50_000, rule=refusing(403, "Not allowed.", is_summary))
    history = grow(Guard(limit=50_000), provider, 30, talking(wire))
    sent = provider.calls[-1].history[wire is CHAT :]
    assert sent[0::2] == history[0::2]  # all that the user wrote
    assert notes_in(sent[1])
    assert sent[-2] == history[-2]
    assert any("oldest replies" in r.message for r in caplog.records if r.levelname == "WARNING")


def test_a_timestamp_in_the_prompt_with_counted_tool_ids_costs_few_summaries(wire, events):
    def run(system):
        provider = Provider(wire, limit=50_000)

        def step(n):
            return json.loads(json.dumps(reading(wire)(n)).replace(call_id(n), f"call_{n}"))

        grow(Guard(limit=50_000, on_event=events.append), provider, 100, step, system)
        assert not provider.refused
        return len(provider.summaries)

    steady = run("It is morning.")
    assert run(lambda n: f"It is 10:{n:02}.") <= steady + 2
    assert not events.of("drop")


@STRATEGIES
def test_redact_applies_to_every_summary(wire, strategy):
    provider = Provider(wire, rule=lambda got: {"text": f"{SUMMARY} The code is 4711-0815."})
    guard = Guard(strategy=strategy, redact=[r"\d{4}-\d{4}"])
    sent = text_in(guard.compact(wire.request(wire.agent(5)), provider).request)
    assert SUMMARY in sent
    assert "4711" not in sent


@STRATEGIES
def test_the_first_loss_is_logged_above_debug_even_in_a_resumed_history(strategy, caplog):
    caplog.set_level(logging.INFO, "bytebudget")
    history = [*CHAT.agent(9, 60_000), *CHAT.agent(2, first=50)[1:]]
    guard = Guard(limit=400_000, strategy=strategy, trigger_bytes=0)
    grow(guard, Provider(), 3, reading(CHAT, 20), messages=history)
    assert sum("Left out" in message for message in caplog.messages) == 1


@STRATEGIES
@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=repr)
def test_what_is_attached_to_the_system_prompt_stays(wire, strategy):
    guide = wire.user("Follow this.", wire.image(png(9000, 99))) | {"role": "developer"}
    provider, history = Provider(wire, limit=200_000), [guide, wire.user("Go.")]
    grow(Guard(limit=200_000, strategy=strategy), provider, 20, screenshots(wire), messages=history)
    assert all(guide in got.history for got in provider.calls)


def test_a_passing_error_costs_no_image_that_was_accepted_before(wire):
    guard, provider = Guard(), Provider(wire)
    history = grow(guard, provider, 5, screenshots(wire, 500))
    provider.rule = refusing(400, "Unable to process input image. Please retry.")
    with pytest.raises(Rejection, match="retry"):
        guard.send(wire.request([*history, *wire.step(9, "ok")]), provider)
    assert len(provider.refused) == 1
