"""Real clients, built by the examples in docs/integrations.md and pointed at a loopback gateway."""

import asyncio
import inspect
import json
import os
import re
import socket
import ssl
import warnings
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import patch

import bytebudget
import pytest
from bytebudget._store import open_store

from tests.support.provider import Provider
from tests.support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, Wire, call_id, png

# Set before any SDK is imported: no credential discovery, tracing, telemetry or remote data.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_MODE="PRODUCTION",
    LITELLM_TELEMETRY_DISABLED="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
)

DOC = Path(__file__).parents[2] / "docs" / "integrations.md"
MiB = 2**20
STEPS = 40
SCREENSHOT = 384 * 1024
"""Forty of these are 21 MB. Frameworks copy the whole history on each step, so more is slow."""


def environment(url):
    keys = ["OPENAI", "AZURE_OPENAI", "ANTHROPIC", "ANTHROPIC_FOUNDRY", "GEMINI"]
    urls = ["ANTHROPIC", "ANTHROPIC_BEDROCK", "ANTHROPIC_FOUNDRY", "ANTHROPIC_VERTEX"]
    return {
        **{f"{name}_API_KEY": "sk-test" for name in keys},
        **{f"{name}_BASE_URL": url for name in [*urls, "GOOGLE_GEMINI", "GOOGLE_VERTEX"]},
        **dict.fromkeys(["OPENAI_BASE_URL", "AWS_BEDROCK_BASE_URL"], f"{url}/v1"),
        **dict.fromkeys(["AZURE_OPENAI_ENDPOINT", "AWS_ENDPOINT_URL"], url),
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
        "AWS_ACCESS_KEY_ID": "AKIDTEST",
        "AWS_SECRET_ACCESS_KEY": "test",
        "OPENAI_API_VERSION": "2026-10-01",
        "CLOUD_ML_REGION": "us-east5",
        "ANTHROPIC_VERTEX_PROJECT_ID": "test-project",
    }


class Gateway(Provider):
    """Gives each reply its own ids, as agent frameworks need."""

    url = store = None
    forgetful = False
    """Keep only the start of each long string, and of the body only its length."""

    def _check(self, wire, got):
        if self.forgetful:
            got.request, got.body = _clipped(got.request), range(len(got.body))
        return super()._check(wire, got)

    def answer(self, wire, got):
        n = len(self.received) + 1
        reply = json.dumps(super().answer(wire, got)).replace(call_id(0), call_id(-n))
        return json.loads(re.sub(r'"(chatcmpl-|resp_|msg_)1"', rf'"\g<1>{n}"', reply))

    def recorded(self):
        """The usage ledger, oldest first."""
        open_store(self.store).flush()
        return bytebudget.usage_report(self.store, calls=1000).calls[::-1]

    def guard(self, **options):
        return bytebudget.Guard(store=self.store, **options)


def _clipped(value):
    if isinstance(value, dict):
        return {key: _clipped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clipped, value))
    return value[:200] if isinstance(value, str) and len(value) > 100_000 else value


@pytest.fixture
def gateway(monkeypatch, tmp_path):
    """A running provider that every SDK's environment points to. No other host resolves."""
    import google.auth.credentials

    class Static(google.auth.credentials.Credentials):
        tokens = count()

        def refresh(self, request):
            self.token = f"ya29.{next(self.tokens)}"

    def loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    # Each new client would spend 20 ms on certificates that plain HTTP does not need.
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    monkeypatch.setattr(google.auth, "default", lambda *_, **__: (Static(), "test-project"))
    for name in list(os.environ):
        own = re.match("(OPENAI|ANTHROPIC|AZURE|GOOGLE|GEMINI|AWS)_(?!.*(DISABLE|FILE))", name)
        if own or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # What aiohttp says of how google-genai uses it
    warnings.filterwarnings("ignore", "Inheritance class Aiohttp|Sending a large body directly")
    gateway = Gateway()
    gateway.store = str(tmp_path / "store.db")
    with gateway.serve() as gateway.url:
        for name, value in environment(gateway.url).items():
            monkeypatch.setenv(name, value)
        yield gateway


def examples():
    """Each example in the manual, by its heading."""
    sections = re.split(r"^#+ ", DOC.read_text("utf-8"), flags=re.MULTILINE)
    found = ((s.partition("\n")[0], re.findall(r"```python\n(.*?)```", s, re.S)) for s in sections)
    return {heading: "".join(blocks) for heading, blocks in found if blocks}


@asynccontextmanager
async def example(heading, guard=None, rewrite=lambda code: code):
    """Runs an example and gives its names. `guard` replaces its own; False leaves clients bare."""
    made, wrap = [], bytebudget.wrap

    def noting_wrap(client, **options):
        made.append(client)
        if guard is not False:
            made.append(wrap(client, **({"guard": guard} if guard else options)))
        return made[-1]

    def chosen_guard(make=bytebudget.Guard, **options):
        return guard or make(**options, enabled=guard is None)

    names = {}
    with patch.multiple(bytebudget, wrap=noting_wrap, Guard=chosen_guard):
        exec(compile(rewrite(examples()[heading]), f"{DOC}: {heading}", "exec"), names)
    try:
        yield names
    finally:
        for client in made:
            await close(client)


async def close(client):
    if aio := vars(client).get("_aio"):
        await aio.aclose()
    await settled((client.aclose if hasattr(client, "aclose") else client.close)())


# One test serves sync and async clients: it runs in an event loop, and awaits what needs it.


def in_loop(test):
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    run.__signature__, run.__name__ = inspect.signature(test), test.__name__
    return run


async def settled(result):
    return await result if inspect.isawaitable(result) else result


async def each(stream):
    if hasattr(stream, "__aiter__"):
        async for event in stream:
            yield event
    else:
        for event in stream:
            yield event


async def listed(stream):
    return [event async for event in each(await settled(stream))]


@asynccontextmanager
async def entered(manager):
    if hasattr(manager, "__aenter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


# Each of these makes one call, and returns the reply or its stream of events.


def chat(client, request, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    return client.chat.completions.create(**request, **options)


def responses(client, request, stream):
    return client.responses.create(**request, stream=stream)


def messages(client, request, stream):
    return client.messages.create(**request, stream=stream)


def generate(client, request, stream):
    config = {"system_instruction": request["systemInstruction"], "tools": request["tools"]}
    method = client.models.generate_content_stream if stream else client.models.generate_content
    return method(model=GEMINI.model, contents=request["contents"], config=config)


def converse(client, request, stream):
    return client.converse_stream(**request)["stream"] if stream else client.converse(**request)


def invoke(client, request, stream):
    request = {"anthropic_version": "bedrock-2023-05-31", **request}
    params = {"modelId": request.pop("model"), "body": json.dumps(request)}
    if stream:
        return client.invoke_model_with_response_stream(**params)["body"]
    return json.load(client.invoke_model(**params)["body"])


async def post(client, request, stream):
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    built = client.build_request("POST", url, json=request | {"stream": stream})
    response = await settled(client.send(built, stream=stream))
    response.raise_for_status()
    if not stream:
        return response.json()
    return response.aiter_lines() if hasattr(client, "aclose") else response.iter_lines()


@dataclass(frozen=True)
class Kind:
    """One way to reach a model."""

    label: str
    heading: str
    wire: Wire
    call: Callable
    name: str = "client"
    rewrite: Callable = lambda code: code
    is_async: bool = False

    def __repr__(self):
        return f"{self.label}{'-async' if self.is_async else ''}"

    @asynccontextmanager
    async def client(self, guard=None):
        async with example(self.heading, guard, self.rewrite) as names:
            yield names[self.name]

    async def say(self, client, history, stream=False, **more):
        """All of the reply, as text."""
        reply = await settled(self.call(client, self.wire.request(list(history), **more), stream))
        return str(await listed(reply) if stream else reply)

    def step(self, n, size, still=False):
        image = self.wire.image(file := png(size, n, still=still))
        if self.wire is GEMINI:  # its SDK takes bytes
            image["inlineData"]["data"] = file
        return self.wire.step(n, f"Clicked {n}.", image)

    async def run(self, client, steps, size, stream, still=False):
        """A screenshot agent. `stream(n)` says whether to stream a step."""
        history = [self.wire.user("Fix the checkout page.")]
        for n in range(steps):
            history += self.step(n, size, still)
            assert "Done." in await self.say(client, history, stream(n))
        return history


def _both(label, heading, wire, call, name="client", rewrite=lambda code: code):
    async_name = name.replace("client", "aclient")
    return [
        Kind(label, heading, wire, call, name, rewrite),
        Kind(label, heading, wire, call, async_name, rewrite, True),
    ]


def _cloud(name, wire, call, rewrite=lambda code: code):
    def async_twins(code):
        return re.sub(r"\b(\w*OpenAI|Anthropic\w+)\b", r"Async\1", rewrite(code))

    heading = "Azure, Bedrock, Vertex and Foundry"
    return [
        Kind(name, heading, wire, call, name, rewrite),
        Kind(name, heading, wire, call, name, async_twins, True),
    ]


def _openai_on_vertex(code):
    provider = "vertex(base_url=os.environ['OPENAI_BASE_URL'])"
    imports = "import os\nfrom openai.providers.vertex import vertex\n"
    return imports + code.replace("OpenAI()", f"OpenAI(provider={provider})")


def _gemini_on_vertex(code):
    return code.replace("Client()", "Client(vertexai=True, project='test', location='us-east5')")


PLAIN = [
    *_both("chat", "OpenAI", CHAT, chat),
    *_both("responses", "OpenAI", RESPONSES, responses),
    *_both("anthropic", "Anthropic", ANTHROPIC, messages),
]
CLOUDS = [
    *_cloud("azure", CHAT, chat),
    *_cloud("openai_on_bedrock", RESPONSES, responses),
    *_both("openai_on_vertex", "OpenAI", RESPONSES, responses, rewrite=_openai_on_vertex),
    *_cloud("claude_on_bedrock", ANTHROPIC, messages),
    *_cloud("claude_on_vertex", ANTHROPIC, messages),
    *_cloud("claude_on_foundry", ANTHROPIC, messages),
    *_both("gemini_on_vertex", "google-genai", GEMINI, generate, rewrite=_gemini_on_vertex),
]
OTHERS = [
    *_both("gemini", "google-genai", GEMINI, generate),
    Kind("converse", "boto3", BEDROCK, converse),
    Kind("invoke", "boto3", ANTHROPIC, invoke),
    *_both("httpx2", "httpx2 and httpx", CHAT, post),
    *_both("httpx", "httpx2 and httpx", CHAT, post, "httpx_client"),
]
KINDS = [*PLAIN, *CLOUDS, *OTHERS]


def kinds(*labels):
    """Runs a test on each kind of client with one of these labels, or on all."""
    chosen = [kind for kind in KINDS if kind.label in labels or not labels]
    return pytest.mark.parametrize("kind", chosen, ids=repr)


streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
