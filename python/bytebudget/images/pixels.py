"""Decoding, scaling and encoding. A picture here is upright, in sRGB, and in mode L, RGB or RGBA.

Only Pillow's API of version 9.5 is used, because that is what pillow-simd has.
"""

from contextlib import suppress
from io import BytesIO

from PIL import Image, ImageStat

from bytebudget.images.recipe import Size

_PLUGINS = {"x-icon": "ICO", "heic": "HEIF"}
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_file(file: bytes, format: str) -> Image.Image:
    """Reads only the header, and with no plugin but the one for `format`."""
    return Image.open(BytesIO(file), formats=[_PLUGINS.get(format, format.upper())])


def decode(file: bytes, format: str, size: Size) -> tuple[Image.Image, Size]:
    """A file's first frame scaled to `size`, and its full size once upright."""
    image = open_file(file, format)
    image.load()
    return prepare(image, size)


def prepare(image: Image.Image, size: Size) -> tuple[Image.Image, Size]:
    """A new picture from `image`, scaled to `size`, and the full size once upright."""
    full = image.size
    if (full[0] - full[1]) * (size[0] - size[1]) < 0:
        size = size[::-1]
    turn = None
    with suppress(Exception):
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    picture = resize(image.convert("RGBA" if "A" in image.mode else "RGB"), size)
    if turn is not None:
        picture = picture.transpose(turn)
    picture.info = {}
    return picture, full if picture.size == size else full[::-1]


def resize(picture: Image.Image, size: Size) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)


def flatten(picture: Image.Image) -> Image.Image:
    """Without transparency: on white, or on black where white would hide what is drawn."""
    alpha = picture.getchannel("A")
    ink = ImageStat.Stat(picture.convert("L"), alpha)
    light = ink.count[0] > 0 and ink.mean[0] > 224
    flat = Image.new("RGB", picture.size, "black" if light else "white")
    flat.paste(picture, mask=alpha)
    return flat


def png(picture: Image.Image, limit: int) -> bytes | None:
    """The picture as a PNG, if that takes at most `limit` bytes."""
    file = encode(picture, "png", 0)
    return file if len(file) <= limit else None


def encode(picture: Image.Image, format: str, quality: int) -> bytes:
    buffer = BytesIO()
    picture.save(buffer, format.upper(), quality=quality)
    return buffer.getvalue()
