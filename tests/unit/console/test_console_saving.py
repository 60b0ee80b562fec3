"""A save changes what it was asked to, and nothing else of the file."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from bytebudget import SettingsError
from bytebudget._config.settings import parse_size
from bytebudget.console.display import size_ticks, spell_size
from bytebudget.console.editing import edited
from bytebudget.console.fields import as_form, changed_by
from bytebudget.console.rows import rows_of
from bytebudget.console.saving import Conflict, read, save
from hypothesis import given
from hypothesis import strategies as st

FILE = """\
# Our limits

trigger_ratio = 0.75 # agreed with finance

# The company gateway
[providers.gateway]
hosts = ["llm.example"]
limit = "16 mib"  # nginx says "no #more"

# Its small model
[providers.gateway.models."mini*"]
window = 128_000

# Direct
[providers.anthropic]
limit = "32MB"
"""
GATEWAY = ("providers", "gateway")
LAYOUTS = {
    "usual": FILE,
    "empty": "",
    "indented": re.sub("(?m)^(?=.)", "\t", FILE),
    "no last newline": FILE.rstrip(),
    "crlf": FILE.replace("\n", "\r\n"),
    "comments only": "# To do\n",
    "out of order": "[providers.a]\nwindow = 9\n# b\n[providers.b]\n# m\n[providers.a.models.m]\n",
    "model only": "# m\n[providers.a.models.m]\nlimit = 9000\n",
    "inline": "[providers]\na = { limit = 9000, models = { m = { window = 5 } } } # a\nb = {}\n",
    "dotted": "providers.a.limit = 9000 # a\nproviders.b.models.m.window = 5\n",
    "dotted in a table": "[providers.a]\nlimit = 9000\nmodels.m.window = 5 # m\n",
    "long list": '[providers.a]\nhosts = [\n  "a.example", # old\n  "b.example",\n]\n',
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "bytebudget.toml").write_bytes(FILE.encode())
    return tmp_path / "bytebudget.toml"


def change(path, changes):
    save(path, read(path), changes)


def test_a_new_value_changes_only_that_value():
    assert edited(FILE, {(*GATEWAY, "limit"): 11010048}) == FILE.replace('"16 mib"', "11_010_048")


def test_a_new_key_stays_above_the_next_table_s_comment():
    after = edited(FILE, {(*GATEWAY, "window"): 9, ("strategy",): "offload"})
    expected = FILE.replace('#more"\n', '#more"\nwindow = 9\n')
    assert after == expected.replace("finance\n", 'finance\nstrategy = "offload"\n')


def test_a_new_table_comes_between_no_comment_and_its_table():
    after = edited(FILE, {(*GATEWAY, "models", "large", "window"): 9})
    assert "# Direct\n[providers.anthropic]" in after
    assert "128_000\n\n[providers.gateway.models.large]\nwindow = 9\n\n# Direct" in after


@pytest.mark.parametrize("head", ["", "# Our limits\n\n"])
@pytest.mark.parametrize("table", ["# About a\n[providers.a]\n", "[providers.a]\n"])
def test_the_first_global_key_parts_no_comment_from_its_table(head, table):
    assert edited(head + table, {("window",): 9}) == f"{head}window = 9\n\n{table}"


def test_equal_comments_all_stay():
    after = edited("limit = 1 # ask\nwindow = 2 # ask\n", {("limit",): 3, ("window",): None})
    assert after.count("# ask") == 2


@pytest.mark.parametrize("quotes", ["'''", '"""'])
def test_a_string_s_text_is_no_comment(quotes):
    row = f"[providers.a]\nredact = [{quotes}\nfoo # bar\n# it's\n{quotes}, '#1'] # why\n"
    assert edited(f"{row}[providers.b]\n", {("providers", "a"): None}) == "# why\n[providers.b]\n"


@given(*[st.lists(st.sampled_from("abcd"), min_size=1, max_size=4)] * 2, st.booleans())
def test_any_change_to_a_list_keeps_its_comments(old, new, last_comma):
    items = "".join(f'  "{host}", # {host}\n' for host in old)
    items = items if last_comma else "".join(items.rsplit(",", 1))
    after = edited(f"[providers.a]\nhosts = [\n{items}]\n", {("providers", "a", "hosts"): new})
    assert tomllib.loads(after)["providers"]["a"]["hosts"] == new
    assert sorted(re.findall("# (.)", after)) == sorted(old)
    assert after.startswith("[providers.a]\nhosts = [")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_run_of_changes_keeps_the_comments_and_the_other_rows(layout, path):
    def state():
        return {row.path: row.own for row in rows_of(read(path))}

    for seed in range(10):
        rng = random.Random(seed)
        path.write_bytes(LAYOUTS[layout].encode())
        for step in range(5):
            rows, expected = rows_of(read(path)), state()
            row = rng.choice(rows) if rows else None
            action = rng.choice(
                ["add", "model", "set", "clear", "remove", "top"] if row else ["add"]
            )
            if action in ("add", "model"):
                new = (*row.path[:2], "models") if action == "model" else ("providers",)
                new = (*new, f'new."{step}".例')
                change(path, {new[:2]: {}, new: {}})
                expected[new] = {}
            elif action == "remove":
                change(path, row.removed())
                expected = {p: own for p, own in expected.items() if p[: len(row.path)] != row.path}
            elif action == "top":
                change(path, {("min_fill",): 0.5})
                assert read(path).file.settings["min_fill"] == 0.5
            else:
                value = 10**6 + step if action == "set" else None
                change(path, {row.path: {}, (*row.path, "limit"): value})
                expected[row.path] = {k: v for k, v in (row.own | {"limit": value}).items() if v}
            assert state() == expected
        text = path.read_bytes().decode()
        assert sorted(re.findall("#.*", text)) == sorted(re.findall("#.*", LAYOUTS[layout]))
        assert text.count("\r\n") == (text.count("\n") if layout == "crlf" else 0)


def test_off_and_on_again_gives_the_same_bytes(path):
    for index in range(3):
        for on in (False, True):
            change(path, rows_of(read(path))[index].switched(on))
            assert rows_of(read(path))[index].settings["enabled"] is on
        assert path.read_text() == FILE


def test_a_byte_order_mark_and_mixed_line_endings_stay(path):
    before = b"\xef\xbb\xbf# a\r\nlimit = 5000\r\n# b\nwindow = 7\n"
    path.write_bytes(before)
    change(path, {("limit",): 6000})
    assert path.read_bytes() == before.replace(b"5000", b"6000")


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")
def test_a_link_stays_a_link_and_the_file_keeps_its_mode_and_owner(path):
    link = path.with_name("link.toml")
    link.symlink_to(path.name)
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    change(link, {("window",): 7})
    after = path.stat()
    assert link.is_symlink()
    assert "window = 7" in path.read_text()
    assert (after.st_mode, after.st_uid, after.st_gid) == (0o100640, before.st_uid, before.st_gid)
    assert sorted(path.parent.iterdir()) == [path, link]


def test_what_a_guard_would_refuse_is_not_written(path):
    with pytest.raises(SettingsError, match="image_target must be below"):
        change(path, {("image_threshold",): 5000})
    assert path.read_text() == FILE


def test_of_two_saves_from_one_version_one_wins(path):
    base, together = read(path), threading.Barrier(8)

    def attempt(window):
        together.wait()
        try:
            save(path, base, {("window",): window})
        except Conflict:
            return None
        return window

    with ThreadPoolExecutor(8) as pool:
        [winner] = filter(None, pool.map(attempt, range(1, 9)))
    assert read(path).file.settings["window"] == winner
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_file_is_whole_at_every_moment_and_after_a_kill(path):
    script = """
import itertools, pathlib, sys
from bytebudget.console.saving import read, save
path = pathlib.Path(sys.argv[1])
for window in itertools.count(1):
    save(path, read(path), {("window",): window})
"""

    def window():
        text = path.read_text()
        assert re.sub(r"(?m)^window = \d{1,4}\n", "", text, count=1) == FILE
        return tomllib.loads(text).get("window")

    for _ in range(3):
        seen, deadline = {window()}, time.monotonic() + 30
        with subprocess.Popen([sys.executable, "-c", script, path]) as saver:
            try:
                while len(seen) < 15 and time.monotonic() < deadline:
                    seen.add(window())
            finally:
                saver.send_signal(signal.SIGKILL)
        assert len(seen) == 15
        assert window()
    change(path, {("window",): None})  # no lock outlives its holder
    assert path.read_text() == FILE


@given(st.integers(1, 2**53 - 1) | st.integers(1, 10**8), st.floats(1e-9, 1))
def test_a_form_that_is_sent_back_as_it_came_changes_nothing(size, share):
    settings = {"limit": size, "window": size, "min_fill": share, "mid_loop_tokens": False}
    assert changed_by(as_form(settings), settings) == ({}, {})


@pytest.mark.parametrize("text", ["10.5 MiB", "10.3 MiB", "16 MiB", "4.5 MB", "512 KiB", "300 B"])
def test_a_size_is_shown_as_it_was_typed(text):
    assert " ".join(spell_size(parse_size(text))) == text


@given(st.integers(10, 2**50), st.sampled_from(["MB", "MiB"]))
def test_a_chart_has_a_few_ticks_that_all_differ(top, unit):
    ticks = size_ticks(top, unit)
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 5
    assert ticks[-1][0] <= top
