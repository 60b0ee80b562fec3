"""JSON bodies to data and back. A string cut inside an emoji ends in a lone surrogate's escape,
which JSON allows and msgspec does not, so the slower `json` takes what msgspec refuses.
"""

import json
from contextlib import suppress
from math import isfinite
from typing import Any

import msgspec


def parsed(content: bytes | bytearray) -> object:
    """A serialised body as data, or None if it is not strict JSON."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(content)
    with suppress(ValueError, RecursionError):
        return json.loads(content.decode(), parse_float=_finite, parse_constant=_finite)
    return None


def encoded(data: object) -> bytes:
    """Compact UTF-8."""
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def _finite(text: str) -> float:
    if not isfinite(number := float(text)):
        raise ValueError("not a JSON number")
    return number


def as_object(value: Any) -> dict[str, Any] | None:
    """A body or an event as a dict, from its JSON text or from an SDK's model of it."""
    if isinstance(value, bytes):
        value = parsed(value)
    elif hasattr(type(value), "model_dump"):
        value = value.model_dump(by_alias=True, exclude_none=True, warnings=False)
    return value if isinstance(value, dict) else None
