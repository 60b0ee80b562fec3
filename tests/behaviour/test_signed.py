"""Thinking blocks, reasoning items and thought signatures stay valid through every edit."""

import hashlib
import json

import pytest
from bytebudget import Guard

from tests.support.provider import Provider, Rejection, grow, screenshots
from tests.support.wires import ANTHROPIC, GEMINI, RESPONSES, png, unmarked, words

BOUND = "messages.3.content.0: Invalid `signature`. The block is bound to a different conversation."


def signature(request, end):
    prefix = [request["system"], request["tools"], unmarked(request["messages"][:end])]
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()


def thinking_in(request):
    return [
        (index, block)
        for index, message in enumerate(unmarked(request["messages"]))
        for block in message["content"]
        if block["type"] == "thinking"
    ]


def binds_thinking(got):
    """As newer Claude models do: a block is valid only after what it was written after."""
    request = unmarked(got.request)
    for index, block in thinking_in(request):
        if block["signature"] != signature(request, index):
            raise Rejection(400, BOUND)


def think(provider, guard, steps, model, step, messages=None):
    messages = messages or [ANTHROPIC.user("Go.")]
    for n in range(len(messages), len(messages) + steps):
        guard.send(ANTHROPIC.request(list(messages), model=model), provider)
        seen = unmarked(provider.calls[-1].request)
        block = {"type": "thinking", "thinking": "Hm.", "signature": signature(seen, None)}
        reply, answer = unmarked(step(n))
        messages += [reply | {"content": [block, *reply["content"]]}, answer]
    return messages


@pytest.mark.parametrize("strategy", ["compact", "offload"])
@pytest.mark.parametrize(("model", "refusals"), [("claude-fable-5-1", 0), ("unknown", 1)])
def test_bound_thinking_never_outlives_an_edit(strategy, model, refusals):
    provider = Provider(ANTHROPIC, limit=400_000, rule=binds_thinking)
    think(provider, Guard(limit=400_000, strategy=strategy), 50, model, screenshots(ANTHROPIC))
    assert len(provider.refused) == refusals
    assert thinking_in(provider.calls[-1].request), "thinking since the last edit is kept"
    assert bool(provider.summaries) == (strategy == "compact")


def test_bound_thinking_under_rolling():
    provider, guard = Provider(ANTHROPIC, rule=binds_thinking), Guard(strategy="rolling")

    def turn(n):
        guard.flush()
        return [ANTHROPIC.answer(words(3000, n)), ANTHROPIC.user("More?")]

    think(provider, guard, 20, "claude-fable-5-1", turn)
    assert provider.summaries
    assert not provider.refused


def test_the_400_is_answered_even_when_this_call_made_no_edit():
    provider, step = Provider(ANTHROPIC, rule=binds_thinking), screenshots(ANTHROPIC)
    messages = think(
        provider, Guard(limit=200_000, strategy="offload"), 12, "claude-fable-5-1", step
    )
    think(provider, Guard(), 8, "claude-fable-5-1", step, messages)  # the limit has been lifted
    assert len(provider.refused) == 1
    assert len(thinking_in(provider.calls[-1].request)) == 7


@pytest.mark.parametrize("strategy", ["compact", "offload"])
def test_other_models_get_their_signed_turns_exactly_as_received(strategy):
    provider = Provider(ANTHROPIC)
    guard = Guard(limit=400_000, strategy=strategy)
    messages = think(provider, guard, 30, "claude-sonnet-4-5", screenshots(ANTHROPIC))
    for got in provider.received:
        assert all(turn in messages for turn in got.history if turn["role"] == "assistant")


@pytest.mark.parametrize("wire", [RESPONSES, GEMINI], ids=repr)
@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
def test_reasoning_and_thought_signatures_are_never_edited(wire, strategy):
    provider = Provider(wire, limit=400_000)
    messages = grow(Guard(limit=400_000, strategy=strategy), provider, 30, screenshots(wire))
    assert not provider.refused
    for got in provider.received:
        signed = [
            m for m in got.history if m.get("type") == "reasoning" or m.get("role") == "model"
        ]
        assert all(message in messages for message in signed)


def test_long_signed_text_is_not_cut():
    signed = {"role": "model", "parts": [{"text": words(20_000), "thoughtSignature": "abc"}]}
    request = GEMINI.request(
        [GEMINI.user("Think."), signed, GEMINI.user("Look.", GEMINI.image(png(500)))]
    )
    assert Guard(strategy="rolling").fit(request).request is request
