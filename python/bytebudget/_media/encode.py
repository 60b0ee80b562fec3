"""Carries out a recipe: the one ladder of formats, qualities and sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from msgspec.structs import replace

from bytebudget._media.picture import Picture
from bytebudget._media.recipe import Recipe, Size, with_long_edge
from bytebudget.errors import ImageError

_WEBP_EDGE = 16_383
_SMALLEST_EDGE = 64
"""Shrunk any further, a picture shows nothing."""


@dataclass(frozen=True, slots=True)
class Encoded:
    file: bytes
    media_type: str
    size: Size


def encode_to_size(picture: Picture, recipe: Recipe) -> Encoded:
    """The first result that meets the recipe's target, or else the smallest under its ceiling."""
    transparent = picture.mode == "RGBA"
    webp = "webp" in recipe.formats and max(picture.size) <= _WEBP_EDGE
    lossless = max(recipe.lossless, recipe.target if transparent and not webp else 0)
    if lossless and "png" in recipe.formats and (file := picture.png(lossless)):
        return Encoded(file, "image/png", picture.size)

    first = ("webp",) if webp and (transparent or recipe.prefers_webp) else ()
    choices = (*first, "jpeg", "webp", "png", "gif", "bmp")
    format = next((choice for choice in choices if choice in recipe.formats), None)
    if format is None:
        raise ImageError(f"pictures cannot be written as {' or '.join(recipe.formats)}")
    if transparent and format not in ("webp", "png"):
        picture = picture.flattened()

    if recipe.coloured_quality > recipe.qualities[0] and picture.has_coloured_text():
        recipe = replace(recipe, qualities=(recipe.coloured_quality,))

    def attempt(edge: int, quality: int) -> Encoded:
        scaled = picture.scaled(with_long_edge(picture.size, edge))
        return Encoded(scaled.encode(format, quality), f"image/{format}", scaled.size)

    results = []
    for edge, quality in _ladder(max(picture.size), recipe):
        results.append(attempt(edge, quality))
        if len(results[-1].file) <= recipe.target:
            break
    best = min(results, key=lambda result: len(result.file))
    if recipe.ceiling is None or len(best.file) <= recipe.ceiling:
        return best
    # Line art that no lossy format can fit may still keep its dimensions as a PNG.
    if "png" in recipe.formats and (file := picture.png(recipe.ceiling)):
        return Encoded(file, "image/png", picture.size)
    while len(best.file) > recipe.ceiling:
        # Bytes follow the area, roughly. The 3% makes sure of progress.
        edge = int(max(best.size) * 0.97 * sqrt(recipe.ceiling / len(best.file)))
        if max(best.size) <= _SMALLEST_EDGE:
            raise ImageError(f"the picture cannot be shown in {recipe.ceiling:,} bytes")
        best = attempt(max(edge, _SMALLEST_EDGE), recipe.qualities[-1])
    return best


def _ladder(edge: int, recipe: Recipe) -> Iterator[tuple[int, int]]:
    for quality in recipe.qualities:
        yield edge, quality
    for step in range(1, recipe.rounds + 1):
        yield max(1, round(edge * 0.85**step)), recipe.qualities[-1]
