"""What `wrap` costs and saves, through real clients to a server that does next to nothing."""

import asyncio
import json
import multiprocessing
import socket
import threading
import uuid
from functools import partial

import bytebudget
import httpx2
import pytest

from benches import shapes
from benches.test_guard import AS_THEY_ARE, appender, longest_stall, reloader
from tests.support import clients
from tests.support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES

LIMIT = 16 * 2**20
REPLIES = {
    b"completions": CHAT,
    b"responses": RESPONSES,
    b"messages": ANTHROPIC,
    b"invoke": ANTHROPIC,
    b"generateContent": GEMINI,
    b"converse": BEDROCK,
}


def answer(connection):
    """Throws each body away unparsed, and gives a fixed reply."""
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
    bodies = {end: json.dumps(w.reply("Done.", 1000, 900)).encode() for end, w in REPLIES.items()}
    replies = {end: head % (len(body), body) for end, body in bodies.items()}
    reader, scratch = connection.makefile("rb"), memoryview(bytearray(2**20))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while first := reader.readline():
        for line in iter(reader.readline, b"\r\n"):
            if line.lower().startswith(b"content-length:"):
                left = int(line[15:])
        while left and (got := reader.readinto(scratch[:left])):
            left -= got
        connection.sendall(next(reply for end, reply in replies.items() if end in first))


def serve(listener):
    while True:
        threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=[listener])
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.MonkeyPatch.context() as patch:
            for name, value in clients.environment(url).items():
                patch.setenv(name, value)
            yield url
        server.kill()
        server.join()


def guard(**settings):
    """Offload, since after a compaction there would be next to nothing left to send."""
    return bytebudget.Guard(limit=LIMIT, strategy="offload", namespace=uuid.uuid4().hex, **settings)


SPEEDUPS = {"chat": 2.6, "responses": 2.6, "anthropic": 3.1, "gemini": 1.6, "converse": 4}
SPEEDUPS |= {"invoke": 1.2, "httpx2": 0.95, "httpx": 0.95}
"""What has been reached at 50 MB."""
LABELS = ["chat", "responses", "anthropic", "anthropic-async", "gemini", "converse", "invoke"]
KINDS = [kind for kind in clients.KINDS if repr(kind) in (*LABELS, "httpx2", "httpx")]


@pytest.fixture(params=KINDS, ids=repr)
def calls(request, url):
    """A kind of client, and a call through it wrapped and bare."""
    kind = request.param

    def caller(client):
        if kind.call is clients.post:
            return lambda body: client.post(url + CHAT.path, json=body).json()
        if kind.is_async:
            return lambda body: runner.run(kind.call(client, body, False))
        return lambda body: kind.call(client, body, False)

    with asyncio.Runner() as runner:
        manager = kind.client(False)
        bare = runner.run(manager.__aenter__())
        yield kind, caller(bytebudget.wrap(bare, guard=guard())), caller(bare)
        runner.run(manager.__aexit__(None, None, None))


def test_a_small_call(race, targets, calls):
    kind, wrapped, bare = calls
    request = kind.wire.request(kind.wire.agent(3, text=1000))
    seconds = race(lambda: wrapped(request), bare=lambda: bare(request), rounds=60, calls=5)
    what = f"wrap, {kind}, 4 KB"
    targets.note(
        f"{what}, added to {seconds['bare'] * 1e6:,.0f} µs",
        (seconds["ours"] - seconds["bare"]) * 1e6,
        " µs",
    )
    slower = 100 * (seconds["ours"] / seconds["bare"] - 1)
    reached = 25 if kind.label == "chat" else None
    targets.at_most(f"{what}, slower than bare by", slower, 8, "%", reached)


@pytest.mark.parametrize("state", ["warm", "cold"])
@pytest.mark.parametrize("megabytes", [1, 50, pytest.param(500, marks=pytest.mark.slow)])
def test_a_large_history(race, targets, calls, megabytes, state):
    kind, wrapped, bare = calls
    count = megabytes * 54 // 50
    steps = (message for n in range(count) for message in kind.step(n, 693_000))
    request = kind.wire.request([kind.wire.user("Fix the checkout page."), *steps])
    setup = partial(shapes.reloaded, request) if state == "cold" else appender(request, wrapped)
    seconds = race(wrapped, bare=bare, setup=setup, rounds=2 if megabytes > 50 else 4)
    what = f"wrap, {kind}, {megabytes} MB under 16 MiB, {state}"
    targets.note(what, seconds["ours"] * 1000, " ms")
    speedup = f"{what}, against bare", seconds["bare"] / seconds["ours"]
    if megabytes == 50:
        targets.at_least(*speedup, 2, "x", reached=SPEEDUPS[kind.label])
    else:
        targets.note(*speedup, "x")


class Sink(httpx2.BaseTransport):
    def handle_request(self, request):
        self.sent = request.content
        return httpx2.Response(200, json=CHAT.reply("Done.", 1000, 900))


class Trimming(Sink):
    """Keeps the newest images, with the standard library."""

    keep = 0

    def handle_request(self, request):
        body = json.loads(request.content)
        lists = (m["content"] for m in body["messages"] if isinstance(m["content"], list))
        images = [part for parts in lists for part in parts if part["type"] == "image_url"]
        for part in images[: -self.keep]:
            part.clear()
            part.update(type="text", text="[image left out]")
        trimmed = httpx2.Request("POST", request.url, content=json.dumps(body).encode())
        return super().handle_request(trimmed)


def test_the_http_path_against_the_standard_library(race, targets):
    """Both get the same bytes and keep the same images. No socket is in the timing."""
    content, url = shapes.dumps(shapes.reference_workload()), "http://127.0.0.1" + CHAT.path
    sink, trimming = Sink(), Trimming()
    ours, peer = (
        bytebudget.wrap(httpx2.Client(transport=sink), guard=guard(**AS_THEY_ARE)),
        httpx2.Client(transport=trimming),
    )
    ours.post(url, content=content)
    trimming.keep = sink.sent.count(b"data:image/png")
    seconds = race(
        lambda: ours.post(url, content=content),
        json=lambda: peer.post(url, content=content),
        rounds=8,
    )
    assert len(sink.sent) <= LIMIT
    assert trimming.sent.count(b"data:image/png") == trimming.keep
    what = "wrap, httpx2, the reference workload as bytes"
    targets.note(what, seconds["ours"] * 1000, " ms")
    targets.at_most(
        f"{what}, against json.loads and json.dumps", seconds["ours"] / seconds["json"], 0.5, "x"
    )


def test_the_http_path_against_a_cold_fit(race, targets):
    reference, url = shapes.reference_workload(), "http://127.0.0.1" + CHAT.path
    content, load, fit = shapes.dumps(reference), reloader(reference), guard(**AS_THEY_ARE).fit
    client = bytebudget.wrap(httpx2.Client(transport=Sink()), guard=guard(**AS_THEY_ARE))
    seconds = race(lambda _: client.post(url, content=content), fit=fit, setup=load, rounds=12)
    what = "wrap, httpx2, the reference workload as bytes, against a cold fit of it as dicts"
    targets.at_most(what, seconds["ours"] / seconds["fit"], 1.3, "x", reached=1.4)


def test_the_http_path_keeps_the_event_loop_turning(targets):
    content, url = shapes.dumps(shapes.reference_workload()), "http://127.0.0.1" + CHAT.path
    transport = httpx2.MockTransport(Sink().handle_request)
    client = bytebudget.wrap(httpx2.AsyncClient(transport=transport), guard=guard(**AS_THEY_ARE))
    stall = longest_stall(lambda: partial(client.post, url, content=content))
    what = "wrap, async httpx2, the reference workload as bytes: longest stall of the loop"
    targets.at_most(what, stall * 1000, 2, " ms")
