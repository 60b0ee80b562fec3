"""How a picture is to be encoded again, worked out from its header alone."""

from bisect import bisect_left
from functools import lru_cache

from msgspec import Struct

from bytebudget._config.settings import Settings

Size = tuple[int, int]

MAX_PIXELS = 128_000_000
MAX_SIDE = 1_000_000
"""A picture past either of these is never decoded."""

EDGE = 2048
PATCHES = 2500
"""What compression scales down to: a long edge in pixels, and an area in patches."""

PATCH = 32
COMMON_FORMATS = ("png", "jpeg", "webp", "gif")
_JPEG_EDGE = 65_500
_SMALL_PNG = 32_000


class Recipe(Struct, frozen=True):
    """Sizes are bytes of the file, not of its base64."""

    size: Size
    """In pixels, as the file is stored: before EXIF rotation."""
    formats: tuple[str, ...]
    lossless: int
    """The size up to which the result is a PNG; 0 for not trying one."""
    target: int
    """The size that a lossy result aims for."""
    qualities: tuple[int, ...]
    """Tried in turn at the full size."""
    rounds: int
    """How many times the sides may then shrink by 15% for the sake of `target`."""
    ceiling: int | None
    """The size that no result may pass, however far it must shrink."""
    prefers_webp: bool = False
    """Otherwise WebP is only for transparent pictures."""
    coloured_quality: int = 0
    """The least quality for a picture that is largely coloured text."""


def past_pixel_limit(width: int, height: int) -> bool:
    return width * height > MAX_PIXELS or width > MAX_SIDE or height > MAX_SIDE


def within(width: int, height: int, edge: int | None, patches: int | None) -> bool:
    """Whether a size keeps to a long edge and a count of patches."""
    if edge and (width > edge or height > edge):
        return False
    return not patches or -(-width // PATCH) * -(-height // PATCH) <= patches


def with_long_edge(size: Size, edge: int) -> Size:
    """`size` scaled so that its longer side is `edge`."""
    width, height = (max(1, round(side * edge / max(size))) for side in size)
    return width, height


@lru_cache(1024)
def fit(size: Size, edge: int | None, patches: int | None) -> Size:
    """The largest size of the same shape, and no larger, that keeps to the caps."""
    if within(*size, tightest(edge, _JPEG_EDGE), patches):
        return size
    edges = range(1, min(max(size), _JPEG_EDGE) + 1)
    fitting = bisect_left(
        edges, True, key=lambda long: not within(*with_long_edge(size, long), edge, patches)
    )
    return with_long_edge(size, fitting)


def tightest(*caps: int | None) -> int | None:
    return min((cap for cap in caps if cap is not None), default=None)


def file_size(length: int) -> int:
    """The most bytes that `length` characters of base64 can hold."""
    return length // 4 * 3


def compression(
    size: Size, lossless: bool, settings: Settings, ceiling: int | None, webp: bool = False
) -> Recipe:
    """The rule of `compress_image`, for a picture that is to have `size`."""
    threshold, target = settings.image_threshold, settings.image_target
    if ceiling is not None:
        threshold, target = min(threshold, ceiling), min(target, ceiling)
    formats = settings.image_formats or COMMON_FORMATS
    if webp:  # a PNG is worth having only where it is about as small
        threshold = min(threshold, max(_SMALL_PNG, size[0] * size[1] // 10))
    png = threshold if lossless else 0
    return Recipe(size, formats, png, target, (80, 70, 60), 3, ceiling, webp)


def repair(size: Size, lossless: bool, formats: tuple[str, ...] | None, ceiling: int) -> Recipe:
    """Gives up much quality before any pixels, since agents click by coordinates."""
    formats = formats or COMMON_FORMATS
    return Recipe(size, formats, ceiling if lossless else 0, ceiling, (80, 60, 40), 0, ceiling)
