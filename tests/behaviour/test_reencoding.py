"""`images="auto"`: when bytes are the problem, images shrink before anything is given up."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import pytest
from bytebudget import Guard
from bytebudget._media import decode, work
from bytebudget._media.memo import Memo
from bytebudget._media.pool import pool
from PIL import Image, ImageDraw

from tests.support import pictures
from tests.support.pictures import load, photo, psnr, save
from tests.support.provider import Provider, Rejection
from tests.support.stores import worker
from tests.support.wires import (
    ANTHROPIC,
    CHAT,
    GEMINI,
    RESPONSES,
    decoded,
    images_in,
    notes_in,
    png,
    text_in,
    unmarked,
)

CLAUDE = "claude-sonnet-4-5"
LIMIT = 600_000


@cache
def shot(number, size=(640, 400)):
    """About 100 KB as a PNG, and a fifth of that re-encoded."""
    return save(pictures.screenshot(*size, seed=number), compress_level=1)


def request_of(wire, files, model=CLAUDE):
    messages = wire.agent(0)
    for number, file in enumerate(files):
        messages += wire.step(number, "ok", wire.image(file))
    request = wire.request(messages)
    return request | {key: model for key in ("model", "modelId") if key in request}


def calls(wire, steps, model=CLAUDE):
    return [request_of(wire, map(shot, range(n)), model) for n in range(steps + 1)]


def files_of(request):
    return list(map(decoded, images_in(request)))


def formats_of(request):
    return {load(file).format for file in files_of(request)}


def rewrites(provider):
    histories = [unmarked(got.history) for got in provider.calls]
    return sum(now[: len(before)] != before for before, now in pairwise(histories))


def wait_for_work_ahead():
    deadline = time.monotonic() + 30
    while pool._waiting:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def decodes(monkeypatch):
    """The thread of each decode, in a process that has encoded nothing yet."""
    wait_for_work_ahead()
    threads, real = [], decode.decode

    def counted(*arguments):
        threads.append(threading.current_thread().name)
        return real(*arguments)

    monkeypatch.setattr(decode, "decode", counted)
    forget(monkeypatch)
    return threads


def forget(monkeypatch):
    monkeypatch.setattr(work, "_repaired", Memo(2**28))
    monkeypatch.setattr(work, "_lengths", Memo(2**24))


@pytest.mark.parametrize("strategy", ["compact", "offload", "rolling"])
def test_every_image_stays_in_view_after_one_rewrite(wire, strategy, events):
    guard = Guard(limit=LIMIT, strategy=strategy, on_event=events.append)
    provider = Provider(wire, limit=LIMIT)
    for steps, request in enumerate(calls(wire, 12)):
        guard.send(request, provider)
        assert len(images_in(provider.calls[-1].request)) == steps
    sent = provider.calls[-1].request
    assert len(wire.dumps(request)) > 2 * LIMIT
    assert (rewrites(provider), provider.refused, provider.summaries) == (1, [], [])
    assert not notes_in(sent)
    for number, file in enumerate(files_of(sent)):
        assert psnr(load(file), load(shot(number))) > 26
    first, *later = events.of("repair", "reencode")
    assert first.cache_lost
    assert first.bytes_after < first.bytes_before / 2
    assert not any(event.cache_lost for event in later)
    assert guard.fit(sent).request is sent


@pytest.mark.parametrize(("strategy", "share"), [("compact", 0.8), ("offload", 0.95)])
def test_a_request_is_left_alone_up_to_its_trigger_or_budget(strategy, share):
    request = request_of(CHAT, map(shot, range(4)))
    limit = len(CHAT.dumps(request)) / share
    assert Guard(limit=int(limit) + 20, strategy=strategy).fit(request).request is request
    fitted = Guard(limit=int(limit) - 20, strategy=strategy).fit(request)
    assert [event.reason for event in fitted.actions] == ["reencode"]


def test_a_first_call_is_re_encoded_only_if_it_is_over_a_limit(wire):
    request = wire.request([wire.user("Compare.", *(wire.image(shot(n)) for n in range(4)))])
    size = len(wire.dumps(request))
    for settings in ({"limit": int(size * 1.1)}, {"trigger_bytes": size // 2}):
        assert Guard(**settings).fit(request).request is request
    provider = Provider(wire, limit=size // 2)
    Guard().send(request, provider)
    assert (len(provider.refused), len(images_in(provider.calls[0].request))) == (1, 4)


def test_images_that_a_count_cap_removes_do_not_cause_re_encoding():
    fitted = Guard(limit=LIMIT, max_images=3).fit(calls(CHAT, 12)[-1])
    assert formats_of(fitted.request) == {"PNG"}


def test_repair_keeps_the_images_as_they_are():
    fitted = Guard(limit=LIMIT, images="repair").fit(calls(CHAT, 12)[-1])
    assert formats_of(fitted.request) == {"PNG"}
    assert len(images_in(fitted.request)) < 6


@pytest.mark.parametrize(
    ("model", "settings", "format"),
    [
        (CLAUDE, {}, "WEBP"),
        ("us.anthropic.claude-opus-5-v1:0", {}, "WEBP"),
        ("gpt-5.6", {}, "WEBP"),
        ("qwen3-vl", {"provider": "openrouter"}, "WEBP"),
        ("qwen3-vl", {}, "JPEG"),
        ("grok-5", {"provider": "xai"}, "JPEG"),
        (CLAUDE, {"image_formats": ["png", "jpeg"]}, "JPEG"),
    ],
)
def test_the_format_is_one_that_is_known_to_pass(model, settings, format):
    fitted = Guard(limit=LIMIT, **settings).fit(calls(CHAT, 8, model)[-1])
    assert formats_of(fitted.request) == {format}


@pytest.mark.parametrize(
    ("model", "detail", "size"),
    [
        (CLAUDE, None, (1389, 868)),
        ("gpt-4o", None, (1229, 768)),
        ("gpt-5.6", None, (2880, 1800)),
        ("gpt-5.4", "original", (2880, 1800)),
        ("gpt-5.2", None, (2880, 1800)),
        ("gemini-3-pro", None, (2880, 1800)),
        ("pixtral-12b", None, (2880, 1800)),
    ],
)
def test_an_image_keeps_its_size_or_takes_the_one_that_the_model_sees(model, detail, size):
    request = request_of(CHAT, [png(900_000, 1, 2880, 1800, still=True)], model)
    if detail:
        request["messages"][-1]["content"][-1]["image_url"]["detail"] = detail
    sent = Guard(limit="1MiB").fit(request).request
    assert [load(file).size for file in files_of(sent)] == [size]
    assert not notes_in(sent)  # a click means what it meant before


def test_what_would_not_gain_stays_byte_for_byte():
    damaged = shot(20)[:5000] + bytes(500) + shot(20)[5500:]
    kept = [
        save(pictures.quadrants()),
        save(load(shot(21)), "WEBP", quality=70),
        save(photo(640, 400), "WEBP", quality=20),
        pictures.animation("GIF"),
        png(20_000),
        damaged,
    ]
    sent = Guard(limit=LIMIT).fit(request_of(CHAT, [*kept, *map(shot, range(4))])).request
    assert files_of(sent)[:-4] == kept
    assert {load(file).format for file in files_of(sent)[-4:]} == {"WEBP"}


def test_a_signed_image_stays_as_it_is():
    request = request_of(GEMINI, map(shot, range(6)))
    drawn = GEMINI.image(shot(30)) | {"thoughtSignature": "c2ln"}
    request["contents"][1]["parts"].append(drawn)
    sent = Guard(limit=LIMIT).fit(request).request
    assert sent["contents"][1]["parts"][-1] == drawn
    assert len(images_in(sent)) == 7


@pytest.mark.parametrize("model", [CLAUDE, "qwen3-vl"])
def test_a_photo_stays_upright_and_a_logo_stays_visible(model):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = save(photo(640, 400), "JPEG", quality=100, exif=exif) + b"a camera's own trailer"
    logo = photo(640, 400).convert("RGBA")
    logo.paste((0, 0, 0, 0), (0, 0, 320, 400))
    sent = Guard(limit=300_000).fit(request_of(CHAT, [turned, save(logo)], model)).request
    upright, drawn = map(load, files_of(sent))
    assert psnr(upright, photo(640, 400).rotate(-90, expand=True)) > 26
    assert drawn.getpixel((9, 9))[3] == 0 if model == CLAUDE else drawn.format == "JPEG"
    assert psnr(*(image.crop((330, 0, 640, 400)) for image in (drawn, logo))) > 26


@pytest.mark.parametrize("model", [CLAUDE, "qwen3-vl"])
def test_four_receipts_shrink_together(model):
    receipts = [save(photo(2400, 1800, n), "JPEG", quality=92) for n in range(4)]
    message = CHAT.user("Add up these four receipts.", *map(CHAT.image, receipts))
    provider = Provider(limit=2**20)
    Guard(limit="1MiB").send(CHAT.request([message]) | {"model": model}, provider)
    [got] = provider.received
    assert [min(load(file).size) > 900 for file in files_of(got.request)] == [True] * 4


def test_a_message_that_cannot_fit_goes_as_it_was_written():
    message = CHAT.user("word " * LIMIT, CHAT.image(shot(0)))
    assert Guard(limit=LIMIT).fit(CHAT.request([message])).request["messages"][-1] == message


def test_an_encoding_does_not_depend_on_how_full_the_request_is():
    guard = Guard(limit=LIMIT, strategy="offload")
    sent = [guard.fit(request).request for request in calls(CHAT, 40)[7:]]
    newest = [files_of(request)[-1] for request in sent]
    assert all(files_of(now)[-2] == before for before, now in zip(newest, sent[1:], strict=False))
    assert len(images_in(sent[-1])) < 40


def test_a_smaller_limit_gives_a_retina_screenshot_fewer_bytes_but_not_small_text():
    request = request_of(CHAT, [shot(0, (2880, 1800)), shot(0), png(9_000_000, still=True)])
    large, small = (files_of(Guard(limit=n).fit(request).request) for n in ("14MiB", "1MiB"))
    assert len(small[0]) < 0.75 * len(large[0])
    assert small[1] == files_of(Guard(limit="2MiB").fit(request).request)[1]


def test_red_text_on_black_gets_the_quality_that_it_needs():
    terminal = Image.new("RGB", (2880, 1800), (30, 30, 30))
    for y in range(0, 1800, 32):
        line = " ".join(str(7919 * (y + n) ** 2 % 10**6) for n in range(30))
        ImageDraw.Draw(terminal).text((8, y), line, (205, 49, 49), font_size=24)
    request = request_of(CHAT, [save(terminal), png(900_000, still=True)])
    sent = load(files_of(Guard(limit="1MiB").fit(request).request)[0])
    lossless = terminal.resize(sent.size)
    assert psnr(sent.convert("L"), lossless.convert("L")) > 40


@pytest.mark.parametrize(("ink", "card"), [("black", "white"), ("white", "black")])
def test_text_on_transparency_survives_a_format_that_has_none(ink, card):
    image = Image.new("RGBA", (640, 400))
    image.paste(card, (0, 100, 640, 400))
    image.paste(photo(600, 200), (20, 180))
    ImageDraw.Draw(image).text((10, 20), "TOTAL 1234", ink, font_size=40)
    request = request_of(CHAT, [save(image), png(400_000, still=True)], "qwen3-vl")
    sent = load(files_of(Guard(limit=LIMIT).fit(request).request)[0])
    darkest, lightest = sent.convert("L").crop((0, 0, 300, 90)).getextrema()
    assert (sent.format, lightest - darkest > 100) == ("JPEG", True)


def test_after_a_summary_images_are_still_encoded_as_they_arrive(wire):
    guard, provider = Guard(limit=300_000), Provider(wire, limit=300_000)
    for request in calls(wire, 30):
        guard.send(request, provider)
    assert rewrites(provider) == 1 + len(provider.summaries) > 2
    assert not provider.refused
    for before, summary in pairwise(provider.received):
        assert not summary.is_summary or files_of(summary.request) == files_of(before.request)


def test_a_checkpoint_keeps_an_attachment_that_fits_once_it_is_re_encoded():
    mockup = save(photo(500, 400))
    messages = [CHAT.user("Make it look like this.", CHAT.image(mockup))]
    guard, provider = Guard(limit=300_000), Provider(limit=300_000)
    for number in range(16):
        messages = messages + CHAT.step(number, "ok", CHAT.image(shot(number)))
        guard.send(CHAT.request(messages) | {"model": CLAUDE}, provider)
    assert provider.summaries
    assert psnr(load(files_of(provider.calls[-1].request)[0]), load(mockup)) > 26


def test_bound_thinking_goes_once_at_the_rewrite():
    guard, messages, seen = Guard(limit=LIMIT, bound_thinking=True), ANTHROPIC.agent(0), []
    for number in range(10):
        reply, result = ANTHROPIC.step(number, "ok", ANTHROPIC.image(shot(number)))
        thought = {"type": "thinking", "thinking": "Hm.", "signature": f"s{number}"}
        messages = [*messages, reply | {"content": [thought, *reply["content"]]}, result]
        sent = guard.fit(ANTHROPIC.request(messages)).request
        seen.append((formats_of(sent) != {"PNG"}, json.dumps(sent).count('"signature"')))
    at = seen.index((True, 0))
    assert [count for _, count in seen] == [*range(1, at + 1), *range(10 - at)]


def test_the_cap_for_many_images_costs_no_rewrite_once_they_are_smaller(events):
    guard = Guard(limit="1MiB", many_images=4, many_images_edge=2000, on_event=events.append)
    files, provider = [png(500_000, n, 2880, 1800, still=True) for n in range(7)], Provider()
    for steps in range(8):
        guard.send(request_of(CHAT, files[:steps]), provider)
    assert (rewrites(provider), events.of("repair", "many_images")) == (1, [])


# Rejections

WEBP_ERRORS = [
    (400, "Unsupported image format: image/webp"),
    (400, "Failed to load image or audio file"),
    (500, "Failed to load image or audio file"),
    (400, "Request contains an invalid argument."),
    (400, "'url' field must be a base64 encoded image."),
    (400, "Failed to download image from data:image/webp;base64,UklGR"),
    (400, "Image must be PNG or JPEG and less than 5 MB"),
    (500, "Internal Server Error"),
    (422, "cannot identify image file <_io.BytesIO object at 0x7f>"),
]


@pytest.mark.parametrize("error", WEBP_ERRORS, ids=str)
def test_a_conversation_falls_back_from_webp_once(wire, error, events):
    def rule(got):
        if "WEBP" in formats_of(got.request):
            raise Rejection(*error)

    guard = Guard(limit=LIMIT, image_formats=["png", "jpeg", "webp"], on_event=events.append)
    provider = Provider(wire, limit=LIMIT, rule=rule)
    for steps, request in enumerate(calls(wire, 9)):
        guard.send(request, provider)
        assert len(images_in(provider.calls[-1].request)) == steps
    assert (len(provider.refused), rewrites(provider)) == (1, 1)
    assert len(events.of("recover", "image_format")) == 1
    other = request_of(wire, map(shot, range(10, 18)))
    assert formats_of(guard.fit(other).request) == {"WEBP"}


def test_a_summary_model_that_rejects_webp_still_sees_the_images():
    def rule(got):
        if got.request["model"] == "local" and "WEBP" in formats_of(got.request):
            raise Rejection(400, "Failed to load image or audio file")

    guard, provider = Guard(limit=LIMIT, summary_model="local"), Provider(rule=rule)
    for request in calls(CHAT, 24):
        guard.send(request, provider)
    assert [(got.status, formats_of(got.request)) for got in provider.summaries[:2]] == [
        (400, {"WEBP"}),
        (200, {"JPEG"}),
    ]


def test_an_unrelated_error_is_not_put_down_to_webp_that_has_passed():
    guard, provider, (*earlier, last) = Guard(limit=LIMIT), Provider(), calls(CHAT, 9)
    for request in earlier:
        guard.send(request, provider)

    def rule(got):
        raise Rejection(400, "Unknown parameter: 'temprature'.")

    with pytest.raises(Rejection, match="temprature"):
        guard.send(last, failing := Provider(rule=rule))
    assert len(failing.received) == 1


def test_a_rejected_image_is_left_out_though_the_provider_saw_it_re_encoded(wire):
    guard, requests = Guard(limit=LIMIT), calls(wire, 10)
    flagged = images_in(guard.fit(requests[8]).request)[-1]

    def rule(got):
        if flagged in images_in(got.request):
            raise Rejection(400, "Could not process image")

    provider = Provider(wire, rule=rule)
    for request in requests:
        guard.send(request, provider)
    assert (len(provider.refused), len(images_in(provider.calls[-1].request))) == (1, 9)
    assert "would refuse it" in text_in(provider.calls[-1].request)


def test_a_502_that_repeats_on_the_largest_body_gets_a_try_with_smaller_images():
    def rule(got):
        if len(got.body) > LIMIT:
            raise Rejection(502, "Bad Gateway")

    guard, provider, failures = Guard(), Provider(rule=rule), 0
    for steps, request in enumerate(calls(CHAT, 10)):
        try:
            guard.send(request, provider)
        except Rejection:
            failures += 1
            guard.send(request, provider)
        assert len(images_in(provider.calls[-1].request)) == steps
    assert (failures, len(provider.refused)) == (1, 2)


def test_recall_gives_the_original_of_an_image_that_was_re_encoded_first():
    guard, request = Guard(limit=150_000, strategy="offload"), calls(CHAT, 12)[-1]
    note = notes_in(guard.fit(request).request)[0]
    assert guard.recall(request, note.split("id ")[1][:16]) == CHAT.image(shot(0))


# Work


def test_the_first_rewrite_waits_for_its_new_image_alone_and_none_is_encoded_twice(decodes):
    guard, provider = Guard(limit=LIMIT), Provider(RESPONSES)
    for request in calls(RESPONSES, 12):
        before = len(decodes)
        guard.send(json.loads(json.dumps(request)), provider)
        wait_for_work_ahead()
        assert sum("ahead" not in name for name in decodes[before:]) <= 1
    assert len(decodes) == 12
    assert sum("ahead" in name for name in decodes) >= 3


def test_no_work_is_done_far_from_the_trigger(decodes):
    Guard(limit="20MB").fit(calls(CHAT, 8)[-1])
    wait_for_work_ahead()
    assert not decodes


def test_with_a_shared_store_a_new_worker_encodes_only_what_it_sends(
    shared_spec, decodes, monkeypatch
):
    options, request = {"limit": 300_000, "strategy": "offload"}, calls(CHAT, 30)[-1]
    first = worker(shared_spec, **options)
    sent = first.fit(request).request
    first._context.store.flush()
    forget(monkeypatch)
    decodes.clear()
    assert worker(shared_spec, **options).fit(request).request == sent
    assert len(decodes) == len(images_in(sent)) < 15


def test_a_huge_image_does_not_hold_up_the_others(decodes, monkeypatch):
    release, counted = threading.Event(), decode.decode

    def slowly(file, header, size):
        assert header.width < 5000 or release.wait(30)
        return counted(file, header, size)

    monkeypatch.setattr(decode, "decode", slowly)
    huge = request_of(CHAT, [png(400_000, n, 6000, 4000, still=True) for n in range(3)])
    with ThreadPoolExecutor(20) as users:
        waiting = [users.submit(Guard(limit=LIMIT - n).fit, huge) for n in range(17)]
        try:
            assert len(images_in(Guard(limit=LIMIT).fit(calls(CHAT, 8)[-1]).request)) == 8
            assert not any(future.done() for future in waiting)
        finally:
            release.set()


def test_a_second_process_sends_the_same_bytes_even_after_its_main_thread_has_ended():
    request = calls(CHAT, 24)[-1]
    code = """
import json, sys, threading, bytebudget
def fit(request):
    threading.main_thread().join()
    print(json.dumps(bytebudget.Guard(limit=300_000, strategy="offload").fit(request).request))
bytebudget.Guard()
threading.Thread(target=fit, args=[json.load(sys.stdin)]).start()
"""
    printed = subprocess.check_output([sys.executable, "-c", code], input=CHAT.dumps(request))
    guard = Guard(limit=300_000, strategy="offload")
    grown = [guard.fit(each).request for each in calls(CHAT, 24)]
    assert json.loads(printed) == grown[-1]
