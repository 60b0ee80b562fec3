"""Each way to call the OpenAI and Anthropic SDKs, and what is particular to each other SDK."""

import gc
import io
import json
import os
import ssl
from unittest.mock import patch

import anthropic
import boto3
import bytebudget
import httpx2
import openai
import pydantic
import pytest
from botocore.awsrequest import AWSResponse
from google import genai

from tests.support.clients import entered, in_loop, kinds, listed, settled
from tests.support.provider import SUMMARY, Rejection, tagged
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
stainless = kinds("chat", "responses", "anthropic")


class Verdict(pydantic.BaseModel):
    said: str


def screenshots(wire, steps=12):
    """A history that is over `LIMIT`."""
    return wire.agent(steps, 9_000)


def resource(kind, client):
    if kind.wire is CHAT:
        return client.chat.completions
    return client.responses if kind.wire is RESPONSES else client.messages


async def helper_stream(kind, client, request):
    usage = {"stream_options": {"include_usage": True}} if kind.wire is CHAT else {}
    async with entered(resource(kind, client).stream(**request, **usage)) as stream:
        return await listed(stream)


async def parse(kind, client, request):
    key = {CHAT: "response_format", RESPONSES: "text_format", ANTHROPIC: "output_format"}[kind.wire]
    reply = await settled(resource(kind, client).parse(**request, **{key: Verdict}))
    assert "said='Done.'" in repr(reply)
    return reply


async def beta(kind, client, request):
    return await settled(resource(kind, client.beta).create(**request))


async def raw(kind, client, request):
    response = await settled(resource(kind, client).with_raw_response.create(**request))
    assert response.status_code == 200
    return await settled(response.parse())


async def raw_stream(kind, client, request):
    response = resource(kind, client.with_raw_response).create(**request, stream=True)
    return await listed((await settled(response)).parse())


async def streaming_response(kind, client, request):
    async with entered(resource(kind, client).with_streaming_response.create(**request)) as got:
        assert not got.is_closed
        return await settled(got.parse())


async def streaming_response_in_chunks(kind, client, request):
    manager = resource(kind, client).with_streaming_response.create(**request, stream=True)
    async with entered(manager) as response:
        return b"".join(await listed(response.iter_bytes(4096)))


async def copies(kind, client, request):
    copy = client.with_options(timeout=30).copy(max_retries=0).with_options()
    assert (type(copy), copy.timeout, copy.max_retries) == (type(client), 30, 0)
    return await settled(resource(kind, copy).create(**request))


async def extra_body(kind, client, request):
    key = kind.wire.key
    extra = {key: request[key], "vendor": {"a": 1}}
    return await settled(resource(kind, client).create(**request | {key: []}, extra_body=extra))


async def iterators(kind, client, request):
    key = kind.wire.key
    items = list(request[key]) if kind.wire is RESPONSES else iter(request[key])  # it takes none
    return await settled(resource(kind, client).create(**request | {key: items}))


FORMS = [
    *(helper_stream, parse, beta, raw, raw_stream, streaming_response),
    *(streaming_response_in_chunks, copies, extra_body, iterators),
]


@stainless
@pytest.mark.parametrize("form", FORMS)
@in_loop
async def test_each_form_is_untouched_when_small_and_recovers_when_not(kind, form, gateway):
    def request(history):
        body = kind.wire.request(history)
        for tool in body["tools"] if form is parse and kind.wire is CHAT else ():
            tool["function"]["strict"] = True
        return body

    gateway.limit = LIMIT
    gateway.rule = lambda got: None if got.is_summary else {"text": '{"said": "Done."}'}
    async with kind.client(False) as bare:
        client = bytebudget.wrap(bare, guard=gateway.guard())
        expected = await form(kind, bare, request(screenshots(kind.wire, 1)))
        await form(kind, client, request(screenshots(kind.wire, 1)))
        assert gateway.received[0].body == gateway.received[1].body
        assert gateway.received[0].headers == gateway.received[1].headers
        reply = await form(kind, client, request(screenshots(kind.wire, 20)))
    assert type(reply) is type(expected)
    assert "Done." in str(reply)
    assert gateway.refused
    assert gateway.summaries
    assert all("x-stainless-raw-response" not in got.headers for got in gateway.summaries)
    assert ("vendor" in gateway.calls[-1].request) == (form is extra_body)
    rows = [row for row in gateway.recorded() if not row.summary]
    assert [row.output_tokens for row in rows] == [9, 9]


@stainless
@in_loop
async def test_the_sdks_own_objects_can_be_in_the_history(kind, gateway):
    wire, bodies = kind.wire, []
    gateway.rule = lambda got: {"tool": not got.is_summary}
    for guard in (False, gateway.guard(limit=LIMIT, strategy="offload")):
        gateway.received.clear()
        history = [wire.user("Go.")]
        async with kind.client(guard) as client:
            for n in range(12):
                reply = await settled(kind.call(client, wire.request(history), False))
                step = json.loads(
                    json.dumps(kind.step(0, 9_000 + n)).replace(
                        wire.call(0).get("call_id") or wire.call(0)["id"],
                        str(reply).partition("'call_")[2][:24].join(["call_", ""]),
                    )
                )
                if wire is CHAT:
                    history += [reply.choices[0].message, *step[1:]]
                elif wire is RESPONSES:
                    history += [*reply.output, step[-1]]
                else:
                    history += [{"role": "assistant", "content": reply.content}, step[-1]]
        bodies.append([got.body for got in gateway.calls])
    bare, guarded = bodies
    assert bare[:5] == guarded[:5]
    assert max(map(len, guarded)) <= LIMIT < len(bare[-1])


@kinds("anthropic")
@in_loop
async def test_files_generators_and_omitted_values_are_read_once(kind, gateway, tmp_path):
    gateway.limit, history = LIMIT, screenshots(ANTHROPIC)
    (path := tmp_path / "screen.png").write_bytes(png(500, 1))
    images = [ANTHROPIC.image(b"") | {"cache_control": anthropic.omit} for _ in range(2)]
    images[0]["source"]["data"], images[1]["source"]["data"] = path, io.BytesIO(png(500, 2))
    history += [ANTHROPIC.answer("And?"), {"role": "user", "content": (block for block in images)}]
    async with kind.client(gateway.guard(strategy="offload")) as client:
        await kind.say(client, history)
    assert gateway.refused
    assert images_in(gateway.calls[0].request)[-2:] == [b64(png(500, 1)), b64(png(500, 2))]


@kinds("anthropic", "claude_on_bedrock")
@in_loop
async def test_middleware_sees_what_is_sent(kind, gateway):
    seen = []

    def middleware(request, call_next):
        seen.append(len(images_in(request.options.json_data)))
        return call_next(request)

    async def amiddleware(request, call_next):
        return await middleware(request, call_next)

    async with kind.client(gateway.guard(limit=LIMIT)) as client:
        client = client.with_middleware(amiddleware if kind.is_async else middleware)
        assert "Done." in await kind.say(client, screenshots(ANTHROPIC), stream=True)
    assert seen == [len(images_in(got.request)) for got in gateway.received]
    assert [(row.summary, row.output_tokens) for row in gateway.recorded()] == [
        (True, 9),
        (False, 9),
    ]


def test_other_endpoints_are_untouched(gateway):
    guard, history = gateway.guard(limit=LIMIT), screenshots(ANTHROPIC)
    for wrap in (lambda client: client, lambda client: bytebudget.wrap(client, guard=guard)):
        with wrap(anthropic.Anthropic()) as claude, wrap(openai.OpenAI()) as gpt:
            claude.messages.count_tokens(model="m", messages=history)
            gpt.responses.input_tokens.count(model="m", input=screenshots(RESPONSES))
            gpt.embeddings.with_raw_response.create(model="m", input="x" * 2 * LIMIT)
        with wrap(anthropic.AnthropicVertex()) as vertex:
            vertex.messages.count_tokens(model="m", messages=history)
        with anthropic.AnthropicVertex(http_client=wrap(httpx2.Client())) as vertex:
            vertex.messages.count_tokens(model="m", messages=history)
        with wrap(genai.Client()) as gemini:
            gemini.models.count_tokens(model="m", contents="x" * 2 * LIMIT)
    bodies = [got.body for got in gateway.received]
    assert bodies[:6] == bodies[6:]
    assert min(map(len, bodies)) > LIMIT
    assert not gateway.recorded()


def test_uploads_reads_and_calls_without_a_history_pass_through(gateway):
    seen = []

    def answer(request):
        seen.append(request.read())
        return httpx2.Response(200, json={"data": []})

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    with bytebudget.wrap(openai.OpenAI(http_client=http), guard=gateway.guard(limit=LIMIT)) as gpt:
        gpt.files.create(file=png(2 * LIMIT), purpose="vision")
        gpt.chat.completions.list()
        gpt.responses.create(prompt={"id": "pmpt_1"})
    assert png(2 * LIMIT) in seen[0]
    assert seen[1:] == [b"", b'{"prompt":{"id":"pmpt_1"}}']
    assert not gateway.recorded()


@pytest.mark.parametrize(("sdk", "wire"), [(openai.OpenAI, CHAT), (anthropic.Anthropic, ANTHROPIC)])
def test_proxy_tls_timeouts_and_retries_are_kept(sdk, wire, gateway):
    """The gateway serves as the proxy for a host that does not resolve."""
    failures = iter([Rejection(500, "Try again.")])

    def fail_once(got):
        for refusal in failures:
            raise refusal

    gateway.rule = fail_once
    http = httpx2.Client(proxy=gateway.url, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    base_url = "http://model.invalid" + ("/v1" if wire is CHAT else "")
    options = {"timeout": 7, "max_retries": 1, "default_headers": {"X-Team": "web"}}
    with bytebudget.wrap(
        sdk(base_url=base_url, http_client=http, **options), limit=LIMIT
    ) as client:
        assert client._client is http
        create = client.chat.completions.create if wire is CHAT else client.messages.create
        create(**wire.request(screenshots(wire)))
    assert [got.status for got in gateway.received] == [500, 200, 200]
    for got in gateway.received:
        assert got.path == f"http://model.invalid{wire.path}"
        assert (got.headers["x-team"], got.headers["x-stainless-read-timeout"]) == ("web", "7")
    assert gateway.received[1].headers["x-stainless-retry-count"] == "1"


def test_an_sdks_guard_takes_the_place_of_one_under_it(gateway):
    http = bytebudget.wrap(httpx2.Client(), guard=gateway.guard(limit=LIMIT // 2))
    with bytebudget.wrap(openai.OpenAI(http_client=http), guard=gateway.guard(limit=LIMIT)) as gpt:
        gpt.chat.completions.create(**CHAT.request(screenshots(CHAT)))
    assert [(row.summary, row.limit) for row in gateway.recorded()] == [
        (True, LIMIT),
        (False, LIMIT),
    ]


def test_a_summary_does_not_take_the_callers_idempotency_key(gateway):
    with bytebudget.wrap(openai.OpenAI(), limit=LIMIT) as client:
        request = CHAT.request(screenshots(CHAT))
        client.chat.completions.create(**request, extra_headers={"Idempotency-Key": "k"})
    assert [got.headers.get("idempotency-key") for got in gateway.received] == [None, "k"]


def _boto(key, token=None):
    keys = {"aws_access_key_id": key, "aws_secret_access_key": "s", "aws_session_token": token}
    return boto3.client("bedrock-runtime", **keys)


def _boto_with_bearer(token):
    with patch.dict(os.environ, AWS_BEARER_TOKEN_BEDROCK=token):
        return boto3.Session().client("bedrock-runtime")


CREDENTIALS = {
    # How to make a client from a secret, and whether that rotates
    "key": (CHAT, lambda s: openai.OpenAI(api_key=s), False),
    "header": (CHAT, lambda s: openai.OpenAI(default_headers={"api-key": s}), False),
    "anthropic-key": (ANTHROPIC, lambda s: anthropic.Anthropic(api_key=s), False),
    "gemini-key": (GEMINI, lambda s: genai.Client(api_key=s), False),
    "aws-key": (BEDROCK, _boto, False),
    "claude-aws-key": (
        ANTHROPIC,
        lambda s: anthropic.AnthropicBedrock(aws_access_key=s, aws_secret_key="s"),
        False,
    ),
    "key-beside-header": (
        CHAT,
        lambda s: openai.OpenAI(api_key=s, default_headers={"api-key": "shared"}),
        False,
    ),
    "openai-aws-key": (
        CHAT,
        lambda s: openai.BedrockOpenAI(aws_access_key_id=s, aws_secret_access_key="s"),
        False,
    ),
    "aws-bearer": (BEDROCK, _boto_with_bearer, False),
    "aws-short-bearer": (BEDROCK, lambda s: _boto_with_bearer(f"bedrock-api-key-{s}"), True),
    "provider": (CHAT, lambda s: openai.OpenAI(api_key=lambda: s), True),
    "token-as-key": (CHAT, lambda s: openai.OpenAI(api_key=f"ya29.{s}"), True),
    "entra": (CHAT, lambda s: openai.AzureOpenAI(azure_ad_token_provider=lambda: s), True),
    "bedrock": (CHAT, lambda s: openai.BedrockOpenAI(bedrock_token_provider=lambda: s), True),
    "auth-token": (ANTHROPIC, lambda s: anthropic.Anthropic(auth_token=s), True),
    "vertex": (ANTHROPIC, lambda s: anthropic.AnthropicVertex(access_token=s), True),
    "aws-session": (BEDROCK, lambda s: _boto(s, token=s), True),
}


def call(wire, client, history, model="test-model"):
    if wire is GEMINI:
        return client.models.generate_content(model=model, contents=history)
    if wire is BEDROCK:
        return client.converse(**wire.request(history, modelId=model))
    create = client.chat.completions.create if wire is CHAT else client.messages.create
    return create(**wire.request(history, model=model))


@pytest.mark.parametrize("name", CREDENTIALS)
def test_a_key_is_part_of_the_namespace_and_a_rotating_token_is_not(name, gateway):
    wire, make, rotates = CREDENTIALS[name]
    guard = gateway.guard(limit=LIMIT)
    for secret in ("first", "second"):
        client = bytebudget.wrap(make(secret), guard=guard)
        for _ in range(2):  # a client may note its token during its first call
            call(wire, client, screenshots(wire))
        client.close()
    assert len(gateway.summaries) == (1 if rotates else 2)


def test_a_gemini_key_given_for_one_call_is_part_of_the_namespace(gateway):
    with bytebudget.wrap(genai.Client(), limit=LIMIT) as client:
        for key in ("first", "second", "first"):
            config = {"http_options": {"headers": {"x-goog-api-key": key}}}
            client.models.generate_content(model="m", contents=screenshots(GEMINI), config=config)
    assert [got.headers["x-goog-api-key"] for got in gateway.summaries] == ["first", "second"]


@pytest.mark.parametrize(
    ("wire", "base"),
    [
        (CHAT, openai.OpenAI),
        (ANTHROPIC, anthropic.Anthropic),
        (ANTHROPIC, anthropic.AnthropicBedrock),
    ],
)
def test_a_subclass_with_its_own_constructor(wire, base, gateway):
    class Team(base):
        def __init__(self, team):
            super().__init__(default_headers={"x-team": team}, _strict_response_validation=True)
            self.ask = (self.chat.completions if wire is CHAT else self.messages).create

    with Team("web") as bare:
        client = bytebudget.wrap(bare, limit=LIMIT)
        assert type(client) is Team
        assert client._strict_response_validation
        client._strict_response_validation = bare._strict_response_validation = False
        call(wire, client, screenshots(wire))
        client.ask(**wire.request(screenshots(wire)))
        call(wire, bare, screenshots(wire))
    assert [len(got.body) < LIMIT for got in gateway.calls] == [True, True, False]
    assert {got.headers["x-team"] for got in gateway.received} == {"web"}


@kinds("responses")
@pytest.mark.parametrize("layer", ["sdk", "http"])
@in_loop
async def test_the_providers_own_compaction_is_only_fitted(kind, layer, gateway):
    async with kind.client(False) as client:
        if layer == "sdk":
            client = bytebudget.wrap(client, limit=LIMIT)
        else:
            client = client.copy(http_client=bytebudget.wrap(client._client, limit=LIMIT))
        compact = client.responses.with_raw_response.compact
        await settled(compact(model="m", input=screenshots(RESPONSES)))
    [got] = gateway.received
    assert len(got.body) < LIMIT
    assert images_in(got.request)
    assert not got.is_summary


@stainless
@in_loop
async def test_send_enters_a_stream_manager(kind, gateway):
    gateway.limit, guard = LIMIT, gateway.guard()
    send = guard.asend if kind.is_async else guard.send
    usage = {"stream_options": {"include_usage": True}} if kind.wire is CHAT else {}
    request = kind.wire.request(screenshots(kind.wire, 20))
    async with kind.client(False) as client:
        manager = send(request, lambda body: resource(kind, client).stream(**body, **usage))
        async with entered(await settled(manager)) as stream:
            assert "Done." in str(await listed(stream))
    assert gateway.refused
    assert "total is stale" in text_in(gateway.calls[0].request)
    assert [row.output_tokens for row in gateway.recorded()] == [9, 9]


def test_invoke_model_keeps_a_lone_surrogate_and_warns_of_what_is_not_json(gateway, events):
    history = ANTHROPIC.agent(12, 9_000, task="cut \ud83d")
    body = json.dumps(ANTHROPIC.request(history, anthropic_version="1"))
    options = {"limit": LIMIT, "strategy": "offload", "on_event": events.append}
    client = bytebudget.wrap(boto3.client("bedrock-runtime"), **options)
    for content in (body, '{"a": NaN}'):
        client.invoke_model(modelId="m", body=content)["body"].read()
    client.close()
    assert len(gateway.received[0].body) < LIMIT
    assert b"cut \\ud83d" in gateway.received[0].body
    assert [event.source for event in events.of("warning", "unguarded")] == ["not_json"]


@stainless
@in_loop
async def test_a_client_that_was_used_before_it_was_wrapped(kind, gateway):
    request = kind.wire.request(screenshots(kind.wire))
    async with kind.client(False) as bare:
        for client in (lambda: bare, lambda: bytebudget.wrap(bare, limit=LIMIT)):
            await settled(resource(kind, client().with_raw_response).create(**request))
    assert [len(got.body) < LIMIT for got in gateway.calls] == [False, True]


def test_a_guard_must_be_a_guard():
    with httpx2.Client() as client, pytest.raises(bytebudget.SettingsError, match="not str"):
        bytebudget.wrap(client, guard="16MiB")


CLAUDE = "anthropic.claude-opus-5"
AWS_HOST = "bedrock-runtime.us-east-1.amazonaws.com"
AZURE = {"azure_endpoint": "https://team.openai.azure.com"}
HOSTS = [
    (CHAT, openai.AzureOpenAI, AZURE, "team.openai.azure.com", "azure", None),
    (ANTHROPIC, anthropic.AnthropicBedrock, {}, AWS_HOST, "bedrock", 20),
    (ANTHROPIC, anthropic.AnthropicVertex, {}, "us-east5-aiplatform.googleapis.com", "vertex", 30),
    (
        ANTHROPIC,
        anthropic.AnthropicFoundry,
        {"resource": "team"},
        "team.services.ai.azure.com",
        "anthropic-cloud",
        32,
    ),
    (GEMINI, genai.Client, {}, "generativelanguage.googleapis.com", "gemini", 100),
    (BEDROCK, boto3.client, {"service_name": "bedrock-runtime"}, AWS_HOST, "bedrock", 20),
]


@pytest.mark.parametrize(("wire", "sdk", "options", "host", "preset", "megabytes"), HOSTS)
def test_each_cloud_gets_its_preset(
    wire, sdk, options, host, preset, megabytes, gateway, monkeypatch
):
    """With their real hosts, and a stand-in for the network."""
    for name in ("ANTHROPIC_BEDROCK", "ANTHROPIC_VERTEX", "ANTHROPIC_FOUNDRY", "GOOGLE_GEMINI"):
        monkeypatch.delenv(f"{name}_BASE_URL")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    reply = wire.reply("Done.", 10, 0)
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply)))
    if wire is BEDROCK:
        client, response = sdk(**options), AWSResponse("", 200, {}, None)
        client.meta.events.register("before-call", lambda **_: (response, reply))
    elif wire is GEMINI:
        client = sdk(http_options={"httpx_client": http})
    else:
        client = sdk(http_client=http, **options)
    call(wire, bytebudget.wrap(client, guard=gateway.guard()), [wire.user("Hi.")], CLAUDE)
    [row] = gateway.recorded()
    assert (row.host, row.provider, row.model) == (host, preset, CLAUDE)
    assert row.limit == (megabytes and megabytes * 10**6)


def test_boto3_signs_the_body_that_is_sent(gateway):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    client = bytebudget.wrap(boto3.client("bedrock-runtime"), limit=LIMIT)
    arn = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-opus-5"
    guardrail = {
        "guardrailIdentifier": "g1",
        "guardrailVersion": "1",
        "streamProcessingMode": "sync",
    }
    request = BEDROCK.request(screenshots(BEDROCK), modelId=arn, guardrailConfig=guardrail)
    assert list(client.converse_stream(**request)["stream"])
    client.close()
    assert [got.is_summary for got in gateway.received] == [True, False]
    for got in gateway.received:
        names = got.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
        sent = AWSRequest(
            "POST", gateway.url + got.path, {n: got.headers[n] for n in names}, got.body
        )
        sent.context["timestamp"] = got.headers["x-amz-date"]
        signer = SigV4Auth(Credentials("AKIDTEST", "test"), "bedrock", "us-east-1")
        expected = signer.signature(
            signer.string_to_sign(sent, signer.canonical_request(sent)), sent
        )
        assert got.headers["authorization"].endswith(expected)
        assert got.request["guardrailConfig"]["guardrailIdentifier"] == "g1"


@pytest.mark.parametrize("wire", [CHAT, BEDROCK], ids=["gpt-oss", "nova"])
def test_invoke_model_takes_each_models_own_format(wire, gateway):
    gateway.wire = wire
    client = bytebudget.wrap(boto3.client("bedrock-runtime"), guard=gateway.guard(limit=LIMIT))
    request = {k: v for k, v in wire.request(screenshots(wire)).items() if "model" not in k}
    reply = client.invoke_model(modelId="m", body=io.BytesIO(wire.dumps(request)))
    reply["body"].set_socket_timeout(5)
    assert "Done." in b"".join(reply["body"].iter_chunks(16)).decode()
    embedding = json.dumps({"inputText": "x" * 2 * LIMIT})
    client.invoke_model(modelId="titan", body=embedding)["body"].read()
    client.close()
    assert len(gateway.received[1].body) < LIMIT
    assert gateway.received[2].body == embedding.encode()
    assert [(row.format, row.output_tokens) for row in gateway.recorded()] == [(wire.name, 9)] * 2


def test_converse_text_under_a_guardrail_or_with_citations_is_text(gateway):
    cited = {"citationsContent": {"content": [{"text": tagged()}], "citations": []}}
    history = screenshots(BEDROCK)
    history[0]["content"] = [{"guardContent": {"text": {"text": "Fix the basket."}}}]

    def answer(request):
        reply = gateway(request)
        reply["output"]["message"]["content"] = [cited]
        return reply

    gateway.wire = BEDROCK
    gateway.guard(limit=LIMIT).send(BEDROCK.request(history), answer)
    summary = text_in(gateway.calls[0].history[0])
    assert "Fix the basket." in summary
    assert SUMMARY in summary


@kinds("gemini")
@in_loop
async def test_a_gemini_chat_with_its_own_objects_and_chinese_text(kind, gateway):
    gateway.limit = LIMIT
    async with kind.client(gateway.guard(limit=LIMIT)) as client:
        chat = client.chats.create(model="test-model")
        for n in range(16):
            image = genai.types.Part.from_bytes(data=png(5_000, n), mime_type="image/png")
            await settled(chat.send_message(["结账页面的总价不对。" * 100, image]))
        await listed(chat.send_message_stream("然后呢？"))
    assert gateway.summaries
    assert not gateway.refused
    assert [row.bytes for row in gateway.recorded()] == [len(got.body) for got in gateway.received]


def test_a_gemini_client_lives_as_long_as_its_copy(gateway):
    client = bytebudget.wrap(genai.Client())
    gc.collect()
    assert client.models.generate_content(model="m", contents="Hi.").text == "Done."
    client.close()
    assert client._api_client._httpx_client.is_closed


def test_a_gemini_summary_does_not_continue_the_callers_reply(gateway):
    with bytebudget.wrap(genai.Client(), limit=LIMIT) as client:
        config = {"continuation_token": b"token"}
        client.models.generate_content(model="m", contents=screenshots(GEMINI), config=config)
    assert [b"continuationToken" in got.body for got in gateway.received] == [False, True]


@in_loop
async def test_geminis_async_half_can_be_wrapped_alone(gateway):
    with genai.Client() as whole:
        async with bytebudget.wrap(whole.aio, limit=LIMIT) as client:
            reply = await client.models.generate_content(model="m", contents=screenshots(GEMINI))
    assert reply.text == "Done."
    assert gateway.summaries
