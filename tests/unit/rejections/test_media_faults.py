"""`media_fault` on wordings written for these tests (model-labelled), and on real ones."""

import json

import pytest
from bytebudget._rejections.media_faults import MediaFault, media_fault

from tests.unit.rejections.test_classify import REAL, envelopes

ALL = "image document audio video"

# status | kinds | MIME type or cap | message, under each reason.
WORDINGS = """
invalid
400 | document | - | The PDF given is not valid.
400 | document | - | This PDF is password protected.
400 | document | - | The document has no pages.
400 | document | - | Could not process PDF
400 | document | - | A message can't hold duplicate document names.
400 | document | - | Encrypted PDFs are not supported
400 | document | - | The PDF is larger than the 50 MB limit
400 | document | text/markdown | Invalid file data. Expected a data URL with an application/pdf MIME type (e.g. 'data:application/pdf;base64,SGk='), but got unsupported MIME type 'text/markdown'.
400 | document | application/json | MIME type 'application/json; charset=utf-8' is not supported. Supported types are: [image/png video/mp4]
400 | document | application/pdf | This model does not support application/pdf
400 | audio | audio/mpeg | Invalid 'input[0].content[1].image_url'. Expected an image MIME type, but got unsupported MIME type 'audio/mpeg'.
400 | audio | audio/x-m4a | Unsupported MIME type: 'audio/x-m4a'. Use one of audio/wav, audio/mp3.
400 | audio | - | The audio is too short: the minimum is 0.1 seconds.
400 | audio | - | The audio file could not be decoded.
400 | audio | - | Audio duration of 1900 seconds is over the maximum of 1500
400 | video | - | The video is too long.
400 | video | - | The video file size exceeds 100 MB
400 | video | - | The video must have at least 2 frames per second
400 | video | - | messages.1.content.0.video.source.media_type: unsupported media type
400 | image | image/svg+xml | Unsupported MIME type: image/svg+xml
400 | image | - | messages.1.content.0.image.source.base64.media_type: Input should be 'image/jpeg' or 'image/png'
400 | image | - | Image width must be at least 28 pixels
400 | image | - | The aspect ratio of an image must be below 200
400 | image | - | Animated GIF images are not supported
400 | image | - | Your input image may contain content that our safety system does not allow.
400 | image | - | Content filter triggered by an image
400 | image | - | Image URLs are only allowed in messages with role 'user'
400 | image | - | image exceeds 5 MB maximum: 7000000 bytes > 5242880 bytes
400 | image | - | messages.2.content.0.image.source.base64.data: Field required
500 | image | - | cannot identify image file
400 | image | - | 图片包含敏感内容
400 | image | - | This model does not support images larger than 2048 pixels
400 | image | - | Base64 images are not supported
400 | image | - | JPEG decoder: premature end of input
400 | image | - | height and width must be larger than 28
400 | document | - | The uploaded file is not a PDF
400 | audio | - | Audio may be at most 30 seconds long
500 | image | - | messages[2]'s second image is sensitive
400 | all | application/octet-stream | Unsupported MIME type: application/octet-stream
400 | all | - | The file type you uploaded is not supported. Please try again with a pdf
400 | all | - | One of the attachments is corrupt
400 | all | - | The request has an empty mimeType parameter in fileData.
400 | all | - | A tool message's content must be a string
400 | all | - | No variant of untagged enum ToolMessageContent matches

unsupported
400 | image | - | Failed to deserialize the JSON body: messages[4]: unknown variant `image_url`, expected `text`
404 | image | - | No endpoints found that support image input
400 | image | - | Invalid content type. image_url is only supported by certain models.
400 | image | - | Invalid image. The model does not support vision input.
400 | image | - | Vision is not enabled for this deployment
500 | image | - | image input is not supported - hint: you may need to provide the mmproj
400 | image | - | At most 0 image(s) may be provided in one request.
400 | image | - | Unsupported content type: 'image_url'
400 | image | - | 该模型不支持图片输入
400 | image video | - | This model does not accept image/video input
400 | audio | - | unknown variant `input_audio`, expected one of `text`, `image_url`
400 | audio | - | Audio input modality is not enabled for models/gemma-3-27b
400 | audio | - | llama-3.2-11b-vision does not support audio. Switch to a model that does.
400 | video | - | This model doesn't support the video content block that you gave.
400 | document | - | Input tag 'document' found using 'type' does not match any of the expected tags: 'text', 'image'
400 | document audio | - | Invalid value: file. Supported values are: 'text', 'image_url' and 'video_url'.
400 | all | - | qwen3-8b is not a multimodal model
400 | all | - | This server does not support file attachments
400 | all | - | messages[1].content must be a string
400 | all | - | messages[3]: invalid type: sequence, expected a string
400 | all | - | messages[2]: data did not match any variant of untagged enum RequestContent
400 | all | - | Only text content is supported
400 | image | - | This model doesn't support the image field in user messages.
400 | image | - | Image input requires a vision model
404 | audio | - | No endpoints found that support input audio
400 | all | - | Unknown item type in the content
400 | all | - | messages.0.content.1.type: Input should be 'text'
400 | document audio video | - | Content parts are expected to be text or image_url
500 | image | - | Unsupported content part type: "image_url"; messages = [{"role": "user"}]

unreachable
400 | image | - | Timeout while downloading the image
400 | image | - | Error while downloading https://example.com/a.png?sig=1.
400 | image | - | Failed to download the image: it is over the size limit
400 | image | - | The image URL has expired
400 | image | - | The image URL host 'example.com' is not allowed
400 | image | - | The image URL returned HTTP 404
400 | image | - | Could not load the image from its URL: 403 Forbidden
400 | image | - | Image URLs are not supported; send base64
400 | video | - | The video at this link is not accessible
400 | all | - | Timeout while downloading https://example.com/a
400 | all | - | Cannot fetch content from the given URL.
400 | all | - | Failed to download multimodal content
400 | all | - | Invalid or unsupported file uri: https://example.com/a
400 | all | - | This URL is disallowed by the site's robots.txt
404 | all | - | File not found: file_011abc
403 | all | - | You have no permission to access the File abc123, or it may not exist.
400 | all | - | The File abc123 is not in an ACTIVE state

too_many
400 | video | 1 | At most 1 video(s) may be given in one prompt.
400 | audio | 1 | Only one audio file is allowed per request
400 | video | 10 | Too many videos: 12 were sent, and the maximum is 10
400 | all | 20 | The number of files exceeds the limit of 20
400 | all | - | too many attachments
400 | video | 1 | The request contains 3 videos, but the limit is 1
400 | image | 1 | Multiple images are not supported

-
429 | - | - | Too many images
403 | - | - | Your plan allows 100 images per day
400 | - | - | The quota for image input is used up
401 | - | - | Invalid key for the vision service
400 | - | - | Invalid API key for image input
502 | - | - | Failed to download the image
503 | - | - | The image service is not available
504 | - | - | Timeout while processing the video
529 | - | - | Could not process image
500 | - | - | Image decoding failed for a temporary reason; try again later
404 | - | - | The model `gpt-4-vision-preview` does not exist
404 | - | - | model "llava-image" not found, try pulling it first
404 | - | - | models/gemini-2.5-flash-image is not found for API version v1
404 | - | - | No endpoints found for meta/llama-3.2-11b-vision.
400 | - | - | gpt-4o-audio-preview does not support streaming
404 | - | - | No endpoints found that support tool use
404 | - | - | Invalid URL (POST /v1/chat/completion)
404 | - | - | The requested URL was not found on this server.
415 | - | - | Unsupported Media Type
400 | - | - | Invalid schema for function 'read_image': 'file' is not a valid type
400 | - | - | tools.3.name: 'read file' does not match the pattern
400 | - | - | This model does not support image generation
400 | - | - | Unknown parameter: 'audio'.
400 | - | - | Invalid image detail: 'huge'
400 | - | - | n must be at most 1 when the prompt has an image
400 | - | - | messages[1]: content must be a string or a list
400 | - | - | messages[1].content: expected a string, got null
400 | - | - | The prompt was blocked by the content policy. See https://example.com/docs/images
400 | - | - | The request has 14 images and 35000 tokens, which exceeds the context window
400 | - | - | Invalid JSON: unexpected end of file
500 | - | - | failed to open the model file
400 | - | - | Tool 'read_file' was not found
400 | - | - | Invalid arguments for view_image
400 | - | - | Invalid base64 in the thought signature
500 | - | - | Traceback: File "server.py", line 3, in run ValueError: invalid literal
500 | - | - |
"""  # noqa: E501


def cases():
    for section in WORDINGS.strip().split("\n\n"):
        why, *lines = section.splitlines()
        for line in lines:
            status, kinds, detail, message = (part.strip() for part in line.split("|"))
            kinds = tuple((ALL if kinds == "all" else kinds).split())
            media_type = detail if "/" in detail else None
            figure = int(detail) if detail.isdigit() else None
            expected = None if why == "-" else (kinds, why, media_type, figure)
            yield pytest.param(int(status), message, expected, id=message[:60])


@pytest.mark.parametrize(("status", "message", "expected"), list(cases()))
def test_a_wording_means_the_same_in_any_envelope(status, message, expected):
    for body in envelopes(status, message):
        fault = media_fault(status, body)
        got = fault and (fault.kinds, fault.why, fault.media_type, fault.figure)
        assert got == expected, body


def test_the_block_that_is_named():
    fault = media_fault(400, "messages.8.content.2.pdf.source.base64.data: The PDF is not valid.")
    assert fault == MediaFault(("document",), "invalid", where=(8, 2))


def test_a_validator_that_wants_a_string():
    error = {"loc": ["body", "messages", 3, "content"], "msg": "Input should be a valid string"}
    fault = media_fault(422, {"detail": [error]})
    assert fault == MediaFault(tuple(ALL.split()), "unsupported", where=(3,))


@pytest.mark.skipif(not REAL.exists(), reason="the collection of real errors is absent")
def test_real_errors():
    for row in map(json.loads, REAL.read_text("utf-8").splitlines()):
        fault = media_fault(row["status"], row["body"])
        if row["kind"] in ("bad_image", "image_too_large", "image_dimensions", "too_many_images"):
            assert fault, row
            assert "image" in fault.kinds, row
        elif row["kind"] != "document_too_large":
            assert fault is None, row
