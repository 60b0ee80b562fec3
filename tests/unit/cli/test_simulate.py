"""The simulator, against what a real guard does before a provider that checks its requests."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bytebudget import Guard

from tests.behaviour.test_clearing import history
from tests.behaviour.test_recall import asking, ids_in
from tests.behaviour.test_reencoding import request_of, shot
from tests.support.provider import Provider, rewrites
from tests.support.wires import CHAT, images_in, png, words
from tests.unit.cli.test_cli import run  # noqa: F401

ROOT = Path(__file__).parents[3]


@pytest.fixture
def simulate(run):  # noqa: F811
    def simulate(request, *options):
        done = run("simulate", request, "--json", *options)
        assert done.json, done.status
        return {policy["policy"]: policy for policy in done.json["policies"]}

    return simulate


def test_offload_is_simulated_as_it_really_goes(simulate, wire):
    requests = [wire.request(wire.agent(steps, 20_000)) for steps in range(31)]
    guard, provider = Guard(limit="300KB", strategy="offload"), Provider(wire, limit=300_000)
    for request in requests:
        guard.send(request, provider)
    policies = simulate(requests[-1], "--limit", "300KB")

    offload, got = policies["offload"], provider.received
    assert [sent["bytes"] for sent in offload["sends"]] == [len(call.body) for call in got]
    assert [sent["images"] for sent in offload["sends"]] == [len(images_in(c.request)) for c in got]
    assert offload["rewrites"] == rewrites([call.history for call in got]) > 0
    assert offload["bytes_sent"] == sum(len(call.body) for call in got)

    too_large = sum(len(wire.dumps(request)) > 300_000 for request in requests)
    refusals = {name: policy["refusals"] for name, policy in policies.items() if policy["refusals"]}
    assert refusals == {"nothing": too_large, "compress at source": too_large}
    assert policies["last three images"]["rewrites"] == 27
    assert max(sent["images"] for sent in policies["last three images"]["sends"]) == 3
    assert policies["one at a time"]["rewrites"] >= too_large - 1
    assert policies["compact"]["summaries"] == policies["compact"]["rewrites"] > 0
    assert policies["rolling"]["rewrites"] == offload["rewrites"]


def test_re_encoding_is_compared_with_removing_and_with_compressing_at_the_source(simulate):
    request = request_of(CHAT, [png(300_000, n, 2880, 1800, still=True) for n in range(8)])
    policies = simulate(request, "--limit", "1MiB")
    names = ("compact", "compress at source", "no re-encoding")
    assert [policies[name]["sends"][-1]["images"] for name in names] == [8, 8, 2]
    assert [policies[name]["rewrites"] for name in names] == [1, 0, 6]
    assert policies["compact"]["cached_tokens"] > policies["no re-encoding"]["cached_tokens"]


def test_clearing_and_recall_are_simulated(simulate, wire):
    messages = history(wire, 40)
    id = ids_in(Guard(limit="100KB").fit(wire.request(messages)).request)[0]
    policies = simulate(wire.request([*messages, *asking(wire, id)]), "--limit", "100KB")
    nothing, offload = policies["nothing"], policies["offload"]
    assert (nothing["refusals"] > 10, offload["refusals"], offload["rewrites"]) == (True, 0, 2)
    assert 8 < offload["results_visible"] < 20
    assert [policies[name]["sends"][-1]["recalls"] for name in ("offload", "compact")] == [1, 1]


def test_explain_says_what_re_encoding_would_save(run):  # noqa: F811
    request = request_of(CHAT, [shot(0), shot(1), png(9000)])
    limit = len(CHAT.dumps(request))
    saved = limit - Guard(limit="40MiB", trigger_bytes=limit).fit(request).bytes
    assert run("explain", request, "--json").json["reencoding"] == {
        "images": 2,
        "bytes": pytest.approx(saved, abs=10),
    }
    assert "Re-encoding 2 images would save" in run("explain", request).out


def test_a_call_reads_what_the_one_before_sent_and_so_does_a_summary(simulate):
    sends = simulate(CHAT.request(CHAT.agent(14, 20_000)), "--limit", "300KB")["compact"]["sends"]
    at = next(index for index, sent in enumerate(sends) if sent["summary"])
    assert sends[0]["cached_tokens"] == 0
    for before, sent in pairwise(sends[: at + 1]):
        assert sent["cached_tokens"] == before["cached_tokens"] + before["uncached_tokens"]
    assert sends[at + 1]["cached_tokens"] < sends[1]["cached_tokens"]


def test_a_chat_rolls_and_its_last_reply_is_no_call(simulate, wire):
    turns = [(wire.user(f"Question {n}?"), wire.answer(words(2000, n))) for n in range(30)]
    request = wire.request([message for turn in turns for message in turn])
    policies = simulate(request, "--limit", "1MB")
    rolling, nothing = policies["rolling"], policies["nothing"]
    assert len(nothing["sends"]) == 30
    assert 3 <= rolling["rewrites"] <= rolling["summaries"] <= 4
    assert max(sent["bytes"] for sent in rolling["sends"]) < 21_000 < nothing["sends"][-1]["bytes"]
    assert simulate(request, "--limit", "1MB") == policies


def test_cost_is_at_the_model_s_cache_prices(simulate):
    request = CHAT.request(CHAT.agent(5, text=4000))
    assert simulate(request, "--limit", "1MB")["nothing"]["cost"] is None
    run = simulate(request, "--limit", "1MB", "--model", "gpt-4o")["nothing"]  # noqa: F811
    output = sum(sent["output_tokens"] for sent in run["sends"])
    dollars = (2.5 * run["uncached_tokens"] + 1.25 * run["cached_tokens"] + 10 * output) / 10**6
    assert run["cost"] == pytest.approx(dollars)


@pytest.mark.parametrize("cap", [("--max-images", "5"), ("--window", "12000")])
def test_other_caps_refuse_too(simulate, cap):
    policies = simulate(CHAT.request(CHAT.agent(20, 2000)), "--limit", "1MB", *cap)
    assert policies["nothing"]["refusals"] > 0
    assert policies["offload"]["refusals"] == policies["compact"]["refusals"] == 0


def test_a_row_gives_the_limit_and_nothing_is_downloaded(simulate, monkeypatch):
    asked = []
    monkeypatch.setattr("bytebudget._media.remote.download", lambda url, *_: asked.append(url))
    settings = b'[providers.x]\nlimit = "200KB"\nenabled = false\ninline_urls = true'
    messages = [*CHAT.agent(9, 20_000), *CHAT.step(9, "ok", CHAT.remote("http://a.invalid/a.png"))]
    policies = simulate(CHAT.request(messages), "--config", settings, "--provider", "x")
    assert (policies["offload"]["refusals"], policies["offload"]["rewrites"], asked) == (0, 1, [])


def test_what_cannot_be_replayed_is_refused(run, simulate):  # noqa: F811
    request = CHAT.request(CHAT.agent(1000))
    assert "--limit" in run("simulate", request).status
    assert "1,001 calls are too many" in run("simulate", request, "--limit", "1MB").status
    assert len(simulate(request, "--limit", "1MB", "--calls", "7")["nothing"]["sends"]) == 7
    assert "no call" in run("simulate", CHAT.request([]), "--limit", "1MB").status
    assert "end in .svg" in run("simulate", request, "--chart", "file1.json").status


def test_the_report_and_its_chart(run):  # noqa: F811
    request = CHAT.request(CHAT.agent(14, 20_000), model="<b>&\x00")
    done = run("simulate", request, "--limit", "300KB", "--summary-words", "77", "--chart", "a.svg")
    text = " ".join(done.out.split())
    assert "No model was called. Every summary succeeds, at 77 words" in text
    assert "█xxx last three images" in text
    chart = ElementTree.parse("a.svg").getroot()
    assert chart[0].text == r"15 calls to <b>&\x00 with 14 images, under a limit of 300 KB"


@pytest.mark.heavy
def test_the_readme_s_picture_is_what_the_command_draws_today(run):  # noqa: F811
    request = subprocess.check_output([sys.executable, ROOT / "examples/make_conversation.py"])
    run("simulate", request, "--limit", "10MiB", "--chart", "a.svg")
    # Prices, and the sizes of PNGs, change with the libraries' versions.
    drawn, kept = (ElementTree.parse(file) for file in ("a.svg", ROOT / "docs/simulate.svg"))
    words_of = [
        [text for text in chart.getroot().itertext() if any(map(str.isalpha, text))]
        for chart in (drawn, kept)
    ]
    assert words_of[0] == words_of[1]
