"""A real redis-server on a free loopback port."""

import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest


class RedisServer:
    def __init__(self, folder, password=None):
        self.program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self.program:
            pytest.skip("redis-server is not installed")
        self.redis = pytest.importorskip("redis")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder = folder
        self.password = password
        login = f":{password}@" if password else ""
        # Stores are cached by URL, and a port may come round again.
        self.url = f"redis://{login}127.0.0.1:{self.port}/0?client_name=test{time.time_ns()}"

    def start(self):
        """Start it empty, on the same port as before."""
        options = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "save": ""}
        options["requirepass"] = self.password or ""
        arguments = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen([self.program, *arguments], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.005)
        raise RuntimeError("redis-server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def hung(self):
        """It takes connections and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def client(self):
        return self.redis.Redis.from_url(self.url)


@pytest.fixture
def redis_server(tmp_path):
    """A running server whose password is "hunter2"."""
    server = RedisServer(tmp_path, "hunter2")
    server.start()
    yield server
    server.kill()
