"""Decoded pixels, and the ways to write them."""

from dataclasses import dataclass
from io import BytesIO
from typing import Any

from PIL import Image, ImageChops, ImageFilter

from bytebudget._core import Raster
from bytebudget._media.recipe import Size

_MODES = {1: "L", 3: "RGBX", 4: "RGBA"}
# WebP's default method takes twice as long to save one byte in twenty.
_EFFORT: dict[str, dict[str, Any]] = {"webp": {"method": 2}, "jpeg": {"optimize": True}}
_BAND_PIXELS = 2**16
_COLOURED_SHARE = 0.3
_FAIR_SAMPLE = 16
"""With fewer rows than this, a sample says too little about the size of the whole."""
_SAMPLE_ERROR = 1.4
"""How far a sample can overstate a PNG's size, having fewer repeats to find."""


@dataclass(frozen=True, slots=True)
class Picture:
    """8-bit pixels with no metadata."""

    raster: Raster

    @classmethod
    def of(cls, image: Image.Image, size: Size | None = None) -> "Picture":
        """From an image in mode L, RGB, RGBX or RGBA, scaled down to `size`."""
        width, height = image.size
        mode, step = image.mode.removesuffix("X"), max(1, _BAND_PIXELS // width)
        boxes = ((0, top, width, min(top + step, height)) for top in range(0, height, step))
        rows = (image.crop(box).tobytes("raw", mode) for box in boxes)
        return cls(Raster.from_rows(rows, len(mode), image.size, size or image.size))

    @property
    def size(self) -> Size:
        return self.raster.size

    @property
    def mode(self) -> str:
        """RGBA only if some pixel is transparent."""
        return _MODES[self.raster.channels]

    def image(self) -> Image.Image:
        return Image.frombuffer(self.mode, self.size, self.raster.padded(), "raw", self.mode, 0, 1)

    def scaled(self, size: Size) -> "Picture":
        return self if size == self.size else self.band(0, self.size[1], size)

    def band(self, top: int, bottom: int, size: Size) -> "Picture":
        """Some of the rows, scaled down to `size`."""
        return Picture(self.raster.scaled(size, top, bottom))

    def flattened(self) -> "Picture":
        """Without transparency: on the shade that hides the least of what borders on it."""
        image = self.image()
        alpha = image.getchannel("A")
        border = alpha.filter(ImageFilter.FIND_EDGES).point(lambda step: 255 * (step > 64))
        border = ImageChops.darker(border, alpha.point(lambda cover: 255 * (cover > 96)))
        inner = (1, 1, max(1, image.width - 1), max(1, image.height - 1))  # the frame is no edge
        inks = image.convert("L").crop(inner).histogram(border.crop(inner)) or [0]
        shade = min((255, 0, 128), key=lambda shade: sum(inks[max(0, shade - 48) : shade + 48]))
        flat = Image.new("RGB", self.size, (shade,) * 3)
        flat.paste(image, mask=alpha)
        return Picture.of(flat)

    def has_coloured_text(self) -> bool:
        """Whether many of its sharp edges are in hue more than in brightness, as red on black is.

        Lossy formats keep hue at half the resolution, so such text is the first to blur.
        """
        rows = Picture(self.raster.sample()).image().convert("RGB").convert("YCbCr")
        steps = ImageChops.difference(rows, ImageChops.offset(rows, 2, 0))
        brightness, *hues = steps.split()
        hue = ImageChops.lighter(*hues)
        sharp = ImageChops.lighter(brightness, hue).point(lambda step: 255 * (step > 24))
        coloured = ImageChops.subtract(hue, brightness.point(lambda step: step * 0.6))
        counts = coloured.histogram(sharp)
        return sum(counts[1:]) > _COLOURED_SHARE * sum(counts)

    def png(self, limit: int, error: float = _SAMPLE_ERROR) -> bytes | None:
        """The picture as a PNG, if that takes at most `limit` bytes.

        A sample of rows chooses the filter, and spares a photograph an encode that cannot fit.
        """
        sample = self.raster.sample()
        weight, filtered = min((len(sample.png(filtered)), filtered) for filtered in (False, True))
        rows = sample.size[1]
        if rows >= _FAIR_SAMPLE and weight * self.size[1] / rows > limit * error:
            return None
        file = self.raster.png(filtered)
        return file if len(file) <= limit else None

    def encode(self, format: str, quality: int) -> bytes:
        buffer, image = BytesIO(), self.image()
        if image.mode == "RGBX" and format not in _EFFORT:
            image = image.convert("RGB")
        image.save(buffer, format.upper(), quality=quality, **_EFFORT.get(format, {}))
        return buffer.getvalue()
