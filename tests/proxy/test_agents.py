"""Real agents view 30 screenshots, behind an nginx whose cap no one has told the proxy.

Claude Code is under commercial terms, so its test runs only if CLAUDE_CODE names its program.
"""

import os
import subprocess
from itertools import count

import pytest

from tests.support.pictures import save, screenshot
from tests.support.provider import server_sent
from tests.support.real_servers import INSTALLED, nginx
from tests.support.upstream import BYTEBUDGET, upstream
from tests.support.wires import ANTHROPIC, RESPONSES, images_in

pytestmark = [pytest.mark.servers, pytest.mark.heavy]

CODEX, CLAUDE = INSTALLED / "codex/codex_cli_bin/bin/codex", os.environ.get("CLAUDE_CODE")
STEPS = 30
QUIET = ("check_for_update_on_startup", "analytics.enabled", "feedback.enabled")
QUIET += ("features.plugins", "features.apps")
STREAM = [("content-type", "text/event-stream")]


@pytest.fixture
def work(tmp_path):
    (tmp_path / "home").mkdir()
    for n in range(STEPS):
        (tmp_path / f"{n}.png").write_bytes(save(screenshot(1280, 800, seed=n), compress_level=1))
    return tmp_path


def model(wire, tool, key, work):
    """It asks for each screenshot in turn."""
    numbers = count()

    def answer(got):
        if not got.target.partition("?")[0].endswith(wire.path) or got.method != "POST":
            return 426 if "upgrade" in dict(got.headers) else 404, [], b"{}"
        n = next(numbers) if got.request.get("tools") else STEPS
        call = n < STEPS and (n, tool, {key: str(work / f"{n}.png")})
        reply = wire.reply("Looking." if call else "All seen.", 1000, 0, call)
        return 200, STREAM, map(server_sent, wire.events(reply))

    return answer


def start(command, work, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(work / "home"), **variables}
    how = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
    return subprocess.run(list(map(str, command)), env=env, cwd=work, **how)


def images_seen(server):
    return [len(images_in(got.request)) for got in server.received if got.method == "POST"]


@pytest.mark.skipif(not CODEX.exists(), reason="Codex is not installed; run .ci/servers")
@pytest.mark.parametrize("is_guarded", [False, True], ids=["bare", "guarded"])
def test_codex(is_guarded, work):
    flags = [word for name in QUIET for word in ("-c", f"{name}=false")]
    task = [*flags, "exec", "-m", "gpt-5.5", "--skip-git-repo-check", "-s", "read-only", "Look."]
    upgrades = "if ($http_upgrade) { return 426; }"
    with (
        upstream(model(RESPONSES, "view_image", "path", work)) as server,
        nginx(server.url, work, upgrades) as url,
    ):
        bare = [CODEX, "-c", f'openai_base_url="{url}/v1"']
        command = [*BYTEBUDGET, "run", "--upstream", url, "--", CODEX] if is_guarded else bare
        done = start([*command, *task], work, CODEX_HOME=str(work / "home"), CODEX_API_KEY="none")
    seen = images_seen(server)
    if is_guarded:
        assert (done.returncode, "All seen." in done.stdout) == (0, True), done.stderr
        assert len(seen) == STEPS + 1
        assert all(seen[1:])
        assert done.stderr.splitlines()[-1].startswith(f"bytebudget: {STEPS + 1} model calls")
    else:
        assert (done.returncode, "413" in done.stderr, len(seen) < 6) == (1, True, True)


@pytest.mark.skipif(not CLAUDE, reason="set CLAUDE_CODE to its program")
def test_claude_code(work):
    quiet = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
    with (
        upstream(model(ANTHROPIC, "Read", "file_path", work)) as server,
        nginx(server.url, work) as url,
    ):
        command = [*BYTEBUDGET, "run", "--upstream", url, "--", CLAUDE, "-p", "Look."]
        done = start(command, work, ANTHROPIC_API_KEY="none", **dict.fromkeys(quiet, "1"))
    assert (done.returncode, "All seen." in done.stdout) == (0, True), done.stderr
    assert sum(map(bool, images_seen(server))) == STEPS
