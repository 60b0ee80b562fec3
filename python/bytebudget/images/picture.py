"""Decoded pixels, and the ways to write them."""

from dataclasses import dataclass
from io import BytesIO

from PIL import Image, ImageStat

from bytebudget import _core
from bytebudget.images.recipe import Size

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SAMPLE_ROWS = 4
_SAMPLE_EVERY = 96
_SAMPLE_ERROR = 1.4
"""How far a sample can overstate a PNG's size, having fewer repeats to find."""


@dataclass(frozen=True, slots=True)
class Picture:
    """Rows of 8-bit pixels, with no metadata. RGBA only if some pixel is transparent."""

    pixels: bytes
    size: Size

    @classmethod
    def of(cls, image: Image.Image) -> "Picture":
        return cls(image.tobytes(), image.size)

    @property
    def mode(self) -> str:
        return _MODES[len(self.pixels) // (self.size[0] * self.size[1])]

    def image(self) -> Image.Image:
        return Image.frombuffer(self.mode, self.size, self.pixels, "raw", self.mode, 0, 1)

    def scaled(self, size: Size) -> "Picture":
        if size == self.size:
            return self
        return Picture(_core.resize(self.pixels, self.size, size), size)

    def rows(self, top: int, count: int) -> "Picture":
        stride = len(self.pixels) // self.size[1]
        pixels = self.pixels[top * stride : (top + count) * stride]
        return Picture(pixels, (self.size[0], len(pixels) // stride))

    def flattened(self) -> "Picture":
        """Without transparency: on white, or on black where white would hide what is drawn."""
        image = self.image()
        alpha = image.getchannel("A")
        ink = ImageStat.Stat(image.convert("L"), alpha)
        light = ink.count[0] > 0 and ink.mean[0] > 224
        flat = Image.new("RGB", self.size, "black" if light else "white")
        flat.paste(image, mask=alpha)
        return Picture.of(flat)

    def png(self, limit: int) -> bytes | None:
        """The picture as a PNG, if that takes at most `limit` bytes.

        A sample of rows chooses the filter, and spares a photograph an encode that cannot fit.
        """
        width, height = self.size
        bands = [self.rows(top, _SAMPLE_ROWS) for top in range(0, height, _SAMPLE_EVERY)]
        sample, rows = b"".join(band.pixels for band in bands), sum(band.size[1] for band in bands)
        weight, filtered = min(
            (len(_core.write_png(sample, (width, rows), filtered)), filtered)
            for filtered in (False, True)
        )
        if height > 4 * _SAMPLE_EVERY and weight * height / rows > limit * _SAMPLE_ERROR:
            return None
        file = _core.write_png(self.pixels, self.size, filtered)
        return file if len(file) <= limit else None

    def encode(self, format: str, quality: int) -> bytes:
        buffer = BytesIO()
        self.image().save(buffer, format.upper(), quality=quality)
        return buffer.getvalue()
