"""An operator in Chromium, the console in a second process, and a guard in this one."""

import re
import shutil
from types import SimpleNamespace

import pytest
from bytebudget import Guard
from bytebudget._observe.usage import record
from bytebudget._store import open_store
from playwright.sync_api import expect, sync_playwright

from tests.support.provider import Provider, grow
from tests.support.wires import CHAT, png
from tests.unit.console.test_console import PAGES, running
from tests.unit.console.test_console_saving import FILE
from tests.unit.observe.test_usage_report import DAY, call, chat

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.servers, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

REQUEST = CHAT.request(CHAT.agent(10, 100_000))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def site(browser, tmp_path):
    config, store = tmp_path / "bytebudget.toml", tmp_path / "store.db"
    config.write_text(FILE)
    guard = Guard(config=config, store=store)
    with running(store, config) as url, browser.new_context() as context:
        page, asked, blocked = context.new_page(), [], []
        page.set_default_timeout(10_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda m: blocked.extend(re.findall("Security Policy", m.text)))
        page.goto(url)
        assert "token" not in page.url
        yield SimpleNamespace(page=page, config=config, store=store, guard=guard)
    assert all(address.startswith(url.partition("?")[0]) for address in asked)
    assert not blocked


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def test_add_edit_switch_and_remove_down_to_the_last_row(site):
    page = site.page

    def fitted():
        return site.guard.fit(REQUEST, url="https://new.example/v1/chat/completions")

    assert fitted().limit is None
    press(page, "Add a row", "link")
    page.get_by_label("Provider").fill("new.example")
    page.get_by_label("Size limit", exact=True).fill("10.5")
    page.get_by_label("Unit of Size limit").select_option("MiB")
    press(page, "Save")
    expect(page.get_by_role("status")).to_contain_text("Saved")
    expect(page.get_by_role("row", name="new.example")).to_contain_text("10.5 MiB")
    assert site.config.read_text() == f'{FILE}\n[providers."new.example"]\nlimit = 11_010_048\n'
    assert fitted().limit == 11_010_048

    press(page, "Add a row", "link")
    page.get_by_label("Provider").fill("new.example")
    page.get_by_label("Model", exact=True).fill("test-*")
    press(page, "Save")
    press(page, "Edit new.example / test-*", "link")
    page.get_by_label("Size limit", exact=True).fill("0.5")
    page.get_by_label("Unit of Size limit").select_option("MB")
    press(page, "Save")
    assert fitted().bytes < fitted().limit == 500_000

    before, switch = site.config.read_text(), page.get_by_role("switch", name="test-*")
    cell = page.get_by_role("cell", name="500 KB")
    expect(switch).to_be_focused()
    with page.expect_navigation():
        page.keyboard.press("Space")
    expect(switch).not_to_be_checked()
    expect(cell).to_have_css("opacity", "0.55")
    assert site.config.read_text().replace("enabled = false\n", "") == before
    assert fitted().request is REQUEST
    expect(switch).to_be_focused()
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(cell).to_have_css("opacity", "1")
    assert (site.config.read_text(), fitted().actions[0].kind) == (before, "offload")

    for name, limit in (("new.example / test-*", 11_010_048), ("new.example", None)):
        press(page, f"Remove {name}", "link")
        press(page, "Remove")
        assert fitted().limit == limit
    assert site.config.read_text().strip() == FILE.strip()
    for name in ("gateway", "anthropic"):
        press(page, f"Remove {name}", "link")
        press(page, "Remove")
    expect(page.get_by_text("No rows yet")).to_be_visible()
    assert site.guard.fit(REQUEST, url="llm.example").limit is None


def test_triggers_a_bad_value_and_a_change_made_meanwhile(site):
    page, field = site.page, site.page.get_by_label("Size trigger", exact=True)
    field.fill("a lot")
    page.get_by_label("Token trigger").fill("60")
    press(page, "Save triggers")
    expect(field).to_be_focused()
    expect(field).to_have_accessible_description(re.compile("Enter a size"))
    expect(page.get_by_label("Token trigger")).to_have_value("60")
    assert site.config.read_text() == FILE

    field.fill("1.2")
    site.config.write_text(f"{FILE}# A colleague was here\n")
    press(page, "Save triggers")
    expect(page.get_by_role("alert")).to_contain_text("changed meanwhile")
    assert site.config.read_text() == f"{FILE}# A colleague was here\n"

    provider = Provider()
    site.guard.send(REQUEST, provider)
    assert not provider.summaries
    field.fill("1.2")
    press(page, "Save triggers")
    site.guard.send(REQUEST, provider)
    assert len(provider.summaries) == 1


def test_offers_and_forgetting_a_learned_limit(site):
    page, where = site.page, {"url": "https://small.example/v1/chat/completions"}
    site.config.write_text('strategy = "offload"\n')
    site.guard.send(REQUEST, Provider(limit=1_000_000), **where)
    site.guard.flush()
    assert site.guard.fit(REQUEST, **where).bytes < 1_000_000
    page.reload()
    learned = page.get_by_role("region", name="Learned limits")
    for fact in ("small.example", "Request too large", "Inferred"):
        expect(learned).to_contain_text(fact)
    expect(learned).to_contain_text("Those that met it (1)")
    press(page, "Forget Size limit, small.example test-model")
    expect(learned).to_contain_text("Nothing learned")
    assert site.guard.fit(REQUEST, **where).limit is None

    for name in ("small.example", "vercel"):
        press(page, f"Add {name}")
        expect(page.get_by_role("switch", name=name)).to_be_checked()
        expect(page.get_by_role("button", name=f"Add {name}")).to_have_count(0)
    expect(page.get_by_role("row", name="vercel")).to_contain_text(
        re.compile("No host.*4.5 MB", re.S)
    )
    press(page, "small.example", "switch")
    assert site.guard.fit(CHAT.request(CHAT.agent(40, 10**6)), **where).actions == ()


def test_requests_and_cache_in_both_languages_and_themes_on_a_narrow_screen(site):
    page, name = site.page, '"><img src=x>\u202e{{7*7}}' + "w" * 200
    for strategy in ("compact", "offload"):
        guard = Guard(store=site.store, limit="300KB", strategy=strategy, namespace=strategy)
        grow(guard, Provider(), 13, lambda n: CHAT.step(n, "ok", CHAT.image(png(20_000, n))))
    record(open_store(site.store), call(chat(750), model=name, host=name.replace("*", "")))
    record(open_store(site.store), call(chat(250), model="gpt-4o", ago=20 * DAY))
    open_store(site.store).flush()

    press(page, "Requests", "link")
    for kind in ("compact", "offload"):
        expect(page.locator(f".chart .{kind}")).to_have_count(1)
    expect(page.get_by_role("row", name="Compaction")).to_contain_text(re.compile("KB → .* KB"))
    expect(page.locator(".meter .near").first).to_have_css("fill", "rgb(240, 160, 32)")
    page.get_by_label("Model").select_option(name)
    press(page, "Show")
    expect(page.get_by_role("rowheader")).to_contain_text(r'"><img src=x>\u202e{{7*7}}')

    press(page, "Cache", "link")
    expect(page.get_by_role("region", name="Last 7 days")).not_to_contain_text("gpt-4o")
    expect(page.get_by_role("row", name="gpt-4o")).to_contain_text("25%")

    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    press(page, "中文", "link")
    press(page, "主题：自动", "link")
    page.set_viewport_size({"width": 340, "height": 700})
    for address in PAGES:
        page.goto(f"{page.url.rpartition('/')[0]}/{address}")
        expect(page.get_by_role("navigation")).to_contain_text("限额")
        expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
        expect(page.locator("main img")).to_have_count(0)
        edges = "all => Math.max(...all.map(e => e.getBoundingClientRect().right))"
        assert (
            page.locator("main :is(a, button, input, select, bdi, td)").evaluate_all(edges) <= 340
        )
