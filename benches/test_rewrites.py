"""What rewriting history costs in tokens that a real server has to read again."""

import pytest

from benches.test_guard import guard
from tests.behaviour.test_counts import converse
from tests.support.real_servers import llama_server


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
