"""The console over HTTP: who gets in, what a form may hold, and what the pages say."""

import html
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from string import Formatter
from typing import get_args

import httpx2
import msgspec
import pytest
import uvicorn
from bytebudget import Guard, SettingsError
from bytebudget._observe.usage import record
from bytebudget._records.limits import EndpointLimits, LearnedLimit
from bytebudget._store import Kind, open_store
from bytebudget.console import create_app
from bytebudget.console.page import words
from bytebudget.events import EventKind
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from tests.support.provider import SUMMARY, Provider, grow
from tests.support.wires import CHAT, png
from tests.unit.console.test_console_saving import FILE
from tests.unit.observe.test_usage_report import call, chat

COMMAND = [sys.executable, "-m", "bytebudget", "console"]
PAGES = ("limits", "requests", "cache", "row", "row?provider=gateway", "remove?provider=gateway")


@contextmanager
def running(store, config):
    """The real command. Gives the address that it prints."""
    open_store(store)
    arguments = ["--store", store, "--config", config]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


class Console(httpx2.Client):
    def __init__(self, base, config, store):
        origin = "/".join(base.split("/")[:3])
        super().__init__(base_url=base, headers={"Origin": origin}, trust_env=False)
        self.config, self.store = config, store

    @property
    def version(self):
        return re.search(r'name="version" value="(\w+)"', self.get("row").text)[1]

    def submit(self, action, **fields):
        return self.post(action, data={"version": self.version} | fields)

    def read(self, page):
        """A page's words."""
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.get(page).text)).split())


@pytest.fixture(scope="module")
def backend():
    """A user's own app, on loopback."""
    app = Starlette()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield app, f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def mount(backend, tmp_path):
    app, url = backend
    config, store = tmp_path / "bytebudget.toml", tmp_path / "store.db"
    config.write_text(FILE)

    def mount(authorize=lambda request: True, **options):
        options = {"store": store, "config": config} | options
        app.router.routes[:] = [Mount("/admin/llm", create_app(authorize=authorize, **options))]
        return client

    with Console(f"{url}/admin/llm/", config, store) as client:
        yield mount


@pytest.fixture
def console(mount):
    return mount()


def learn(store, key, **values):
    rejections = tuple(
        LearnedLimit(value, "body_too_large", True, time.time(), name, value + 1, key)
        for name, value in values.items()
    )
    record = EndpointLimits("h.test", "m", rejections)
    open_store(store).put(Kind.LIMIT + key, msgspec.json.encode(record))


def test_without_the_token_or_from_elsewhere_nothing_is_read_or_changed(tmp_path):
    config, store = tmp_path / "bytebudget.toml", tmp_path / "store.db"
    config.write_text(FILE)
    learn(store, b"a", limit=5)
    open_store(store).flush()
    with running(store, config) as url, httpx2.Client(trust_env=False) as outsider:
        assert url.startswith("http://127.0.0.1:")
        root, token = url.split("/?token=")
        assert outsider.get(f"{root}/").status_code == 403
        assert outsider.get(f"{url}x").status_code == 403
        assert outsider.get(url, headers={"Host": "other.example"}).status_code == 403
        assert not outsider.cookies
        with httpx2.Client(trust_env=False) as browser:
            entry = browser.get(url)
        home = entry.headers["location"].removesuffix("limits")
        assert f"HttpOnly; Path={home[:-1]};" in entry.headers["set-cookie"]

        good = {"Cookie": f"bytebudget_token={token}", "Origin": root}
        page = outsider.get(f"{root}{home}limits", headers=good).text
        form = dict(re.findall(r'name="(version|id)" value="(\w+)"', page))
        form |= {"provider": "gateway", "window": "5"}
        for wrong in (
            {"Cookie": ""},
            {"Cookie": f"bytebudget_token={token[:-1]}"},
            {"Host": "other.example", "Origin": "http://other.example"},
            {"Host": "127.0.0.1.other.example"},
            {"Origin": "http://other.example"},
            {"Origin": "http://127.0.0.1"},
            {"Origin": "null"},
        ):
            send = {"headers": good | wrong}
            replies = [outsider.get(root + home + page, **send) for page in PAGES]
            for action in ("limits", "row", "remove", "switch", "forget"):
                replies.append(outsider.post(root + home + action, data=form, **send))
            assert {reply.status_code for reply in replies} == {403}
            assert not any("gateway" in reply.text or token in reply.text for reply in replies)
        remove = {"url": f"{root}{home}remove", "data": form}
        assert outsider.post(**remove, headers={"Cookie": good["Cookie"]}).status_code == 403
        assert config.read_text() == FILE
        assert open_store(store).scan(Kind.LIMIT)
        assert outsider.post(**remove, headers=good).status_code == 303


async def _later(verdict):
    return verdict


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (lambda request: request.url.path.startswith("/admin/"), 200),
        (lambda request: _later(True), 200),
        (lambda request: _later(False), 403),
        (lambda request: None, 403),
        (lambda request: "anonymous", 403),
        (lambda request: RedirectResponse("/login"), 307),
        (lambda request: 1 / 0, 500),
    ],
)
def test_mounted_it_lets_in_only_on_true(mount, authorize, status):
    reply = mount(authorize).get("limits")
    assert (reply.status_code, "gateway" in reply.text) == (status, status == 200)


def test_mounted_it_needs_a_callback_and_answers_only_to_its_hosts(mount):
    with pytest.raises(SettingsError, match="authorize"):
        mount(None)
    with pytest.raises(SettingsError, match="hosts"):
        mount(hosts="admin.example")
    console = mount(hosts=["Admin.example"])
    assert console.get("limits").status_code == 403
    behind_a_proxy = {"Host": "admin.example", "Origin": "https://admin.example"}
    assert console.get("limits", headers=behind_a_proxy).status_code == 200


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("limit", "10.5", 11_010_048),
        ("limit", " 16MB ", 16_000_000),
        ("limit", "８．５", 8_912_896),
        ("window", "200,000", 200_000),
        ("max_images", "0", 0),
        ("trigger_ratio", "57%", 0.57),
        ("mid_loop_tokens", "false", False),
    ],
)
def test_a_field_is_saved_exactly(console, key, typed, value):
    reply = console.submit("row", provider="gateway", **{key: typed, "limit.unit": "MiB"})
    assert reply.status_code == 303
    assert f"\n{key} = {json.dumps(value)}" in re.sub(r"(\d)_", r"\1", console.config.read_text())


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        *(("limit", typed) for typed in ("0", "-1", "10,5", "ten", "1e999", "9" * 20, "16 mbit")),
        *(("window", typed) for typed in ("1.5", "1,5", "0", "many")),
        *(("trigger_ratio", typed) for typed in ("0", "101", "nan")),
        ("strategy", "shrink"),
        ("name", ""),
        ("name", "https://llm.example/v1"),
        ("name", "GATEWAY"),
        ("name", "a\nlimit = 1"),
        ("pattern", "m" * 257),
        ("hosts", "https://llm.example"),
    ],
)
def test_a_bad_value_is_shown_beside_its_field_and_nothing_is_written(console, key, typed):
    reply = console.submit("row", **{"name": "new", "limit.unit": "MB", key: typed})
    assert reply.status_code == 422
    assert re.findall(r'class="error" id="(\w+)-error"', reply.text) == [key]
    assert console.config.read_text() == FILE


def test_a_new_model_s_row_joins_its_provider(console):
    console.submit("row", name="Gateway", pattern="big", hosts="b.example", max_images="1")
    request = CHAT.request(CHAT.agent(4, 5000), model="big")
    for url in ("llm.example", "b.example"):
        fitted = Guard(config=console.config).fit(request, url=url)
        assert (fitted.limit, fitted.actions[0].reason) == (2**24, "max_images")


def test_a_model_can_be_on_under_a_provider_that_is_off(console):
    console.submit("switch", provider="gateway", to="off")
    assert console.get("limits").text.count('aria-checked="false"') == 2
    console.submit("switch", provider="gateway", model="mini*", to="on")
    assert console.get("limits").text.count('aria-checked="false"') == 1


def test_a_row_shows_and_can_override_the_rows_beneath_it(console):
    console.submit("switch", provider="anthropic", to="off")
    console.submit("row", name="api.anthropic.com", pattern="haiku", window="9")
    assert console.read("limits").count("Off 32 MB") == 3
    console.submit("switch", provider="api.anthropic.com", to="on")
    assert console.read("limits").count("Off 32 MB") == 1


def test_a_row_that_no_traffic_finds_is_pointed_out(console):
    record(open_store(console.store), call(host="proxy:4000"))
    for name in ("a.example:443", "localhost", "openai", "proxy"):
        console.submit("row", name=name)
    assert "No host yet" not in console.read("limits")
    assert console.submit("row", name="A.example").status_code == 422
    for name in ("antropic", "nginx"):
        console.submit("row", name=name)
    assert console.read("limits").count("No host yet") == 2


def test_removing_warns_of_code_that_names_the_row(console):
    assert "fail to start" in console.read("remove?provider=gateway")
    assert "fail to start" not in console.read("remove?provider=anthropic")


def test_hosts_that_stay_keep_their_lines(console):
    lines = (
        '  "a.test",  # prod\n  # "old.test",\n  "b.test",  # prod\n  "https://c.test/v1", # eu\n'
    )
    console.config.write_text(f"[providers.a]\nhosts = [\n{lines}]\n")
    console.submit("row", provider="a", hosts="c.test, d.test, a.test")
    lines = lines.replace('"b.test",  ', "") + '  "d.test",\n'
    assert console.config.read_text() == f"[providers.a]\nhosts = [\n{lines}]\n"


def test_a_row_that_is_gone_and_a_huge_form_are_refused(console):
    assert console.get("row?provider=gone").status_code == 404
    for page in ("row?provider=gone", "remove?provider=gone"):
        assert "no longer in the file" in console.read(page)
        assert "Nothing was saved" not in console.read(page)
    assert console.submit("remove", provider="gateway", model="gone").status_code == 409
    assert console.submit("row", name="x" * 70_000).status_code == 413
    assert console.config.read_text() == FILE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"limt = 5", "did you mean 'limit'?"),
        (b"[providers", "Expected ']'"),
        ("limit = 5".encode("utf-16"), "not UTF-8"),
        (b"#" * 300_000, "larger than 256 KiB"),
    ],
    ids=range(4),
)
def test_a_broken_file_is_explained_and_left_alone(console, content, cause):
    version = console.version
    console.config.write_bytes(content)
    assert cause in console.read("limits")
    assert console.post("limits", data={"version": version, "window": "5"}).status_code == 422
    assert console.config.read_bytes() == content


def test_a_file_that_cannot_be_written_is_explained(console):
    console.config.unlink()
    console.config.symlink_to("no-such-folder/bytebudget.toml")
    reply = console.submit("row", name="new")
    assert (reply.status_code, "could not be written" in reply.text) == (500, True)


def test_limits_can_be_changed_while_the_store_is_down(mount, redis_server):
    console = mount(store=redis_server.url)
    redis_server.kill()
    assert "The store cannot be reached" in console.read("limits")
    assert [console.get(page).status_code for page in ("requests", "cache")] == [503, 503]
    assert console.submit("row", name="new").status_code == 303


def test_forgetting_takes_one_setting_from_every_namespace(console):
    learn(console.store, b"a", limit=5_000_000, max_images=7)
    learn(console.store, b"b", limit=4_000_000)
    assert "4 MB Size limit" in console.read("limits")
    id = re.search(r'value="(\w+)"\s+aria-label="Forget Size', console.get("limits").text)[1]
    console.post("forget", data={"id": id})
    records = map(json.loads, open_store(console.store).scan(Kind.LIMIT).values())
    left = [each["setting"] for record in records for each in record.get("rejections", ())]
    assert left == ["max_images"]


def test_a_learned_limit_can_be_made_a_setting(console):
    request, url = CHAT.request(CHAT.agent(20, 20_000)), "https://small.example/v1"
    with Guard(store=console.store, strategy="offload") as guard:
        guard.send(request, Provider(limit=500_000), url=url)
        learned = guard.fit(request, url=url).limit
    id = re.search(r'value="(\w+)"\s+aria-label="Make it a', console.get("limits").text)[1]
    assert console.submit("keep", id=id).status_code == 303
    another = Guard(config=console.config).fit(CHAT.request(CHAT.agent(1)), url=url)
    assert another.limit == learned < 500_000


def test_only_traffic_without_a_row_is_offered(console):
    for host in ("llm.example:443", "api.anthropic.com", "api.openai.com", "[::1]:8000", "", "*"):
        record(open_store(console.store), call(host=host))
    record(open_store(console.store), call(host="named.example", provider="gateway"))

    def offers():
        return re.findall(r'offer seen" name="name" value="([^"]*)"', console.get("limits").text)

    assert sorted(offers()) == ["[::1]:8000", "openai"]
    console.submit("row", name="[::1]:8000", limit="5MB")
    assert offers() == ["openai"]
    request = CHAT.request(CHAT.agent(1))
    assert Guard(config=console.config).fit(request, url="http://[::1]:8000").limit == 5_000_000


def test_a_meter_is_amber_only_above_four_fifths(console):
    for size in (12_300_000, 32_000_000, 32_000_001, 41_000_000):
        record(open_store(console.store), call(chat(750), bytes=size, limit=40_000_000))
    meters = re.findall(r'<span class="(\w+)">([\d.]+) MB / 40 MB<', console.get("requests").text)
    assert meters == [("over", "41"), ("near", "32"), ("fine", "32"), ("fine", "12.3")]
    assert "75% 750 of 1,000 tokens" in console.read("requests")
    assert "1–2 of 2" in console.read("requests?only=near")


def test_calls_come_in_pages_and_by_model(console):
    for number in range(250):
        record(open_store(console.store), call(model=f"m{number % 2}", bytes=0))
    assert "201–250 of 250" in console.read("requests?page=99")
    assert "101–125 of 125" in console.read("requests?model=m1&page=2")
    assert "1–100 of 250" in console.read("requests?page=first")
    assert "No calls match" in console.read("requests?only=events")


def test_no_page_shows_what_was_said(console):
    guard = Guard(store=console.store, limit="300KB")
    grow(guard, Provider(), 12, lambda n: CHAT.step(n, "PIN 4711", CHAT.image(png(20_000, n))))
    assert "Compaction Size trigger" in console.read("requests")
    for page in PAGES:
        assert not re.search(f"PIN|checkout|iVBOR|{SUMMARY[:12]}", console.get(page).text)


def test_every_phrase_has_both_languages_with_the_same_blanks():
    for english, chinese in words().values():
        assert re.search("[\u4e00-\u9fff]", chinese) or chinese == "Token"
        blanks = [{part[1] for part in Formatter().parse(t)} - {None} for t in (english, chinese)]
        assert blanks[0] == blanks[1]
    assert {f"event.{kind}" for kind in get_args(EventKind)} <= words().keys()


def test_the_command_says_why_it_cannot_start(tmp_path):
    def complaint(*arguments, command=COMMAND):
        done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, timeout=30)
        assert (done.returncode, done.stdout) == (1, b"")
        [line] = done.stderr.decode().splitlines()
        return line

    assert "no store at" in complaint("--store", "typo.db")
    assert "does not exist" in complaint("--config", "nowhere/bytebudget.toml")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in complaint("--port", str(taken.getsockname()[1]))
    bare = "import sys; sys.modules['tomlkit'] = None; from bytebudget.cli import main; main()"
    assert "'.[console]'" in complaint("console", command=[sys.executable, "-c", bare])
    assert not list(tmp_path.iterdir())
