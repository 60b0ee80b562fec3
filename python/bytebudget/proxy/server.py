"""The proxy on uvicorn: in this process, in several, or in a thread."""

import json
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httptools  # noqa: F401 - so that its absence is reported with the extra's name
import uvicorn

from bytebudget.errors import SettingsError
from bytebudget.events import log
from bytebudget.proxy import create_app
from bytebudget.proxy.app import Proxy

_OPTIONS = "BYTEBUDGET_PROXY_OPTIONS"
"""How a worker process is told."""
_UVICORN: dict[str, Any] = {
    "http": "httptools",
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
    uvicorn.run(
        f"{__name__}:worker", factory=True, fd=listener.fileno(), workers=workers, **_UVICORN
    )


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
