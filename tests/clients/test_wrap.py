"""What holds for every client that `wrap` takes."""

import asyncio
import gc
import subprocess
import sys
import threading
from itertools import pairwise

import bytebudget
import pytest

from tests.support.clients import (
    CLOUDS,
    OTHERS,
    PLAIN,
    SCREENSHOT,
    STEPS,
    MiB,
    each,
    in_loop,
    kinds,
    settled,
    streamed_or_not,
)
from tests.support.provider import SUMMARY, Rejection, rewrites
from tests.support.wires import images_in, notes_in, text_in, words

VARYING = ("authorization", "x-amz-date", "amz-sdk-invocation-id", "user-agent")


def is_streamed(got):
    return bool(got.request.get("stream")) or "stream" in got.path.lower()


@kinds()
@in_loop
async def test_a_small_request_is_the_same_bytes(kind, gateway):
    history = [kind.wire.user('Résumé 中文 😀 "</x>"'), *kind.step(0, 500)]
    replies = []
    for guard in (False, gateway.guard(limit="16MiB")):
        async with kind.client(guard) as client:
            for stream in (False, True):
                replies.append(await kind.say(client, history, stream))
    assert all("Done." in reply for reply in replies)
    seen = [
        (got.path, got.body, {k: v for k, v in got.headers.items() if k not in VARYING})
        for got in gateway.received
    ]
    assert seen[:2] == seen[2:]


@kinds()
@in_loop
async def test_a_413_is_recovered_from_and_history_is_compacted(kind, gateway, events):
    """No limit is given, and every other call is streamed."""
    gateway.limit = 200_000
    async with kind.client(gateway.guard(on_event=events.append)) as client:
        history = await kind.run(client, 34, 9_000, stream=lambda n: n % 2)
    assert len(images_in(history)) == 34
    assert [got.status for got in gateway.refused] == [413]
    assert len(gateway.calls) == 34
    assert len(events.of("compact")) == len(gateway.summaries) >= 2
    assert SUMMARY in text_in(gateway.calls[-1].request)
    for got, following in pairwise(gateway.received):
        assert not got.is_summary or is_streamed(got) == is_streamed(following)

    accepted = [got for got in gateway.received if got.status == 200]
    rows = gateway.recorded()
    assert [row.summary for row in rows] == [got.is_summary for got in accepted]
    for row, got in zip(rows, accepted, strict=True):
        assert (row.host, row.model) == (gateway.url.removeprefix("http://"), "test-model")
        assert row.format == kind.wire.name
        assert (row.input_tokens > 1000, row.output_tokens) == (True, 9)
        # Some clients move the model into the URL, and add a version, after the guard has run.
        moves = kind.label in ("converse", "claude_on_bedrock", "claude_on_vertex")
        assert abs(row.bytes - len(got.body)) <= (40 if moves else 0)


@kinds()
@streamed_or_not
@in_loop
async def test_a_first_call_that_is_refused_gets_its_own_reply(kind, stream, gateway):
    gateway.limit = 60_000
    history = [kind.wire.user("Go."), *(m for n in range(8) for m in kind.step(n, 9_000))]
    async with kind.client(gateway.guard()) as client:
        reply = await kind.say(client, history, stream)
    assert gateway.refused
    assert "Done." in reply
    assert SUMMARY not in reply
    assert notes_in(gateway.calls[0].request)


@kinds()
@in_loop
async def test_other_errors_are_the_sdks_own(kind, gateway):
    def refuse(got):
        raise Rejection(403, "This key may not use that model.")

    gateway.rule, raised = refuse, []
    for guard in (False, gateway.guard()):
        async with kind.client(guard) as client:
            for stream in (False, True):
                with pytest.raises(Exception, match="403") as caught:
                    await kind.say(client, [kind.wire.user("Hi.")], stream)
                raised.append((caught.type, str(caught.value)))
    assert raised[:2] == raised[2:]
    assert len(gateway.received) == 4
    assert not gateway.recorded()


@kinds()
@in_loop
async def test_a_stream_is_not_buffered_and_is_recorded_if_closed_early(kind, gateway):
    resume, waited = threading.Event(), []
    gateway.between_events = lambda: waited.append(resume.wait(20))
    async with kind.client(gateway.guard()) as client:
        request = kind.wire.request([kind.wire.user("Hi.")])
        stream = await settled(kind.call(client, request, True))
        reader = each(stream)
        assert await anext(reader)
        assert not waited  # the server has sent one event and is still holding back the rest
        assert not gateway.recorded()
        await reader.aclose()
        await settled((stream.aclose if hasattr(stream, "aclose") else stream.close)())
        del stream, reader
        for _ in range(5):  # some SDKs leave an inner generator to the garbage collector
            if gateway.recorded():
                break
            gc.collect()
            await asyncio.sleep(0.01)
        resume.set()
        assert len(gateway.recorded()) == 1


@kinds()
@in_loop
async def test_a_rolling_summary_follows_a_stream(kind, gateway, events):
    wire = kind.wire
    gateway.rule = lambda got: None if got.is_summary else {"text": words(600)}
    guard = gateway.guard(
        strategy="rolling", tail_chars=1000, summary_model="small", on_event=events.append
    )
    history = [wire.user(words(300, 1)), wire.answer(words(300, 2)), wire.user("And then?")]
    async with kind.client(guard) as client:
        await kind.say(client, history, stream=True)  # only with its text is a summary due
        await guard.aflush()
        await kind.say(client, [*history, wire.answer("Sure."), wire.user("Why?")])
        await guard.aclose()
    assert events.of("roll")
    first, summary, last = gateway.received[:3]
    assert is_streamed(summary)
    if "test-model" in first.path:
        assert "/small" in summary.path
        assert summary.request.keys() & {"model", "modelId"} <= first.request.keys()
    else:
        assert summary.request["model"] == "small"
    assert SUMMARY in text_in(last.request)
    assert [row.model for row in gateway.recorded()[:3]] == ["test-model", "small", "test-model"]


@kinds("chat", "anthropic", "gemini", "converse", "httpx2", "httpx")
@in_loop
async def test_the_original_is_left_alone_and_a_second_guard_replaces_the_first(kind, gateway):
    history = [kind.wire.user("Go."), *(m for n in range(8) for m in kind.step(n, 9_000))]
    async with kind.client(False) as client:
        classes = {cls: dict(vars(cls)) for cls in type(client).__mro__}
        before = dict(vars(client))
        once = bytebudget.wrap(client, guard=gateway.guard(limit=60_000, strategy="offload"))
        twice = bytebudget.wrap(once, guard=gateway.guard(limit="1MB"))
        assert type(once) is type(twice) is type(client)
        assert vars(client) == before
        for sender in (client, once, twice):
            await kind.say(sender, history)
        assert {cls: dict(vars(cls)) for cls in classes} == classes
        del once, twice, sender
        gc.collect()
        await kind.say(client, history)  # the copies did not take its connections with them
    assert [len(images_in(got.request)) < 8 for got in gateway.calls] == [False, True, False, False]
    assert [row.limit for row in gateway.recorded()] == [60_000, 1_000_000]


@pytest.mark.parametrize(
    ("kind", "strategy"), [(PLAIN[0], "offload"), (PLAIN[-1], "compact")], ids=str
)
@in_loop
async def test_hundreds_of_steps(kind, strategy, gateway):
    gateway.limit = 400_000
    async with kind.client(gateway.guard(limit=gateway.limit, strategy=strategy)) as client:
        await kind.run(client, 200, 15_000, stream=lambda n: n % 2)
    assert not gateway.refused
    assert bool(gateway.summaries) == (strategy == "compact")
    assert rewrites([got.history for got in gateway.calls]) <= 20


@kinds()
@in_loop
async def test_re_encoding_keeps_every_image_in_view(kind, gateway):
    gateway.limit = 200_000
    async with kind.client(gateway.guard(limit=gateway.limit)) as client:
        await kind.run(client, 6, 60_000, stream=lambda n: n % 2, still=True)
    assert [len(images_in(got.request)) for got in gateway.received] == [1, 2, 3, 4, 5, 6]
    assert rewrites([got.history for got in gateway.calls]) == 1


async def forty_screenshots(kind, gateway, size, stream):
    gateway.limit, gateway.forgetful = 16 * MiB, True
    async with kind.client() as client:
        await kind.run(client, STEPS, size, stream)
    assert not gateway.refused
    assert len(gateway.calls) == STEPS
    assert gateway.summaries


@pytest.mark.heavy
@pytest.mark.parametrize("kind", PLAIN + OTHERS, ids=repr)
@streamed_or_not
@in_loop
async def test_forty_screenshots_behind_16_mib(kind, stream, gateway):
    await forty_screenshots(kind, gateway, MiB if kind in PLAIN else SCREENSHOT, lambda n: stream)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", CLOUDS, ids=repr)
@in_loop
async def test_forty_screenshots_on_a_cloud_with_every_other_call_streamed(kind, gateway):
    await forty_screenshots(kind, gateway, SCREENSHOT, lambda n: n % 2)


@pytest.mark.parametrize(("size", "calls"), [(MiB, 11), (SCREENSHOT, 31)])
@in_loop
async def test_bare_the_same_agent_dies(size, calls, gateway):
    gateway.limit, gateway.forgetful = 16 * MiB, True
    async with PLAIN[0].client(False) as client:
        with pytest.raises(Exception, match="413"):
            await PLAIN[0].run(client, STEPS, size, lambda n: False)
    assert len(gateway.calls) == calls


def test_what_cannot_be_wrapped_is_named(gateway):
    import boto3
    import openai

    with pytest.raises(TypeError, match=r"cannot wrap dict.*Guard\.send"):
        bytebudget.wrap({})
    with pytest.raises(TypeError, match="cannot wrap Completions"):
        bytebudget.wrap(openai.OpenAI().chat.completions)
    with pytest.raises(TypeError, match=r"for s3.*bedrock-runtime"):
        bytebudget.wrap(boto3.client("s3"))
    with pytest.raises(bytebudget.SettingsError, match="limit"):
        bytebudget.wrap(openai.OpenAI(), guard=bytebudget.Guard(), limit="1MB")


def test_no_integration_needs_an_sdk_and_a_missing_extra_is_named():
    code = """
import sys
sys.modules.update(dict.fromkeys("openai anthropic google botocore httpx redis".split()))
import bytebudget, httpx2
from bytebudget._adapters import boto, genai, stainless
bytebudget.wrap(httpx2.Client())
bytebudget.wrap(httpx2.Client(), store="redis://127.0.0.1:1")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[redis]'" in result.stderr.splitlines()[-1]
