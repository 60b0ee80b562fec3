"""Breakpoints, the prefix monitor, usage, spans, and what none of them may hold."""

import json
import logging
import subprocess
import sys

import pytest
from bytebudget import Guard, usage_report

from tests.behaviour.test_rolling import chat
from tests.support.provider import SUMMARY, Provider, grow, screenshots
from tests.support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, unmarked

MARK = {"cache_control": {"type": "ephemeral"}}
POINT = {"cachePoint": {"type": "default"}}


def marks(wire, request):
    body = wire.dumps(request)
    return body.count(b'"cache_control"') + body.count(b'"cachePoint"')


def test_rolling_marks_the_system_block_and_the_last_history_message():
    request = ANTHROPIC.request(chat(ANTHROPIC, 2))
    guard = Guard(strategy="rolling")
    sent = guard.fit(request).request
    assert sent["system"][-1].items() >= MARK.items()
    assert sent["messages"][-2]["content"][-1].items() >= MARK.items()
    assert (marks(ANTHROPIC, sent), unmarked(sent)) == (2, unmarked(request))
    assert guard.fit(sent).request is sent


def test_an_agent_is_marked_only_on_request_and_then_at_its_end():
    request = ANTHROPIC.request(ANTHROPIC.agent(2))
    assert Guard().fit(request).request is request
    sent = Guard(breakpoints=True).fit(request).request
    assert sent["messages"][-1]["content"][-1].items() >= MARK.items()


def test_bedrock_gets_cache_points_where_the_model_takes_them():
    guard, messages = Guard(strategy="rolling"), chat(BEDROCK, 2)
    sent = guard.fit(BEDROCK.request(messages, modelId="us.anthropic.claude-sonnet-5")).request
    BEDROCK.check(sent)
    assert sent["system"][-1] == sent["messages"][-2]["content"][-1] == POINT
    assert not marks(BEDROCK, guard.fit(BEDROCK.request(messages, modelId="meta.llama4")).request)


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, GEMINI], ids=repr)
def test_other_providers_get_no_marker(wire):
    request = wire.request(chat(wire, 2))
    assert Guard(strategy="rolling").fit(request).request is request


def test_a_request_that_marks_for_itself_is_left_alone():
    marked = [{"role": "user", "content": [ANTHROPIC.text("Hi") | MARK]}, *chat(ANTHROPIC, 1)[1:]]
    for request in (ANTHROPIC.request(marked), ANTHROPIC.request(chat(ANTHROPIC, 2), **MARK)):
        assert Guard(strategy="rolling").fit(request).request is request


@pytest.mark.parametrize("tools", [2, 3, 4])
def test_the_total_never_passes_four(tools):
    marked = [{"name": f"t{n}", "input_schema": {}} | MARK for n in range(tools)]
    request = ANTHROPIC.request(chat(ANTHROPIC, 2), tools=marked)
    assert marks(ANTHROPIC, Guard(strategy="rolling").fit(request).request) == 4


def test_a_marker_is_not_put_on_thinking():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    messages = chat(ANTHROPIC, 1)
    messages[1] = {"role": "assistant", "content": [ANTHROPIC.text("So."), thought]}
    sent = Guard(strategy="rolling").fit(ANTHROPIC.request(messages)).request
    assert sent["messages"][1]["content"] == [ANTHROPIC.text("So.") | MARK, thought]


def test_a_marker_that_would_pass_the_limit_is_left_off():
    request = ANTHROPIC.request(chat(ANTHROPIC, 2))
    limit = len(ANTHROPIC.dumps(request)) + 10
    assert Guard(strategy="rolling", limit=limit).fit(request).bytes <= limit


def verdicts(wire, requests, events, **settings):
    guard = Guard(on_event=events.append, **settings)
    for request in requests:
        guard.send(request, Provider(wire))
    return [(event.reason, event.count, event.source) for event in events.of("prefix")]


def test_appending_is_no_event(wire, events):
    assert verdicts(wire, [wire.request(chat(wire, turns)) for turns in range(6)], events) == []


def test_the_application_is_warned_of_what_it_changed(wire, events, caplog):
    lead = wire is CHAT
    tools = "toolConfig" if wire is BEDROCK else "tools"
    edited = chat(wire, 7)
    edited[2] = wire.user("Something else.")
    other_tools = wire.request(edited, "Later.")
    other_tools[tools] = [*other_tools[tools]] * 2 if wire is not BEDROCK else {"tools": []}
    requests = [
        wire.request(chat(wire, 5)),
        wire.request(chat(wire, 6), "Later."),
        wire.request(edited, "Later."),
        other_tools,
    ]
    assert verdicts(wire, requests, events) == [
        ("system", None, "application"),
        ("message", 2 + lead, "application"),
        ("tools", None, "application"),
    ]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 3


def test_a_sliding_window_is_noticed(events):
    requests = [CHAT.request(chat(CHAT, 6, first=n)) for n in range(4)]
    assert verdicts(CHAT, requests, events) == [("message", 1, "application")] * 3


def test_a_rewritten_tail_is_fine(events, caplog):
    with_context = [*chat(CHAT, 3)[:-1], CHAT.user("Context: ... Q003")]
    requests = [CHAT.request(with_context), CHAT.request(chat(CHAT, 4))]
    assert verdicts(CHAT, requests, events) == [("tail_rewritten", 7, "application")]
    assert not caplog.records


@pytest.mark.parametrize("strategy", ["offload", "compact"])
def test_the_guards_own_rewrite_is_no_warning(strategy, events, caplog):
    guard = Guard(limit=400_000, strategy=strategy, on_event=events.append)
    grow(guard, Provider(), 18, screenshots(CHAT))
    assert [(event.reason, event.source) for event in events.of("prefix")] == [("message", "guard")]
    assert not caplog.records


def test_conversations_that_open_alike_are_not_mistaken_for_each_other(events):
    def conversation(name, turns):
        opening = [CHAT.user("Hi"), CHAT.answer("Hello!")]
        return CHAT.request([*opening, *chat(CHAT, turns, first=ord(name))][: 2 * turns + 1], name)

    requests = [conversation(name, turns) for turns in range(5) for name in "ab"]
    assert verdicts(CHAT, requests, events) == []


def test_every_format_gives_the_same_figures(wire, tmp_path):
    store = tmp_path / "store.db"
    provider = Provider(
        wire, rule=lambda got: {"tokens": 1000, "cached": 800 * (len(provider.received) > 1)}
    )
    with Guard(limit=400_000, store=store) as guard:
        grow(guard, provider, 14, screenshots(wire))
    report = usage_report(store)
    (row,) = report.last_7_days
    assert (row.calls, row.summary_calls, row.calls_with_cache_data, row.hits) == (15, 1, 15, 14)
    assert (row.read_tokens, row.uncached_tokens) == (14 * 800, 1000 + 14 * 200)
    assert [call.bytes for call in report.calls] == [
        len(got.body) for got in provider.received[::-1]
    ]
    assert report.calls[0].prefix == "appended"


PRIVATE = """
import logging, pathlib, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from tests.behaviour.test_cache import *
from tests.support.provider import Rejection
from tests.support.wires import png

tracing = TracerProvider()
tracing.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
trace.set_tracer_provider(tracing)
logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)

def rule(got):
    if "LAST" in str(got.history[-1]):
        raise Rejection(500, "I was sent SECRET")
    return {"cached": 7}

for strategy in ("compact", "rolling"):
    provider = Provider(limit=400_000, rule=rule)
    with Guard(strategy=strategy, store=sys.argv[1], on_event=print, namespace=strategy) as guard:
        def step(n):
            guard.flush()
            image = CHAT.image(png(20_000, n))
            return [CHAT.answer(f"SECRET {n} " * 300), CHAT.user("SECRET", image)]
        grow(guard, provider, 20, step, lambda n: f"SECRET {n // 15}")
        try:
            guard.send(CHAT.request([CHAT.user("LAST SECRET")]), provider)
        except Rejection:
            pass
    assert provider.summaries
print(usage_report(sys.argv[1]))
"""


def test_spans_have_the_figures_and_no_log_event_span_or_row_has_any_text(tmp_path):
    command = [sys.executable, "-c", PRIVATE, str(tmp_path / "store.db")]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in (
        '"gen_ai.request.model": "test-model"',
        '"gen_ai.usage.cache_read.input_tokens": 7',
        '"gen_ai.usage.input_tokens"',
        '"bytebudget.bytes.sent"',
        '"name": "bytebudget.compact"',
        '"error.type": "Rejection"',
        "kind='roll'",
        "CallUsage(",
    ):
        assert expected in output
    assert output.count('"name": "bytebudget test-model"') == 42
    assert not [secret for secret in ("SECRET", SUMMARY[:20], "iVBOR") if secret in output]


TRACED = """
import importlib, json, sys
import bytebudget, openai
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(spans := InMemorySpanExporter()))
bare = openai.OpenAI(base_url=sys.argv[1], api_key="none")
wrapped = bytebudget.wrap(bare)
importlib.import_module(sys.argv[2]).OpenAIInstrumentor().instrument()
for client in (bare, wrapped):
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello."}])
    print(json.dumps({span.name: dict(span.attributes) for span in spans.get_finished_spans()}))
    spans.clear()
"""


@pytest.mark.parametrize(
    "module", ["openinference.instrumentation.openai", "opentelemetry.instrumentation.openai_v2"]
)
def test_another_instrumentation_keeps_its_spans_and_tokens_are_counted_once(module):
    with Provider().serve() as url:
        output = subprocess.check_output([sys.executable, "-c", TRACED, f"{url}/v1", module])
    bare, wrapped = map(json.loads, output.splitlines())
    ours = wrapped.pop("bytebudget m")
    assert bare == wrapped != {}
    assert ours["bytebudget.usage.output_tokens"] == 9
    assert not [name for name in ours if name.startswith("gen_ai.usage")]


def test_groqs_streamed_usage_is_counted(tmp_path):
    *events, last, _ = CHAT.events(CHAT.reply("Done.", 500, 0))
    events.append(last | {"usage": None, "x_groq": {"usage": last["usage"]}})
    with Guard(store=tmp_path / "store.db") as guard:
        list(guard.send(CHAT.request([CHAT.user("Hi.")]), lambda _: iter(events)))
    assert usage_report(tmp_path / "store.db").calls[0].input_tokens == 500
