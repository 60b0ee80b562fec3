import copy
import json
import random
import re
import subprocess
import sys

import pytest
from bytebudget import Guard, estimate

from tests.support.pictures import noise, pdf, save
from tests.support.provider import rewrites
from tests.support.wires import (
    ANTHROPIC,
    CHAT,
    GEMINI,
    RESPONSES,
    b64,
    decoded,
    images_in,
    notes_in,
    png,
    words,
)

MiB = 2**20


def offload(**settings):
    return Guard(strategy="offload", **settings)


def fits(guard, wire, steps, image_bytes):
    """The fitted request of each call of a growing conversation."""
    messages = wire.agent(0)
    for n in range(steps):
        messages = messages + wire.step(n, "ok", wire.image(png(image_bytes, n)))
        yield guard.fit(wire.request(messages))


def seeds_of(request, size, among=range(60)):
    sent = {decoded(image) for image in images_in(request)}
    return [n for n in among if png(size, n) in sent]


def test_a_request_within_its_budget_is_the_callers_own(wire):
    request = wire.request(wire.agent(7, MiB))
    fitted = offload(limit="10MiB").fit(request)
    assert fitted.request is request
    assert (fitted.bytes, fitted.limit, fitted.actions) == (len(wire.dumps(request)), 10 * MiB, ())


def test_the_eighth_screenshot_drops_six_and_the_next_five_calls_append(wire):
    calls = list(fits(offload(limit="10MiB"), wire, 14, MiB))
    assert [len(images_in(fitted.request)) for fitted in calls] == [*range(1, 8), *range(2, 8), 2]
    assert 2.6 < calls[7].bytes / MiB < 2.8
    assert rewrites([fitted.request[wire.key] for fitted in calls[7:13]]) == 0
    (batch,), (again,) = calls[7].actions, calls[8].actions
    assert (batch.kind, batch.reason, batch.count, batch.repeated) == ("offload", "limit", 6, False)
    assert (batch.bytes_after, batch.cache_lost) == (calls[7].bytes, True)
    assert again.repeated
    assert not again.cache_lost


@pytest.mark.parametrize(("target_turns", "kept"), [(0, 9), (3, 6), (50, 3)])
def test_target_turns_sets_how_deep_a_batch_goes(target_turns, kept):
    *_, last = fits(offload(limit=1_400_000, target_turns=target_turns), CHAT, 10, 100_000)
    assert len(images_in(last.request)) == kept


def test_with_no_limit_known_the_budget_is_40_mib():
    assert not offload().fit(CHAT.request(CHAT.agent(29, MiB))).actions
    fitted = offload().fit(CHAT.request(CHAT.agent(30, MiB)))
    assert fitted.limit is None
    assert fitted.bytes <= 16 * MiB


def test_a_system_prompt_of_varying_length_moves_no_decision(wire):
    messages = wire.agent(25, 100_000)
    guard = offload(limit=1_000_000)
    sent = [guard.fit(wire.request(messages, words(length))).request for length in (10, 900, 9000)]
    assert len({tuple(notes_in(request)) for request in sent}) == 1


def test_images_go_before_documents(wire):
    messages = [*wire.agent(0), *wire.step(99, "ok", wire.pdf(pdf(1) + bytes(10_000)))]
    messages += wire.agent(10, 100_000)[1:]
    fitted = offload(limit=1_300_000).fit(wire.request(messages))
    assert {note.split()[1] for note in notes_in(fitted.request)} == {"image"}


def test_the_task_and_the_last_two_steps_keep_their_media(wire):
    messages = wire.agent(9, 100_000, first=1)
    messages[0] = wire.user("Make it look like this.", wire.image(png(100_000, 0)))
    fitted = offload(limit=500_000).fit(wire.request(messages))
    assert seeds_of(fitted.request, 100_000) == [0, 8, 9]


def test_protected_media_go_only_as_far_as_needed(wire):
    messages = wire.agent(9, 100_000, first=1)
    messages[0] = wire.user("Make it look like this.", wire.image(png(100_000, 0)))
    request = wire.request(messages)
    assert seeds_of(offload(limit=300_000).fit(request).request, 100_000) == [0, 9]
    assert seeds_of(offload(limit=200_000).fit(request).request, 100_000) == [9]


def test_the_newest_image_is_compressed_before_it_is_given_up(wire):
    messages = [*wire.agent(1, 5000), *wire.step(1, "ok", wire.image(save(noise(900, 600))))]
    fitted = offload(limit=600_000).fit(wire.request(messages))
    wire.check(fitted.request)
    assert fitted.bytes <= 600_000
    assert decoded(images_in(fitted.request)[-1]).startswith((b"\xff\xd8", b"RIFF"))
    assert [event.kind for event in fitted.actions][-1] == "repair"


def test_a_document_that_can_never_fit_takes_nothing_with_it(wire):
    messages = [*wire.agent(1, 5000), *wire.step(1, "ok", wire.pdf(pdf(1) + bytes(900_000)))]
    if wire is CHAT:  # where only the user can bring a document
        messages += [CHAT.answer("It will not open."), CHAT.user("Go on without it.")]
    fitted = offload(limit=500_000).fit(wire.request(messages))
    assert len(images_in(fitted.request)) == 1
    assert fitted.bytes < 20_000


def test_what_people_wrote_is_never_edited_and_the_provider_decides(wire):
    turns = [(wire.user(words(20_000, n)), wire.answer(words(20_000, -n))) for n in range(1, 4)]
    messages = [*(m for turn in turns for m in turn), *wire.agent(5, 20_000)]
    fitted = offload(limit=100_000).fit(wire.request(messages))
    assert fitted.request[wire.key][-len(messages) :][:6] == messages[:6]
    assert not images_in(fitted.request)
    assert fitted.actions[-1].reason == "over_limit"


@pytest.mark.parametrize("cap", [0, 1, 4, 20])
def test_a_count_cap_holds_and_the_newest_frame_stays(wire, cap):
    calls = list(fits(offload(max_images=cap), wire, 45, 500))
    for n, fitted in enumerate(calls):
        seeds = seeds_of(fitted.request, 500)
        assert len(seeds) <= cap
        assert seeds[-1:] == ([n] if cap else [])
    if cap == 20:
        assert rewrites([fitted.request[wire.key] for fitted in calls]) == 2


def test_a_placeholder_describes_the_image_and_recall_finds_it(wire):
    request = wire.request(wire.agent(8, 100_000))
    guard = offload(limit=1_000_000)
    note = notes_in(guard.fit(request).request)[0]
    assert "image/png, 1280x800" in note
    identifier = re.search(r"id (\w+)", note)[1]
    assert guard.recall(request, identifier) == wire.image(png(100_000, 0))
    assert guard.recall(request, "0" * 16) is None


@pytest.mark.parametrize("most", [64, 200, 512])
def test_a_placeholder_keeps_to_its_size(most):
    messages = [CHAT.user("Go.", CHAT.pdf(pdf(1), "报告" * 400)), *CHAT.step(0, "ok")]
    (note,) = notes_in(
        offload(max_documents=0, placeholder_bytes=most).fit(CHAT.request(messages)).request
    )
    assert len(note.encode()) <= most
    assert "id " in note


def test_a_placeholder_keeps_the_cache_marker_and_unknown_fields():
    marker = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    messages = ANTHROPIC.agent(1, 500)
    result = messages[2]["content"][0]
    result["content"][1] |= marker
    result["toolset_name"] = "computer"
    sent = offload(max_images=0).fit(ANTHROPIC.request(messages, novel=1)).request
    (result,) = sent["messages"][2]["content"]
    assert result["content"][1].items() >= marker.items()
    assert (result["toolset_name"], sent["novel"]) == ("computer", 1)


def test_a_computer_screenshot_gets_a_stand_in():
    steps = [item for n in range(8) for item in RESPONSES.computer_step(n, png(100_000, n))]
    sent = offload(limit=1_000_000).fit(RESPONSES.request([RESPONSES.user("Go."), *steps])).request
    RESPONSES.check(sent)
    assert [len(image) < 200 for image in images_in(sent)] == [True] * 6 + [False] * 2
    assert len(notes_in(sent)) == 6


def test_under_a_count_cap_a_computer_call_goes_with_its_output_and_reasoning():
    steps = [item for n in range(6) for item in RESPONSES.computer_step(n, png(500, n))]
    sent = offload(max_images=5).fit(RESPONSES.request([RESPONSES.user("Go."), *steps])).request
    RESPONSES.check(sent)
    assert sent["input"][5:] == steps[-6:]
    assert len(notes_in(sent["input"][:5])) == 4


BIG = b64(png(100_000))
URI = f"data:image/png;base64,{BIG}"
WAV = b64(b"RIFF" + bytes(100_000))
FETCHED = {
    "type": "web_fetch_result",
    "url": "https://a.example",
    "content": ANTHROPIC.pdf(bytes(100_000)),
}
NESTED = {
    "type": "content",
    "content": [ANTHROPIC.text("A figure:"), ANTHROPIC.image(png(100_000))],
}
FRAMES = {"frames": [{"image_url": URI, "timestamp_seconds": 0}]}


def said(role, *parts):
    return {"role": role, "content": list(parts)}


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (CHAT, said("user", {"type": "image_url", "image_url": URI})),
        (
            CHAT,
            said("user", {"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}}),
        ),
        (CHAT, said("user", CHAT.pdf(bytes(100_000)))),
        (
            RESPONSES,
            said("user", {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{WAV}"}),
        ),
        (
            RESPONSES,
            {"type": "custom_tool_call_output", "call_id": "c", "output": [RESPONSES.remote(URI)]},
        ),
        (RESPONSES, {"type": "image_generation_call", "id": "ig_1", "result": BIG}),
        (RESPONSES, {"type": "code_interpreter_call", "outputs": [{"type": "image", "url": URI}]}),
        (
            RESPONSES,
            {
                "type": "video_read_call_output",
                "call_id": "c",
                "execution": "client",
                "output": FRAMES,
            },
        ),
        (ANTHROPIC, said("assistant", {"type": "web_fetch_tool_result", "content": FETCHED})),
        (ANTHROPIC, said("user", {"type": "document", "source": NESTED})),
        (
            ANTHROPIC,
            said("user", {"type": "document", "source": {"type": "text", "data": words(100_000)}}),
        ),
        (
            GEMINI,
            {"role": "model", "parts": [{"inline_data": {"mime_type": "image/png", "data": BIG}}]},
        ),
    ],
)
def test_media_is_found_wherever_it_can_sit(wire, message):
    later = [*wire.agent(3, first=1)[1:], wire.answer("Done."), wire.user("More.")]
    request = wire.request([*wire.agent(1), message, *later])
    guard = offload(limit=50_000)
    fitted = guard.fit(request)
    assert fitted.bytes < 5000
    (note,) = notes_in(fitted.request)
    assert guard.recall(request, re.search(r"id (\w+)", note)[1])
    assert guard.fit(fitted.request).request is fitted.request


def test_a_fetched_document_stays_a_document():
    fetch = said("assistant", {"type": "web_fetch_tool_result", "content": FETCHED})
    request = ANTHROPIC.request([ANTHROPIC.user("Read it."), fetch, ANTHROPIC.user("And?")])
    sent = offload(limit=50_000).fit(request).request
    document = sent["messages"][1]["content"][0]["content"]["content"]
    assert (document["type"], document["source"]["type"]) == ("document", "text")


def test_what_only_looks_like_media_is_left_alone():
    messages = ANTHROPIC.agent(1)
    messages[1]["content"][0]["input"] = {"content": [ANTHROPIC.image(png(500))]}
    assert not offload(max_images=0).fit(ANTHROPIC.request(messages)).actions


def test_a_signed_image_is_never_edited():
    signed = {"role": "model", "parts": [GEMINI.image(png(500)) | {"thoughtSignature": "abc"}]}
    request = GEMINI.request(
        [GEMINI.user("Draw."), signed, GEMINI.user("Again.", GEMINI.image(png(500, 1)))]
    )
    assert offload(max_images=1).fit(request).request["contents"][1] is signed


def test_sdk_objects_in_the_history_are_read_and_left_as_they_were():
    from openai.types.chat import ChatCompletionMessage

    messages = CHAT.agent(8, 100_000)
    plain = offload(limit=1_000_000).fit(CHAT.request(messages))
    messages = [ChatCompletionMessage(**m) if m["role"] == "assistant" else m for m in messages]
    before = copy.deepcopy(messages)
    assert offload(limit=1_000_000).fit(CHAT.request(messages)).request == plain.request
    assert messages == before


def test_another_process_sends_the_same_bytes(tmp_path):
    request = CHAT.request(CHAT.agent(20, 100_000))
    (tmp_path / "request.json").write_text(json.dumps(request))
    command = [sys.executable, "-m", "bytebudget", "fit", "request.json", "--limit", "1MB"]
    other = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert other.stdout == CHAT.dumps(offload(limit="1MB").fit(request).request)


def test_the_guard_sizes_a_request_as_its_client_writes_it():
    request = CHAT.request([CHAT.user("中文" * 1000)])
    spaced = Guard(ensure_ascii=True, separators=(", ", ": "))
    assert spaced.fit(request).bytes == len(json.dumps(request))


def test_estimate_can_count_remote_images_as_inlined():
    request = CHAT.request(
        [CHAT.user("Look.", CHAT.remote("https://a.example/1.png"), CHAT.image(png(500)))]
    )
    extra = estimate(request, remote_image_bytes=1_650_000) - estimate(request)
    assert extra == 1_650_000 - len("https://a.example/1.png")


@pytest.mark.degrades
@pytest.mark.parametrize(
    "request_", [{"prompt": "secret"}, {"messages": ["secret"]}, {"messages": 3}]
)
def test_a_request_that_cannot_be_read_goes_as_it_is(request_):
    fitted = Guard(limit=1000).fit(request_)
    assert fitted.request is request_
    assert [event.reason for event in fitted.actions] == ["unreadable"]
    assert "secret" not in fitted.actions[0].message


def test_a_refused_document_moves_no_earlier_decision():
    guard = offload(limit="1MB", max_pdf_pages=100)
    for steps in (7, 10):
        messages = ANTHROPIC.agent(steps, 120_000)
        before = guard.fit(ANTHROPIC.request(messages)).request["messages"]
        messages += ANTHROPIC.step(99, "ok", ANTHROPIC.pdf(pdf(120) + bytes(300_000)))
        assert guard.fit(ANTHROPIC.request(messages)).request["messages"][: len(before)] == before


def test_what_went_for_the_window_stays_gone_when_the_limit_makes_room():
    guard, rng, messages, gone = (
        offload(limit="1MB", window=12_000),
        random.Random(18),
        CHAT.agent(0),
        set(),
    )
    for n in range(60):
        size, side = rng.choice([(2000, 1400), (200_000, 200)])
        messages += CHAT.step(n, "ok", CHAT.image(png(size, n, side, side)))
        before, gone = gone, set(notes_in(guard.fit(CHAT.request(messages)).request))
        assert before <= gone


def test_text_documents_are_no_images():
    chunks = [
        {"type": "document", "source": {"type": "text", "data": f"Chunk {n}"}} for n in range(120)
    ]
    request = ANTHROPIC.request(
        [ANTHROPIC.user("Cite.", *chunks, ANTHROPIC.image(png(900, 0, 3840, 2160)))]
    )
    assert not Guard(provider="anthropic", max_images=100).fit(request).actions


@pytest.mark.parametrize(
    ("wire", "more"),
    [
        (ANTHROPIC, {"tools": [{"type": "computer_toolset_20260801"}]}),
        (CHAT, {"cache_control": {"type": "ephemeral"}, "system": "x"}),
    ],
)
def test_the_blocks_tell_the_format_before_any_other_key(wire, more):
    request = {"model": "m", "messages": wire.agent(8, 120_000), **more}
    assert offload(limit="1MB").fit(request).bytes < 10**6


def test_the_latest_signed_reply_keeps_its_document():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    reply = said("assistant", thought, {"type": "web_fetch_tool_result", "content": FETCHED})
    request = ANTHROPIC.request([ANTHROPIC.user("Read it."), reply, ANTHROPIC.user("And?")])
    assert offload(max_documents=0).fit(request).request is request


def test_a_cap_that_cannot_be_met_is_a_warning_and_costs_no_image():
    signed = {"role": "model", "parts": [GEMINI.image(png(500)) | {"thoughtSignature": "a"}] * 5}
    request = GEMINI.request(
        [GEMINI.user("Draw."), signed, GEMINI.user("So?", GEMINI.image(png(500, 1)))]
    )
    fitted = offload(max_images=3).fit(request)
    assert fitted.request is request
    assert "max_images" in fitted.actions[0].message
    assert "window" in offload(window=99).fit(CHAT.request(CHAT.agent(9))).actions[0].message


def test_the_size_of_a_request_whose_input_is_a_string():
    assert offload().fit({"model": "m", "input": "Hi"}).bytes == 26
