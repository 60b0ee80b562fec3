"""Data to JSON and back. A string cut inside an emoji ends in a lone surrogate's escape, which JSON
allows and msgspec does not.
"""

import json
from contextlib import suppress
from typing import Any

import msgspec

from bytebudget._core import read_json
from bytebudget.errors import RequestError

_encode = msgspec.json.Encoder(enc_hook=str).encode  # the hook is for blobs


def encoded(data: object) -> bytes:
    """Compact UTF-8."""
    try:
        return _encode(data)
    except UnicodeEncodeError:
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), default=str)
        return text.encode(errors="backslashreplace")


def as_text(value: object) -> str:
    """A tool's result or call, whether it is text or JSON."""
    return value if isinstance(value, str) else encoded(value).decode()


def result_text(result: object) -> str:
    """Gemini and Bedrock take a result as an object, so a text often comes wrapped in one."""
    if isinstance(result, dict) and len(result) == 1 and "error" not in result:
        [text] = result.values()
        return text if isinstance(text, str) else as_text(result)
    return as_text(result)


def as_object(value: Any) -> dict[str, Any] | None:
    """A reply or an event as a dict, from its JSON text or from an SDK's model of it."""
    if isinstance(value, bytes):
        with suppress(RequestError):
            value = read_json(value)[0]
    elif hasattr(type(value), "model_dump"):
        value = value.model_dump(by_alias=True, exclude_none=True, warnings=False)
    return value if isinstance(value, dict) else None
