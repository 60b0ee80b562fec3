"""The commands as a user runs them, each in a new process, and the console's pages."""

import json
import subprocess
import sys
import time
from functools import partial

import httpx2
import pytest
from bytebudget._store import open_store
from bytebudget.events import Event

from benches import shapes
from benches.test_store import Priced
from tests.support.wires import CHAT
from tests.unit.console.test_console import running
from tests.unit.observe.test_usage_report import DAY, call, chat

COMMANDS = ("run", "serve", "explain", "fit", "diff", "simulate", "compress", "usage", "console")
REQUESTS = {
    "4 KB": lambda: CHAT.request(CHAT.agent(5, text=500), model="gpt-5"),
    "1 MB": lambda: CHAT.request(CHAT.agent(10, 72_000, text=4000), model="gpt-5"),
    "50 MB": shapes.reference_workload,
    "500 MB": lambda: CHAT.request(CHAT.agent(540, 693_000, text=3000), model="gpt-5"),
}


@pytest.fixture(autouse=True)
def _with_bytecode(monkeypatch, tmp_path_factory):
    """An installed package is compiled once, even where the environment forbids writing that."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def bytebudget(*arguments):
    return partial(python("-m", "bytebudget", *arguments), stderr=subprocess.DEVNULL)


def loading(file):
    """The least that any Python command on a request could take."""
    return python("-c", "import json, sys; json.loads(open(sys.argv[1], 'rb').read())", file)


@pytest.fixture(
    scope="module",
    params=[pytest.param(size, marks=[pytest.mark.slow] * (size == "500 MB")) for size in REQUESTS],
)
def saved(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("requests") / "request.json"
    file.write_bytes(shapes.dumps(REQUESTS[request.param]()))
    return request.param, file


@pytest.mark.parametrize("command", COMMANDS)
def test_start_up(race, targets, command):
    seconds = race(bytebudget(command, "--help"), python=python("-c", "pass"), rounds=3)
    targets.at_most(f"{command} --help", seconds["ours"], 0.3, " s")


def test_the_console_s_start_up(race, targets, tmp_path):
    def start():
        with running(tmp_path / "store.db", tmp_path / "bytebudget.toml"):
            pass

    targets.at_most(
        "console, until it prints its address", race(start, rounds=3)["ours"], 0.3, " s"
    )


@pytest.mark.parametrize("command", ["explain", "fit", "diff", "simulate"])
def test_a_command_on_a_request(race, targets, saved, command):
    size, file = saved
    rest = [file] if command == "diff" else ["--limit", "16MiB"]
    seconds = race(bytebudget(command, file, *rest), loading=loading(file), rounds=3)
    targets.note(f"{command}, {size}", seconds["ours"], " s")
    if size == "50 MB":
        targets.note("  against json.loads alone", seconds["ours"] / seconds["loading"], "x")


@pytest.mark.parametrize("size", [4000, 10**6, 50 * 10**6])
def test_compress(race, targets, tmp_path, size):
    """A batch of that many bytes in all."""
    count = -(-size // (5 * 10**6))
    for number in range(count):
        (tmp_path / f"{number}.png").write_bytes(shapes.png(size // count, number, (2560, 1600)))
    command = bytebudget("compress", *tmp_path.iterdir(), "--out", tmp_path / "small")
    targets.note(f"compress, {size / 10**6:g} MB", race(command, rounds=2)["ours"], " s")


def test_simulate_300_steps(race, targets, tmp_path):
    file = tmp_path / "request.json"
    file.write_text(json.dumps(CHAT.request(CHAT.agent(299, 250_000, text=1000), model="gpt-5")))
    seconds = race(bytebudget("simulate", file, "--limit", "16MiB"), rounds=1)
    targets.note("simulate, 300 steps and 100 MB", seconds["ours"], " s")


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    path = tmp_path_factory.mktemp("million") / "store.db"
    store, now = open_store(path), time.time()
    events = (Event("offload", "limit", "", count=9, bytes_before=2**24, bytes_after=2**22),)
    facts = {"bytes": 2**22, "limit": 2**24, "events": events}
    rows = [call(chat(5), model=f"gpt-4o-{n}", **facts).row() for n in range(20)]
    for n in range(10**6):
        store.note(Priced(rows[n % 20], now - 29 * DAY * (1 - n / 10**6)))
        if n % 5000 == 0:
            store.flush()
    store.flush()
    return path


def test_usage_of_a_million_calls(race, targets, million):
    usage = bytebudget("usage", "--store", million)
    assert usage(stdout=subprocess.PIPE).stdout.startswith(b"1,000,000 calls")
    targets.at_most("usage, a million calls", race(usage, rounds=3)["ours"], 1, " s")


@pytest.mark.parametrize("page", ["limits", "requests", "cache"])
def test_a_page_of_a_million_calls(race, targets, million, page):
    with (
        running(million, million.with_suffix(".toml")) as url,
        httpx2.Client(follow_redirects=True, trust_env=False) as browser,
    ):
        address = browser.get(url).url.join(page)
        seconds = race(lambda: browser.get(address).raise_for_status(), rounds=3)
    targets.at_most(f"the {page} page, a million calls", seconds["ours"], 1, " s")
