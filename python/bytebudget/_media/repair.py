"""Carries out what a `Fault` asks for."""

from contextlib import suppress

from msgspec.structs import replace

from bytebudget._core import payload_start
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import (
    Header,
    base64_length,
    data_uri,
    file_bytes,
    in_form_of,
    read_header,
)
from bytebudget._media.recipe import fit
from bytebudget.events import log

_TRAILERS = {"png": b"IEND\xaeB`\x82", "jpeg": b"\xff\xd9", "gif": b"\0;"}
_CLEARLY_SMALLER = 0.8
_SOUND = Fault("label", 0)


def repair_image(data: Data, fault: Fault) -> Repaired | None:
    """The image put right, or None if a placeholder must take its place. Never raises.

    An empty `data` in the result stands for the input, which a cache need not hold.
    """
    try:
        header = None if fault.reason == "corrupt" else read_header(data)
        if header and fault.reason == "reencode":
            return _reencoded(data, header, fault)
        return _repair(data, header, fault) if header else None
    except Exception as error:  # Decoders raise all sorts on damaged files.
        log.debug("An image could not be repaired: %s", type(error).__name__)
        return None


def whole(data: Data) -> str | bytes:
    return data if isinstance(data, bytes) else str(data)


def is_whole(file: bytes, header: Header) -> bool:
    """Whether a file has its trailer, even if padding follows. Raises if it does not decode."""
    from bytebudget._media.decode import decode

    decode(file, header, fit((header.width, header.height), 256, None))
    return header.complete or _TRAILERS.get(header.format, b"") in file


def _reencoded(data: Data, header: Header, fault: Fault) -> Repaired:
    otherwise = fault.otherwise or _SOUND
    with suppress(Exception):  # what does not open here may still open for the provider
        result = _encoded(data, file_bytes(data), header, fault)
        length = otherwise.planned or base64_length(data)
        if base64_length(result.data) <= _CLEARLY_SMALLER * length:
            return replace(result, is_reencoded=True)
    return _repair(data, header, otherwise)


def _repair(data: Data, header: Header, fault: Fault) -> Repaired:
    file = file_bytes(data) if fault.recipe else b""
    if fault.recipe and not (fault.reason == "suspect" and is_whole(file, header)):
        return _encoded(data, file, header, fault)
    kept = Repaired("", header.media_type, header.width, header.height, 1.0, fault.mislabelled)
    if fault.untidy:
        return replace(kept, data=in_form_of(data, file, header.media_type), changed=True)
    if fault.mislabelled and not isinstance(data, bytes) and (start := payload_start(data)):
        return replace(kept, data=data_uri(data[start:], header.media_type))
    return kept


def _encoded(data: Data, file: bytes, header: Header, fault: Fault) -> Repaired:
    from bytebudget._media.decode import decode
    from bytebudget._media.encode import encode_to_size

    assert fault.recipe
    picture, full = decode(file, header, fault.recipe.size)
    result = encode_to_size(picture, fault.recipe)
    looks_unscaled = fault.looks_unscaled and result.size == picture.size
    scale = 1.0 if looks_unscaled else max(result.size) / max(full)
    encoded = in_form_of(data, result.file, result.media_type)
    return Repaired(encoded, result.media_type, *result.size, scale)
