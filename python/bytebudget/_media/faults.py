"""What a provider would reject in an image, and what to do about it, from its header alone."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from bytebudget._config.presets import matches
from bytebudget._config.settings import Settings
from bytebudget._formats.media import Data
from bytebudget._media import recipe
from bytebudget._media.header import (
    Header,
    base64_length,
    encoded_length,
    file_bytes,
)
from bytebudget._media.recipe import (
    COMMON_FORMATS,
    EDGE,
    PATCHES,
    Recipe,
    Size,
    file_size,
    fit,
    past_pixel_limit,
    tightest,
    within,
)

Reason = Literal["label", "format", "bytes", "pixels", "compress", "reencode", "suspect", "corrupt"]

_HEIF = ("heic", "heif")
MODERN_FORMATS = (*_HEIF, "avif", "jxl", "jp2")
"""Formats that some hosts take and that Pillow may be unable to read."""
_WEBP_MODELS = ["*claude*", "*gemini*", "*gpt-[4-9]*", "*/o[134]*", "*computer-use-preview*"]
"""Families that take WebP on each of their hosts."""
_TEXT_BYTES = bytes([9, 10, 13, *range(32, 127), *range(128, 256)])
_CUT_SHORT = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")


class Fault(Struct, frozen=True, cache_hash=True):
    """What is wrong with an image, and all that `repair_image` needs to put it right."""

    reason: Reason
    planned: int
    """The most base64 characters that the repaired image can have. Unknown for "reencode"."""
    recipe: Recipe | None = None
    """None if the file is kept as it is. A suspect's is used only if it proves damaged."""
    mislabelled: bool = False
    untidy: bool = False
    """Whether its base64 is to lose its line breaks and gain its padding."""
    looks_unscaled: bool = False
    """Whether the recipe's size is the one at which the model would have seen it anyway."""
    otherwise: "Fault | None" = None
    """For "reencode", what to do if the image does not get clearly smaller."""


class Repaired(Struct, frozen=True):
    data: str | bytes
    """In the form that the image came in: a data URI, bare base64 or bytes."""
    media_type: str
    width: int
    height: int
    scale: float = 1.0
    """The new size over the old, or 1 if the model cannot tell."""
    changed: bool = True
    is_reencoded: bool = False


_CORRUPT = Fault("corrupt", 0)


def diagnose(
    data: Data,
    header: Header | None,
    label: str | None,
    settings: Settings,
    *,
    edge: int | None = None,
) -> Fault | None:
    """What must be done to an image labelled with the media type `label`, if anything.

    `edge` is a tighter pixel cap than the settings have, for a request with many images.
    """
    if settings.images == "off":
        return None
    length = base64_length(data)
    if header is None:
        claimed = _subtype(label)
        possible = claimed in MODERN_FORMATS and _takes_format(claimed, settings)
        return None if length and possible else _CORRUPT
    format, width, height = header.format, header.width, header.height
    if past_pixel_limit(width, height):
        return _CORRUPT

    edge = tightest(edge, settings.max_image_edge) if edge else settings.max_image_edge
    cap = settings.max_image_bytes
    compressing = settings.images == "compress" and format not in MODERN_FORMATS
    reason: Reason
    if not takes(header, settings):
        reason = "format"
    elif not within(width, height, edge, settings.max_image_patches):
        reason = "pixels"
    elif cap and length > cap:
        reason = "bytes"
    elif compressing and not (
        within(width, height, EDGE, PATCHES) and header.bytes <= settings.image_threshold
    ):
        reason = "compress"
    else:
        mislabelled = label is not None and not _names(label, header)
        if not header.complete:
            return _suspect(header, length, settings.image_formats, mislabelled)
        return Fault("label", length, mislabelled=True) if mislabelled else None

    size = _size(header, settings, edge)
    scaled_png = format == "png" and (size != (width, height) or header.animated)
    ceiling = _room(header, size, cap)
    if settings.images == "compress":
        plan = recipe.compression(size, scaled_png, settings, ceiling)
        ceiling = max(plan.lossless, plan.target)
        return Fault(reason, encoded_length(ceiling), replace(plan, ceiling=ceiling))
    plan = recipe.repair(size, scaled_png, settings.image_formats, ceiling)
    return Fault(reason, encoded_length(ceiling), plan)


def shrink(
    data: Data, header: Header | None, settings: Settings, planned: int, start: Fault | None = None
) -> Fault:
    """A fault whose repair squeezes an image into `planned` base64 characters.

    `start` is its re-encoding, if it has one: that was not enough, so this goes on from there.
    """
    if header is None or past_pixel_limit(header.width, header.height):
        return _CORRUPT
    size = _size(header, settings, settings.max_image_edge)
    cap = max(0, min(planned, settings.max_image_bytes or planned, base64_length(data)))
    ceiling = _room(header, size, cap)
    plan = recipe.repair(size, False, settings.image_formats, ceiling)
    if start and (tried := start.recipe):
        lower = tuple(q for q in plan.qualities if q < tried.qualities[0]) or tried.qualities
        plan = replace(tried, qualities=lower, target=ceiling, ceiling=ceiling, coloured_quality=0)
    looks_unscaled = bool(start and start.looks_unscaled)
    return Fault("bytes", encoded_length(ceiling), plan, looks_unscaled=looks_unscaled)


def suspect(data: Data, header: Header | None) -> Fault:
    """A fault whose repair decodes the whole image, for when a provider has refused one."""
    if header is None or past_pixel_limit(header.width, header.height):
        return _CORRUPT
    length, size = base64_length(data), (header.width, header.height)
    if header.format in COMMON_FORMATS:
        tidy = encoded_length(header.bytes)
        fault = _suspect(header, max(length, tidy), ("png", "jpeg"), False)
        return replace(fault, untidy=length != tidy)
    if header.format in _HEIF:  # Pillow cannot read these, which is no sign that they are bad.
        return Fault("suspect", length)
    ceiling = _room(header, size, None)
    plan = recipe.repair(fit(size, None, None), False, ("png", "jpeg"), ceiling)
    return Fault("format", encoded_length(ceiling), plan)


def is_plainly_broken(data: Data) -> bool:
    """Whether what has no header is plainly no image: empty, text, or a few bytes of one."""
    try:
        head = file_bytes(data)[:512]
    except ValueError:
        return True
    is_text = not head.translate(None, _TEXT_BYTES)
    return is_text or (head.startswith(_CUT_SHORT) and len(head) < 512)


def takes(header: Header, settings: Settings) -> bool:
    """Whether the provider takes this kind of file."""
    refused = header.animated and not settings.animated_images
    return not refused and _takes_format(header.format, settings)


def takes_webp(formats: tuple[str, ...] | None, model: str) -> bool:
    """Whether the host or the model is known to. Some local servers do not."""
    return matches(f"/{model}", _WEBP_MODELS) if formats is None else "webp" in formats


def without_webp(settings: Settings) -> Settings:
    formats = settings.image_formats or (*COMMON_FORMATS, *MODERN_FORMATS)
    return replace(settings, image_formats=tuple(each for each in formats if each != "webp"))


def _takes_format(format: str, settings: Settings) -> bool:
    if settings.image_formats is None:  # An unknown host gets the benefit of the doubt.
        return format in COMMON_FORMATS or format in MODERN_FORMATS
    return format in settings.image_formats


def _subtype(label: str | None) -> str:
    return (label or "").partition(";")[0].strip().lower().removeprefix("image/")


def _names(label: str, header: Header) -> bool:
    return label == header.media_type or (header.format in _HEIF and _subtype(label) in _HEIF)


def _size(header: Header, settings: Settings, edge: int | None) -> Size:
    patches = settings.max_image_patches
    if settings.images == "compress":
        edge, patches = tightest(edge, EDGE), tightest(patches, PATCHES)
    return fit((header.width, header.height), edge, patches)


def _room(header: Header, size: Size, cap: int | None) -> int:
    """The bytes that encoding an image again may take, held to a cap in base64 characters.

    A JPEG at quality 60 takes between 1/48 byte a pixel (blank) and 1/2 (noise). Between those,
    a JPEG hardly grows, while sharp text from another format can grow severalfold. An alpha
    channel is kept without loss.
    """
    area = size[0] * size[1]
    grown = header.bytes * 5 // 4 if header.format == "jpeg" else header.bytes * 8
    if header.bytes >= area // 4:  # room enough for a good JPEG of anything but noise
        grown = header.bytes
    room = 4096 + min(max(grown, area // 48), area // 2)
    room += min(header.bytes * 3 // 4, area) if header.alpha else 0
    return room if cap is None else min(room, file_size(cap))


def _suspect(
    header: Header, length: int, formats: tuple[str, ...] | None, mislabelled: bool
) -> Fault:
    size = fit((header.width, header.height), None, None)
    plan = recipe.repair(size, header.format == "png", formats, file_size(length))
    return Fault("suspect", length, plan, mislabelled)
