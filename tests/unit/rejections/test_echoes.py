"""`without_echo` on wordings written for these tests (model-labelled), and on real ones."""

import json

import pytest
from bytebudget import Refusal, classify_error
from bytebudget._rejections import echoes
from bytebudget._rejections.classify import mentions
from bytebudget._rejections.echoes import without_echo
from bytebudget._rejections.media_faults import media_fault

from tests.unit.rejections.test_classify import REAL, envelopes

WINDOW = "maximum context length is 1000 tokens"
TYPED = [
    WINDOW,
    "The request body is too large",
    "too many images: the limit is 2",
    "this model does not support image input",
    "The PDF given is not valid",
    "failed to read request body",
    "输入长度超过模型上下文限制",
]
FRAMES = [
    "Blocked by the content filter: {}",
    "Prompt flagged. Text was ...{}... Please rephrase.",
    "{} (guardrail 7)",
    "Invalid value for content: {}",
    "Syntax error near {}",
    "Unexpected text in the tool result: {}",
    "内容审核未通过:{}",
]


def reading(status, body):
    return (
        classify_error(status, body)
        or media_fault(status, body)
        or mentions("garbled", status, body)
    )


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("typed", TYPED)
def test_what_a_server_quotes_is_not_read(typed, frame):
    texts = ["Read the log.", f"12:00 {typed.upper()}.\n12:01 done"]
    for body in envelopes(400, frame.format(typed)):
        assert reading(400, body), body
        for large in (False, True):
            assert not reading(400, without_echo(400, body, texts, large)), body


def test_a_filter_that_is_named_in_another_field():
    body = {"error": {"message": WINDOW, "code": "content_filter"}}
    assert not reading(400, without_echo(400, body, [WINDOW], True))


def test_a_filter_whose_earlier_error_is_in_the_history_too():
    said = f"Blocked by the content filter: {WINDOW}"
    assert not reading(400, without_echo(400, said, [WINDOW, f"Error: {said}"], True))


def test_a_filter_word_in_the_echo_is_not_the_servers_own():
    typed = f"by our policy the {WINDOW}"
    assert not reading(400, without_echo(400, f"Blocked: {typed}", [typed], True))
    assert not reading(400, without_echo(400, f"Oops: {typed}", [typed], False))


def test_a_small_request_is_not_too_large():
    assert not reading(400, without_echo(400, f"Bad request: {WINDOW}", [WINDOW], False))


def test_a_figure_that_only_the_echo_states_is_not_used():
    body = without_echo(400, f"The prompt is too long, near: {WINDOW}", [WINDOW], True)
    assert classify_error(400, body) == Refusal("context_overflow", unit="tokens")


@pytest.mark.parametrize("frame", ["Blocked: {}", "Blocked by the quota policy: {}"])
def test_a_413_stays_a_413(frame):
    body = without_echo(413, frame.format(WINDOW), [WINDOW], True)
    assert classify_error(413, body) == Refusal("body_too_large", unit="bytes")


@pytest.mark.parametrize(
    ("status", "said", "history", "large"),
    [
        (400, "Input is too long for this model", 'raise ValueError("input is too long")', True),
        (400, f"Unexpected error: {WINDOW}", WINDOW, True),
        (400, f"1 validation error detected: {WINDOW}", WINDOW, True),
        (400, "Blocked by policy: the request body is too large", None, True),
        (400, "Blocked by policy: the request body is too large", "the request body", True),
        (400, "messages.3.content.0: Could not process image", "could not process image", False),
        (400, "The image data is not a valid image", None, False),
        (400, "Your input image is not allowed by our safety system", None, False),
        (429, "Tokens per minute: Limit 6000, Requested 9000", None, False),
    ],
)
def test_a_real_rejection_is_believed_though_the_history_holds_it(status, said, history, large):
    body = {"error": {"message": said, "type": "invalid_request_error", "code": "invalid_value"}}
    assert reading(status, body)
    for text in [history] if history else [said, json.dumps(body)]:
        assert without_echo(status, body, [text, text], large) is body


@pytest.mark.skipif(not REAL.exists(), reason="the collection of real errors is absent")
def test_real_errors_are_believed_though_the_history_holds_them_all():
    rows = [json.loads(line) for line in REAL.read_text("utf-8").splitlines()]
    history = [row["body"] for row in rows]
    for row in rows:
        assert without_echo(row["status"], row["body"], history, True) is row["body"], row


def test_the_usual_rejection_does_not_read_the_request():
    texts = iter([WINDOW])
    assert without_echo(400, WINDOW, texts, True) is WINDOW
    assert list(texts) == [WINDOW]


def test_an_echo_is_found_across_chunks(monkeypatch):
    monkeypatch.setattr(echoes, "_CHUNK", 16)
    for offset in range(20):
        texts = [f"{'x' * offset} {WINDOW}"]
        assert without_echo(400, f"Blocked: {WINDOW}", texts, True) == "Blocked: | "


def test_odd_bodies_and_texts():
    texts = ["", "\ud800 a b c", "é" * 200_000]
    for body in (None, 5, b"\xff\xfe", "blocked \ud800 a b c", {1: 2}, "blocked a " * 10**6):
        assert without_echo(400, body, texts, False) is body
