"""The proxy, between real HTTP clients and servers."""

import asyncio
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import bytebudget
import httpx2
import openai
import pytest
import uvicorn
import zstandard
from bytebudget import SettingsError
from bytebudget.proxy import bodies, create_app
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.behaviour.test_reencoding import request_of, shot
from tests.behaviour.test_rolling import until
from tests.support.provider import NGINX_413, SUMMARY, Provider
from tests.support.real_servers import free_port
from tests.support.upstream import proxy, upstream
from tests.support.wires import ANTHROPIC, CHAT, RESPONSES, WIRES, images_in, text_in

LIMIT = 100_000
PATHS = {"gemini": "/v1beta/models/m:generateContent", "bedrock": "/model/m/converse"}
CODINGS = {
    "gzip": (gzip.compress, gzip.decompress),
    "zstd": (zstandard.compress, zstandard.decompress),
}


def large(wire=CHAT):
    return wire.request(wire.agent(12, 9_000))


def capped(got):
    return (413, [], NGINX_413.encode()) if len(got.body) > LIMIT else (200, [], b"{}")


def raw(client, head, body=b""):
    """For what an HTTP library would not send. Gives the status."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), 10) as connection:
        connection.sendall(head.replace("\n", "\r\n").encode() + b"\r\n" + body)
        return int(connection.recv(4096).split()[1])


# Transparent


def test_a_call_that_needs_nothing_passes_as_it_is_both_ways():
    body = json.dumps(ANTHROPIC.request(ANTHROPIC.agent(2, 500)), indent=3).encode()
    sent = [
        ("x-api-key", "k"),
        ("anthropic-beta", "a"),
        ("anthropic-beta", "b"),
        ("user-agent", "u"),
    ]
    back = [("anthropic-ratelimit-tokens-remaining", "7"), ("set-cookie", "a"), ("set-cookie", "b")]
    back.append(("content-encoding", "gzip"))
    hops = [("connection", "keep-alive, x-hop"), ("x-hop", "1"), ("proxy-authorization", "secret")]
    with (
        upstream(lambda got: (429, [*back, ("keep-alive", "5")], gzip.compress(b"slow"))) as server,
        proxy(f"{server.url}/base/") as client,
    ):
        url = f"{client.base_url}/v1/messages?beta=true&a=%2F"
        for _ in range(2):
            reply = client.send(httpx2.Request("POST", url, headers=sent + hops, content=body))
    for got in server.received:  # the second has no cookie from the first
        assert (got.target, got.body) == ("/base/v1/messages?beta=true&a=%2F", body)
        assert got.headers == [("host", server.url[7:]), *sent, ("content-length", str(len(body)))]
    assert (reply.status_code, reply.text) == (429, "slow")
    assert reply.headers.multi_items()[:-1] == back


@pytest.mark.parametrize(
    ("method", "path", "content"),
    [
        ("GET", "/v1/models", None),
        ("HEAD", "/api/hello", None),
        ("DELETE", "/v1/files/a%2Fb", None),
        ("POST", "/v1/files", b"x" * 2 * LIMIT),
        ("POST", "/v1/chat/completions", b"not JSON" * LIMIT),
        ("POST", "/v1/chat/completions", b""),
        ("POST", "/v1/chat/completions", b"[]"),
    ],
    ids=range(7),
)
def test_other_requests_pass_through(method, path, content):
    with upstream() as server, proxy(server.url, limit=LIMIT) as client:
        assert client.request(method, path, content=content).status_code == 200
    [got] = server.received
    assert (got.method, got.target, got.body) == (method, path, content or b"")


def test_each_event_is_passed_on_at_once_and_hanging_up_cancels_the_upstream():
    read, closed = threading.Event(), threading.Event()

    def events(got):
        yield b'data: {"type": "response.created"}\n\n'
        assert read.wait(10)
        if got.connection.recv(1) == b"":
            closed.set()

    with upstream(lambda got: (200, [], events(got))) as server, proxy(server.url) as client:
        with client.stream("POST", "/v1/responses", json=large(RESPONSES), timeout=1) as reply:
            assert b"created" in next(reply.iter_raw())
            read.set()
        assert closed.wait(10)


def test_hanging_up_before_the_reply_cancels_it_too():
    closed = threading.Event()

    def never(got):
        if got.connection.recv(1) == b"":
            closed.set()
        return 200, [], b""

    with upstream(never) as server, proxy(server.url) as client:
        with pytest.raises(httpx2.ReadTimeout):
            client.post(CHAT.path, json=large(), timeout=0.3)
        assert closed.wait(10)


def test_a_stream_that_breaks_does_not_look_complete():
    def events(got):
        yield b"data: {}\n\n"
        got.connection.shutdown(socket.SHUT_RDWR)

    with (
        upstream(lambda got: (200, [], events(got))) as server,
        proxy(server.url) as client,
        pytest.raises(httpx2.RemoteProtocolError),
    ):
        client.post(CHAT.path, json=large())


@pytest.mark.parametrize("hangs_up", [False, True])
@pytest.mark.parametrize("path", [CHAT.path, "/v1/files"])
def test_an_answer_that_comes_before_the_body_is_read(path, hangs_up):
    def refuse():
        connection, _ = listener.accept()
        connection.recv(1000)
        connection.sendall(b"HTTP/1.1 429 No\r\nretry-after: 7\r\ncontent-length: 4\r\n\r\nslow")
        return connection.close() if hangs_up else connection

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        proxy(f"http://127.0.0.1:{listener.getsockname()[1]}") as client,
        ThreadPoolExecutor() as thread,
    ):
        refusing = thread.submit(refuse)
        reply = client.post(path, json=CHAT.request([CHAT.user("word " * 4_000_000)]), timeout=10)
        assert hangs_up or refusing.result().close() is None
    assert (reply.status_code, reply.headers["retry-after"], reply.text) == (429, "7", "slow")


def test_an_offer_of_http_2_is_ignored():
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    with upstream() as server, proxy(server.url) as client:
        for _ in range(2):
            client.post(CHAT.path, content=CHAT.dumps(large()), headers=offer).raise_for_status()
    assert [got.body for got in server.received] == [CHAT.dumps(large())] * 2


# Guarded


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_a_cap_is_learned_and_no_call_of_its_own_is_made(wire, tmp_path):
    provider, store = Provider(wire, limit=LIMIT), tmp_path / "store.db"
    with provider.serve() as url, proxy(url, store=store) as client:
        for steps in range(20):
            body = wire.dumps(wire.request(wire.agent(steps, 9_000)))
            client.post(PATHS.get(wire.name) or wire.path, content=body).raise_for_status()
    assert (len(provider.calls), len(provider.refused), provider.summaries) == (20, 1, [])
    assert len(bytebudget.usage_report(store).calls) == 20


def test_screenshots_are_re_encoded_for_a_real_sdk():
    provider = Provider(limit=600_000)
    with (
        provider.serve() as url,
        proxy(url, limit=600_000) as client,
        openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none") as sdk,
    ):
        stream = sdk.chat.completions.create(**request_of(CHAT, map(shot, range(9))), stream=True)
        assert "Done." in str(list(stream))
    assert len(images_in(provider.calls[0].request)) == 9


@pytest.mark.parametrize(
    ("options", "status"), [({}, 400), ({"window": 9000}, 200), ({"strategy": "compact"}, 200)]
)
def test_a_context_overflow_is_the_agents_unless_the_proxy_is_asked(options, status):
    provider = Provider(window=6000)
    with provider.serve() as url, proxy(url, **options) as client:
        replies = [
            client.post(CHAT.path, json=CHAT.request(CHAT.agent(12, text=3000))) for _ in "12"
        ]
    assert [reply.status_code for reply in replies] == [status] * 2
    assert status == 200 or provider.received[0].body == provider.received[1].body
    assert bool(provider.summaries) == ("strategy" in options)


def test_the_settings_file_may_name_a_strategy(tmp_path):
    (config := tmp_path / "a.toml").write_text('strategy = "compact"\nlimit = "100KB"')
    with (provider := Provider()).serve() as url, proxy(url, config=config) as client:
        client.post(CHAT.path, json=large())
    assert SUMMARY in text_in(provider.calls[0].request)


@pytest.mark.parametrize("coding", CODINGS)
def test_a_compressed_body(coding):
    compress, decompress = CODINGS[coding]
    small, damaged = compress(CHAT.dumps(CHAT.request(CHAT.agent(2)))), b"\x1f\x8b damaged"
    with upstream() as server, proxy(server.url, limit=LIMIT) as client:
        for body in (small, damaged, compress(CHAT.dumps(large()))):
            client.post(CHAT.path, content=body, headers={"content-encoding": coding})
    *unchanged, edited = server.received
    assert [got.body for got in unchanged] == [small, damaged]
    assert ("content-encoding", coding) in edited.headers
    assert len(images_in(json.loads(decompress(edited.body)))) < 12


def test_a_chunked_upload():
    body = CHAT.dumps(large())
    with upstream(capped) as server, proxy(server.url, limit=LIMIT) as client:
        assert client.post(CHAT.path, content=iter([body[:999], body[999:]])).status_code == 200
        assert client.post("/v1/files", content=iter([b"a", b"b"])).status_code == 200
    assert server.received[1].body == b"ab"


@pytest.mark.parametrize("options", [{"limit": LIMIT}, {}], ids=["set", "learned"])
def test_counting_tokens_gets_the_same_edits_and_is_no_call(options, tmp_path):
    request = large(ANTHROPIC)
    with upstream(capped) as server, proxy(server.url, store=tmp_path / "db", **options) as client:
        for path in ("/v1/messages", "/v1/messages/count_tokens?beta=true"):
            assert client.post(path, json=request).status_code == 200
    assert server.received[-1].body == server.received[-2].body
    assert len(bytebudget.usage_report(tmp_path / "db").calls) == 1


def test_an_agents_own_compaction_is_fitted_and_keeps_its_trigger_last():
    request = large(RESPONSES)
    request["input"].append({"type": "compaction_trigger"})
    with upstream(capped) as server, proxy(server.url, limit=LIMIT, strategy="compact") as client:
        assert client.post("/v1/responses", json=request).status_code == 200
    [got] = server.received
    assert got.request["input"][-1] == {"type": "compaction_trigger"}


def test_a_signed_request_passes_with_one_warning(events):
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=a, SignedHeaders=host, Signature=b"}
    with upstream() as server, proxy(server.url, limit=LIMIT, on_event=events.append) as client:
        for _ in range(2):
            client.post(CHAT.path, content=CHAT.dumps(large()), headers=signed)
    assert [got.body for got in server.received] == [CHAT.dumps(large())] * 2
    assert [event.source for event in events] == ["signed"]


# Safe


@pytest.mark.parametrize(
    "credential",
    [
        "authorization: Bearer eyJ{}",
        "x-api-key: {}",
        "cookie: __cf_bm=1; id={}",
        "x-gateway-token: {}",
        "cf-access-jwt-assertion: {}",
        "x-portkey-api-key: {}",
        "?key={}",
    ],
)
def test_different_credentials_share_no_summary(credential, caplog):
    caplog.set_level("DEBUG", "bytebudget")
    with (
        (provider := Provider()).serve() as url,
        proxy(url, limit=LIMIT, strategy="compact") as client,
    ):
        for user in ("SECRET1", "SECRET2", "SECRET1"):
            name, _, value = credential.format(user).partition(": ")
            path, headers = (CHAT.path, {name: value}) if value else (CHAT.path + name, {})
            client.post(path, json=large(), headers=headers)
    assert len(provider.summaries) == 2
    assert "SECRET" not in "".join(r.getMessage() for r in caplog.records if r.name == "bytebudget")


def test_a_load_balancers_cookie_is_no_credential():
    with upstream(capped) as server, proxy(server.url) as client:
        for n in range(3):
            client.post(CHAT.path, json=large(), headers={"cookie": f"__cf_bm={n}; AWSALB={n}"})
    assert sum(len(got.body) > LIMIT for got in server.received[-2:]) == 0


def test_it_reaches_only_its_upstream():
    with (
        upstream() as other,
        upstream(lambda got: (307, [("location", other.url)], b"")) as server,
        proxy(f"{server.url}/base") as client,
    ):
        host = f"Host: 127.0.0.1:{client.base_url.port}\n"
        for target in (f"{other.url}/a", f"//{other.url[7:]}/a", f"/@{other.url[7:]}"):
            assert raw(client, f"GET {target} HTTP/1.1\n{host}") == 307
        for target in ("/../a", "/a/%2e%2E/b", "/a/..%2fb", "/..;/a"):
            assert raw(client, f"GET {target} HTTP/1.1\n{host}") == 400
    assert not other.received
    assert all(got.target.startswith("/base/") for got in server.received)


@pytest.mark.parametrize(
    "headers",
    [{"host": "evil.example"}, {"origin": "https://evil.example"}, {"origin": "null"}],
    ids=str,
)
def test_a_foreign_host_or_origin_is_refused(headers):
    with upstream() as server, proxy(server.url) as client, proxy(server.url, hosts=None) as open:
        assert client.post(CHAT.path, json={}, headers=headers).status_code == 403
        assert not server.received
        assert open.post(CHAT.path, json={}, headers=headers).status_code == 200


def test_a_websocket_gets_a_426():
    with upstream() as server, proxy(server.url) as client:
        upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
        assert client.get("/v1/responses", headers=upgrade).status_code == 426


@pytest.mark.parametrize(
    "given",
    ["llm.example.com", "https://user:SECRET@a.example", "https://a.example?key=SECRET", {}],
)
def test_a_bad_upstream_is_named_without_its_secret(given):
    with pytest.raises(SettingsError, match="upstream") as caught:
        create_app(given)
    assert "SECRET" not in str(caught.value)


# Bounded


def test_a_dead_upstream_gives_a_502_in_the_providers_shape():
    with proxy(f"http://127.0.0.1:{free_port()}") as client:
        anthropic, chat = (client.post(wire.path, json=large(wire)) for wire in (ANTHROPIC, CHAT))
        assert client.get("/_bytebudget/health").json() == {"status": "ok"}
    assert (anthropic.status_code, anthropic.json()["error"]["type"]) == (502, "api_error")
    assert "failed" in chat.json()["error"]["message"]


def test_too_large_a_body_is_refused(monkeypatch):
    with upstream() as server, proxy(server.url) as client:
        head = f"POST /v1/messages HTTP/1.1\nHost: localhost\nContent-Length: {2**30 + 1}\n"
        assert raw(client, head) == 413  # at once, with none of it sent
        monkeypatch.setattr(bodies, "MAX_BYTES", 10**7)
        for coding, (compress, _) in CODINGS.items():
            bomb = {"content": compress(bytes(10**7 + 1)), "headers": {"content-encoding": coding}}
            assert (
                client.post("/v1/messages", **bomb).json()["error"]["type"] == "request_too_large"
            )
        assert client.post(CHAT.path, content=iter([bytes(10**7), b"x"])).status_code == 413
    assert not server.received


def test_past_the_bytes_in_flight_requests_wait_their_turn():
    release, body = threading.Event(), CHAT.dumps(large())

    def slowly(got):
        assert got.method == "GET" or release.wait(10)
        return 200, [], b"{}"

    with (
        upstream(slowly) as server,
        proxy(server.url, in_flight=2 * len(body)) as client,
        ThreadPoolExecutor(6) as agents,
    ):
        contents = [body] * 3 + [iter([body[:999], body[999:]]) for _ in range(3)]
        replies = [agents.submit(client.post, CHAT.path, content=each) for each in contents]
        until(lambda: server.received)
        assert client.get("/v1/models").status_code == 200
        assert len(server.received) <= 3
        release.set()
        assert [reply.result().status_code for reply in replies] == [200] * 6


def test_several_upstreams_under_a_mount():
    async def main():
        app = Starlette(
            routes=[Mount("/llm", inner := create_app({"a": a.url, "b": f"{b.url}/x"}))]
        )
        config = uvicorn.Config(app, port=(port := free_port()), log_config=None, ws="none")
        serving = asyncio.create_task((server := uvicorn.Server(config)).serve())
        while not server.started:
            await asyncio.sleep(0.01)
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}/llm") as client:
            statuses = [(await client.get(f"/{name}/v1/models")).status_code for name in "abc"]
        server.should_exit = True
        await serving
        await inner.aclose()
        return statuses

    with upstream() as a, upstream() as b:
        assert asyncio.run(main()) == [200, 200, 404]
    assert [got.target for got in a.received + b.received] == ["/v1/models", "/x/v1/models"]
