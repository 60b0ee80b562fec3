import json
import shutil
import subprocess
import sys

import pytest

from tests.support.pictures import load, quadrants, raw_png, save
from tests.support.wires import words

WIDE = save(quadrants(3000, 300))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "fine.png").write_bytes(save(quadrants()))
    command = [sys.executable, "-c", "from bytebudget.cli import main; main()", "compress"]
    return lambda *args: subprocess.run(
        [*command, *args], cwd=tmp_path, capture_output=True, text=True
    )


def test_a_copy_is_written_and_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "wide.small.png").write_bytes(b"mine")
    done = run("wide.png", "fine.png")
    assert (done.returncode, done.stderr) == (0, "")
    assert "2048x205, wide.small-2.png" in done.stdout
    assert "needs nothing" in done.stdout
    assert (tmp_path / "wide.png").read_bytes() == WIDE
    assert (tmp_path / "wide.small.png").read_bytes() == b"mine"
    assert len(list(tmp_path.iterdir())) == 4


def test_json_gives_sizes_before_and_after(run, tmp_path):
    [report] = json.loads(run("wide.png", "--json", "--out", "a/b", "--provider", "bedrock").stdout)
    copy = (tmp_path / "a/b/wide.small.png").read_bytes()
    assert (report["bytes_before"], report["bytes_after"]) == (len(WIDE), len(copy))
    assert report["width"] == load(copy).width == 2000


def test_a_retina_screenshot_of_text_does_not_grow(run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1440, "height": 900}, device_scale_factor=2)
        for name, size in (("large.png", 24), ("small.png", 14)):
            lines = "".join(f"<p>{words(300, seed)}" for seed in range(40))
            page.set_content(f"<body style='font: {size}px/1.5 sans-serif'>{lines}")
            page.screenshot(path=tmp_path / name)
    for report in json.loads(run("large.png", "small.png", "--json").stdout):
        written = tmp_path / (report["output"] or report["file"])
        assert written.stat().st_size == report["bytes_after"] <= report["bytes_before"]


def test_a_bad_file_is_named_and_the_rest_go_on(run, tmp_path):
    (tmp_path / "text.png").write_text("<html>")
    (tmp_path / "huge.png").write_bytes(raw_png(50_000, 50_000))
    done = run("text.png", "huge.png", "gone\x1b[2J.png", "wide.png")
    assert done.returncode == 1
    names = [line.split(":")[0] for line in done.stderr.splitlines()]
    assert names == ["text.png", "huge.png", "gone\\x1b[2J.png"]
    assert (tmp_path / "wide.small.png").exists()


def test_a_bad_option_is_named(run):
    done = run("wide.png", "--provider", "antropic")
    assert done.returncode == 1
    assert done.stderr == "bytebudget: unknown provider 'antropic'; did you mean 'anthropic'?\n"
