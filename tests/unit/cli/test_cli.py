"""explain, fit and diff, and what all commands share."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from bytebudget.cli import main

from tests.support.wires import ANTHROPIC, CHAT, GEMINI, b64, images_in, words

COMMAND = [sys.executable, "-m", "bytebudget"]
REQUEST = CHAT.request(CHAT.agent(10, 30_000, task="修复结账页面 🛒"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process. A request, or bytes, among the arguments becomes a file."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        names = list(arguments)
        for index, given in enumerate(arguments):
            if not isinstance(given, str):
                names[index] = f"file{index}.json"
                data = (
                    given if isinstance(given, bytes) else json.dumps(given, default=b64).encode()
                )
                (tmp_path / names[index]).write_bytes(data)
        status = 0
        try:
            main(names)
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        data = json.loads(out) if out.startswith("{") else None
        return SimpleNamespace(status=status, out=out, err=err, json=data)

    return run


@pytest.mark.parametrize(
    "command", ["explain", "fit", "diff", "simulate", "compress", "usage", "console"]
)
def test_help_has_an_example_and_offers_json(run, command):
    text = run(command, "--help").out
    assert f"Example: bytebudget {command} " in text
    assert "--json" in text
    assert command in run("--help").out


def test_explain_accounts_for_every_byte(run, wire):
    request = wire.request(wire.agent(10, 30_000))
    report = run("explain", request, "--limit", "200KB", "--json").json
    assert report["format"] == wire.name
    assert report["bytes"] == sum(report["shares"].values()) == len(wire.dumps(request))
    assert 400_000 <= report["shares"]["images"] < 402_000
    assert report["largest"][0]["what"] == "image/png 1280x800"
    assert report["fit"]["bytes"] <= 200_000
    assert [action["kind"] for action in report["fit"]["actions"]] == ["offload"]


def test_explain_for_people(run):
    text = run("explain", REQUEST, "--limit", "256KiB").out
    for part in (
        " KB (154% of the 262.14 KB limit)",
        "32 messages, 10 images",
        "messages[4].content[1]",
    ):
        assert part in text
    assert "Left out" in text
    assert "goes as it is" in run("explain", REQUEST).out


def test_explain_finds_what_is_large_outside_the_messages(run):
    request = ANTHROPIC.request(ANTHROPIC.agent(2), words(50_000))
    assert run("explain", request, "--json").json["largest"][0]["path"] == "system"


@pytest.mark.parametrize("form", [str, lambda text: json.dumps({"output": text})])
def test_explain_points_out_a_block_that_tool_results_repeat(run, form):
    schema = "\n".join(f"column {n}: {words(60, n)}" for n in range(40))
    steps = (CHAT.step(n, form(f"{words(3000, 100 + n)}\n{schema}\nEnd")) for n in range(3))
    request = CHAT.request([CHAT.user("Go."), *(m for step in steps for m in step)])
    [repeat] = run("explain", request, "--json").json["repeats"]
    assert (repeat["path"], repeat["times"]) == ("messages[3].content", 3)
    assert repeat["bytes"] == pytest.approx(len(schema), rel=0.05)
    assert run("explain", CHAT.request(CHAT.agent(3, text=3000)), "--json").json["repeats"] == []


def test_fit_prints_a_valid_request_of_the_size_that_it_reports(run, wire):
    done = run(
        "fit", wire.request(wire.agent(10, 30_000, task="你好")), "--limit", "200KB", "--json"
    )
    wire.check(done.json)
    assert len(done.out.encode()) == json.loads(done.err)["bytes"] <= 200_000
    assert 0 < len(images_in(done.json)) < 10
    assert not done.status


def test_fit_fails_if_the_request_is_still_too_large(run):
    done = run("fit", CHAT.request([CHAT.user(words(5000))]), "--limit", "1KB")
    assert (done.status, "over the limit" in done.err, bool(done.json)) == (1, True, True)


def test_fit_fails_over_the_window_too(run):
    assert run("fit", REQUEST, "--window", "10").status == 1


def test_a_row_that_is_off_is_given_as_the_reason(run):
    off = ("--config", b"[providers.a]\nenabled = false", "--provider", "a", "--limit", "1KB")
    assert "enabled = false" in run("explain", REQUEST, *off).out
    assert run("explain", REQUEST, *off, "--json").json["fit"]["enabled"] is False
    done = run("fit", REQUEST, *off)
    assert (done.status, "enabled = false" in done.err) == (1, True)


def test_a_wrong_command_line_exits_with_2(run):
    assert run("explain", REQUEST, "--limt", "1MB").status == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("command", ["fit", "explain"])
def test_a_full_disk_gets_one_line(command):
    with open("/dev/full", "wb") as full:
        streams = {"input": CHAT.dumps(REQUEST), "stdout": full, "stderr": subprocess.PIPE}
        done = subprocess.run([*COMMAND, command, "-"], **streams)
    assert done.returncode == 1
    assert done.stderr == b"bytebudget: standard output: No space left on device\n"


def test_fit_reads_a_pipe_and_writes_utf_8_in_any_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    request = REQUEST | {"user": "\ud83d"}
    given = {"input": json.dumps(request).encode(), "env": environment, "capture_output": True}
    assert json.loads(subprocess.run([*COMMAND, "fit", "-"], **given).stdout) == request
    done = subprocess.run([*COMMAND, "simulate", "-", "--limit", "1MB"], **given)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is EINVAL there")
def test_a_reader_that_stops_early_gets_no_traceback():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "explain", "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(CHAT.dumps(REQUEST))
        process.stdin.close()
        assert process.stderr.read() == b""


def test_diff_of_an_appended_request_loses_nothing(run, wire):
    report = run("diff", *(wire.request(wire.agent(n, 5000)) for n in (3, 4)), "--json").json
    assert (report["verdict"], report["path"], report["tokens_lost"]) == ("appended", None, 0)


def test_diff_finds_the_clock_in_a_system_prompt(run, wire):
    pair = [wire.request(wire.agent(3), f"{words(100)} It is 10:0{n}.") for n in (1, 2)]
    report = run("diff", *pair, "--json").json
    assert (report["verdict"], report["character"]) == ("system", 111)
    assert report["tokens_kept"] < report["tokens_lost"]
    assert "It is 10:02." in run("diff", *pair).out


def test_diff_names_the_message_the_tool_or_the_model(run):
    first = CHAT.request(CHAT.agent(4, text=2000))

    def against(old, new):
        second = json.dumps(first).replace(old, new).encode()
        report = run("diff", first, second, "--json").json
        return report["verdict"], report["path"], report["tokens_kept"] > 0

    assert against(words(2000, 1), "[cleared]") == ("message", "messages[5].content", True)
    assert against('"object"', '"array"') == ("tools", "tools[0].function.parameters.type", False)
    assert against("test-model", "other") == ("model", "model", False)
    assert "formats differ" in run("diff", first, GEMINI.request(GEMINI.agent(1))).status
    assert "only one" in run("diff", "-", "-").status


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "it is empty"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": [{"content": "caf\xe9"}]}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'[{"role": "user"}]', "it holds a list"),
        (b'{"messages": [], "top_p": 1e999}', "1e999 is not finite"),
        (b'{"messages": [], "top_p": NaN}', "NaN is not finite"),
        (b'{"prompt": "Hi"}', "not a model request"),
        (b'{"messages": null}', "shape"),
        (b'{"messages": ["Hi"]}', "shape"),
        (b'{"messages": [{"role": "tool", "content": [1]}]}', "shape"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("command", ["explain", "fit", "simulate"])
def test_a_broken_file_gets_one_line_with_its_name_and_the_cause(run, command, content, cause):
    done = run(command, content, "--limit", "1MB")
    assert done.status.startswith("bytebudget: file1.json: ")
    assert cause in done.status
    assert not done.out


def test_other_slips_are_named(run, tmp_path):
    assert run("explain", "gone.json").status == "bytebudget: gone.json: No such file or directory"
    assert "Did you mean --limit?" in run("explain", "--limt", "1MB", REQUEST).err
    assert "the unit must be" in run("explain", REQUEST, "--limit", "16X").status
    assert 'no "contents"' in run("explain", REQUEST, "--format", "gemini").status
    (tmp_path / "bytebudget.toml").write_text("[providers.x]\nmax_imgs = 3")
    assert "'max_imgs'; did you mean 'max_images'?" in run("explain", REQUEST).status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_request_reads_the_same_however_it_was_saved(run, encoding):
    saved = json.dumps(REQUEST, indent=4, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert run("explain", saved, "--json").json == run("explain", REQUEST, "--json").json


@pytest.mark.parametrize(("size", "limit"), [("16 mib", 2**24), ("16MB", 16_000_000)])
def test_settings_read_the_same_however_they_were_saved(run, size, limit):
    saved = f'  [providers.Mine]\r\n\tlimit = "{size}"'.encode("utf-8-sig")
    report = run("explain", REQUEST, "--config", saved, "--provider", "mine", "--json").json
    assert report["limit"] == limit


def test_text_from_a_file_is_never_obeyed_by_the_terminal(run):
    first, second = (CHAT.request([CHAT.user(f"\x1b[2J{n}")], model="\x1b[2J") for n in (1, 2))
    for arguments in (["explain", first], ["diff", first, second], ["simulate", first]):
        text = run(*arguments, *(["--limit", "1MB"] if len(arguments) == 2 else [])).out
        assert "\x1b" not in text
        assert r"\x1b[2J" in text
