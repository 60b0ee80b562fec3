"""Turns any picture into plain pixels: scaled, upright and in sRGB.

Scaling comes first, so that the slower steps see fewer pixels.
"""

from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from typing import TYPE_CHECKING

from PIL import ExifTags, Image

from bytebudget._core import Raster
from bytebudget._media.header import Header
from bytebudget._media.picture import Picture
from bytebudget._media.recipe import Size, fit, past_pixel_limit
from bytebudget.errors import ImageError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_PLUGINS = {"x-icon": "ICO", "heic": "HEIF"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def decode(file: bytes, header: Header, size: Size) -> tuple[Picture, Size]:
    """A file's first frame scaled to `size`, and its full size. Both end up upright."""
    full = header.width, header.height
    if header.format == "png" and (png := Raster.from_png(file, size)):
        raster, profile, exif = png
        return _finish(Picture(raster), full, profile, _orientation(exif))

    # No other plugin may have a go: the header was checked for this format alone.
    plugin = _PLUGINS.get(header.format, header.format.upper())
    image = Image.open(BytesIO(file), formats=[plugin])
    if past_pixel_limit(*image.size):
        raise ImageError("the picture is larger than its header says")
    if header.format == "jpeg":
        image.draft(None, size)
    image.load()
    if header.format != "jpeg" and image.size != full:
        # Some plugins turn the picture as they load it, or pick another frame than the header's.
        full, size = image.size, fit(image.size, max(size), None)
    return from_image(image, full, size)


def from_image(image: Image.Image, full: Size, size: Size) -> tuple[Picture, Size]:
    """As `decode`, for a loaded image, which stays as it is."""
    profile, orientation = image.info.get("icc_profile"), _orientation(image)
    if image.mode == "CMYK" and profile and (transform := _to_srgb(profile, "CMYK")):
        image, profile = transform.apply(image), None
    return _finish(Picture.of(_eight_bit(image), size), full, profile, orientation)


def _orientation(source: Image.Image | bytes | None) -> int:
    """Broken EXIF is common, and no reason to give a picture up."""
    if source is not None:
        with suppress(Exception):
            exif = Image.Exif() if isinstance(source, bytes) else source.getexif()
            if isinstance(source, bytes):
                exif.load(source)
            return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        # Pillow would clip these at 255. Only "I;16" states its range; the others are guessed.
        deep = image.convert("F" if image.mode == "F" else "I")
        top = 65_535 if ";16" in image.mode else max(deep.getextrema())
        white = next((white for white in (1, 255, 65_535) if top <= white), top)  # type: ignore[operator]
        return deep.point(lambda value: value * (255 / white) + 0.5).convert("L")  # type: ignore[operator]
    if image.mode == "La":
        image = image.convert("LA")
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in "1L" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _finish(
    picture: Picture, full: Size, profile: bytes | None, orientation: int
) -> tuple[Picture, Size]:
    transform = _to_srgb(profile, picture.mode) if profile else None
    if transform or orientation in _TURNS:
        image = transform.apply(picture.image()) if transform else picture.image()
        picture = Picture.of(
            image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
        )
    return picture, full[::-1] if orientation in _SIDEWAYS else full


@lru_cache(8)
def _to_srgb(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None if the profile is sRGB already, or is broken, or is for another kind of pixel."""
    with suppress(Exception):
        from PIL import ImageCms

        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            to = "RGBA" if mode == "RGBA" else "RGB"
            # Without its one-pixel cache, a transform can be shared between threads.
            flags = ImageCms.Flags.NOCACHE
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, to, flags=flags
            )
    return None
