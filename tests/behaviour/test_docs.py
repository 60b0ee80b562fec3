"""The docs' examples run, and what they name exists. test_frameworks.py runs the rest."""

import re
from pathlib import Path

import pytest
from bytebudget import Guard
from bytebudget._options import Options

from tests.support.provider import Provider

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name != "integrations.md"],
    ids=lambda page: page.name,
)
def test_the_python_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names, provider = {}, Provider()
    with provider.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        for block in blocks(page, "python"):
            exec(compile(block, page.name, "exec"), names)
        if "client" in names:
            names["client"].close()
    assert not provider.refused


def test_the_settings_files_are_valid(tmp_path):
    files = [block for page in PAGES for block in blocks(page, "toml")]
    assert files
    for text in files:
        (tmp_path / "settings.toml").write_text(text)
        Guard(config=tmp_path / "settings.toml")


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [name for name in Options.__annotations__ if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
        assert not anchor or anchor in anchors
