import asyncio
import json
import logging

import httpx2
import pytest
from bytebudget import Guard

from tests.support.pictures import load, noise, pdf, save
from tests.support.provider import (
    Provider,
    Rejection,
    count_tokens,
    grow,
    over,
    reading,
    refusing,
    screenshots,
    talking,
)
from tests.support.stores import worker
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    RESPONSES,
    b64,
    decoded,
    files_in,
    images_in,
    notes_in,
    png,
)


def sizes(provider):
    return [len(got.body) for got in provider.received]


@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
def test_with_no_limit_set_an_agent_learns_it_from_one_413(wire, strategy):
    provider = Provider(wire, limit=400_000)
    grow(Guard(strategy=strategy), provider, 45, screenshots(wire))
    assert (len(provider.calls), len(provider.refused)) == (45, 1)


def test_the_summary_after_a_first_413_still_reads_the_cache(events):
    provider = Provider(limit=400_000)
    grow(Guard(on_event=events.append), provider, 16, screenshots(CHAT))
    (summary,), (event,) = provider.summaries, events.of("compact")
    assert summary.history[:-1] == provider.calls[13].history
    assert (event.source, event.cache_lost) == ("learned limit", False)


def test_each_send_is_smaller_and_there_are_six_at_most():
    provider = Provider(limit=100)
    with pytest.raises(Rejection, match="413"):
        Guard(strategy="offload", min_fill=1).send(CHAT.request(CHAT.agent(100, 40_000)), provider)
    assert len(provider.received) == 6
    assert sizes(provider) == sorted(set(sizes(provider)), reverse=True)


def test_a_retry_that_frees_nothing_is_not_made_and_nothing_is_learned():
    provider, guard = Provider(limit=1000), Guard(strategy="offload")
    with pytest.raises(Rejection, match="413"):
        guard.send(CHAT.request(CHAT.agent(9, text=100)), provider)
    assert len(provider.received) == 1
    assert guard.fit(CHAT.request(CHAT.agent(1))).limit is None


def test_an_html_413_from_a_proxy_with_an_8_kb_cap():
    provider = Provider(limit=8192)
    Guard().send(CHAT.request(CHAT.agent(12, text=500)), provider)
    assert len(provider.calls) == 1
    assert len(provider.refused) <= 2


def test_a_stated_limit_is_kept_for_that_conversation_model_and_host():
    message = "Exceeded limit on max bytes to request body : 300000"
    guard, request = Guard(strategy="offload"), CHAT.request(CHAT.agent(20, 20_000))
    guard.send(request, Provider(rule=refusing(400, message, over(300_000))), url="a.example")
    assert guard.fit(request, url="a.example").limit == 300_000
    assert Guard(limit=200_000).fit(request, url="a.example").limit == 200_000
    assert Guard(limit=900_000).fit(request, url="a.example").limit == 300_000
    assert guard.fit(request, url="b.example").limit is None
    assert guard.fit(request | {"model": "other"}, url="a.example").limit is None
    assert guard.fit(CHAT.request(CHAT.agent(20, 20_000, first=50)), url="a.example").limit is None


@pytest.mark.parametrize(("accepted", "learned"), [(2, "80%"), (15, "accepted")])
def test_with_no_figure_the_limit_is_80_percent_or_the_largest_accepted(accepted, learned):
    provider, guard = Provider(limit=420_000), Guard(strategy="offload")
    for steps in (accepted, 16):
        guard.send(request := CHAT.request(CHAT.agent(steps, 20_000)), provider)
    largest, refused, _ = sizes(provider)
    assert guard.fit(request).limit == {"80%": refused * 4 // 5, "accepted": largest}[learned]


def test_another_worker_uses_what_one_has_learned_and_summarised(shared_spec):
    provider, first, second = Provider(limit=400_000), worker(shared_spec), worker(shared_spec)
    messages = grow(first, provider, 16, screenshots(CHAT))
    first.flush()
    second.send(CHAT.request(messages), provider)
    second.flush()
    assert provider.calls[-1].body == provider.calls[-2].body
    assert (len(provider.refused), len(provider.summaries)) == (1, 1)


def test_a_response_that_is_returned_and_not_raised():
    def call(request):
        return httpx2.Response(413 if len(images_in(request)) > 5 else 200, json={})

    guard = Guard(strategy="offload")
    assert guard.send(CHAT.request(CHAT.agent(9, 20_000)), call).status_code == 200
    assert (
        guard.send(CHAT.request([CHAT.user("Hi")]), lambda _: httpx2.Response(401)).status_code
        == 401
    )


def test_recovery_is_the_same_when_async():
    provider = Provider(limit=400_000)
    asyncio.run(Guard().asend(CHAT.request(CHAT.agent(20, 20_000)), provider.acall))
    assert len(provider.calls) == 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "Too many tokens, please wait before trying again."),
        (429, "Rate limit reached on tokens per minute: Limit 6000, Used 5000, Requested 2000"),
        (
            400,
            "This model's maximum context length is 65536 tokens. However, you requested "
            "65545 tokens (9 in the messages, 65536 in the completion).",
        ),
        (500, "Internal server error"),
        (401, "Incorrect API key provided"),
    ],
)
def test_an_error_that_no_edit_cures_reaches_the_caller_at_once(status, message):
    provider = Provider(rule=refusing(status, message, over(0)))
    with pytest.raises(Rejection) as raised:
        Guard().send(CHAT.request(CHAT.agent(9, 20_000)), provider)
    assert (raised.value.status_code, len(provider.received)) == (status, 1)


def test_a_summed_image_cap_is_a_total():
    def too_much(got):
        return sum(map(len, images_in(got.request))) > 300_000

    provider = Provider(rule=refusing(413, "Downloaded image content cannot exceed 30MB", too_much))
    messages = CHAT.agent(50, 8000)
    Guard(strategy="offload").send(CHAT.request(messages), provider)
    sent = images_in(provider.calls[0].request)
    assert sent == images_in(messages)[-len(sent) :]


def test_each_endpoint_of_a_host_has_its_own_cap():
    guard, host = Guard(strategy="offload"), "https://bedrock-mantle.us-east-1.api.aws"
    for wire, limit in ((ANTHROPIC, 39 * 10**6), (RESPONSES, 34 * 10**6)):
        fitted = guard.fit(wire.request(wire.agent(13, 2_500_000)), url=host + wire.path)
        assert fitted.bytes < fitted.limit == limit


def test_a_byte_cap_worded_as_a_token_overflow():
    rule = refusing(400, "Input is too long for requested model.", over(2_500_000))
    provider, guard = Provider(BEDROCK, rule=rule), Guard(strategy="offload")
    steps = [
        m for n in range(32) for m in BEDROCK.step(n, "ok", BEDROCK.image(png(80_000, n, 64, 64)))
    ]
    request = BEDROCK.request([BEDROCK.user("Go."), *steps])
    guard.send(request, provider)
    assert guard.fit(request).bytes < 2_500_000


def test_a_truncated_body_called_invalid_json():
    rule = refusing(400, "We could not parse the JSON body of your request.", over(300_000))
    provider = Provider(rule=rule)
    Guard(strategy="offload").send(CHAT.request(CHAT.agent(20, 20_000)), provider)
    assert len(provider.calls) == 1


def test_an_overflow_as_a_500():
    rule = refusing(
        500, "Context size has been exceeded.", lambda got: count_tokens(got.request) > 8000
    )
    provider = Provider(rule=rule)
    grow(Guard(), provider, 50, reading(CHAT))
    assert (len(provider.calls), len(provider.refused)) == (50, 1)


def test_an_output_allowance_that_takes_half_the_window_is_refused_only_once():
    def rule(got):
        tokens, allowed = count_tokens(got.request), got.request["max_tokens"]
        if tokens + allowed > 20_000:
            raise Rejection(
                400,
                f"This model's maximum context length is 20000 tokens. However, you requested "
                f"{tokens + allowed} tokens ({tokens} in the messages, "
                f"{allowed} in the completion).",
            )

    provider, guard, messages = Provider(rule=rule), Guard(), CHAT.agent(0)
    for n in range(70):
        messages += reading(CHAT)(n)
        guard.send(CHAT.request(messages, max_tokens=10_000), provider)
    assert len(provider.refused) == 1


@pytest.mark.parametrize("strategy", ["compact", "offload"])
def test_a_tokenizer_that_counts_double_and_no_summary_to_be_had(strategy):
    def rule(got):
        if got.is_summary:
            raise Rejection(403, "Not allowed")
        if (tokens := 2 * count_tokens(got.request)) > 40_000:
            raise Rejection(400, f"prompt is too long: {tokens} tokens > 40000 maximum")
        return {"tokens": tokens}

    provider = Provider(rule=rule)
    step = talking(CHAT) if strategy == "compact" else screenshots(CHAT, 500)
    grow(Guard(strategy=strategy), provider, 90, step)
    assert len(provider.calls) == 90
    assert len([got for got in provider.refused if not got.is_summary]) <= 3


def test_offload_sheds_images_for_the_window():
    provider = Provider(window=10_000)
    grow(Guard(strategy="offload"), provider, 40, screenshots(CHAT, 500))
    assert len(provider.calls) == 40
    assert len(provider.refused) <= 2


def test_one_502_is_the_callers_and_teaches_nothing():
    provider = Provider(rule=refusing(502, "Bad Gateway", lambda got: len(provider.received) == 1))
    guard, request = Guard(), CHAT.request(CHAT.agent(20, 20_000))
    with pytest.raises(Rejection, match="502"):
        guard.send(request, provider)
    guard.send(request, provider)
    assert [got.request for got in provider.received] == [request, request]
    assert guard.fit(request).limit is None


@pytest.mark.parametrize("error", [Rejection(502, "Bad Gateway"), ConnectionResetError()], ids=repr)
def test_content_goes_only_after_three_calls_in_a_row_met_a_502_or_a_hang_up(error, events):
    def rule(got):
        if len(got.body) > 450_000:
            raise error

    provider, request = Provider(rule=rule), CHAT.request(CHAT.agent(20, 20_000))
    guard = Guard(strategy="offload", on_event=events.append)
    for _ in range(3):
        with pytest.raises(type(error)):
            guard.send(request, provider)
    assert [got.request for got in provider.received] == [request] * 3
    guard.send(request, provider)
    assert len(provider.received) == 5
    assert events.of("recover", "suspected_size")[0].level == logging.WARNING


def test_a_502_on_a_size_that_has_passed_before_is_the_callers():
    guard, request = Guard(), CHAT.request(CHAT.agent(20, 20_000))
    guard.send(request, Provider())
    provider = Provider(rule=refusing(502, "Bad Gateway", over(0)))
    with pytest.raises(Rejection, match="502"):
        guard.send(request, provider)
    assert len(provider.received) == 1


@pytest.mark.parametrize("cap", [1, 4, 20])
def test_a_count_cap_is_learned_from_the_error(wire, cap):
    provider = Provider(wire, max_images=cap)
    messages = grow(Guard(), provider, 30, screenshots(wire, 500))
    assert len(provider.refused) == 1
    assert images_in(provider.calls[-1].request)[-1] == images_in(messages)[-1]


def test_pdf_pages_that_count_as_images():
    def too_many(got):
        return 30 * len(list(files_in(got.request, b"%PDF"))) + len(images_in(got.request)) > 40

    provider = Provider(
        ANTHROPIC,
        rule=refusing(400, "Too much media: 30 document pages + 11 images > 40", too_many),
    )
    messages = [ANTHROPIC.user("Read.", ANTHROPIC.pdf(pdf(30)))]
    grow(Guard(), provider, 30, screenshots(ANTHROPIC, 500), messages=messages)
    assert len(provider.refused) == 1


def widest(got):
    return max((max(load(decoded(image)).size) for image in images_in(got.request)), default=0)


@pytest.mark.parametrize(
    ("message", "when"),
    [
        ("image exceeds 5 MB maximum: 2160000 bytes > 500000 bytes", over(510_000)),
        ("The data URL is too long.", over(700_000)),
        (
            "At least one of the image dimensions exceed max allowed size: 500 pixels",
            lambda got: widest(got) > 500,
        ),
        (
            "The image requires 551 patches after processing, exceeding the limit of 200.",
            lambda got: widest(got) > 560,
        ),
    ],
)
def test_a_refused_image_is_mended_and_the_cap_remembered(wire, message, when):
    provider = Provider(wire, rule=refusing(400, message, when))
    picture = wire.image(save(noise(900, 600)))
    grow(Guard(), provider, 3, lambda n: wire.step(n, "ok", *[picture] * (n == 0)))
    assert [len(images_in(got.request)) for got in provider.calls] == [1, 1, 1]
    assert provider.received[-3:] == provider.calls


def test_the_pixel_cap_for_many_images_is_learned():
    message = "image dimensions exceed max allowed size for many-image requests: 2000 pixels"
    rule = refusing(
        400, message, lambda got: len(images_in(got.request)) > 20 and widest(got) > 2000
    )
    provider = Provider(rule=rule)
    first = [CHAT.user("Look.", CHAT.image(png(9000, 0, 4832, 2756)))]
    grow(
        Guard(),
        provider,
        22,
        lambda n: CHAT.step(n, "ok", CHAT.image(png(300, n, 64, 64))),
        messages=first,
    )
    assert len(provider.refused) == 1
    assert [widest(got) for got in provider.calls[18:21]] == [4832, 2000, 2000]


def test_an_unnamed_bad_image_is_sought_among_the_newest(wire):
    bad = png(500, 3)
    rule = refusing(
        400, "Could not process image", lambda got: bad in map(decoded, images_in(got.request))
    )
    provider = Provider(wire, rule=rule)
    grow(Guard(), provider, 8, screenshots(wire, 500))
    assert len(provider.refused) == 1
    assert [decoded(i) for i in images_in(provider.calls[-1].request)] == [
        png(500, n) for n in range(8) if n != 3
    ]


def test_a_named_bad_image_goes_alone():
    bad = b64(png(500, 2))
    message = "messages.6.content.0.tool_result.content.1.image.source.base64: invalid image data"
    provider = Provider(
        ANTHROPIC, rule=refusing(400, message, lambda got: bad in images_in(got.request))
    )
    Guard().send(ANTHROPIC.request(ANTHROPIC.agent(8, 500)), provider)
    assert len(images_in(provider.calls[0].request)) == 7


def test_an_image_that_does_not_decode_is_found_in_a_cold_history():
    whole = save(noise(64, 64))
    broken = whole[:200] + bytes(2000) + whole[2200:]
    rule = refusing(
        400, "Could not process image", lambda got: b64(broken) in images_in(got.request)
    )
    provider = Provider(rule=rule)
    messages = [CHAT.user("Look.", CHAT.image(broken)), *CHAT.agent(8, 500)[1:]]
    Guard().send(CHAT.request(messages), provider)
    assert (len(images_in(provider.calls[0].request)), len(provider.refused)) == (8, 1)


@pytest.mark.parametrize(
    "message",
    ["A maximum of 100 PDF pages may be provided.", "The maximum document size is 0.01 MB."],
)
def test_a_refused_document_gives_way_to_a_note(wire, message):
    provider = Provider(
        wire, rule=refusing(400, message, lambda got: list(files_in(got.request, b"%PDF")))
    )
    grow(Guard(), provider, 3, reading(wire), messages=[wire.user("Read.", wire.pdf(pdf(101)))])
    assert len(provider.refused) == 1
    assert "would refuse" in notes_in(provider.calls[-1].request)[0]


@pytest.mark.degrades
def test_a_defective_listener_does_not_stop_the_call(caplog):
    provider = Provider(limit=400_000)
    Guard(on_event=lambda event: 1 / 0).send(CHAT.request(CHAT.agent(20, 20_000)), provider)
    assert len(provider.calls) == 1
    assert "on_event raised" in caplog.text


@pytest.mark.parametrize("other", [{"summary_model": "small"}, {"summarize": None}], ids=list)
def test_another_summarisers_limits_are_not_the_conversations(other):
    small = Provider(window=8192)
    if "summarize" in other:
        other = {"summarize": lambda request: small(request)["choices"][0]["message"]["content"]}
    guard, main = Guard(window=20_000, **other), Provider()
    request = CHAT.request(CHAT.agent(50, text=2000))
    guard.send(request, lambda body: (small if body["model"] == "small" else main)(body))
    assert small.refused
    assert not guard.fit(CHAT.request(CHAT.agent(25, text=2000, task="Another."))).actions


@pytest.mark.parametrize(
    ("status", "message", "passed_before"),
    [
        (413, "Request Entity Too Large", True),
        (400, "Invalid 'messages[3].content': string too long.", False),
        (400, "Invalid 'messages': array too long.", False),
        (400, "We could not parse the JSON body of your request.", False),
    ],
)
def test_a_doubtful_limit_holds_for_its_own_conversation_only(status, message, passed_before):
    guard, large = Guard(), CHAT.request(CHAT.agent(40, 20_000, task="Another."))
    if passed_before:
        guard.send(large, Provider())
    provider = Provider(rule=refusing(status, message, over(100_000)))
    grow(guard, provider, 3, screenshots(CHAT, 500), messages=CHAT.agent(9, 10_000, first=50))
    assert [got.is_summary for got in provider.refused].count(False) == 1
    assert guard.fit(large).request is large


def test_one_call_with_a_huge_output_cap_does_not_shrink_the_window_for_good():
    def rule(got):
        if count_tokens(got.request) + got.request["max_tokens"] > 128_000:
            raise Rejection(400, "This model's maximum context length is 128000 tokens.")

    provider, guard, messages = Provider(rule=rule), Guard(), CHAT.agent(0)
    for n in range(60):
        messages += reading(CHAT)(n)
        guard.send(CHAT.request(messages, max_tokens=125_000 if n == 8 else 1000), provider)
    assert len(provider.summaries) == 1


def test_a_repeated_502_cuts_no_text():
    provider = Provider(rule=refusing(502, "Bad Gateway", over(100_000)))
    with pytest.raises(Rejection, match="502"):
        Guard().send(CHAT.request(CHAT.agent(1, 5000, text=150_000)), provider)
    assert all(len(got.body) > 150_000 for got in provider.received)


def test_after_an_outage_the_summary_is_asked_for_again(events):
    guard, request = (
        Guard(limit=50_000, on_event=events.append),
        CHAT.request(CHAT.agent(26, text=2000)),
    )
    with pytest.raises(Rejection, match="429"):
        guard.send(request, Provider(rule=refusing(429, "Slow down", over(0))))
    guard.send(request, Provider())
    assert events.of("compact")


def test_documents_that_add_up_to_a_total():
    def too_much(got):
        return sum(map(len, files_in(got.request, b"%PDF"))) > 100_000

    provider = Provider(
        rule=refusing(400, "PDF documents exceed the maximum size of 100000 bytes", too_much)
    )
    grow(Guard(), provider, 6, lambda n: CHAT.step(n, "ok", CHAT.pdf(pdf(1) + bytes(30_000 + n))))
    assert len(provider.refused) == 1
    assert len(list(files_in(provider.calls[-1].request, b"%PDF"))) == 2


def test_an_errors_body_that_is_returned_as_a_dict():
    provider = Provider(window=8000)

    def call(request):
        try:
            return provider(request)
        except Rejection as refusal:
            return json.loads(refusal.body)

    assert "choices" in Guard().send(CHAT.request(CHAT.agent(20, text=2000)), call)
    unpaired = CHAT.request(CHAT.agent(1)[:-1])
    assert "tool message" in Guard().send(unpaired, call)["error"]["message"]
