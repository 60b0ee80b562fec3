"""`bytebudget serve` and `bytebudget run`, as processes."""

import os
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import trustme
from bytebudget.proxy.agents import Launch

from tests.behaviour.test_rolling import until
from tests.proxy.test_proxy import LIMIT, capped, large
from tests.support.provider import Provider
from tests.support.real_servers import llama_server
from tests.support.upstream import BYTEBUDGET, served, upstream
from tests.support.wires import CHAT

CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.upper().endswith(("_PROXY", "_BASE_URL", "_API_BASE", "_HOST", "_BUNDLE", "_CERTS"))
}
AGENT = """
import os, sys, urllib.request
body = sys.stdin.buffer.read()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
print("done")
sys.exit(3)
"""


def post(process, request, **how):
    return httpx2.post(process.url + CHAT.path, json=request, trust_env=False, timeout=30, **how)


def run(*arguments, env=CLEAN, **how):
    command = [*BYTEBUDGET, "run", *arguments]
    return subprocess.run(command, env=env, capture_output=True, timeout=60, **how)


@pytest.mark.parametrize("told_by", ["flag", "variable"])
def test_run_guards_a_command_and_exits_with_its_status(told_by):
    with upstream(capped) as server:
        flags = ["--upstream", server.url] * (told_by == "flag")
        env = CLEAN | ({} if flags else {"OPENAI_BASE_URL": f"{server.url}/v1/"})
        done = run(*flags, "--", sys.executable, "-c", AGENT, input=CHAT.dumps(large()), env=env)
    assert (done.returncode, done.stdout) == (3, b"done\n")
    [line] = done.stderr.decode().splitlines()
    assert line.startswith("bytebudget: 1 model call, 1 made smaller.")
    assert {got.target for got in server.received} == {CHAT.path}


def test_run_says_when_no_call_came_and_leaves_the_arguments_alone():
    done = run("--", sys.executable, "-c", "import sys; print(sys.argv[1:])", "--help", "--", "-c")
    assert (done.returncode, done.stdout.strip()) == (0, b"['--help', '--', '-c']")
    assert b"no model call came through" in done.stderr
    assert run("--", "no-such-agent").returncode == 127
    assert b"name the agent" in run().stderr


def test_run_leaves_ctrl_c_to_the_agent_and_passes_sigterm_on():
    code = "import signal, time; signal.signal(2, lambda *_: print('mine', flush=True)); "
    code += "time.sleep(0.2); print('ready', flush=True); time.sleep(60)"
    command = [*BYTEBUDGET, "run", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == b"mine\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"mine\n"
        process.terminate()
        assert process.stdout.read() == b""
        assert process.wait(20) == 128 + signal.SIGTERM


def test_each_variable_keeps_its_own_upstream(tmp_path):
    (tmp_path / "config.toml").write_text('openai_base_url = "https://gateway.example/llm"')
    environment = {"ANTHROPIC_HOST": "https://a.example", "CODEX_HOME": str(tmp_path)}
    launch = Launch(["/bin/codex", "exec"], environment, None)
    assert launch.upstreams == {
        "openai_base_url": "https://gateway.example/llm",
        "openai_api_base": "https://api.openai.com",
        "anthropic_base_url": "https://a.example",
        "anthropic_host": "https://a.example",
        "google_gemini_base_url": "https://generativelanguage.googleapis.com",
    }
    assert launch.command("P") == [
        "/bin/codex",
        "-c",
        'openai_base_url="P/openai_base_url"',
        "exec",
    ]
    assert launch.environment("P")["OPENAI_API_BASE"] == "P/openai_api_base/v1"


def test_sigterm_lets_a_stream_finish():
    release = threading.Event()

    def events():
        yield b"one "
        assert release.wait(20)
        yield b"two"

    with (
        upstream(lambda got: (200, [], events())) as server,
        served("--upstream", server.url) as process,
        ThreadPoolExecutor() as thread,
    ):
        reply = thread.submit(post, process, large())
        until(lambda: server.received)
        process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.4)
        with pytest.raises(httpx2.ConnectError):
            post(process, {})
        release.set()
        assert reply.result().text == "one two"
        process.wait(20)


@pytest.mark.parametrize("variable", [None, "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"])
def test_tls_is_verified(variable, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    env = CLEAN | ({variable: str(tmp_path / "ca.pem")} if variable else {})
    with upstream(tls=tls) as server, served("--upstream", server.url, env=env) as process:
        reply = post(process, large())
    assert (reply.status_code, len(server.received)) == ((200, 1) if variable else (502, 0))
    assert variable or "CERTIFICATE_VERIFY_FAILED" in reply.text


def test_the_proxy_variables_are_honoured():
    with upstream() as corporate, upstream() as server:
        for more in ({}, {"NO_PROXY": "127.0.0.1"}):
            env = CLEAN | {"HTTP_PROXY": corporate.url, **more}
            with served("--upstream", server.url, env=env) as process:
                post(process, large())
    assert [got.target for got in corporate.received] == [server.url + CHAT.path]
    assert [got.target for got in server.received] == [CHAT.path]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--upstream http://127.0.0.1:1 --workers 2", "--workers needs --store"),
        ("--upstream http://127.0.0.1:1 --upstream http://127.0.0.1:2", "need a name each"),
        ("--upstream 127.0.0.1:1", "expected a URL"),
        ("--upstream http://127.0.0.1:1 --limit 16", "needs a unit"),
    ],
)
def test_serve_names_a_bad_option(arguments, words):
    command = [*BYTEBUDGET, "serve", "--port", "0", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.heavy
def test_two_proxies_of_two_workers_share_a_store(shared_spec):
    provider = Provider(limit=LIMIT)
    with provider.serve() as url:
        options = [
            "--upstream",
            url,
            "--store",
            shared_spec,
            "--workers",
            2,
            "--strategy",
            "compact",
        ]
        with served(*options) as first, served(*options) as second:
            for steps in range(14):
                request = CHAT.request(CHAT.agent(steps, 9_000))
                post((first, second)[steps % 2], request).raise_for_status()
                threading.Event().wait(0.1)  # records are written behind
    assert (len(provider.refused), len(provider.summaries)) == (1, 1)


@pytest.mark.heavy
@pytest.mark.servers
def test_a_real_models_stream():
    with (
        llama_server(1024) as url,
        served("--upstream", url) as process,
        openai.OpenAI(base_url=f"{process.url}/v1", api_key="none") as client,
    ):
        stream = client.chat.completions.create(
            model="smol", messages=[CHAT.user("Hi")], stream=True
        )
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices]
    assert len(pieces) > 5
    assert "".join(pieces).startswith("<summary>The page is not fixed")
