"""Puts right what `faults` has found in an image, once for each content."""

from collections.abc import Hashable
from dataclasses import replace

from bytebudget._config.settings import MiB
from bytebudget._core import digest, payload_start
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import (
    Header,
    data_uri,
    file_bytes,
    in_form_of,
    read_header,
)
from bytebudget._media.memo import Memo
from bytebudget._media.recipe import (
    fit,
)
from bytebudget.events import log

_TRAILERS = {"png": b"IEND\xaeB`\x82", "jpeg": b"\xff\xd9", "gif": b"\0;"}

_cache: Memo[Repaired | None] = Memo(256 * MiB, lambda result: len(result.data) if result else 0)


def repair_image(data: Data, fault: Fault) -> Repaired | None:
    """The image put right, or None if a placeholder must take its place. Never raises."""
    if fault.reason == "corrupt":
        return None
    result = _cache.get(_key(data, fault), lambda _: _try_repairing(_whole(data), fault))
    return replace(result, data=_whole(data)) if result and not result.data else result


def is_repaired(data: Data, fault: Fault) -> bool:
    """Whether `repair_image` has its answer at hand."""
    return fault.reason == "corrupt" or _key(data, fault) in _cache


def _whole(data: Data) -> str | bytes:
    return data if isinstance(data, bytes) else str(data)


def is_whole(file: bytes, header: Header) -> bool:
    """Whether a file has its trailer, even if padding follows. Raises if it does not decode."""
    from bytebudget._media.decode import decode

    decode(file, header, fit((header.width, header.height), 256, None))
    return header.complete or _TRAILERS.get(header.format, b"") in file


def _key(data: Data, fault: Fault) -> Hashable:
    return digest(data), fault


def _try_repairing(data: str | bytes, fault: Fault) -> Repaired | None:
    try:
        header = read_header(data)
        return _repair(data, header, fault) if header else None
    except Exception as error:  # Decoders raise all sorts on damaged files.
        log.debug("An image could not be repaired: %s", type(error).__name__)
        return None


def _repair(data: str | bytes, header: Header, fault: Fault) -> Repaired:
    """An empty `data` in the result stands for the input, which the cache need not hold."""
    file = file_bytes(data) if fault.recipe else b""
    if not fault.recipe or (fault.reason == "suspect" and is_whole(file, header)):
        kept = Repaired("", header.media_type, header.width, header.height, 1.0, fault.mislabelled)
        if fault.untidy:
            return replace(kept, data=in_form_of(data, file, header.media_type), changed=True)
        if fault.mislabelled and isinstance(data, str) and (start := payload_start(data)):
            return replace(kept, data=data_uri(data[start:], header.media_type))
        return kept

    from bytebudget._media.decode import decode
    from bytebudget._media.encode import encode_to_size

    picture, full = decode(file, header, fault.recipe.size)
    result = encode_to_size(picture, fault.recipe)
    data = in_form_of(data, result.file, result.media_type)
    return Repaired(data, result.media_type, *result.size, max(result.size) / max(full))
