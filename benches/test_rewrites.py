"""How often each policy rewrites history, which is what voids the prompt cache."""

import pytest
from bytebudget import Guard

from benches.test_guard import guard
from tests.support.provider import rewrites, tagged
from tests.support.real_servers import llama_server
from tests.support.wires import CHAT, images_in, png, words


def test_300_screenshots(targets):
    fit, messages = Guard(limit="32MB", strategy="offload").fit, CHAT.agent(0)
    ours, last_three, trimmed = [], [], list(messages)
    for n in range(300):
        step = CHAT.step(n, "ok", CHAT.image(png(2**20, n)))
        messages += step
        ours.append(fit(CHAT.request(messages)).request["messages"])
        trimmed += step
        if n >= 3:
            trimmed[-10] = CHAT.user("(screenshot removed)")
        last_three.append(list(trimmed))
    assert len(images_in(trimmed)) == 3
    targets.at_most("rewrites, 300 screenshots of 1 MiB under 32 MB", rewrites(ours), 22)
    targets.note("rewrites, keeping the last three images", rewrites(last_three))


def converse(turns, chars, send):
    messages = []
    for n in range(turns):
        messages.append(CHAT.user(f"Question {n}: what of the order page?"))
        send(list(messages))
        messages.append(CHAT.answer(words(chars, n)))


def test_a_chat_of_200_turns(targets):
    rolling, ours, window = guard(strategy="rolling"), [], []

    def call(request):
        if "tools" not in request:
            return CHAT.reply(tagged(), 0, 0)
        ours.append(request["messages"][:-1])  # the current question is not history
        return CHAT.reply(words(2000), 0, 0)

    def send(messages):
        rolling.send(CHAT.request(messages), call)
        rolling.flush()
        window.append(messages[-13:-1])

    converse(200, 2000, send)
    targets.note("rewrites, 200 turns, rolling", rewrites(ours))
    targets.note("rewrites, 200 turns, the last 12 messages", rewrites(window))
    targets.at_most(
        "rewrites, rolling against that window", rewrites(ours) / rewrites(window), 0.25, "x"
    )


@pytest.mark.slow
def test_uncached_tokens_by_llama_servers_own_count(targets):
    """The same chat at an eighth of the length a turn, and of `tail_chars`, for a small model."""
    import openai

    def uncached(send_through):
        counts = []
        with llama_server(4096) as url, openai.OpenAI(base_url=url, api_key="none") as client:

            def call(request):
                reply = client.chat.completions.create(**request)
                counts.append(
                    reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
                )
                return reply

            converse(
                40,
                250,
                lambda messages: send_through(
                    {"model": "smol", "max_tokens": 1, "messages": messages}, call
                ),
            )
        return sum(counts)

    rolling = guard(strategy="rolling", tail_chars=2000, summary_chars=100, summary_timeout=120)
    ours = uncached(lambda request, call: (rolling.send(request, call), rolling.flush()))
    window = uncached(lambda request, call: call(request | {"messages": request["messages"][-13:]}))
    targets.note("uncached tokens, 40 turns, rolling with its summary calls", ours)
    targets.note("uncached tokens, 40 turns, the last 12 messages", window)
    targets.at_most("uncached tokens, rolling against that window", ours / window, 1, "x")
