import os
from typing import get_type_hints

import pytest
from bytebudget import Guard, SettingsError
from bytebudget._config.presets import preset_settings, presets
from bytebudget._config.settings import Settings
from bytebudget._options import Options

from tests.support.pictures import pdf
from tests.support.provider import Provider
from tests.support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, images_in, png

HELLO = CHAT.request([CHAT.user("Hello.")])
FILE = """# Our gateways
limit = "30MB"

[providers.deepseek]
limit = "16MiB"

[providers.deepseek.models."deepseek-*"]
limit = "8MiB"

[providers.deepseek.models.deepseek-flash]
limit = "4MiB"

[providers.office]
hosts = ["*.office.example"]
limit = 5000

[providers."localhost:8080"]
limit = 6000
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bytebudget.toml"


def limit_at(guard, url, model="other"):
    return guard.fit(HELLO | {"model": model}, url=url).limit


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("16MiB", 16 * 2**20),
        (" 16 mib ", 16 * 2**20),
        ("16MB", 16_000_000),
        ("10.5 MiB", 11_010_048),
        ("64kb", 64_000),
        ("1_000 B", 1000),
        (16e6, 16_000_000),
        ("10m", 10 * 2**20),
        ("512k", 512 * 2**10),
        ("1G", 2**30),
        ("1.5 M", 3 * 2**19),
        ("10B", 10),
        (1000, 1000),
    ],
)
def test_sizes(given, size):
    assert Guard(limit=given).fit(HELLO).limit == size


@pytest.mark.parametrize(
    ("options", "key", "words"),
    [
        ({"limit": "16 megs"}, "limit", "unit must be"),
        ({"limit": 10}, "limit", 'needs a unit, as in "10MiB"'),
        ({"limit": " 10 "}, "limit", 'needs a unit, as in "10MiB"'),
        ({"limit": 4.5}, "limit", 'needs a unit, as in "4.5MiB"'),
        ({"max_image_bytes": 5}, "max_image_bytes", "needs a unit"),
        ({"trigger_bytes": 999}, "trigger_bytes", "needs a unit"),
        ({"image_target": 500}, "image_target", "needs a unit"),
        ({"limit": "1,5 MB"}, "limit", "expected a size"),
        ({"limit": "4.5"}, "limit", "needs a unit"),
        ({"limit": 0}, "limit", ">= 1"),
        ({"limit": True}, "limit", "bool"),
        ({"limt": 5}, "limt", "did you mean 'limit'"),
        ({"strategy": "trim"}, "strategy", "one of compact, offload, rolling"),
        ({"min_fill": 1.5}, "min_fill", "<= 1"),
        ({"redact": ["("]}, "redact", "missing"),
        ({"image_target": "2MiB"}, "image_target", "below image_threshold"),
        ({"provider": "antropic"}, "provider", "did you mean 'anthropic'"),
        ({"format": "chat"}, "format", "openai-chat"),
        ({"config": "absent.toml"}, "config", "No such file"),
        ({"on_event": []}, "on_event", "list"),
        ({"separators": (",",)}, "separators", "two strings"),
    ],
)
def test_bad_settings_fail_at_construction_and_name_the_key(options, key, words):
    with pytest.raises(SettingsError, match=words) as raised:
        Guard(**options)
    assert raised.value.key == key
    assert key in str(raised.value) or key == "config"


def test_sizes_that_are_small_on_purpose():
    for reserve in (0, "0", 100):
        guard = Guard(trigger_bytes=0, reserve=reserve, placeholder_bytes=100)
        assert guard.fit(HELLO).request is HELLO


def test_the_first_that_applies(file):
    deepseek = "https://api.deepseek.com/chat/completions"
    assert limit_at(Guard(), deepseek) == 48 * 2**20
    file.write_text(FILE)
    guard = Guard()
    assert limit_at(Guard(limit=9000), deepseek, "deepseek-flash") == 9000
    assert limit_at(guard, deepseek, "DeepSeek-Flash") == 4 * 2**20
    assert limit_at(guard, deepseek, "deepseek-pro") == 8 * 2**20
    assert limit_at(guard, deepseek) == 16 * 2**20
    assert limit_at(guard, "https://LLM.office.example:8443/v1") == 5000
    assert limit_at(Guard(provider="office"), None) == 5000
    assert limit_at(guard, "http://localhost:8080") == 6000
    assert limit_at(guard, "http://localhost:9090") == 30_000_000


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "  \n    ").encode(),
        FILE.replace("16MiB", "16 mib")
        .replace("providers.deepseek", "providers.DeepSeek")
        .encode(),
    ],
    ids=["BOM", "CRLF", "indented", "letter case"],
)
def test_a_file_as_people_save_it(file, saved):
    file.write_bytes(saved)
    assert limit_at(Guard(), "api.deepseek.com") == 16 * 2**20


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[providers.a]\nmax_imgs = 3",
            r"\[providers.a\] unknown setting 'max_imgs'; did you mean 'max_images'",
        ),
        ("limit = 16MiB", "line 1"),
        ("limit = 16", 'needs a unit, as in "16MiB"'),
        ("[providers.a.models.gpt-4.1]\nlimit = 3", "in quotes"),
        ("providers = 3", "must hold tables"),
        ("[provider.a]\nlimit = 3", "did you mean 'providers'"),
        ('[providers.a]\nhosts = "a.example"', "must be a list"),
        ("[providers.a]\n[providers.A]", "twice"),
        ('[providers."a.test"]\n[providers."a.test:443"]', "twice"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(file, text, words):
    file.write_text(text)
    with pytest.raises(SettingsError, match=f"bytebudget.toml: .*{words}"):
        Guard()


def test_an_edit_applies_at_once_and_a_broken_one_keeps_the_last_good_settings(file, events):
    guard = Guard(on_event=events.append)
    for limit in (1000, 2000, 3000):
        file.write_text(f"limit = {limit}")
        assert limit_at(guard, None) == limit
    file.write_text("limit = ")
    assert limit_at(guard, None) == 3000
    os.utime(file, (0, 0))
    assert [limit_at(guard, None) for _ in range(3)] == [3000] * 3
    assert [event.reason for event in events] == ["settings"]
    file.unlink()
    assert limit_at(guard, None) is None
    assert "is gone" in events[-1].message


def test_a_row_that_is_switched_off_passes_requests_through(file):
    file.write_text('[providers."a.example"]\nenabled = false\nlimit = 1000')
    provider, request = Provider(), CHAT.request(CHAT.agent(5, 5000))
    assert Guard().fit(request, url="a.example").request is request
    Guard().send(request, provider, url="a.example")
    assert provider.received[0].request is request


@pytest.mark.parametrize(
    ("wire", "url", "limit", "images"),
    [
        (CHAT, "https://my.openai.azure.com/openai/deployments/d/chat/completions", None, 20),
        (CHAT, "https://my.cognitiveservices.azure.com/openai/v1/chat/completions", None, 20),
        (ANTHROPIC, "https://bedrock-mantle.us-east-1.api.aws/v1/messages", 39_000_000, 51),
        (RESPONSES, "https://bedrock-mantle.us-east-1.api.aws/v1/responses", 34_000_000, 51),
        (ANTHROPIC, "https://aiplatform.us.rep.googleapis.com/v1", 30_000_000, 51),
        (ANTHROPIC, "https://aiplatform.eu.rep.googleapis.com/v1", 30_000_000, 51),
        (ANTHROPIC, "https://api.anthropic.com/v1/messages", 128_000_000, 51),
        (
            ANTHROPIC,
            "https://us-east5-aiplatform.googleapis.com/v1/projects/p/publishers/anthropic/models/claude:rawPredict",
            30_000_000,
            51,
        ),
        (
            BEDROCK,
            "https://bedrock-runtime.us-east-1.amazonaws.com/model/m/converse",
            None,
            51,
        ),
        (
            GEMINI,
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            100_000_000,
            51,
        ),
    ],
)
def test_presets_go_by_host_and_route(wire, url, limit, images):
    fitted = Guard().fit(wire.request(wire.agent(51, 300)), url=url)
    assert fitted.limit == limit
    assert images - 12 < len(images_in(fitted.request)) <= images


CONVERSE = "https://bedrock-runtime.us-east-1.amazonaws.com/model/anthropic.claude-opus-5/converse"
GEMINI_API = "generativelanguage.googleapis.com"
VERTEX = "aiplatform.googleapis.com"


def one_image(size):
    return lambda wire: [wire.image(png(size))]


def one_pdf(size):
    return lambda wire: [wire.pdf(pdf(1).ljust(size, b"\n"))]


@pytest.mark.parametrize(
    ("wire", "url", "media"),
    [
        (BEDROCK, CONVERSE, one_pdf(5_000_000)),
        (BEDROCK, CONVERSE, lambda wire: [wire.image(png(50_000, n)) for n in range(29)]),
        (BEDROCK, CONVERSE, one_image(3_932_160)),
        (GEMINI, GEMINI_API, lambda wire: [wire.image(bytes(16_000_000), "video/mp4")]),
        (GEMINI, GEMINI_API, one_pdf(50_000_000)),
        (GEMINI, VERTEX, one_image(7 * 2**20)),
        (ANTHROPIC, VERTEX, one_image(3_932_160)),
        (ANTHROPIC, "api.anthropic.com", one_image(7_864_320)),
        (CHAT, "api.deepseek.com", one_image(32 * 2**20)),
        (CHAT, "api.mistral.ai", one_image(20_000_000)),
        (CHAT, "api.x.ai", one_image(20 * 2**20)),
        (CHAT, "api.z.ai", one_image(5_000_000)),
    ],
)
def test_what_a_provider_takes_goes_out_untouched(wire, url, media):
    request = wire.request([wire.user("What is this?", *media(wire))])
    request |= {"modelId": "us.anthropic.claude-opus-5"} if wire is BEDROCK else {}
    fitted = Guard().fit(request, url=url)
    assert (fitted.request is request, list(fitted.actions)) == (True, [])
    assert wire is not BEDROCK or fitted.limit == 20_000_000


@pytest.mark.parametrize("name", presets())
def test_each_preset_is_valid_and_has_a_source(name):
    assert presets()[name]["source"]
    for row in presets()[name].get("when", [{}]):
        model, format = row.get("models", ["m"])[0], row.get("formats", [""])[0]
        assert Settings(**preset_settings(name, model, format)) != Settings()


def test_the_typed_keywords_are_the_settings():
    assert set(Settings.__struct_fields__) <= set(get_type_hints(Options))
    assert Guard(**dict.fromkeys(get_type_hints(Options))).fit(HELLO).request is HELLO


@pytest.mark.parametrize(
    "host", ["https://GW.example.com/v1", "gw.example.com/", "gw.example.com:443"]
)
def test_a_host_as_people_write_it_beats_an_earlier_pattern(file, host):
    rows = (
        '[providers.all]\nhosts = ["*.example.com"]\nlimit = 9000\n[providers.one]\nlimit = 1000\n'
    )
    file.write_text(f'{rows}hosts = ["{host}"]')
    assert limit_at(Guard(), "https://gw.example.com/v1/chat/completions?to=http://b") == 1000


def test_all_rows_that_cover_a_host_are_laid_over_one_another(file):
    rows = ["anthropic", '"*.com"', '"*.anthropic.com"', '"api.anthropic.com"', "named"]
    for setting in range(1, len(rows) + 1):
        limits = [f"limit = {n + 1}000" if n < setting else "window = 9000" for n in range(5)]
        tables = [f"[providers.{row}]\n{line}\n" for row, line in zip(rows, limits, strict=True)]
        file.write_text("".join(reversed(tables)))
        assert limit_at(Guard(provider="named"), "api.anthropic.com") == setting * 1000


def test_rows_that_disagree_still_guard(file, events):
    file.write_text(
        '[providers."*.test"]\nimage_target = "1.4MiB"\nlimit = 5000\n'
        '[providers."a.test"]\nimage_threshold = "1.3MiB"'
    )
    assert limit_at(Guard(on_event=events.append), "a.test") == 5000
    assert [event.reason for event in events] == ["settings"]


@pytest.mark.parametrize("name", ["GW.example:443", "https://gw.example/v1"])
def test_a_row_s_name_is_read_as_a_host_is(file, name):
    file.write_text(f'[providers."{name}"]\nlimit = 1000')
    assert limit_at(Guard(), "https://gw.example:443/v1") == 1000
    assert limit_at(Guard(provider=name), None) == 1000


def test_edits_still_apply_once_the_named_row_is_gone(file, events):
    file.write_text(FILE)
    guard = Guard(provider="office", on_event=events.append)
    for limit in (1000, 2000):
        file.write_text(f"limit = {limit}")
        assert limit_at(guard, None) == limit
    [warning] = events
    assert "lost the row 'office'" in warning.message
    with pytest.raises(SettingsError, match="unknown provider"):
        Guard(provider="office")


def test_a_gateways_preset_is_laid_over_the_hosts():
    fitted = Guard(provider="Cloudflare").fit(
        CHAT.request(CHAT.agent(51, 300)), url="a.openai.azure.com"
    )
    assert fitted.limit == 100_000_000
    assert len(images_in(fitted.request)) <= 50


@pytest.mark.parametrize(
    ("model", "bound"),
    [
        *[
            (m, True)
            for m in ("claude-fable-5-1", "claude-opus-5-5", "us.anthropic.claude-opus-6-v1:0")
        ],
        *[
            (m, False)
            for m in ("claude-sonnet-4-6", "claude-opus-4-8", "claude-fable-5", "claude-3-7-sonnet")
        ],
    ],
)
def test_which_models_bind_their_thinking(model, bound):
    assert Settings(**preset_settings(None, model)).bound_thinking is bound
