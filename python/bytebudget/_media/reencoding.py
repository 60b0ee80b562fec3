"""How to make a sound image smaller. That follows from its header, the model and the limit.

The quality is fixed and the bytes follow the content. A fixed number of bytes for each image would
either waste room on plain pages or blur dense ones.
"""

from functools import lru_cache

from bytebudget._config.settings import DEFAULT_BUDGET, Settings
from bytebudget._formats.image_tokens import is_size_known, seen_size
from bytebudget._media.faults import MODERN_FORMATS, Fault, takes_webp
from bytebudget._media.header import Header
from bytebudget._media.recipe import COMMON_FORMATS, Recipe, Size, fit, past_pixel_limit, tightest

_QUALITIES = ((20, 85), (12, 75), (4, 55), (1.5, 40), (0, 30))
"""WebP's quality, by the bytes of the limit for each pixel of the image."""
_SMALL_TEXT_QUALITY = 75
"""Below this, tesseract loses over one word in twenty of small or faint text."""
_COLOURED_QUALITY = 90
_JPEG_NEEDS, _GOOD_JPEG = 15, 80
"""JPEG has to have this much more quality for text to be as legible, until it is good."""
_WIDEST_PLAIN_SCREEN = 2560
"""A wider screenshot is taken to draw its text at twice the size. Any other text is small."""

_SMALL_FILE = 4096
_SMALL_SHARE = 1024
"""An image is small enough if this many of it fit in the limit."""
_PIXELS_A_BYTE = 8
"""A file that is this dense, in the format and at the size it would get, has been through this."""


def reencoding(
    header: Header, settings: Settings, model: str, keeps_size: bool, edge: int | None
) -> Fault | None:
    """None for an image that would lose its other frames, or that may not open here.

    Args:
        keeps_size: Whether this image is exempt from the provider's own scaling.
        edge: A tighter pixel cap than the settings have.
    """
    full = header.width, header.height
    if header.animated or header.format in MODERN_FORMATS or past_pixel_limit(*full):
        return None
    caps = tightest(edge, settings.max_image_edge), settings.max_image_patches
    limit, formats = settings.limit or DEFAULT_BUDGET, settings.image_formats
    return _reencoding(full, model, keeps_size, caps, limit, formats)


def is_small_enough(header: Header, fault: Fault, settings: Settings) -> bool:
    if header.bytes <= max(_SMALL_FILE, (settings.limit or DEFAULT_BUDGET) // _SMALL_SHARE):
        return True
    return (
        header.bytes * _PIXELS_A_BYTE <= header.width * header.height
        and fault.recipe is not None
        and fault.recipe.size == (header.width, header.height)
        and header.format in ("webp", "webp" if fault.recipe.prefers_webp else "jpeg")
    )


@lru_cache(1024)
def _reencoding(
    full: Size,
    model: str,
    keeps_size: bool,
    caps: tuple[int | None, int | None],
    limit: int,
    formats: tuple[str, ...] | None,
) -> Fault:
    seen = seen_size(model, *full) if is_size_known(model) and not keeps_size else full
    if seen != full and seen_size(model, *seen) != seen:  # it would be scaled a second time
        seen = full
    size, webp = fit(seen, *caps), takes_webp(formats, model)
    pixels = size[0] * size[1]
    quality = next(quality for room, quality in _QUALITIES if limit >= room * pixels)
    if max(full) <= _WIDEST_PLAIN_SCREEN or 2 * max(size) < 0.9 * max(full):
        quality = max(quality, _SMALL_TEXT_QUALITY)
    if not webp:
        quality = max(quality, min(quality + _JPEG_NEEDS, _GOOD_JPEG))
    usable = tuple(each for each in formats or COMMON_FORMATS if webp or each != "webp")
    # The target decides only whether a transparent image can stay a PNG where there is no WebP.
    recipe = Recipe(size, usable, 0, pixels // 4, (quality,), 0, None, webp, _COLOURED_QUALITY)
    return Fault("reencode", 0, recipe, looks_unscaled=size == seen)
