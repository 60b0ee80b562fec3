"""A real SDK, a real nginx and a real llama-server, with no limit configured anywhere."""

import anthropic
import bytebudget
import openai
import pytest

from tests.support.pages import CHROMIUM, screenshots
from tests.support.provider import Provider
from tests.support.real_servers import ANY_WORDS, llama_server, nginx
from tests.support.wires import ANTHROPIC, CHAT, RESPONSES, images_in, words

pytestmark = [pytest.mark.servers, pytest.mark.heavy]


@pytest.fixture
def gateway(tmp_path):
    """A new server each time, so that nothing is in its cache."""
    with llama_server(1024) as model, nginx(model, tmp_path) as url:
        yield url


def connect(wire, url, **options):
    """The client, and a function that sends a history through it."""
    if wire is ANTHROPIC:
        client = bytebudget.wrap(anthropic.Anthropic(base_url=url, api_key="none"), **options)
        return client, lambda history: client.messages.create(
            model="smol", messages=history, max_tokens=1
        )
    client = bytebudget.wrap(openai.OpenAI(base_url=f"{url}/v1", api_key="none"), **options)
    if wire is RESPONSES:
        return client, lambda history: client.responses.create(
            model="smol", input=history, max_output_tokens=1
        )
    return client, lambda history: client.chat.completions.create(
        model="smol", messages=history, max_tokens=1
    )


def turn(wire, n, ballast=0):
    """The model reads text only. What weighs like a screenshot is a field that it ignores."""
    question = wire.user(f"Log line {n}: {words(300, n)}. Is the page fixed?")
    return [
        wire.answer("Not yet.") | {"type": "message"}
        if wire is RESPONSES
        else wire.answer("Not yet."),
        question | {"attachment": "A" * ballast},
    ]


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, ANTHROPIC], ids=repr)
def test_a_conversation_outlives_the_413_and_the_context_error(gateway, wire, events, tmp_path):
    store = tmp_path / "store.db"
    client, send = connect(wire, gateway, store=store, on_event=events.append)
    history = [wire.user("Help me fix the checkout page.")]
    with client:
        for n in range(24):
            history += turn(wire, n, 160_000 if n < 7 else 0)
            send(history)
    calls = bytebudget.usage_report(store).calls
    assert [event.reason for event in events.of("recover")] == [
        "body_too_large",
        "context_overflow",
    ]
    assert {event.reason for event in events.of("compact")} == {"payload", "tokens"}
    shares = [call.read_tokens / call.input_tokens for call in calls if call.summary]
    assert len(shares) == 4
    assert min(shares) >= 0.8


def test_the_tiny_models_own_replies_are_not_taken_for_summaries(events):
    history = [CHAT.user("Help me fix the checkout page.")]
    with llama_server(2048, ANY_WORDS) as url:
        client, send = connect(CHAT, url, window=1024, on_event=events.append)
        with client:
            for n in range(11):
                history += turn(CHAT, n)
                send(history)
    assert events.of("warning", "summary_failed")
    assert not events.of("compact") + events.of("checkpoint") + events.of("drop")


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_chromiums_screenshots_all_get_through_nginxs_default_limit(tmp_path):
    provider, history = Provider(ANTHROPIC), [ANTHROPIC.user("Fix the checkout page.")]
    with (
        provider.serve() as model,
        nginx(model, tmp_path) as url,
        bytebudget.wrap(anthropic.Anthropic(base_url=url, api_key="none")) as client,
    ):
        for n, file in enumerate(screenshots(5)):
            history += ANTHROPIC.step(n, "Clicked.", ANTHROPIC.image(file))
            client.messages.create(model="claude-sonnet-4-5", messages=history, max_tokens=1)
    assert [len(images_in(got.request)) for got in provider.received] == [1, 2, 3, 4, 5]


def test_a_background_summary_reads_its_prefix_from_the_cache(events, tmp_path):
    history, store = [CHAT.user("Help me fix the checkout page.")], tmp_path / "store.db"
    guard = bytebudget.Guard(window=1024, background=True, store=store, on_event=events.append)
    with llama_server(2048) as url:
        client, send = connect(CHAT, url, guard=guard)
        with client:
            for n in range(12):
                history += turn(CHAT, n)
                send(history)
                guard.flush()  # the server has one slot, which the next call would take
    calls = bytebudget.usage_report(store).calls
    shares = [call.read_tokens / call.input_tokens for call in calls if call.summary]
    assert ["background" in event.message for event in events.of("compact")] == [True]
    assert min(shares) >= 0.8
