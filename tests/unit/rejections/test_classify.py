"""`classify_error` on wordings written for these tests (model-labelled), and on real ones."""

import json
import random
from collections.abc import Mapping
from pathlib import Path

import pytest
from bytebudget import Refusal, classify_error
from bytebudget._rejections.classify import mentions
from bytebudget._rejections.media_faults import media_fault
from hypothesis import given, settings
from hypothesis import strategies as st

REAL = Path(__file__).parents[2] / "shared" / "errors.jsonl"

# status | figure | message, under each kind and unit. A ~ marks a figure that is not exact.
WORDINGS = """
body_too_large bytes
413 | - |
413 | - | <html><head><title>413 Request Entity Too Large</title></head><hr>nginx/1.22.1</html>
413 | 10485760 | HTTP content length exceeded 10485760 bytes.
413 | 6291456 | Request must be smaller than 6291456 bytes for this operation
400 | 20971520 | The payload of this request is over the limit: 20971520 bytes.
400 | 1048576 | Body is 2,400,118 bytes, but this route accepts 1,048,576 bytes at most
400 | 4194304 | grpc: message larger than max (5310022 vs. 4194304)
400 | 16777216 | request bodies are capped at 16 MiB
400 | ~25000000 | Your request is too big (31.2MB, maximum 25MB)
413 | ~5000000 | Attachments make this too heavy to send (6.3 MB request; 5.0 MB limit)
500 | - | PayloadTooLargeError: request entity too large
404 | - | http: request body too large
400 | ~50000000 | Total image size is 51.20MB, which is over the allowed limit of 50.0MB.
413 | ~30000000 | Downloaded image content may not exceed 30MB
413 | ~30000000 | Images in one request cannot exceed 30 MB
400 | 67108864 | The combined size of all inline images must stay under 64 MiB
400 | 25000000 | Value at 'body' is invalid: must have length less than or equal to 25000000
400 | - | 请求体过大
413 | - | The audio file is too large
400 | 8388608 | Request too large: 9437184 bytes received, limit is 8388608 bytes
400 | ~4500000 | payload size (5.1 MB) is above the 4.5 MB allowed
400 | 33554432 | body exceeds the configured size limit (33554432)
400 | 2000000 | The request is 2000001 bytes long. We accept no more than 2000000 bytes.
400 | 102400 | request size 204800 B exceeds limit 102400 B

body_too_large -
400 | - | Invalid 'input[7].output': string too long. The maximum length is 10485760.

image_too_large bytes
400 | 5242880 | contents[3].parts[1]: picture is 6100000 bytes; the limit is 5242880 bytes
400 | ~20000000 | Each image must be below 20 MB and one of png, jpeg, gif or webp.
413 | ~10000000 | Image too large. Max size: 10MB
400 | 10485760 | Exceeded limit on max bytes per data-uri item : 10485760
400 | 20971520 | Invalid 'input[4].output[1].image_url': string too long. Expected maximum length 20971520, but got 23000114.
400 | 3145728 | image 2 of 5 is larger than 3145728 bytes
422 | - | ImageSizeExceeded
400 | 5242880 | One of the images in the request is over the 5 MiB limit
400 | ~7000000 | Inline image data is limited to 7 MB per image
400 | 5242880 | The image in this request exceeds 5242880 bytes
400 | ~20000000 | Images must be smaller than 20MB each
400 | ~5000000 | 图片大小超过限制,最大 5MB

image_too_large -
400 | - | 'data:image/jpeg;base64,/9j/4AAQSkZJRgABAQ...' is not a valid absolute URI
400 | - | Invalid URI: The Uri string is too long.

image_dimensions pixels
400 | 8192 | Image width and height must be at most 8192 pixels, got 1440x9000
400 | 6000 | image resolution 7000x4000 is above the maximum of 6000x6000
422 | 10000 | The longest side of an image cannot exceed 10000px
400 | 2000 | An image is over the dimension limit for many-image requests (2000px)
400 | 4096 | With more than 14 images, no image may be larger than 4096 pixels on a side
400 | - | image dimensions are too large

image_dimensions patches
400 | ~30000 | This image needs 41000 patches, above the limit of 30000.
400 | ~32400 | Image too large: images can contain at most 33177600 pixels, but this has 48000000
400 | ~32226 | images are limited to 33 megapixels

too_many_images images
400 | 50 | Exceeded the maximum number of images (50) for one request.
400 | 10 | Too many images: 11 images were given, but the model takes a maximum of 10 images.
400 | 5 | This model supports up to 5 images
400 | 8 | Total number of images exceeds the maximum allowed of 8.
400 | 4 | You set image=4 in the server's limits, but passed 5 images: at most 4 image(s) may be in one prompt
400 | 1 | only 1 image is allowed per request
400 | - | This model only supports a single image
400 | 250 | Exceeded limit on max data-uri per request: 250
400 | 12 | A conversation may hold no more than 12 images
400 | 3 | You sent 4 images; the limit is 3
400 | 30 | Image limit exceeded: at most 30 images per request
413 | 20 | image count 24 is over the limit of 20
400 | 10 | 请求中的图像过多: 提供了 11 个图像,但模型最多支持 10 个图像。

bad_image -
400 | - | The data was sent as image/jpeg, but the image appears to be a image/png image
400 | - | Image does not match the provided media type image/png
400 | - | image media type not supported
500 | - | cannot identify image file <_io.BytesIO object at 0x7f3a>
500 | - | failed to decode image: unknown format
400 | - | You uploaded an unsupported image. Make sure it is below 20 MB and is png or jpeg.
400 | - | The image is corrupted or truncated
400 | - | Unsupported MIME type: image/svg+xml
400 | - | Invalid base64 image_url.
400 | - | 图片输入格式/解析错误
400 | - | Invalid image. Supported types: image/png, application/pdf, audio/wav

document_too_large pages
400 | 1000 | The document has 1412 pages, which exceeds the supported page limit of 1000.
400 | 600 | PDFs may have at most 600 pages

document_too_large documents
400 | 5 | You can't include more than 5 documents in a request.
400 | 5 | too many documents (max 5)

document_too_large bytes
400 | ~50000000 | The PDF is larger than the 50 MB limit
400 | 33554432 | Invalid 'input[0].content[1].file_data': string too long. Expected maximum length 33554432.

context_overflow tokens
400 | 131072 | The maximum prompt length of this model is 131072 but the request contains 537812 tokens.
400 | 272000 | Input tokens exceed the configured limit of 272000 tokens. Your messages came to 280114 tokens.
400 | 200000 | input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000
400 | 32768 | Prompt contains 40311 tokens, too large for model with 32768 maximum context length
400 | 4096 | request (5012 tokens) exceeds the available context size (4096 tokens)
400 | 8192 | Please shorten the messages. Current length is 9100 tokens while limit is 8192
400 | 65536 | The input (70001 tokens) is longer than the model's context length (65536 tokens).
400 | 16384 | The prompt (length 17000) is longer than the maximum model length of 16384.
400 | 128000 | too many tokens: the total in the prompt cannot exceed 128000 - received 140113
413 | 8000 | Request body too large for gpt-4o model. Max size: 8000 tokens.
400 | 32768 | 'max_tokens' is too large: 4096. The maximum context length is 32768 tokens and your request has 30000 input tokens (4096 > 32768 - 30000).
401 | ~256000 | This plan's model supports only 256K context
400 | - | invalid params, context window exceeds limit (2013)
400 | - | Token limit exceeded: 250113 tokens were sent
400 | - | Please reduce the length of the messages or completion.
500 | - | The conversation no longer fits in the context window
400 | 4096 | requested tokens (5000) exceed context window of 4096
400 | 200000 | Conversation is 210,455 tokens long, over the 200,000 token limit
400 | 1000000 | Input too long: reduce it to 1000000 tokens or fewer
400 | 8192 | Sequence length 9001 is greater than max_seq_len 8192
400 | 131072 | Requested token count exceeds the model's maximum context length of 131072 tokens. You requested 140000 tokens: 120000 tokens from the input messages and 20000 tokens for the completion.
400 | 32000 | This request has 14 images and 35000 tokens, more than the context window of 32000
413 | 30000 | Request too large for this tier on tokens per minute: limit 30000, requested 41000
429 | 30000 | Too large for gpt-4o in org-1234 on tokens per min (TPM): Limit 30000, Requested 36055. Reduce the input or output tokens.
429 | 5000 | Rate limit reached on tokens per minute (TPM): Limit 5000, Used 120, Requested ~7251.
429 | 20000 | This request needs 31,000 tokens, but your plan allows 20,000 tokens per minute
429 | 6000 | A prompt of 9000 tokens exceeds the per-minute token quota (6000)
429 | 6000 | TPM limit=6000 requested=9000
429 | 8000 | Request has 9000 tokens, but the TPM limit for this deployment is 8000
429 | 8000 | token rate limit exceeded: 9000 > 8000 tokens per minute
429 | 6000 | 9000 tokens requested, against 6000 tokens/min
429 | ~30000 | Your request (41000 tokens) is larger than the 30k TPM of this deployment
400 | 32768 | Cannot keep the first 90210 tokens when context overflows: the model was loaded with a context length of only 32768 tokens
400 | 8192 | 9000 tokens exceeds context length 8192
400 | 8192 | Context size (9000 tokens) is greater than 8192
400 | 8192 | Input is over the maximum context length: 9000 tokens (limit 8192)
400 | 8192 | The prompt has 9000 tokens but context size is only 8192, so it does not fit
400 | - | The prompt is 1200 tokens over the limit
400 | 8192 | prompt tokens plus max_tokens must not exceed the context window of 8192
400 | - | There are more tokens in the request than the max tokens: over the limit
--- | - | context_length_exceeded
400 | - | 输入长度超过模型上下文限制

context_overflow -
400 | - | Invalid 'messages': array too long. Expected an array with maximum length 2048.
400 | - | The prompt may have at most 400000 characters

thinking_mismatch -
400 | - | messages.3.content.0: Invalid `signature` in `thinking` block. It is bound to a different conversation; set `prefix_mismatch_behavior` to "drop_block".

- -
429 | - | Rate limit reached on tokens per min (TPM): Limit 10000, Used 8000, Requested 3000.
429 | - | Rate limit reached on tokens per min (TPM): Limit 6000, Requested 6000.
429 | - | Rate limit reached on tokens per min. Limit: 10000 / min. Current: 12000 / min.
429 | - | Current usage of 9000 tokens exceeds the limit of 8000 tokens per minute
429 | - | Tokens per minute: requested 900, remaining quota 200, limit 6000
429 | - | You sent 9000 tokens in the last minute; the limit is 6000 tokens per minute
429 | - | This call would pass your rate limit of 30,000 input tokens per minute.
429 | - | Too large on output tokens per minute (OTPM): Limit 1000, Requested 2048
429 | - | Too large on requests per minute: Limit 300, Requested 400
413 | - | Too large on tokens per day (TPD): Limit 100000, Requested 120000
402 | - | Buy credits to go past 6000 tokens per minute; you requested 9000
400 | - | `max_tokens` must be at most `8192`; the largest `max_tokens` is less than this model's `context_window`
400 | - | max_completion_tokens (90000) exceeds the context window of 32768
400 | - | max_tokens=100000 cannot be greater than max_model_len=32768
400 | - | Invalid max_tokens: the maximum is set by the context length
400 | - | You have used up your daily token limit of 1000000 tokens
403 | - | Quota exceeded for input tokens
503 | - | The model is overloaded; too many images are being processed
429 | - | prompt is too long: 300000 tokens > 200000 maximum
400 | - | max_tokens is too large: 50000. This model supports at most 16384 completion tokens.
400 | - | max_output_tokens must be <= 8192
400 | - | Invalid request: max_tokens must be greater than thinking.budget_tokens
400 | - | maxOutputTokens is 100000 but the supported range is from 1 to 65537 (exclusive)
400 | - | The maximum context length is 65536 tokens. You asked for 65545 tokens (9 in the messages, 65536 in the completion).
400 | - | 'max_tokens' is too large: 65536. The maximum context length is 65536 tokens and your request has 9 input tokens (65536 > 65536 - 9).
400 | - | input length and `max_tokens` exceed context limit: 12 + 200000 > 200000
400 | - | The maximum context length is 8192 tokens. However, you requested 9000 output tokens.
400 | - | Invalid 'tools': array too long. Expected an array with maximum length 128.
400 | - | Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.
400 | - | Invalid 'tools[0].function.description': string too long. The maximum length is 1024.
400 | - | A maximum of 4 blocks with cache_control may be provided. Found 5.
400 | - | messages: at least one message is required
400 | - | temperature must be less than 2
400 | - | The cached content is too small: it has 900 tokens and the minimum is 4096 tokens
400 | - | Invalid image. The model does not support vision input.
400 | - | Invalid content type. image_url is only supported by certain models.
400 | - | Timeout while downloading the image
400 | - | The audio input is too long
400 | - | Input audio exceeds 25 MB
400 | - | The video file size exceeds 100 MB
400 | - | Invalid 'input[2].content[0].image_url'. Expected an image MIME type, but got unsupported MIME type 'audio/mpeg'.
400 | - | Unsupported MIME type: 'video/mp4'. Allowed types are image/png and image/jpeg.
400 | - | Invalid image: data:application/pdf;base64,JVBERi0xLjQK
400 | - | messages.0.content.1.image.source.bytes: The PDF given is not valid.
400 | - | Unsupported MIME type text/csv. Supported: image/png
400 | - | Your input image may contain content that our safety system does not allow.
400 | - | messages.1.content.0.video.source.media_type: unsupported media type
400 | - | thinking.block_binding.prefix_mismatch_behavior: Extra inputs are not permitted
400 | - | <html><h1>400 Request Header Or Cookie Too Large</h1></html>
431 | - | Request Header Fields Too Large
401 | - | The access token in this request is past its maximum age of 3600 seconds
400 | - | messages.2.content.0.image.source.base64.data: Field required
400 | - | n must be at most 1 when the prompt has an image
400 | - | The stop sequence length exceeds the maximum of 256
400 | - | top_logprobs is limited to 20 tokens
400 | - | Image width must be at least 28 pixels; the maximum aspect ratio is 200
400 | - | The response exceeded the maximum of 4096 tokens
400 | - | thinking budget of 90000 tokens exceeds the maximum of 32768
403 | - | Your plan allows 100 images per day
504 | - | context deadline exceeded
504 | - | The request exceeded the time limit of 600 seconds
500 | - | Maximum retries exceeded for this request
500 | - | CUDA out of memory while reading the input: tried to allocate more than 2.00 GiB
502 | - | <html><body><h1>502 Bad Gateway</h1></body></html>
500 | - |
"""  # noqa: E501


def cases():
    for section in WORDINGS.strip().split("\n\n"):
        heading, *lines = section.splitlines()
        kind, unit = (None if word == "-" else word for word in heading.split())
        for line in lines:
            status, stated, message = (part.strip() for part in line.split("|"))
            figure = None if stated == "-" else int(stated.lstrip("~"))
            expected = kind and (kind, None if "~" in stated else figure, unit, figure)
            status = int(status) if status.isdigit() else None
            yield pytest.param(status, message, expected, id=message[:60])


def gist(refusal):
    return refusal and (refusal.kind, refusal.limit, refusal.unit, refusal.figure)


def envelopes(status, message):
    error = {"error": {"message": message, "type": "invalid_request_error", "code": status}}
    relayed = {"message": "Provider returned error", "metadata": {"raw": json.dumps(error)}}
    return (
        message,
        message.encode(),
        error,
        [error],
        json.dumps(error, indent=2),
        {"error": relayed},
        {"detail": message},
        {"Error": {"Code": "ValidationException", "Message": message}},
        f"Error code: {status} - {error}",
        f"event: error\ndata: {json.dumps(error, ensure_ascii=False)}\n\n",
    )


@pytest.mark.parametrize(("status", "message", "expected"), list(cases()))
def test_a_wording_means_the_same_in_any_envelope(status, message, expected):
    for body in envelopes(status, message):
        assert gist(classify_error(status, body)) == expected, body


@pytest.mark.skipif(not REAL.exists(), reason="the collection of real errors is absent")
def test_real_errors():
    rows = [json.loads(line) for line in REAL.read_text("utf-8").splitlines()]
    assert rows
    for row in rows:
        refusal = classify_error(row["status"], row["body"])
        got = (refusal.kind, refusal.limit) if refusal else ("other", None)
        assert got == (row["kind"], row["limit"]), row
        assert not mentions("garbled", row["status"], row["body"])


@pytest.mark.parametrize(
    ("body", "where"),
    [
        ("messages.12.content.0.tool_result.content.1.image.source.base64: bad image", (12, 0, 1)),
        ("Invalid 'input[37].content[2].image_url': not a valid image", (37, 2)),
        ({"message": "Invalid image", "param": "messages.[4].content.[1].image_url"}, (4, 1)),
        ("GenerateContentRequest.contents[6].parts[0].inline_data: invalid image", (6, 0)),
        ({"detail": [{"loc": ["body", "messages", 2, "content", 3], "msg": "bad image"}]}, (2, 3)),
        ("Could not process image", ()),
    ],
)
def test_the_block_that_is_named(body, where):
    assert classify_error(400, body) == Refusal("bad_image", where=where)


def test_the_cap_for_many_images_is_told_apart():
    cap = "image dimensions exceed max allowed size{}: 2000 pixels"
    assert classify_error(400, cap.format(" for many-image requests")).many
    assert not classify_error(400, cap.format("")).many


@pytest.mark.parametrize("length", [66_000, 5_000_000])
def test_a_data_url_that_is_quoted_whole(length):
    message = f"'data:image/png;base64,{'A' * length}' is not a valid absolute URI"
    body = json.dumps({"error": {"message": message}}).encode()
    assert classify_error(400, body) == Refusal("image_too_large")


def test_a_window_given_as_a_field():
    error = {"type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 2048}
    assert classify_error(400, {"error": error}).limit == 2048


@pytest.mark.parametrize("padding", [0, 10_000, 5_000_000])
@pytest.mark.parametrize(
    ("said", "kind"),
    [("Field required", None), ("image exceeds 5000000 bytes", "image_too_large")],
)
@pytest.mark.parametrize("typed", ["prompt is too long: 9000 tokens > 1000", "my rate limit"])
def test_an_echo_of_the_request_is_not_read(typed, said, kind, padding):
    message = {"role": "user", "content": typed + " x" * padding, "message": typed}
    request = {"messages": [message]}
    for body in (
        {"detail": [{"msg": said, "input": request}]},
        json.dumps({"detail": [{"msg": said, "input": request}]}),
        {"request": request, "error": said},
        {"error": {"message": f"{said}: {json.dumps(request)}"}},
        {"message": str([{"msg": said, "input": message}])},
        f"{said} [type=missing, input_value={message}]",
        f"{said}. Invalid value: '{typed}'.",
        f"{said}. Received request: {typed}",
    ):
        refusal = classify_error(400, body)
        assert (refusal and refusal.kind) == kind, str(body)[:200]


@pytest.mark.parametrize(
    ("status", "message", "garbled"),
    [
        (400, "We could not parse the JSON body of your request.", True),
        (400, "The request body is not valid JSON: unexpected end of data at column 1048577", True),
        (400, "Invalid JSON payload received. Closing quote expected in string.", True),
        (400, "Unterminated string starting at: line 1 column 212", True),
        (400, "unexpected EOF", True),
        (400, "There was an error parsing the body", True),
        (400, 'Invalid JSON payload received. Unknown name "foo": Cannot find field.', False),
        (400, "Invalid JSON schema for response_format", False),
        (400, "Invalid JSON in tool call arguments", False),
        (400, "failed to read request body", True),
        (400, "Error reading the request body: connection reset", True),
        (500, "could not buffer the incoming request", True),
        (400, "The body could not be read in full", True),
        (400, "request size did not match content length", True),
        (400, "The request body must be valid JSON", True),
        (500, "failed to read response body", False),
        (400, "Could not parse the JSON body: unknown variant `image_url`", False),
        (400, "model is required", False),
        (500, "invalid JSON", False),
    ],
)
def test_a_body_called_broken(status, message, garbled):
    assert mentions("garbled", status, {"error": {"message": message}}) is garbled
    assert classify_error(status, message) is None


TOPICS = """
surrogate | 400 | The body is not valid JSON: no low surrogate in string: line 1 column 9120
surrogate | 500 | 'utf-8' codec can't encode character '\\udc97' in position 4: surrogates not allowed
surrogate | 400 | Failed to parse the body as JSON: lone leading surrogate in hex escape
surrogate | 400 | Failed to parse the body as JSON: unexpected end of hex escape at column 80
surrogate | 500 | invalid string: surrogate U+DC00..U+DFFF must follow U+D800..U+DBFF
role_order | 400 | Unexpected role 'user' after role 'tool'
role_order | 400 | messages: roles must alternate between "user" and "assistant"
role_order | 400 | After any system messages, user and assistant roles should be alternating.
role_order | 500 | At line 4 in source: ...{{- raise_exception('Conversation ro... ^ Jinja Exception: Conversation roles must alternate
role_order | 400 | Error rendering the jinja template: "Roles must alternate user/assistant".
role_order | 400 | messages.4: a system message must be followed by an assistant message
role_order | 500 | The system message must be at the beginning.
role_order | 400 | The first message must have the "user" role
role_order | 400 | A conversation must end with a user message
role_order | 400 | This model does not take successive user or assistant messages
role_order | 400 | Make sure that a function call turn comes right after a user turn
- | 400 | The model `surrogate-7b` does not exist
- | 400 | Unknown role 'robot'
- | 400 | An assistant message with 'tool_calls' must be followed by a tool message for each 'tool_call_id'
- | 404 | This model is retired. Choose an alternative.
- | 403 | The user cannot assume this role
- | 429 | The user must wait before sending more
"""  # noqa: E501


@pytest.mark.parametrize("line", TOPICS.strip().splitlines())
def test_the_topic_of_an_error(line):
    expected, status, message = line.split(" | ")
    for topic in ("garbled", "surrogate", "role_order"):
        assert mentions(topic, int(status), {"error": {"message": message}}) is (topic == expected)


class Broken(Mapping):
    __getitem__ = __iter__ = __len__ = None


def test_odd_bodies():
    cycle = []
    cycle += [cycle] * 1000
    pieces = ["[", '{"error":', "'", '"a ', "\\", "9", "1,", "<style", "<a", "max ", "messages.1"]
    huge = [piece * 1_000_000 for piece in pieces]
    for body in (None, 5, b"\xff\xfe", "\ud800", Broken(), cycle, {1: 2}, [""] * 10**6, *huge):
        assert classify_error(400, body) is None
        assert classify_error(413, body).kind == "body_too_large"
        assert not mentions("garbled", 400, body)
        assert media_fault(400, body) is None


def check_shape(refusal):
    if refusal:
        assert refusal.limit in (None, refusal.figure)
        assert refusal.figure is None or (refusal.figure > 0 and refusal.unit)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["error", "loc", "n_ctx"]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_body_gets_an_answer(body):
    check_shape(classify_error(413, body))


def test_shuffled_wordings_get_an_answer():
    rng, words = random.Random(3), WORDINGS.split()
    for _ in range(2000):
        check_shape(classify_error(400, " ".join(rng.choices(words, k=rng.randint(1, 25)))))


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (
            413,
            "The estimated number of input and maximum output tokens (25000) exceeded this model "
            "context window limit (16000).",
            "context_overflow",
        ),
        (400, "max_tokens must be at least 1, got -9000.", "context_overflow"),
        (403, "Token limit exceeded for this key", None),
        (403, "You have reached your token limit for the free plan.", None),
        (503, "The prompt queue is full: more than 20000 tokens are waiting", None),
    ],
)
def test_windows_and_quotas_that_sound_alike(status, message, kind):
    assert getattr(classify_error(status, message), "kind", None) == kind
