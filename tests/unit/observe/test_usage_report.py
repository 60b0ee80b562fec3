"""From a provider's usage object to the report and the command."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import msgspec
import pytest
from bytebudget import SettingsError, StoreError, usage_report
from bytebudget._observe import usage as ledger
from bytebudget._observe.usage import Call, record
from bytebudget._store import Store, open_store
from bytebudget.cli.usage import usage as command
from bytebudget.events import Event

HOUR, DAY = 3600, 86400


def call(usage=None, *, ago=0, **fields):
    defaults = {
        "host": "gateway.test",
        "provider": None,
        "model": "house-model",
        "format": "openai-chat",
        "summary": False,
        "bytes": 1234,
        "limit": None,
        "prefix": None,
        "events": (),
    }
    return Call(time=time.time() - ago, usage=usage, **defaults | fields)


def chat(read=None, total=1000, **more):
    details = None if read is None else {"cached_tokens": read, "audio_tokens": None, **more}
    return {"prompt_tokens": total, "completion_tokens": 10, "prompt_tokens_details": details}


def report(*calls, store=None):
    store = store or Store()
    for each in calls:
        record(store, each)
    return usage_report(store)


CLAUDE = {
    "input_tokens": 100,
    "cache_read_input_tokens": 700,
    "cache_creation_input_tokens": 200,
    "output_tokens": 10,
    "cache_creation": None,
}


@pytest.mark.parametrize(
    ("format", "usage"),
    [
        ("anthropic", CLAUDE),
        ("openai-chat", chat(700, cache_write_tokens=200)),
        ("openai-chat", chat(700) | {"cache_creation_input_tokens": 200}),
        (
            "openai-responses",
            {
                "input_tokens": 1000,
                "input_tokens_details": {"cached_tokens": 700, "cache_write_tokens": 200},
                "output_tokens": 10,
            },
        ),
        (
            "bedrock",
            {
                "inputTokens": 100,
                "cacheReadInputTokens": 700,
                "cacheWriteInputTokens": 200,
                "outputTokens": 10,
            },
        ),
    ],
)
def test_every_way_of_counting_gives_the_same_figures(format, usage):
    result = report(call(usage, format=format, model="claude-sonnet-4-5"))
    (line,), (single,) = result.last_7_days, result.calls
    assert (line.read_tokens, line.written_tokens, line.uncached_tokens) == (700, 200, 100)
    assert (line.hit_rate, line.cached_share) == (1, 0.7)
    assert (single.input_tokens, single.output_tokens, single.read_tokens) == (1000, 10, 700)
    # $3 a million in and $15 out; a read costs a tenth, a write a quarter more
    assert line.cost == single.cost == pytest.approx((3 * (100 + 70 + 250) + 150) / 1e6)
    assert line.cost + line.saved == pytest.approx((3000 + 150) / 1e6)


@pytest.mark.parametrize(
    ("format", "usage", "read"),
    [
        ("openai-chat", chat(), None),
        ("openai-chat", chat(0), 0),
        ("openai-chat", chat() | {"prompt_cache_hit_tokens": 640}, 640),
        ("openai-chat", chat() | {"prompt_cache_hit_tokens": 0}, 0),
        ("openai-chat", chat() | {"cached_tokens": 64}, 64),
        ("openai-chat", chat() | {"num_cached_tokens": 128}, 128),
        ("openai-chat", chat() | {"num_cached_tokens": 0}, 0),
        ("openai-chat", chat(192) | {"num_cached_tokens": 0}, 192),
        ("openai-chat", chat() | {"prompt_token_details": {"cached_tokens": 256}}, 256),
        ("another", chat(5), None),
        ("anthropic", {"input_tokens": 5, "cache_read_input_tokens": None}, None),
        ("anthropic", CLAUDE | {"output_tokens": None}, 700),
        ("gemini", {"promptTokenCount": 1000, "cachedContentTokenCount": 600}, 600),
        ("gemini", {"promptTokenCount": 1000}, 0),
        ("gemini", {"trafficType": "ON_DEMAND"}, None),
        ("bedrock", {"inputTokens": 5, "outputTokens": 1}, None),
        *(
            ("openai-chat", nonsense, None)
            for nonsense in (None, {}, [], chat(-1), chat(10**30), chat(5, "many"), chat("5"))
        ),
    ],
)
def test_no_cache_data_is_not_a_miss(format, usage, read):
    result = report(call(usage, format=format))
    assert result.calls[0].read_tokens == read
    assert result.last_7_days[0].calls_with_cache_data == (read is not None)


def test_denominators(any_store):
    calls = (call(chat(900)), call(chat(0)), call(chat(None, 50_000)), call(None, summary=True))
    result = report(*calls, store=any_store())
    (line,) = result.last_7_days
    assert (line.calls, line.summary_calls, line.calls_with_cache_data) == (4, 1, 2)
    assert (line.hit_rate, line.cached_share, line.uncached_tokens) == (0.5, 0.45, 1100)
    assert [(c.summary, c.read_tokens) for c in result.calls] == [
        (True, None),
        (False, None),
        (False, 0),
        (False, 900),
    ]


def test_windows_do_not_mix(any_store):
    ages = (0, 7 * DAY - HOUR - 60, 7 * DAY + 1, 30 * DAY - HOUR - 60, 30 * DAY + 1, 90 * DAY)
    calls = [call(chat(2**n), ago=age) for n, age in enumerate(ages)]
    result = report(*calls, call(model="old: one", ago=8 * DAY), store=any_store())
    assert [(line.model, line.read_tokens) for line in result.last_7_days] == [("house-model", 3)]
    assert [(line.model, line.read_tokens) for line in result.last_30_days] == [
        ("house-model", 15),
        ("old: one", 0),
    ]
    assert len(result.calls) == 5


@pytest.mark.parametrize(
    ("model", "host", "provider", "priced"),
    [
        ("gpt-4o", "api.openai.com", "openai", True),
        ("gpt-4o", "gateway.test", "my-row", True),
        ("models/gemini-2.5-flash", "generativelanguage.googleapis.com", None, True),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "gateway.test", "bedrock", True),
        ("house-model", "api.openai.com", "openai", False),
        ("house-model", "gateway.test", None, False),
        ("", "", None, False),
        ("gpt-4o", "api.deepseek.com", None, False),
        ("deepseek-chat", "gateway.test", "llama-cpp", False),
        ("gpt-4o", "gateway.test", "cloudflare", True),
        ("anthropic/house-model", "", None, False),
        ("ollama/deepseek-chat", "", None, False),
        ("hosted_vllm/openai/gpt-5", "", None, False),
        ("groq/gpt-5", "", None, False),
        ("openai/" * 100, "", None, False),
    ],
)
def test_a_cost_only_where_the_price_is_known(model, host, provider, priced):
    (line,) = report(call(chat(0), model=model, host=host, provider=provider)).last_7_days
    assert line.cost > 0 if priced else line.cost is None
    assert line.calls_with_cache_data == 1


def cost(usage, model, **fields):
    return report(call(usage, model=model, **fields)).calls[0].cost


BEDROCK = "bedrock-runtime.us-east-1.amazonaws.com"


@pytest.mark.parametrize(
    ("prefix", "model", "host"),
    [
        ("anthropic/", "claude-opus-5", "api.anthropic.com"),
        ("litellm_proxy/Anthropic/", "claude-opus-5", "api.anthropic.com"),
        ("openai/", "claude-opus-5", "api.anthropic.com"),
        ("openai/responses/", "gpt-5", "api.openai.com"),
        ("openrouter/", "openai/gpt-5", "openrouter.ai"),
        ("groq/", "openai/gpt-oss-120b", "api.groq.com"),
        ("bedrock/", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", BEDROCK),
        ("bedrock/converse/", "global.anthropic.claude-opus-5", BEDROCK),
        ("vertex_ai/", "gemini-2.5-flash", "aiplatform.googleapis.com"),
        ("azure_ai/", "gpt-5", "a.openai.azure.com"),
        ("mistral/", "mistral-medium-latest", "api.mistral.ai"),
    ],
)
def test_a_prefix_names_the_seller(prefix, model, host):
    direct = cost(chat(500), model, host=host)
    assert direct > 0
    assert cost(chat(500), prefix + model) == cost(chat(500), prefix + model, host=host) == direct


def test_mistral_s_cached_tokens_cost_less():
    fields = {"model": "mistral-medium-latest", "host": "api.mistral.ai"}
    assert cost(chat() | {"num_cached_tokens": 640}, **fields) < cost(chat(), **fields)


def run(kind, size=1000, **more):
    return CLAUDE | {"type": kind, "input_tokens": size - 900, **more}


@pytest.mark.parametrize(
    "iterations",
    [
        [run("compaction", 50_000), run("message")],
        [run("message"), run("advisor_message", model="claude-opus-5"), run("message")],
        [run("message", output_tokens=3), run("fallback_message", model="claude-haiku-4-5")],
        [run("message", 150_000)] * 3,  # together they would be priced as a long prompt
        [run("message"), run("of a kind to come")],
    ],
    ids=["compaction", "advisor", "fallback", "tool loop", "unknown"],
)
def test_each_iteration_is_counted_and_priced_as_a_call_of_its_own(iterations):
    model = "claude-sonnet-4-5"
    usage = CLAUDE | {"iterations": iterations, "server_tool_use": {"web_search_requests": 2}}
    (whole,) = report(call(usage, format="anthropic", model=model)).calls
    calls = (call(each, format="anthropic", model=each.get("model", model)) for each in iterations)
    parts = report(*calls).calls
    assert whole.cost == pytest.approx(sum(part.cost for part in parts) + 0.02)
    for name in ("input_tokens", "output_tokens", "read_tokens", "written_tokens"):
        assert getattr(whole, name) == sum(getattr(part, name) for part in parts)


@pytest.mark.parametrize(
    ("iterations", "tokens", "priced"),
    [
        ([run("compaction", 5000)], 6000, True),
        ([run("message"), run("advisor_message", model="house-model")], 2000, False),
        *((odd, 1000, True) for odd in (None, [], 3, [3], [{"type": "message"}])),
    ],
)
def test_iterations_that_do_not_tell_all(iterations, tokens, priced):
    usage = CLAUDE | {"iterations": iterations}
    (single,) = report(call(usage, format="anthropic", model="claude-opus-5")).calls
    assert (single.input_tokens, single.cost is not None) == (tokens, priced)


def test_summary_calls_have_their_own_cost():
    (line,) = report(*(call(chat(0), model="gpt-4o", summary=n == 0) for n in range(4))).last_7_days
    assert line.summary_cost == pytest.approx(line.cost / 4)


def test_only_counts_are_stored(tmp_path):
    event = Event("compact", "payload", "a secret", bytes_before=9, bytes_after=2)
    usage = chat(5) | {"note": "a secret"}
    store = open_store(tmp_path / "store.db")
    (single,) = report(call(usage, events=(event,), prefix="appended"), store=store).calls
    assert single.events == (Event("compact", "payload", "", bytes_before=9, bytes_after=2),)
    assert single.prefix == "appended"
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_what_a_newer_release_wrote_is_skipped(shared_spec, capsys):
    store, known = open_store(shared_spec), Event("compact", "payload", "")
    row = call(chat(5), events=(known,)).row()
    fields = msgspec.msgpack.decode(row.data)
    (event,) = fields["events"]
    events = [event | {"kind": "teleport"}, event | {"colour": "red"}, event | {"count": [1]}]
    newer = [
        fields | {"carbon": 3},
        fields | {"carbon": 3, "events": events},
        fields | {"bytes": {"sent": 1}},
        {"kind": "no call at all"},
    ]
    counts = {**row.counts, "carbon:house-model": 3, "carbon": 3, "by_tool:click": 1}
    for data in (*map(msgspec.msgpack.encode, newer), b"\xc1"):
        store.note(SimpleNamespace(row=lambda data=data: row._replace(data=data, counts=counts)))
    result = usage_report(shared_spec)
    assert [(single.read_tokens, single.events) for single in result.calls] == [(5, (known,))] * 2
    assert [(line.model, line.calls) for line in result.last_7_days] == [("house-model", 5)]
    command(store=shared_spec)
    assert "5 calls" in capsys.readouterr().out


def test_a_full_queue_is_reported():
    result = report(*[call()] * 10_003)
    assert (result.last_7_days[0].calls, result.dropped_calls) == (10_000, 3)


def test_names_from_traffic_are_bounded(monkeypatch):
    monkeypatch.setattr(ledger, "_models", set())
    monkeypatch.setattr(ledger, "_MODELS", 2)
    names = ("x" * 10_000, "\ud800", "third", "fourth")
    result = report(*(call(model=name) for name in names))
    assert [line.model for line in result.last_7_days] == ["(other)", "?", "x" * 256]


@pytest.mark.servers
def test_a_report_from_a_dead_store_is_an_error(redis_server):
    redis_server.kill()
    with pytest.raises(StoreError, match="ConnectionError"):
        usage_report(redis_server.url)


def test_the_command(shared_spec, capsys):
    store = open_store(shared_spec)
    command(store=shared_spec)
    assert "No calls" in capsys.readouterr().out

    name = "[bold]:smile:\x1b[2J\x9b\u202e"
    report(call(chat(750), model="gpt-4o", summary=True), call(model=name), store=store)
    command(store=shared_spec)
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines()]
    assert rows.count(["gpt-4o", "1", "1", "100%", "750", "0", "250", "75%", "$0.0017"]) == 2
    assert any(row[2:4] == ["gpt-4o", "summary"] for row in rows)
    assert r"[bold]:smile:\x1b[2J\x9b\u202e" in printed

    command(store=shared_spec, json=True, calls=1)
    printed = capsys.readouterr().out
    assert printed.isascii()
    assert [line["hit_rate"] for line in json.loads(printed)["last_30_days"]] == [None, 1]
    assert [single["model"] for single in json.loads(printed)["calls"]] == [name]


def test_the_command_creates_no_store(tmp_path):
    with pytest.raises(SettingsError, match="no store at"):
        command(store=str(tmp_path / "typo.db"))
    assert not list(tmp_path.iterdir())


def test_prices_load_only_to_price_and_calls_are_written_at_exit(tmp_path):
    path = str(tmp_path / "store.db")
    start = f"""
import sys, time
from bytebudget._observe.usage import Call, record
from bytebudget.cli.usage import usage
from bytebudget._store import open_store
call = {call(chat(5), model="gpt-4o")!r}
"""
    write = f"record(open_store({path!r}), call)"
    read = f"record(open_store(None), call); usage(store={path!r}); print(list(sys.modules))"
    subprocess.run([sys.executable, "-c", start + write], check=True)
    printed = subprocess.check_output([sys.executable, "-c", start + read], text=True)
    assert "gpt-4o" in printed
    assert "genai_prices" not in printed
