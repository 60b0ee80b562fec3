"""Each framework's own agent loop, on the model that docs/integrations.md builds."""

import re
from functools import partial
from itertools import count

import bytebudget
import pytest

from tests.support.clients import (
    KINDS,
    SCREENSHOT,
    STEPS,
    MiB,
    example,
    examples,
    in_loop,
    listed,
    settled,
    streamed_or_not,
)
from tests.support.wires import CHAT, b64, decoded, images_in, png, text_in

TASK = "Fix the checkout page."

# What pydantic says of LiteLLM's own types
pytestmark = pytest.mark.filterwarnings(
    "ignore:Pydantic serializer warnings",
    "ignore:.*`ReadOnly` qualifier",
    "ignore:Accessing the .model_(computed_)?fields. attribute on the instance",
)


async def langchain(model, screenshot, stream, is_async, tools=()):
    from langchain.agents import create_agent

    def browser(click: int):
        """Click, and take a screenshot."""
        return [{"type": "image", "base64": b64(screenshot()), "mime_type": "image/png"}]

    agent = create_agent(model, [browser, *tools], system_prompt="You drive a browser.")
    start = {"messages": [{"role": "user", "content": TASK}]}
    if not stream:
        state = await settled((agent.ainvoke if is_async else agent.invoke)(start))
        return state["messages"][-1].text
    chunks = await listed(
        (agent.astream if is_async else agent.stream)(start, stream_mode="messages")
    )
    return "".join(chunk.text for chunk, _ in chunks if chunk.type != "tool")


async def pydantic_ai(model, screenshot, stream, is_async, tools=()):
    from pydantic_ai import Agent, BinaryContent, UsageLimits

    agent = Agent(model, instructions="You drive a browser.", tools=tools)

    @agent.tool_plain
    def browser(click: int):
        return BinaryContent(screenshot(), media_type="image/png")

    async def watch(context, events):
        await listed(events)

    how = {"usage_limits": UsageLimits(request_limit=STEPS + 1)}
    how |= {"event_stream_handler": watch} if stream else {}
    return (await settled((agent.run if is_async else agent.run_sync)(TASK, **how))).output


async def agents_sdk(model, screenshot, stream, is_async, tools=()):
    from agents import Agent, Runner, ToolOutputImage, function_tool

    @function_tool
    def browser(click: int):
        return ToolOutputImage(image_url=f"data:image/png;base64,{b64(screenshot())}")

    tools = [browser, *map(function_tool, tools)]
    agent = Agent("driver", instructions="You drive a browser.", model=model, tools=tools)
    if not stream:
        return (await Runner.run(agent, TASK, max_turns=STEPS + 1)).final_output
    result = Runner.run_streamed(agent, TASK, max_turns=STEPS + 1)
    await listed(result.stream_events())
    return result.final_output


async def litellm(complete, screenshot, stream, is_async):
    from litellm import stream_chunk_builder

    request = CHAT.request([CHAT.user(TASK)], stream=stream)
    del request["model"]
    while True:
        reply = await settled(complete(**request))
        if stream:
            reply = stream_chunk_builder(await listed(reply) if is_async else list(reply))
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        request["messages"] += [
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Clicked."},
            CHAT.user("The screen:", CHAT.image(screenshot())),
        ]


def litellm_on(model, **options):
    def loop(complete, *rest):
        return litellm(partial(complete, model=model, **options), *rest)

    loop.__name__ = f"litellm-{model}"
    return loop


RUNS = [
    # The example's heading, a name in it, the loop, and whether that is async
    *(
        ("LangChain and LangGraph", name, langchain, is_async)
        for name in ("gpt", "claude")
        for is_async in (False, True)
    ),
    ("pydantic-ai", "gpt", pydantic_ai, True),
    ("pydantic-ai", "claude", pydantic_ai, True),
    ("OpenAI Agents SDK", "model", agents_sdk, True),
    ("LiteLLM", "complete", litellm_on("anthropic/claude-opus-5"), False),
    ("LiteLLM", "acomplete", litellm_on("openai/gpt-5.5", reasoning_effort="low"), True),
    ("LiteLLM", "claude", litellm, False),
    ("LiteLLM", "aclaude", litellm, True),
]
runs = pytest.mark.parametrize(
    ("heading", "name", "loop", "is_async"),
    RUNS,
    ids=[f"{loop.__name__}-{name}{'-async' * is_async}" for _, name, loop, is_async in RUNS],
)


def agent_of(gateway, steps, size):
    """Has the model call its tool `steps` times, and gives the tool's screenshots."""
    gateway.received.clear()
    gateway.rule = lambda got: {"tool": not got.is_summary and len(gateway.calls) <= steps}
    numbers = count()
    return lambda: png(size, next(numbers))


@pytest.mark.heavy
@runs
@streamed_or_not
@in_loop
async def test_forty_screenshots_behind_16_mib(heading, name, loop, is_async, stream, gateway):
    gateway.limit, gateway.forgetful = 16 * MiB, True
    async with example(heading) as names:
        said = await loop(names[name], agent_of(gateway, STEPS, SCREENSHOT), stream, is_async)
    assert said.endswith("Done.")
    assert "Goal:" not in said
    assert not gateway.refused
    assert len(gateway.calls) == STEPS + 1
    assert images_in(gateway.calls[-1].request)
    assert gateway.summaries


@runs
@streamed_or_not
@in_loop
async def test_a_small_request_is_the_same_bytes(heading, name, loop, is_async, stream, gateway):
    bodies = []
    for guard in (False, gateway.guard()):
        async with example(heading, guard) as names:
            await loop(names[name], agent_of(gateway, 1, 500), stream, is_async)
        bodies.append([got.body for got in gateway.received])
    assert bodies[0] == bodies[1]
    assert len(bodies[0]) == len(gateway.recorded()) == 2


@pytest.mark.parametrize("strategy", ["offload", "compact"])
@pytest.mark.parametrize("run", RUNS[:7], ids=lambda run: f"{run[2].__name__}-{run[1]}-{run[3]}")
@in_loop
async def test_the_model_recalls_a_screenshot(run, strategy, gateway):
    heading, name, loop, is_async = run
    screenshot, asked = agent_of(gateway, 0, 20_000), []

    def model(got):
        ids = re.findall(r"1280x800, id (\w{16})", text_in(got.request))
        if got.is_summary or asked:
            return None
        asked.extend(ids[:1])
        number = len(gateway.received)
        return {"tool": (number, "recall", {"id": ids[0]}) if ids else (number,)}

    gateway.rule, gateway.limit = model, 200_000
    async with example(heading, gateway.guard(limit=200_000, strategy=strategy)) as names:
        await loop(names[name], screenshot, False, is_async, [bytebudget.recall])
    before, after = (got.request for got in gateway.calls[-2:])
    assert not gateway.refused
    assert re.search("[Cc]all recall with", text_in(before))
    assert png(20_000, 0) not in map(decoded, images_in(before))
    assert decoded(images_in(after)[-1]) == png(20_000, 0)


@pytest.mark.parametrize(
    ("model", "options", "path"),
    [
        ("openai/gpt-4.1", {}, "/chat/completions"),
        ("openai/gpt-5.5", {"reasoning_effort": "low"}, "/responses"),
        ("openai/gpt-5-codex", {}, "/responses"),
        ("azure/gpt-4.1", {}, "/chat/completions"),
        ("azure/gpt-5-codex", {}, "/responses"),
    ],
)
@pytest.mark.parametrize("name", ["complete", "acomplete"])
@in_loop
async def test_litellm_is_guarded_on_either_route(model, options, path, name, gateway):
    gateway.limit = 100_000
    request = CHAT.request(CHAT.agent(12, 9_000), model=model, **options)
    async with example("LiteLLM", gateway.guard(limit=gateway.limit)) as names:
        reply = await settled(names[name](**request, api_base=f"{gateway.url}/v1"))
    assert reply.choices[0].message.content == "Done."
    assert [(path in got.path, got.status) for got in gateway.received] == [(True, 200)] * 2


@pytest.mark.parametrize("is_async", [False, True])
@in_loop
async def test_send_follows_litellms_stream(is_async, gateway):
    from litellm import CustomStreamWrapper, acompletion, completion

    guard, usage = gateway.guard(), {"stream": True, "stream_options": {"include_usage": True}}
    send, call = (guard.asend, acompletion) if is_async else (guard.send, completion)
    request = CHAT.request([CHAT.user("Hi.")], model="anthropic/claude-opus-5", **usage)
    stream = await settled(send(request, lambda fitted: call(**fitted)))
    assert isinstance(stream, CustomStreamWrapper)
    assert "Done." in str(await listed(stream) if is_async else list(stream))
    assert [row.output_tokens for row in gateway.recorded()] == [9]


def test_every_example_is_run():
    assert examples().keys() == {kind.heading for kind in KINDS} | {run[0] for run in RUNS}
