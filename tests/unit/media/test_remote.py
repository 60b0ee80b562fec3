"""Every download here goes to a server that the test starts on loopback."""

import gzip
import logging
import shutil
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bytebudget import Guard
from bytebudget._config.settings import Settings
from bytebudget._media import fetch, remote
from bytebudget._media.header import file_bytes
from bytebudget._media.memo import Memo
from bytebudget._media.remote import download, fresh

from tests.support.pictures import b64, noise, quadrants, raw_png, save, uri
from tests.support.wires import CHAT, images_in

PNG = save(quadrants())
BOTH_NAMES = ("127.0.0.1", "localhost")
ALLOWED = Settings(allow_hosts=("127.0.0.1",))


def on_loopback(resolve, asked, host, *args, **options):
    """A resolver that puts every name on this machine."""
    asked.append(host)
    return resolve("127.0.0.1", *args, **options)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self)
        with suppress(OSError):
            self.server.answer(self)

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], lambda handler: handler.reply(PNG)
        server.url = f"http://127.0.0.1:{server.server_port}/{id(request)}/{request.node.name}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def wait(monkeypatch):
    """Moves the cache's clock on."""
    now = [remote.monotonic()]
    monkeypatch.setattr(remote, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_an_image_is_downloaded_once(server):
    assert not fresh(server.url, ALLOWED)
    first = download(server.url, ALLOWED)
    assert first == uri(PNG)
    assert fresh(server.url, ALLOWED)
    assert download(server.url, ALLOWED) is first
    assert len(server.seen) == 1


def test_it_is_compressed_to_the_target_even_under_the_threshold(server):
    file = save(noise(700, 700))
    assert ALLOWED.image_target < len(file) < ALLOWED.image_threshold
    server.answer = lambda handler: handler.reply(file)
    assert len(file_bytes(download(server.url, ALLOWED))) <= ALLOWED.image_target


def test_concurrent_requests_share_one_download(server):
    server.answer = lambda handler: threading.Event().wait(0.1) or handler.reply(PNG)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: download(server.url, ALLOWED), range(8))) == {uri(PNG)}
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("validator", "condition"), [("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")]
)
def test_after_an_hour_it_is_revalidated(server, wait, validator, condition):
    server.answer = lambda handler: handler.reply(PNG, **{validator: "v1"})
    first = download(server.url, ALLOWED)
    wait(3599)
    assert fresh(server.url, ALLOWED)
    wait(2)
    server.answer = lambda handler: handler.reply(status=304)
    assert download(server.url, ALLOWED) is first
    assert server.seen[1].headers[condition] == "v1"
    assert fresh(server.url, ALLOWED)

    wait(3601)
    other = save(quadrants(8, 8))
    server.answer = lambda handler: handler.reply(other)
    assert download(server.url, ALLOWED) == uri(other)


def test_scopes_share_nothing(server):
    assert download(server.url, ALLOWED, b"hers") == uri(PNG)
    assert not fresh(server.url, ALLOWED, b"his")
    server.answer = lambda handler: handler.reply(status=403)
    assert download(server.url, ALLOWED, b"his") is None
    assert fresh(server.url, ALLOWED, b"hers")
    assert download(server.url, ALLOWED, b"hers") == uri(PNG)
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "rule", ["no-store", "private", "max-age=600, Private", "private, no-store"]
)
def test_what_may_not_be_stored_is_not(server, rule):
    guard = Guard(inline_urls=True, allow_hosts=["127.0.0.1"])
    request = CHAT.request([CHAT.user("Look.", CHAT.remote(server.url))])
    for file in (PNG, save(quadrants(8, 8))):
        server.answer = lambda h, file=file: h.reply(file, Cache_Control=rule, ETag="v1")
        assert images_in(guard.fit(request).request) == [b64(file)]
    server.answer = lambda handler: handler.reply(status=500)
    assert guard.fit(request).request is request
    assert not any("If-None-Match" in handler.headers for handler in server.seen)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Cache_Control": "no-cache, max-age=600"}, 0),
        ({"Cache_Control": "max-age=0"}, 0),
        ({"Cache_Control": "max-age=soon"}, 0),
        ({"Cache_Control": 'public, Max-Age="60"'}, 60),
        ({"Cache_Control": "max-age=600, s-maxage=60"}, 60),
        ({"Cache_Control": "max-age=600", "Age": "540"}, 60),
        ({"Cache_Control": "max-age=60", "Expires": "0"}, 60),
        ({"Cache_Control": "max-age=" + "9" * 5000}, 3600),
        ({"Cache_Control": "public"}, 3600),
        ({"Expires": "0"}, 0),
        ({"Expires": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
        ({"Expires": "Fri, 01 Jan 2100 00:00:00 GMT"}, 3600),
    ],
    ids=range(12),
)
def test_the_server_can_shorten_the_hour(server, wait, headers, seconds):
    server.answer = lambda handler: handler.reply(PNG, ETag="v1", **headers)
    for _ in range(2):  # a bare 304 leaves the lifetime as it was
        assert download(server.url, ALLOWED) == uri(PNG)
        wait(max(seconds - 1, 0))
        assert fresh(server.url, ALLOWED) == bool(seconds)
        wait(2)
        assert not fresh(server.url, ALLOWED)
        server.answer = lambda handler: handler.reply(status=304)
    assert server.seen[1].headers["If-None-Match"] == "v1"


def test_a_redirect_that_may_not_be_stored_is_followed_again(server):
    server.answer = lambda handler: (
        handler.reply(PNG, Cache_Control="max-age=600")
        if handler.path == "/image"
        else handler.reply(b"", 302, Location="/image", Cache_Control="no-store")
    )
    assert download(server.url, ALLOWED) == uri(PNG)
    assert not fresh(server.url, ALLOWED)


def test_downloads_that_cannot_be_shared_do_not_queue(server):
    others = threading.Barrier(3, timeout=10)

    def answer(handler):
        if handler is server.seen[0]:
            threading.Event().wait(1)
        else:
            others.wait()
        handler.reply(PNG, Cache_Control="no-store")

    server.answer = answer
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: download(server.url, ALLOWED), range(4))) == {uri(PNG)}


@pytest.mark.parametrize("rule", ["no-cache", "max-age=60, must-revalidate"])
def test_on_an_error_nothing_serves_that_had_to_be_revalidated(server, wait, rule):
    server.answer = lambda handler: handler.reply(PNG, Cache_Control=rule, ETag="v1")
    assert download(server.url, ALLOWED)
    wait(61)
    server.answer = lambda handler: handler.reply(status=403)
    assert download(server.url, ALLOWED) is None


def test_on_an_error_the_old_value_serves(server, wait):
    first = download(server.url, ALLOWED)
    wait(3601)
    server.answer = lambda handler: handler.reply(status=500)
    assert download(server.url, ALLOWED) is first


@pytest.mark.parametrize(
    "reply",
    [(PNG, 404), (b"", 304), (b"<html>", 200), (PNG[:200], 200), (raw_png(50_000, 50_000), 200)],
    ids=["missing", "unasked 304", "html", "cut short", "past the pixel limit"],
)
def test_a_failure_is_remembered_briefly(server, wait, reply):
    server.answer = lambda handler: handler.reply(*reply)
    assert [download(server.url, ALLOWED) for _ in range(3)] == [None] * 3
    assert len(server.seen) == 1
    wait(61)
    server.answer = lambda handler: handler.reply(PNG)
    assert download(server.url, ALLOWED) == uri(PNG)


def test_a_private_address_needs_allow_hosts_even_when_cached(server, caplog):
    assert download(server.url, ALLOWED)
    assert download(server.url, Settings()) is None
    assert download(server.url, Settings(allow_hosts=("images.example",))) is None
    assert len(server.seen) == 1
    assert "allow_hosts" in caplog.text


def test_every_hop_is_checked(server):
    elsewhere = f"http://localhost:{server.server_port}/image"
    server.answer = lambda handler: (
        handler.reply(PNG)
        if handler.path == "/image"
        else handler.reply(b"", 302, Location=elsewhere)
    )
    assert download(server.url, ALLOWED) is None
    assert len(server.seen) == 1


def test_it_connects_to_the_address_that_it_checked(server, monkeypatch):
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", partial(on_loopback, socket.getaddrinfo, asked))
    host = f"images.test:{server.server_port}"
    assert download(f"http://{host}/a", Settings(allow_hosts=("*.test",))) == uri(PNG)
    assert asked.count("images.test") == 1
    assert server.seen[0].headers["Host"] == host


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_is_checked_against_the_name(server, monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    name = "-addext subjectAltName=DNS:localhost"
    subprocess.run(f"{command} {name}".split(), cwd=tmp_path, check=True, capture_output=True)
    context, accept = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.socket.accept
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    monkeypatch.setattr(socket, "getaddrinfo", partial(on_loopback, socket.getaddrinfo, []))
    url, settings = server.url.replace("http", "https"), Settings(allow_hosts=BOTH_NAMES)
    named = url.replace("127.0.0.1", "localhost")

    assert download(named + "?untrusted", settings) is None
    monkeypatch.setattr(
        fetch, "_trust", lambda: ssl.create_default_context(cafile=tmp_path / "cert")
    )
    assert download(named, settings) == uri(PNG)
    assert download(url, settings) is None


def test_redirects_are_followed_only_so_far(server):
    server.answer = lambda handler: (
        handler.reply(PNG)
        if handler.path == "/image"
        else handler.reply(b"", 302, Location="/image")
    )
    assert download(server.url, ALLOWED) == uri(PNG)
    server.seen.clear()
    server.answer = lambda handler: handler.reply(b"", 302, Location="/again")
    assert download(server.url + "2", ALLOWED) is None
    assert len(server.seen) == 6


def test_bytes_are_capped_after_decompression(server, caplog):
    server.answer = lambda handler: handler.reply(gzip.compress(PNG), Content_Encoding="gzip")
    assert download(server.url, ALLOWED) == uri(PNG)
    padded = gzip.compress(PNG + b"\0" * fetch.MAX_BYTES, 1)
    server.answer = lambda handler: handler.reply(padded, Content_Encoding="gzip")
    assert download(server.url + "2", ALLOWED) is None
    assert "bytes" in caplog.text


@pytest.mark.parametrize(
    "start", [b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n" + PNG], ids="hb"
)
def test_a_slow_drip_is_cut_off(server, monkeypatch, start):
    def drip(handler):
        handler.wfile.write(start)
        for _ in range(500):
            threading.Event().wait(0.02)
            handler.wfile.write(b"x")
        finished.append(True)

    finished, server.answer = [], drip
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.2)
    assert download(server.url, ALLOWED) is None
    assert not finished


def test_secrets_stay_out_of_logs_and_off_other_hosts(server, caplog):
    caplog.set_level(logging.DEBUG)
    elsewhere = f"http://localhost:{server.server_port}/gone"
    server.answer = lambda h: h.reply(b"", 404 if h.path == "/gone" else 302, Location=elsewhere)
    url = server.url.replace("//", "//me:hunter2@") + "?token=hunter2"
    assert download(url, Settings(allow_hosts=BOTH_NAMES)) is None
    assert ["Authorization" in handler.headers for handler in server.seen] == [True, False]
    assert "404" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "url", ["", "gs://bucket/a.png", "http://", "http://[", "x" * 20_000], ids=range(5)
)
def test_what_is_not_a_web_url_stays(url):
    assert download(url, ALLOWED) is None


def test_the_cache_gives_up_the_least_recently_used():
    memo = Memo(35_000, len)
    for key in "abcad":
        memo.get(key, lambda _: "x" * 10_000)
    memo.get("e", lambda _: "x" * 40_000)
    assert [key for key in "abcde" if key in memo] == ["a", "c", "d"]


PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 168.63.129.16 169.254.1.1 172.16.0.1 192.0.0.192
    192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:127.0.0.1
    64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1:: fc00::1 fe80::1%1 fec0::1 ff02::1
"""


def test_the_public_address_rule():
    addresses = PUBLIC.split() + NOT_PUBLIC.split()
    assert list(filter(fetch.is_public, addresses)) == PUBLIC.split()
