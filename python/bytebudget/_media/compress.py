"""Compression for the moment a tool produces an image."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from typing import TYPE_CHECKING, TypedDict, Unpack

from msgspec.structs import replace

from bytebudget._config.presets import preset_settings
from bytebudget._config.settings import Settings, check_settings, show_size
from bytebudget._forking import cached_property
from bytebudget._formats.image_tokens import seen_size
from bytebudget._media import recipe
from bytebudget._media.faults import takes, takes_webp
from bytebudget._media.header import Header, data_uri
from bytebudget._media.recipe import Recipe, Size, fit, tightest
from bytebudget._media.source import ImageInput, Source, Undecodable, content_bytes, open_source
from bytebudget.errors import ImageError
from bytebudget.events import log

if TYPE_CHECKING:
    from bytebudget._media.encode import Encoded
    from bytebudget._media.picture import Picture

Region = tuple[int, int, int, int]

_USUAL_SAMPLE_ERROR = 1.2
"""How far a sample of rows overstates a screenshot's PNG, at the median."""


@dataclass(frozen=True)
class CompressedImage:
    """An image ready to send, and how it relates to the original."""

    _content: str | bytes = field(repr=False)
    media_type: str
    width: int
    height: int
    region: Region
    """The part of the upright original that it shows: left, top, right and bottom."""
    bytes_before: int
    """The size of the original file, or of the raw pixels if there was no file."""
    bytes_after: int
    changed: bool = True
    """False if `data` is the input, byte for byte."""
    warning: str | None = None
    """Why the input could not be decoded, or the target not reached."""

    @cached_property
    def data(self) -> bytes:
        """The file."""
        return content_bytes(self._content)

    @cached_property
    def data_uri(self) -> str:
        """The file as a base64 data URI."""
        content = self._content
        if isinstance(content, str) and content.startswith(data_uri("", self.media_type)):
            return content
        return data_uri(self.data, self.media_type)

    @property
    def scale(self) -> float:
        """The new size over the old: 1.0 if the dimensions are kept."""
        left, top, right, bottom = self.region
        return max(self.width, self.height) / max(right - left, bottom - top) if self.width else 1.0

    def to_original(self, x: float, y: float) -> tuple[int, int]:
        """The pixel of the original that a point in this image, such as a click, stands for."""
        left, top, right, bottom = self.region
        if not self.width:
            return round(x), round(y)
        return (
            left + round(x * (right - left) / self.width),
            top + round(y * (bottom - top) / self.height),
        )


class Options(TypedDict, total=False):
    """The keywords that `tile_image` shares with `compress_image`."""

    provider: str | None
    model: str | None
    max_edge: int | None
    max_patches: int | None
    threshold: int | str | None
    target: int | str | None


def compress_image(
    image: ImageInput,
    *,
    provider: str | None = None,
    model: str | None = None,
    max_edge: int | None = None,
    max_patches: int | None = None,
    threshold: int | str | None = None,
    target: int | str | None = None,
) -> CompressedImage:
    """Scale and compress an image for a model. One that needs nothing comes back byte for byte.

    So does one that breaks no limit of the provider's or the caller's, if the result would be no
    smaller. The defaults of `max_edge` and `max_patches` are preferences, not such limits.

    Args:
        image: A file's bytes, a data URI, a path, a PIL image or a numpy array.
        provider: A preset's name, such as "anthropic": its formats and tighter limits apply.
        model: Gives a size that this model's provider will not shrink again.
        max_edge: The longest side in pixels; 2048 by default.
        max_patches: The area in patches of 32 px; 2,500 by default.
        threshold: A file up to this size is small enough; "1.5MiB" by default.
        target: What a larger one is compressed to; "1.2MiB" by default.

    Raises:
        ImageError: The image has more than 128 million pixels, or is not in one of those forms.
    """
    rules = _rules(provider, model, max_edge, max_patches, threshold, target)
    return compress_under(open_source(image), rules)


def tile_image(
    image: ImageInput, *, overlap: int = 100, **options: Unpack[Options]
) -> list[CompressedImage]:
    """Cut a tall capture into tiles, top to bottom, so that its text stays readable.

    Each tile shares at least `overlap` rows of the original with the next, or half of its own if
    that is less. The other keywords are those of `compress_image`.
    """
    if overlap < 0:
        raise ImageError(f"overlap = {overlap}: expected 0 or more rows")
    rules, source = _rules(**options), open_source(image)
    try:
        picture, (width, height) = source.decode(source.size)
    except Undecodable as error:
        return [_as_it_is(source, str(error))]

    # As wide as a screenful may be, and then as tall as that width allows.
    across = rules.size((width, min(height, ceil(width * 9 / 16))))[0]
    heights = range(1, height + 1)
    down = bisect_left(heights, True, key=lambda h: rules.size((across, h)) != (across, h))
    rows = max(1, down * width // across)
    if rows >= height:
        return [compress_under(source, rules)]
    gaps = ceil((height - rows) / (rows - min(overlap, rows // 2)))
    size = rules.size((across, max(1, round(rows * across / width))))
    return [
        _tile(picture.band(top, top + rows, size), (0, top, width, top + rows), source, rules)
        for top in ((height - rows) * step // gaps for step in range(gaps + 1))
    ]


@dataclass(frozen=True, slots=True)
class Rules:
    """What a result must keep to."""

    settings: Settings
    model: str = ""
    provider: str = ""
    edge: int | None = None
    patches: int | None = None
    most: int | None = None
    """A cap in bytes that holds like the provider's own."""

    @property
    def ceiling(self) -> int | None:
        cap = self.settings.max_image_bytes
        return tightest(self.most, recipe.file_size(cap) if cap else None)

    def size(self, full: Size) -> Size:
        """The size to scale to: within the limits, and the defaults where the caller set none."""
        edge, patches = self.edge or recipe.EDGE, self.patches or recipe.PATCHES
        # Some providers scale alike for all their models.
        return self._fit(full, edge, patches, self.model or self.provider)

    def _fit(self, full: Size, edge: int | None, patches: int | None, model: str) -> Size:
        # How many images will join this one is not known, so it keeps to the cap for many.
        settings = self.settings
        edge = tightest(edge, settings.max_image_edge, settings.many_images_edge)
        size = fit(full, edge, tightest(patches, settings.max_image_patches))
        while model and all(size) and (seen := seen_size(model, *size)) != size:
            size = seen
        return size

    def allow(self, header: Header, size: Size) -> bool:
        """Whether a file that is to have `size` breaks no limit as it is."""
        full = header.width, header.height
        return (
            takes(header, self.settings)
            and header.bytes == tightest(header.bytes, self.ceiling)
            and (size == full or self._fit(full, self.edge, self.patches, self.model) == full)
        )


def compress_under(source: Source, rules: Rules) -> CompressedImage:
    """`compress_image`, with its options already resolved."""
    size = rules.size(source.size)
    allowed = source.header is not None and rules.allow(source.header, size)
    small = source.weight <= rules.settings.image_threshold
    try:
        if allowed and small and size == source.size and source.whole():
            return _as_it_is(source)
        picture, full = source.decode(size)
        plan = _plan(picture, source, rules)
        result = _avoid_growth(picture, plan, source, allowed)
        if allowed and len(result.file) >= source.weight and source.whole():
            heavy = f"the image cannot be made smaller than {show_size(source.weight)}"
            return _as_it_is(source, None if small else heavy)
    except Undecodable as error:
        return _as_it_is(source, str(error))
    return _compressed(result, (0, 0, *full), source, plan)


@lru_cache(64)
def _rules(
    provider: str | None = None,
    model: str | None = None,
    max_edge: int | None = None,
    max_patches: int | None = None,
    threshold: int | str | None = None,
    target: int | str | None = None,
) -> Rules:
    # Only Vertex has image limits by wire format, and there the format follows the model.
    format = "anthropic" if "claude" in (model or "") else "gemini"
    sizes = check_settings({"image_threshold": threshold, "image_target": target})
    caps = check_settings({"max_image_edge": max_edge, "max_image_patches": max_patches})
    return Rules(
        Settings(**preset_settings(provider, model or "", format) | sizes),
        model or "",
        provider or "",
        caps.get("max_image_edge"),
        caps.get("max_image_patches"),
    )


def _plan(picture: "Picture", source: Source, rules: Rules) -> Recipe:
    # A PNG that is too heavy at the very size it is to have would only be so again.
    redrawn = sorted(picture.size) != sorted(source.size)
    header = source.header
    lossless = header is None or (header.format == "png" and (redrawn or header.animated))
    webp = takes_webp(rules.settings.image_formats, rules.model)
    return recipe.compression(picture.size, lossless, rules.settings, rules.ceiling, webp)


def _tile(picture: "Picture", region: Region, source: Source, rules: Rules) -> CompressedImage:
    from bytebudget._media.encode import encode_to_size

    plan = _plan(picture, source, rules)
    return _compressed(encode_to_size(picture, plan), region, source, plan)


def _avoid_growth(picture: "Picture", plan: Recipe, source: Source, allowed: bool) -> "Encoded":
    """The first encoding that is no larger than the source's file, or else the smallest.

    Quality is given up for that only if the source is not `allowed` as it is.
    """
    from bytebudget._media.encode import Encoded, encode_to_size

    def png(file: bytes | None) -> Iterator[Encoded]:
        if file and "png" in plan.formats:
            yield Encoded(file, "image/png", picture.size)

    def attempts() -> Iterator[Encoded]:
        # Scaling blurs text into many shades, so a PNG with fewer pixels is often larger.
        if source.weight < plan.lossless:
            yield from png(picture.png(source.weight, _USUAL_SAMPLE_ERROR))
            once = replace(plan, lossless=0, qualities=plan.qualities[:1], rounds=0, ceiling=None)
            yield encode_to_size(picture, once)
        yield (usual := encode_to_size(picture, plan))
        if plan.lossless < source.weight:
            yield from png(picture.png(len(usual.file)))
        if not allowed:
            lower = replace(plan, lossless=0, target=source.weight, qualities=(65, 50), rounds=0)
            yield encode_to_size(picture, lower)

    if source.header is None:
        return encode_to_size(picture, plan)
    results = []
    for result in attempts():
        results.append(result)
        if len(result.file) <= source.weight:
            break
    return min(results, key=lambda result: len(result.file))


def _compressed(result: "Encoded", region: Region, source: Source, plan: Recipe) -> CompressedImage:
    after, warning = len(result.file), None
    # The target is for what is over the threshold: as a PNG, or as it came.
    light = result.media_type == "image/png" or source.weight < plan.lossless
    if after > max(plan.target, plan.lossless * light):
        warning = (
            f"the image is still {show_size(after)}, over the target of {show_size(plan.target)}"
        )
        log.warning("compress_image: %s", warning)
    log.debug("Compressed an image from %s to %s", show_size(source.weight), show_size(after))
    return CompressedImage(
        result.file, result.media_type, *result.size, region, source.weight, after, True, warning
    )


def _as_it_is(source: Source, warning: str | None = None) -> CompressedImage:
    if warning:
        log.warning("compress_image: %s", warning)
    size, weight = source.size, source.weight
    return CompressedImage(
        source.content, source.media_type, *size, (0, 0, *size), weight, weight, False, warning
    )
