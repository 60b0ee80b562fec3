"""nginx and llama-server on loopback. `.ci/servers` installs them."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

INSTALLED = Path(__file__).parents[2] / ".servers"

# All is left at its default, the 1 MiB cap on a body too, but for where files go.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; proxy_buffering off; proxy_read_timeout 600s; {more} }}
    }}
}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, port):
    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            deadline = time.monotonic() + 120
            while not is_up(url):
                assert process.poll() is None, f"{command[0]} stopped"
                assert time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def is_up(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).status_code != 503
    except httpx2.TransportError:
        return False


def nginx(upstream, folder, more=""):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed; run .ci/servers")
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream, more=more))
    return running([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"], port)


ANY_WORDS = "root ::= [A-Za-z ,.]{20,60}"
TAGGED = 'root ::= "<summary>The page is not fixed, says " [a-z]{3,7} ".</summary>"'


def llama_server(context, grammar=TAGGED):
    program, model = INSTALLED / "llama/bin/llama-server", INSTALLED / "model.gguf"
    if not (program.exists() and model.exists()):
        pytest.skip("llama-server is not installed; run .ci/servers")
    port = free_port()
    options = ["-c", context, "-np", 1, "--host", "127.0.0.1", "--port", port]
    options += ["-t", 1]  # its threads spin, so two crawl on a busy machine
    options += ["--temp", 0, "--grammar", grammar]  # it never stops otherwise
    return running([program, "-m", model, *options], port)
