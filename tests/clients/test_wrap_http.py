"""`wrap` on plain HTTP clients, and the streams that `Guard.send` can follow."""

import gzip
import hashlib
import json

import anthropic
import boto3
import bytebudget
import httpx
import httpx2
import openai
import pytest
import requests
from bytebudget._adapters import framing
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clients import entered, in_loop, kinds, listed, settled
from tests.support.provider import Rejection, aws_chunk, aws_event, server_sent
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    b64,
    images_in,
    png,
    text_in,
)

LIMIT = 100_000
CHAT_URL = "/v1/chat/completions"
STYLES = {
    "compact": lambda x: json.dumps(x, ensure_ascii=False, separators=(",", ":")),
    "spaced": json.dumps,
    "indented": lambda x: "\n" + json.dumps(x, indent=8, sort_keys=True),
    "slashes": lambda x: json.dumps(x).replace("/", "\\/").replace("<", "\\u003c"),
}


@pytest.fixture(params=[httpx2, httpx], ids=["httpx2", "httpx"])
def client(request, gateway, events):
    guard = gateway.guard(limit=LIMIT, on_event=events.append)
    with bytebudget.wrap(request.param.Client(base_url=gateway.url), guard=guard) as client:
        yield client


def large(wire=CHAT):
    return wire.request(wire.agent(12, 9_000))


@pytest.mark.parametrize("style", STYLES)
def test_a_body_that_fits_goes_as_it_came(style, client, gateway):
    request = CHAT.request(CHAT.agent(2, 500, task="<中文>"), seed=2**70, top_p=1e-7)
    content = STYLES[style](request).encode()
    client.post(CHAT_URL, content=content).raise_for_status()
    assert gateway.received[0].body == content
    assert gateway.recorded()[0].bytes == len(content)


def test_a_body_that_is_only_too_loose_loses_nothing(client, gateway):
    gateway.limit = LIMIT
    request = CHAT.request([CHAT.user("中" * 20_000)], seed=2**70, top_p=1e-7)
    client.post(CHAT_URL, content=json.dumps(request)).raise_for_status()
    [got] = gateway.received
    assert got.request == request
    assert len(got.body) < LIMIT < len(json.dumps(request))


@pytest.mark.parametrize(
    ("wire", "path", "summary_path"),
    [
        (RESPONSES, "/v1/responses", "/v1/responses"),
        (
            CHAT,
            "/openai/deployments/m/chat/completions?v=1",
            "/openai/deployments/s/chat/completions?v=1",
        ),
        (
            GEMINI,
            "/models/m:streamGenerateContent?alt=sse&key=k",
            "/models/s:streamGenerateContent?alt=sse&key=k",
        ),
        (BEDROCK, "/model/arn%3Aprofile%2Fm/converse-stream", "/model/s/converse-stream"),
        (ANTHROPIC, "/model/m/invoke-with-response-stream", "/model/s/invoke-with-response-stream"),
        (
            ANTHROPIC,
            "/publishers/anthropic/models/m:streamRawPredict",
            "/publishers/anthropic/models/s:streamRawPredict",
        ),
    ],
)
def test_a_summary_goes_to_its_own_model(wire, path, summary_path, gateway):
    request = large(wire) | ({"anthropic_version": "1"} if wire is ANTHROPIC else {})
    if wire not in (CHAT, RESPONSES):
        request = {key: value for key, value in request.items() if "model" not in key}
    with (
        bytebudget.wrap(
            httpx2.Client(), guard=gateway.guard(limit=LIMIT, summary_model="s")
        ) as http,
        http.stream("POST", gateway.url + path, content=wire.dumps(request)) as response,
    ):
        assert response.read()
    summary, call = gateway.received
    assert (summary.path, call.path) == (summary_path, path)
    assert summary.request.get("model") == ("s" if "model" in request else None)
    assert "modelId" not in summary.request
    assert [(row.model == "s", row.output_tokens) for row in gateway.recorded()] == [
        (True, 9),
        (False, 9),
    ]


def test_converse_gets_cache_points_by_the_model_in_its_url(gateway):
    request = {"messages": [BEDROCK.user("Hi.")]}
    with bytebudget.wrap(httpx2.Client(), breakpoints=True) as client:
        client.post(f"{gateway.url}/model/anthropic.claude-opus-5/converse", json=request)
    assert b"cachePoint" in gateway.received[0].body
    assert b"modelId" not in gateway.received[0].body


@pytest.fixture
def echo(gateway, events):
    """A client whose server sends each body back."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=request.read()))
    guard = gateway.guard(limit=LIMIT, on_event=events.append)
    return bytebudget.wrap(httpx2.Client(transport=transport, base_url=gateway.url), guard=guard)


BODY = CHAT.dumps(large())


@pytest.mark.parametrize(
    ("why", "content", "how"),
    [
        ("compressed", gzip.compress(BODY), {"headers": {"Content-Encoding": "gzip"}}),
        ("signed", BODY, {"headers": {"Authorization": "AWS4-HMAC-SHA256 Credential=a, b=c"}}),
        ("signed", BODY, {"headers": {"Content-Digest": "sha-256=:a:"}}),
        ("signed", BODY, {"headers": {"X-Signature": "a"}}),
        ("signed", BODY, {"params": {"X-Amz-Signature": "a"}}),
        ("streamed", [BODY[:10], BODY[10:]], {}),
        ("not_json", BODY[:-1], {}),
        ("not_json", BODY.decode().encode("utf-16"), {}),
        ("not_json", BODY[:-1] + b',"top_p":NaN}', {}),
        ("not_json", b"[" * 100_000, {}),
        ("not_json", BODY.replace(b"checkout", b"\xff"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_changed_goes_as_it_is_with_one_warning(why, content, how, echo, events):
    whole = b"".join(content) if isinstance(content, list) else content
    for _ in range(2):
        assert echo.post(CHAT_URL, content=content, **how).content == whole
    assert [(event.reason, event.source) for event in events] == [("unguarded", why)]


def test_other_requests_pass_in_silence(echo, events, gateway):
    assert echo.post("/v1/embeddings", content=BODY).content == BODY
    assert echo.put(CHAT_URL, content=BODY).content == BODY
    assert echo.post("/surveys/1/responses", json={"a": 1}).json() == {"a": 1}
    assert echo.post("/v1/messages", json=[1]).json() == [1]
    assert echo.post("/model/m/invoke", json={"messages": 1}).json() == {"messages": 1}
    assert not events
    assert not gateway.recorded()


def test_a_client_that_signs_is_not_corrupted(gateway, events):
    http = bytebudget.wrap(httpx2.Client(), limit=LIMIT, on_event=events.append)
    with anthropic.AnthropicBedrock(http_client=http) as client:
        client.messages.create(**large(ANTHROPIC))
    assert len(images_in(gateway.received[0].request)) == 12
    assert "wrap the SDK's client" in events[0].message


def test_auth_and_hooks_see_the_body_that_is_sent(gateway):
    def sign(request):
        request.headers["X-Signature"] = hashlib.sha256(request.content).hexdigest()
        return request

    seen = []
    bare = httpx2.Client(auth=sign, event_hooks={"request": [seen.append]}, cookies={"a": "1"})
    with bytebudget.wrap(bare, limit=LIMIT) as client:
        client.headers["X-Team"] = "web"
        client.post(gateway.url + CHAT_URL, content=BODY, timeout=7)
    assert "X-Team" not in bare.headers
    assert [request.extensions["timeout"]["read"] for request in seen] == [7, 7]
    for got in gateway.received:
        assert got.headers["x-signature"] == hashlib.sha256(got.body).hexdigest()
        assert (got.headers["cookie"], got.headers["x-team"]) == ("a=1", "web")
        assert len(got.body) < LIMIT


def test_a_lone_surrogate_is_kept_as_its_escape(client, gateway):
    gateway.rule = lambda got: {"text": "Cut too \ud83d"} if not got.is_summary else None
    history = [*CHAT.agent(12, 9_000), CHAT.user("cut \ud83d 中")]
    client.post(CHAT_URL, content=json.dumps(CHAT.request(history))).raise_for_status()
    [got], row = gateway.calls, gateway.recorded()[-1]
    assert got.history[-1]["content"] == "cut \ud83d 中"
    assert row.bytes == len(got.body) < LIMIT
    assert row.output_tokens == 9


@kinds("httpx2", "httpx")
@pytest.mark.parametrize("reader", ["iter_raw", "iter_bytes"])
@in_loop
async def test_a_streamed_error_can_still_be_read(kind, reader, gateway):
    def busy(got):
        raise Rejection(429, "Slow down.")

    gateway.rule, request = busy, CHAT.request([CHAT.user("Hi.")])
    async with (
        kind.client() as client,
        entered(client.stream("POST", gateway.url + CHAT_URL, json=request)) as response,
    ):
        pieces = await listed(getattr(response, "a" * kind.is_async + reader)())
    assert json.loads(b"".join(pieces)) == {"error": {"message": "Slow down."}}
    assert response.is_closed


@kinds("httpx2")
@in_loop
async def test_send_recovers_inside_an_http_clients_stream_manager(kind, gateway):
    gateway.limit, guard, url = LIMIT, gateway.guard(), gateway.url + CHAT_URL
    send = guard.asend if kind.is_async else guard.send
    async with kind.client(False) as client:
        manager = send(large(), lambda body: client.stream("POST", url, json=body))
        async with entered(await settled(manager)) as response:
            assert response.status_code == 200
    assert gateway.refused


def test_a_refusal_that_cannot_be_cured_is_returned(client, gateway):
    gateway.limit = 10
    with client.stream("POST", CHAT_URL, json=CHAT.request([CHAT.user("Hi.")])) as response:
        assert response.status_code == 413
        assert b"Too Large" in b"".join(response.iter_bytes())


@pytest.mark.parametrize(("prefix", "summaries"), [("sk-", 2), ("eyJ", 1)])
def test_a_bearer_key_is_part_of_the_namespace_and_a_token_is_not(
    prefix, summaries, client, gateway
):
    for secret in ("first", "second", "first"):
        client.post(CHAT_URL, content=BODY, headers={"Authorization": f"Bearer {prefix}{secret}"})
    assert len(gateway.summaries) == summaries


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_an_sdks_own_http_client_class(sdk, gateway):
    http = bytebudget.wrap(sdk.DefaultHttpxClient(), guard=gateway.guard(limit=LIMIT))
    assert type(http) is sdk.DefaultHttpxClient
    with (openai.OpenAI if sdk is openai else anthropic.Anthropic)(http_client=http) as client:
        if sdk is openai:
            client.chat.completions.create(**large())
        else:
            client.messages.create(**large(ANTHROPIC))
    assert [row.output_tokens for row in gateway.recorded()] == [9, 9]


def test_a_stream_outlives_the_name_of_its_response(client, gateway):
    request = client.build_request("POST", CHAT_URL, json=CHAT.request([], stream=True))
    assert b"Done." in b"".join(client.send(request, stream=True).iter_bytes())
    assert gateway.recorded()[0].output_tokens == 9


@pytest.mark.parametrize("form", ["gzip", "array", "long stream", "long body"])
def test_usage_is_found_in(form, gateway):
    reply = GEMINI.reply("x" * 5_000_000 if form == "long body" else "Done.", 10, 0)
    events = [*[GEMINI.reply("x" * 1000, 1, 0)] * (5000 if form == "long stream" else 1), reply]
    content = {
        "gzip": lambda: gzip.compress(b"".join(map(server_sent, events))),
        "array": lambda: json.dumps(events).encode(),
        "long stream": lambda: b"".join(map(server_sent, events)),
        "long body": lambda: json.dumps(reply).encode(),
    }[form]()
    chunks = (content[at : at + 65_000] for at in range(0, len(content), 65_000))
    headers = {"Content-Encoding": "gzip"} if form == "gzip" else {}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=chunks)
    )
    client = bytebudget.wrap(httpx2.Client(transport=transport), guard=gateway.guard())
    url = f"{gateway.url}/models/m:streamGenerateContent"
    with client.stream("POST", url, json=GEMINI.request([GEMINI.user("Hi.")])) as response:
        response.read()
    assert gateway.recorded()[0].input_tokens == 10


@given(
    st.sampled_from([server_sent, aws_chunk, aws_event]),
    st.lists(st.text(), min_size=1, max_size=5),
    st.integers(0, 1000),
)
def test_a_stream_splits_the_same_wherever_it_is_cut(encode, texts, cut):
    events = [{"delta": {"text": text}} for text in texts]
    content = b"".join(map(encode, events))
    first, rest = framing.split(content[:cut])
    assert list(map(json.loads, first + framing.events_in(rest + content[cut:]))) == events


@given(st.sampled_from([b"", b"\0\0\0", b"[", b"data:"]), st.binary())
def test_a_garbled_stream_raises_nothing(start, rest):
    assert isinstance(framing.events_in(start + rest), list)


@kinds("gemini")
@in_loop
async def test_send_follows_a_generator_that_sends_when_first_read(kind, gateway):
    gateway.limit, guard = LIMIT, gateway.guard()
    request = GEMINI.request(GEMINI.agent(20, 9_000))
    async with kind.client(False) as client:
        send = guard.asend if kind.is_async else guard.send
        chunks = await listed(send(request, lambda fitted: kind.call(client, fitted, True)))
    assert [chunk.text for chunk in chunks] == ["Done.", ""]
    assert gateway.refused
    assert "total is stale" in text_in(gateway.calls[0].request)
    assert [row.output_tokens for row in gateway.recorded()] == [9, 9]


def test_send_records_a_generator_that_is_closed_or_dropped(gateway):
    guard, request = gateway.guard(), GEMINI.request([GEMINI.user("Hi.")])

    def call(fitted):
        yield from GEMINI.events(GEMINI.reply("Done.", 10, 0))

    stream = guard.send(request, call)
    assert not gateway.recorded()
    stream.close()
    assert not list(stream)
    next(guard.send(request, call))
    assert len(gateway.recorded()) == 2


def test_send_follows_boto3_and_requests_streams(gateway):
    guard, boto = gateway.guard(), boto3.client("bedrock-runtime")
    reply = guard.send(BEDROCK.request([BEDROCK.user("Hi.")]), lambda r: boto.converse_stream(**r))
    assert "Done." in str(list(reply["stream"]))
    boto.close()
    request, url = CHAT.request([CHAT.user("Hi.")], stream=True), gateway.url + CHAT_URL
    with guard.send(request, lambda r: requests.post(url, json=r, stream=True)) as response:
        assert "Done." in str(list(response.iter_lines()))
    assert [row.output_tokens for row in gateway.recorded()] == [9, 9]


def test_a_file_in_an_unknown_field_keeps_users_apart(client, gateway):
    for user in range(2):
        request = CHAT.request(CHAT.agent(60, text=2000), attachment={"data": b64(png(3000, user))})
        client.post(CHAT_URL, json=request).raise_for_status()
        summaries = len(gateway.summaries)
        gateway.received.clear()
        assert summaries


def test_a_data_uri_in_place_of_an_address_is_fitted(client, gateway):
    source = {"type": "url", "url": f"data:image/png;base64,{b64(png(9000))}"}
    request = large(ANTHROPIC)
    request["messages"][0] = {"role": "user", "content": [{"type": "image", "source": source}]}
    client.post("/v1/messages", json=request).raise_for_status()
    assert len(gateway.received[-1].body) <= LIMIT


@pytest.mark.degrades
def test_a_body_that_is_too_deep_to_write_goes_as_it_came():
    request, sent = large(), []
    request["messages"][4]["nested"] = "here"
    content = CHAT.dumps(request).replace(b'"here"', b"[" * 990 + b"]" * 990)
    transport = httpx.MockTransport(lambda got: sent.append(got.content) or httpx.Response(200))
    with bytebudget.wrap(
        httpx.Client(transport=transport), limit=LIMIT, strategy="offload"
    ) as http:
        http.post(f"http://127.0.0.1{CHAT_URL}", content=content)
    assert sent == [content]
