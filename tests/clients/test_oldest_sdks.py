"""What `.ci/oldest-sdks` runs on the oldest supported SDKs. It holds for the newest too."""

import anthropic
import bytebudget
import openai
import pytest
from google import genai

from tests.support.provider import SUMMARY
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, text_in, words

LIMIT = 70_000


@pytest.mark.parametrize("view", [None, "with_raw_response", "with_streaming_response"])
@pytest.mark.parametrize(
    ("wire", "make"), [(CHAT, openai.OpenAI), (ANTHROPIC, anthropic.Anthropic)]
)
def test_each_view_of_a_client_is_guarded(wire, make, view, gateway):
    with bytebudget.wrap(make(), limit=LIMIT) as client:
        through = getattr(client, view) if view else client
        resource = through.chat.completions if wire is CHAT else through.messages
        reply = resource.create(**wire.request(wire.agent(26, text=2000)))
        if view == "with_streaming_response":
            with reply as response:
                response.read()
    assert SUMMARY in text_in(gateway.calls[0].request)


@pytest.mark.parametrize("method", ["generate_content", "generate_content_stream"])
def test_google_genai(method, gateway):
    history = [(GEMINI.user, GEMINI.answer)[n % 2](words(2000, n)) for n in range(31)]
    client = bytebudget.wrap(genai.Client(http_options={"base_url": gateway.url}), limit=LIMIT)
    assert "Done." in str(list(getattr(client.models, method)(model="m", contents=history)))
    assert SUMMARY in text_in(gateway.calls[0].request)


def test_an_older_google_genai_is_named(monkeypatch, gateway):
    monkeypatch.setattr(genai, "__version__", "1.19.0")
    with pytest.raises(TypeError, match=r"1\.20 or later"):
        bytebudget.wrap(genai.Client())
