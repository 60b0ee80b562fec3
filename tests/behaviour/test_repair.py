"""What the guard does to images and documents that a provider would refuse."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from bytebudget import Guard
from bytebudget._media import encode

from tests.support.pictures import animation, load, noise, pdf, quadrants, raw_png, save
from tests.support.provider import Provider, grow
from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    decoded,
    files_in,
    images_in,
    notes_in,
    png,
)
from tests.unit.media.test_remote import server  # noqa: F401

SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><rect width="9" height="9"/></svg>'


def fit(wire, *media, **settings):
    """Fit a history with `media` in a tool result, and check that the result is settled."""
    guard = Guard(**settings)
    fitted = guard.fit(wire.request([wire.user("Look."), *wire.step(0, "Here.", *media)]))
    wire.check(fitted.request)
    assert guard.fit(fitted.request).request is fitted.request
    return fitted


def pictures(fitted):
    return [load(decoded(image)) for image in images_in(fitted.request)]


@pytest.fixture
def encodes(monkeypatch):
    """Counts the pictures that are encoded again."""
    count, original = [], encode.encode_to_size
    monkeypatch.setattr(encode, "encode_to_size", lambda *args: count.append(1) or original(*args))
    return count


def test_a_wrong_label_is_corrected_and_the_data_kept(wire):
    jpeg = save(quadrants(), "JPEG")
    fitted = fit(wire, wire.image(jpeg, "image/png"))
    assert fitted.request == wire.request(
        [wire.user("Look."), *wire.step(0, "Here.", wire.image(jpeg, "image/jpeg"))]
    )
    assert [(event.kind, event.reason) for event in fitted.actions] == [("repair", "label")]


@pytest.mark.parametrize(
    ("data", "label"),
    [
        (b"<html>404 Not Found</html>", "image/png"),
        (b"", "image/png"),
        (SVG, "image/svg+xml"),
        (save(noise(64, 64))[:500], "image/png"),
        (raw_png(60_000, 60_000), "image/png"),
    ],
    ids=["html", "empty", "svg", "truncated", "past the pixel limit"],
)
def test_only_the_bad_image_gives_way_to_a_note(wire, data, label):
    fitted = fit(wire, wire.image(data, label), wire.image(png(500)))
    assert list(map(decoded, images_in(fitted.request))) == [png(500)]
    assert "would refuse" in notes_in(fitted.request)[0]


def test_with_images_off_nothing_is_mended(wire):
    assert not fit(wire, wire.image(b"junk"), images="off").actions


@pytest.mark.parametrize(
    ("provider", "data", "label"),
    [
        ("anthropic", save(quadrants(), "BMP"), "image/bmp"),
        ("xai", save(quadrants(), "WEBP"), "image/webp"),
        ("gemini", save(quadrants(), "GIF"), "image/gif"),
        ("openai", animation("GIF"), "image/gif"),
    ],
    ids=["bmp", "webp", "gif", "animated"],
)
def test_a_format_that_the_provider_lacks_is_converted(provider, data, label):
    (picture,) = pictures(fit(CHAT, CHAT.image(data, label), provider=provider))
    assert picture.format in ("PNG", "JPEG")


def test_the_cap_is_on_the_base64_and_quality_goes_before_size():
    jpeg = save(noise(1800, 1300), "JPEG", quality=100)
    assert 3_932_161 < len(jpeg) < 5_000_000
    fitted = fit(BEDROCK, BEDROCK.image(jpeg, "image/jpeg"), provider="bedrock")
    assert len(images_in(fitted.request)[0]) * 4 / 3 <= 5_000_000
    assert pictures(fitted)[0].size == (1800, 1300)
    assert not notes_in(fitted.request)


def test_a_length_cap_set_by_the_user_is_no_corruption():
    fitted = fit(CHAT, CHAT.image(save(noise(300, 300))), max_image_bytes=65_000)
    assert len(images_in(fitted.request)[0]) <= 65_000


def test_a_tall_screenshot_is_scaled_with_a_note_of_the_factor(wire):
    fitted = fit(wire, wire.image(save(quadrants(1440, 8570))), provider="anthropic")
    assert pictures(fitted)[0].size == (1344, 8000)
    factor = float(re.search(r"scaled by ([\d.]+\d)", notes_in(fitted.request)[0])[1])
    assert abs(8000 / factor - 8570) < 1


def test_a_screen_that_the_provider_takes_keeps_its_pixels():
    assert not fit(
        ANTHROPIC, ANTHROPIC.image(png(9000, 0, 2560, 1600)), provider="anthropic"
    ).actions


def test_a_limit_in_patches():
    (picture,) = pictures(fit(CHAT, CHAT.image(png(9000, 0, 5444, 6200)), provider="openai"))
    assert 29_000 < -(-picture.width // 32) * -(-picture.height // 32) <= 30_000


@pytest.mark.parametrize(
    ("small", "max_images", "edge"), [(19, None, 4832), (20, None, 2000), (25, 20, 4832)]
)
def test_the_pixel_cap_tightens_with_the_count_of_images_sent(small, max_images, edge):
    messages = [ANTHROPIC.user("Look.", ANTHROPIC.image(png(9000, 0, 4832, 2756)))]
    for n in range(small):
        messages += ANTHROPIC.step(n, "ok", ANTHROPIC.image(png(300, n, 64, 64)))
    fitted = Guard(provider="bedrock", max_images=max_images).fit(ANTHROPIC.request(messages))
    assert pictures(fitted)[0].width == edge


def test_compress_applies_the_rule_to_every_image(wire):
    large, small = save(noise(1000, 700)), save(quadrants())
    assert not fit(wire, wire.image(large)).actions
    first, second = map(
        decoded,
        images_in(fit(wire, wire.image(large), wire.image(small), images="compress").request),
    )
    assert len(first) <= 1.2 * 2**20
    assert second == small


def test_an_image_is_processed_once_and_not_at_all_if_it_is_offloaded(encodes):
    messages = CHAT.agent(0)
    for n in range(12):
        messages += CHAT.step(n, "ok", CHAT.image(save(noise(200, 200, seed=1000 + n))))
    guard = Guard(max_image_bytes=50_000, limit=300_000, strategy="offload", images="repair")
    fitted = guard.fit(CHAT.request(messages))
    assert len(encodes) == len(images_in(fitted.request)) < 12
    assert guard.fit(json.loads(CHAT.dumps(CHAT.request(messages)))).request == fitted.request
    assert len(encodes) == len(images_in(fitted.request))


def test_a_restart_does_not_change_the_prefix(tmp_path):
    messages = [
        CHAT.user(
            "Look.", CHAT.image(save(quadrants(900, 9000))), CHAT.image(save(noise(99, 99), "BMP"))
        )
    ]
    (tmp_path / "next.json").write_bytes(CHAT.dumps(CHAT.request([*messages, *CHAT.step(0, "ok")])))
    command = [sys.executable, "-m", "bytebudget", "fit", "next.json", "--provider", "anthropic"]
    later = json.loads(
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    )
    fitted = asyncio.run(Guard(provider="anthropic").afit(CHAT.request(messages)))
    assert len(fitted.actions) == 2
    assert later["messages"][:2] == fitted.request["messages"]


def documents(request):
    return list(files_in(request, b"%PDF"))


def test_a_pdf_over_the_page_cap_gives_way_to_a_note_in_summaries_too(wire):
    provider, guard = Provider(wire), Guard(max_pdf_pages=100)
    messages = [
        wire.user("Read.", wire.pdf(pdf(101)), wire.pdf(pdf(100), "other")),
        *wire.agent(2)[1:],
    ]
    guard.send(wire.request(messages), provider)
    guard.compact(wire.request(messages), provider)
    assert [len(documents(got.request)) for got in provider.received] == [1, 1]


def test_pages_add_up_and_the_oldest_go(wire):
    provider = Provider(wire)
    grow(Guard(max_pdf_pages=100), provider, 9, lambda n: wire.step(n, "ok", wire.pdf(pdf(20 + n))))
    assert [len(documents(got.request)) for got in provider.calls] == [1, 2, 3, 4, 2, 3, 4, 2, 3]


def test_pdfs_count_in_the_byte_budget(wire):
    provider = Provider(wire, limit=400_000)
    grow(
        Guard(limit=400_000, strategy="offload"),
        provider,
        12,
        lambda n: wire.step(n, "ok", wire.pdf(pdf(1) + bytes(50_000 + n))),
    )
    assert not provider.refused


@pytest.mark.parametrize(("target_turns", "kept"), [(None, 2), (0, 5)])
def test_six_documents_on_bedrock(target_turns, kept):
    provider, guard = Provider(BEDROCK), Guard(provider="bedrock", target_turns=target_turns)
    grow(
        guard,
        provider,
        6,
        lambda n: [
            BEDROCK.answer("Next."),
            BEDROCK.user("This.", BEDROCK.pdf(pdf(n + 1), f"d{n}")),
        ],
    )
    sent = provider.calls[-1].request
    assert documents(sent) == [pdf(n + 1) for n in range(6 - kept, 6)]
    assert "from d0" in notes_in(sent)[0]


@pytest.mark.parametrize(
    "data", [b"%PDF-1.7 junk", pdf(3, password="x"), b""], ids=["junk", "locked", "empty"]
)
def test_an_unreadable_pdf_never_raises(wire, data):
    assert not fit(wire, wire.pdf(data), max_pdf_pages=100, window=100_000).actions


def test_a_named_image_in_a_gemini_response_leaves_no_reference_behind():
    image = {"inlineData": GEMINI.image(png(500))["inlineData"] | {"displayName": "shot.png"}}
    messages = [GEMINI.user("Go."), *GEMINI.step(0, {"$ref": "shot.png"}, image)]
    sent = Guard(max_images=0).fit(GEMINI.request(messages)).request
    assert b"$ref" not in GEMINI.dumps(sent)


def test_remote_images_are_inlined_on_request_sync_and_async(wire, server):  # noqa: F811
    if not hasattr(wire, "remote"):
        pytest.skip("this format has no remote images")
    request = wire.request([wire.user("Look.", wire.remote(server.url))])
    assert not Guard().fit(request).actions
    assert not Guard(inline_urls=True).fit(request).actions  # loopback is not public
    assert not server.seen
    guard = Guard(inline_urls=True, allow_hosts=["127.0.0.1"])
    fitted = asyncio.run(guard.afit(request))
    assert fitted.request == guard.fit(request).request
    assert fitted.request == wire.request([wire.user("Look.", wire.image(save(quadrants())))])
    assert (fitted.actions[0].kind, len(server.seen)) == ("inline", 1)


def test_a_remote_image_that_will_be_offloaded_is_not_downloaded(server):  # noqa: F811
    messages = CHAT.agent(0)
    for n in range(5):
        messages += CHAT.step(n, "ok", CHAT.remote(f"{server.url}/{n}.png"))
    fitted = Guard(inline_urls=True, allow_hosts=["127.0.0.1"], max_images=4).fit(
        CHAT.request(messages)
    )
    assert len(server.seen) == len(images_in(fitted.request)) == 2
    assert "/0.png" in notes_in(fitted.request)[0]


def test_no_image_is_given_up_for_growth_that_does_not_come(server):  # noqa: F811
    messages = CHAT.agent(0)
    for n in range(4):
        tall = CHAT.image(png(30_000, n, 1440, 8570))
        messages += CHAT.step(n, "ok", tall, CHAT.remote(f"{server.url}/{n}.png"))
    remote = {"inline_urls": True, "allow_hosts": ["127.0.0.1"]}
    fitted = Guard(limit="1MiB", provider="anthropic", **remote).fit(CHAT.request(messages))
    assert len(images_in(fitted.request)) == 8


def test_the_call_that_lowers_the_pixel_cap_reports_the_rewrite():
    messages, guard, lost = (
        [CHAT.user("Look.", CHAT.image(png(900, 0, 3840, 2160)))],
        Guard(provider="anthropic"),
        [],
    )
    for n in range(22):
        messages += CHAT.step(n, "ok", CHAT.image(png(300, n, 64, 64)))
        lost += [n for event in guard.fit(CHAT.request(messages)).actions if event.cache_lost]
    assert lost == [19]


def test_an_image_that_the_provider_will_not_scale_is_scaled_to_the_models_size():
    messages = [
        ANTHROPIC.user("Go."),
        *ANTHROPIC.step(0, "ok", ANTHROPIC.image(png(900, 0, 3840, 2160))),
    ]
    messages[2]["content"][0]["toolset_name"] = "computer"
    fitted = Guard().fit(ANTHROPIC.request(messages, model="claude-opus-4-7"))
    assert pictures(fitted)[0].size == (2576, 1449)
