"""An HTTP server that notes whatever it gets, and the proxy in front of it."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import ThreadingHTTPServer

import httpx2
from bytebudget.proxy import create_app
from bytebudget.proxy.server import in_thread

from tests.support.provider import QuietHandler

BYTEBUDGET = [sys.executable, "-m", "bytebudget"]


@dataclass
class Got:
    method: str
    target: str
    headers: list
    body: bytes
    connection: object

    @property
    def request(self):
        return json.loads(self.body)


class _Handler(QuietHandler):
    def handle(self):
        with suppress(OSError):
            super().handle()

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def _any(self):
        headers = [(name.lower(), value) for name, value in self.headers.items()]
        got = Got(self.command, self.requestline.split()[1], headers, self._body(), self.connection)
        self.server.received.append(got)
        status, headers, body = self.server.answer(got)
        self.send_response_only(status)
        framing = (
            ("content-length", len(body))
            if isinstance(body, bytes)
            else ("transfer-encoding", "chunked")
        )
        for header in (*headers, framing):
            self.send_header(*header)
        self.end_headers()
        if isinstance(body, bytes):
            self.wfile.write(body * (self.command != "HEAD"))
            return
        for chunk in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _any


@contextmanager
def upstream(answer=lambda got: (200, [], b"{}"), tls=None):
    """`answer` gives a status, headers, and bytes or an iterator of them."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.socket.listen(128)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.received, server.answer = [], answer
    server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def proxy(upstream, **options):
    """Gives a client for it."""
    with (
        in_thread(create_app(upstream, **options)) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        yield client


@contextmanager
def served(*arguments, **how):
    """`bytebudget serve`, as a process with its `url`."""
    command = [*BYTEBUDGET, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **how) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            httpx2.get(f"{process.url}/_bytebudget/health", trust_env=False, timeout=30)
            yield process
        finally:
            process.terminate()
