"""Long text histories: clearing against LangChain, and summaries that no call waits for."""

import random
import time
from copy import deepcopy

import pytest
from bytebudget._config.settings import Settings
from bytebudget._formats import FORMATS
from bytebudget._request.kinds import ObjectRequest
from bytebudget._simulate.replay import Replay

from benches import shapes
from benches.test_guard import appender, guard
from tests.behaviour.test_clearing import history
from tests.support.provider import Provider, rewrites
from tests.support.wires import CHAT

MODEL, WINDOW = "claude-sonnet-4-5", 200_000


def coding(steps, chars=14_500):
    """Each result is about 3,000 tokens of source code."""
    rng, messages = random.Random(0), CHAT.agent(0)
    for n in range(steps):
        messages += CHAT.step(n, shapes.excerpt(shapes.source_code(), rng, chars))
    return CHAT.request(messages, model=MODEL)


def langchain():
    """What its middleware does to a model call, with the defaults, from and to Chat messages."""
    from langchain.agents.middleware import ClearToolUsesEdit
    from langchain_core.messages import convert_to_messages, convert_to_openai_messages
    from langchain_core.messages.utils import count_tokens_approximately

    def edit(messages, copy=deepcopy):
        messages = copy(messages)
        ClearToolUsesEdit().apply(messages, count_tokens=count_tokens_approximately)
        return messages

    return convert_to_messages, edit, convert_to_openai_messages


def test_300_steps_against_langchain(race, targets):
    request, format = coding(300), FORMATS["openai-chat"]
    index = ObjectRequest(request).index(format, format.dialect, MODEL, lambda _: None)
    load, edit, dump = langchain()
    theirs = load(request["messages"])

    class Both(Replay):
        def _sender(self, policy, model):
            if policy == "offload":
                return super()._sender(policy, model)
            return lambda r: model.answer(
                r | {"messages": dump(edit(theirs[: len(r["messages"])], list))}
            )

    replay = Both(index, Settings(window=WINDOW), "anthropic", None)
    ours, peer = (replay.run(policy).figures for policy in ("offload", "langchain"))
    targets.at_most("300 results of 3,000 tokens: failed calls", ours["refusals"], 0)
    targets.at_most("  rewrites", ours["rewrites"], 9, "", reached=9)
    share = ours["rewrites"] / peer["rewrites"]
    targets.at_most(f"  against LangChain's {peer['rewrites']}", share, 0.1, "x", reached=0.1)
    for name, run in (("bytebudget", ours), ("LangChain", peer)):
        what = f"  {name}: {run['uncached_tokens']:,} uncached tokens; cost"
        targets.note(what, run["cost"], " $")

    fit = guard(window=WINDOW, strategy="offload").fit
    seconds = race(fit, setup=appender(request, fit), rounds=10, peer=lambda _: edit(theirs))
    targets.note("  the last call's edit", seconds["ours"] * 1000, " ms")
    targets.at_least("  against LangChain's", seconds["peer"] / seconds["ours"], 2, "x")


@pytest.mark.parametrize("cap", ["window", "limit"])
def test_ten_times_the_steps(race, targets, cap):
    """The cap grows with them, since placeholders take room too."""
    each = {"window": 650, "limit": 2700}[cap]
    short, long = (guard(strategy="offload", **{cap: each * n}).fit for n in (300, 3000))
    few, many = coding(300), coding(3000)
    seconds = race(lambda: long(many), rounds=5, short=lambda: short(few))
    what = f"clearing for the {cap}, ten times the steps"
    targets.at_most(what, seconds["ours"] / seconds["short"], 12, "x", reached=11)


@pytest.mark.slow
def test_no_call_waits_for_a_background_summary(targets):
    """Summaries take 5 s, and steps take 2 s."""
    provider = Provider(limit=200_000, rule=lambda got: got.is_summary and time.sleep(5))
    ours, waits = guard(limit=200_000, background=True), []
    for steps in range(36, 48):
        start = time.perf_counter()
        ours.send(CHAT.request(history(CHAT, steps)), provider)
        waits.append(time.perf_counter() - start)
        time.sleep(2)
    targets.at_most("the longest call, with a summary of 5 s running", max(waits), 0.1, " s")
    count = rewrites([got.history for got in provider.calls])
    targets.at_most("  rewrites for each summary", count / len(provider.summaries), 1)
