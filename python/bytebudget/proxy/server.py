"""The proxy on uvicorn: in this process, in several, or in a thread."""

import json
import logging
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bytebudget.errors import SettingsError
from bytebudget.events import log
from bytebudget.proxy import create_app
from bytebudget.proxy.app import Proxy

_OPTIONS = "BYTEBUDGET_PROXY_OPTIONS"
"""How a worker process is told."""
_H2C = re.compile(rb"\r\nupgrade: *h2c *(?=\r\n)", re.IGNORECASE)


class _Protocol(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        """Java and curl offer HTTP/2 with a request, whose body the parser would then skip."""
        is_new = self.cycle is None or (self.cycle.response_complete and not self.cycle.more_body)
        if is_new and (offer := _H2C.search(data, 0, data.find(b"\r\n\r\n") + 2)):
            data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)


_UVICORN: dict[str, Any] = {
    "http": _Protocol,
    "ws": "none",
    "lifespan": "on",
    "timeout_keep_alive": 120,  # longer than clients keep theirs, so that they close first
    "log_config": None,
    "access_log": False,  # a query can hold a key
    "proxy_headers": False,
    "server_header": False,
    "date_header": False,
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SettingsError(f"cannot listen on {host}:{port}: {why}", "port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def serve(listener: socket.socket, options: dict[str, Any], workers: int) -> None:
    """Until SIGTERM or Ctrl+C. Requests that are under way are finished first."""
    os.environ[_OPTIONS] = json.dumps(options)
    app = f"{__name__}:worker"
    if workers > 1:
        uvicorn.run(app, factory=True, fd=listener.fileno(), workers=workers, **_UVICORN)
        return
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, factory=True, **_UVICORN)).run([listener])


def worker() -> Proxy:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    log.setLevel(logging.INFO)
    return create_app(**json.loads(os.environ[_OPTIONS]))


@contextmanager
def in_thread(app: Proxy) -> Iterator[str]:
    """Gives its URL. It writes nothing to the terminal, and handles no signal."""
    logging.getLogger("uvicorn").addHandler(logging.NullHandler())
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=1, **_UVICORN))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(None, server.run, "bytebudget-proxy", [[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)
