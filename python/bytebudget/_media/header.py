"""The three forms that media comes in, and what can be read from them without decoding.

`data` is a data URI, bare base64 (either alphabet, with or without line breaks) or raw bytes.
"""

from bytebudget._core import Header, from_base64, payload_start, read_header, to_base64
from bytebudget._formats.media import Data

__all__ = [
    "Header",
    "base64_length",
    "data_uri",
    "encoded_length",
    "file_bytes",
    "in_form_of",
    "read_header",
]


def encoded_length(size: int) -> int:
    """The base64 characters that `size` bytes take."""
    return (size + 2) // 3 * 4


def base64_length(data: Data) -> int:
    """The payload's length in base64 characters, which is what providers cap."""
    return encoded_length(len(data)) if isinstance(data, bytes) else len(data) - payload_start(data)


def file_bytes(data: Data) -> bytes:
    """The file itself. Raises ValueError for text that is not base64."""
    return data if isinstance(data, bytes) else from_base64(data)


def data_uri(payload: str | bytes, media_type: str) -> str:
    """A data URI for a file, or for its bare base64."""
    return f"data:{media_type};base64,{payload if isinstance(payload, str) else to_base64(payload)}"


def in_form_of(model: Data, file: bytes, media_type: str) -> str | bytes:
    """`file` in whichever of the three forms `model` has."""
    if isinstance(model, bytes):
        return file
    return data_uri(file, media_type) if payload_start(model) else to_base64(file)
