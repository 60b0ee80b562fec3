"""The forms in which an application can hand over a picture."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import unquote_to_bytes

from bytebudget._core import payload_start
from bytebudget._media.header import Header, file_bytes, read_header
from bytebudget._media.recipe import MAX_PIXELS, MAX_SIDE, Size, past_pixel_limit
from bytebudget._media.repair import is_whole
from bytebudget.errors import ImageError

if TYPE_CHECKING:
    from PIL.Image import Image

    from bytebudget._media.picture import Picture

_LONGEST_PATH = 4096


class Pixels(Protocol):
    """A PIL image or a numpy array."""

    @property
    def __array_interface__(self) -> Mapping[str, Any]: ...


ImageInput = bytes | bytearray | memoryview | str | os.PathLike[str] | Pixels


class Undecodable(Exception):
    """Not a picture, or a damaged one, or one that needs a Pillow plugin that is absent."""


@dataclass(frozen=True, slots=True)
class Source:
    """Either a file, which has a `header` if it is a picture, or an `image` in memory."""

    size: Size
    weight: int
    """In bytes."""
    media_type: str = "application/octet-stream"
    content: str | bytes = b""
    header: Header | None = None
    image: "Image | None" = None

    def whole(self) -> bool:
        """Whether the file has its trailer. Only one that does not end with it is decoded."""
        assert self.header
        if self.header.complete:
            return True
        with self._decoding():
            return is_whole(file_bytes(self.content), self.header)

    def decode(self, size: Size) -> "tuple[Picture, Size]":
        """The picture scaled to `size`, and its full size, both upright."""
        from bytebudget._media.decode import decode, from_image

        if self.image is not None:
            return from_image(self.image, self.size, size)
        if self.header is None:
            raise Undecodable("the data is not an image in a known raster format")
        with self._decoding():
            return decode(file_bytes(self.content), self.header, size)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Decoders raise all sorts on damaged files.
            cause = type(error).__name__
            raise Undecodable(f"the {self.media_type} cannot be decoded ({cause})") from error


def open_source(image: ImageInput) -> Source:
    """Reads no more of a picture than its header, and refuses one past the pixel limit."""
    if isinstance(image, bytes | bytearray | memoryview):
        return _file(bytes(image))
    if isinstance(image, str):
        if payload_start(image) or read_header(image):
            return _file(image)
        if not 0 < len(image) <= _LONGEST_PATH or "://" in image:
            raise ImageError("a string must be a data URI, an image in base64 or a path")
    if isinstance(image, str | os.PathLike):
        return _file(Path(image).read_bytes())
    return _pixels(image)


def content_bytes(content: str | bytes) -> bytes:
    """As `file_bytes`, but also for a data URI that holds plain text."""
    if isinstance(content, bytes):
        return content
    with suppress(ValueError):
        return file_bytes(content)
    return unquote_to_bytes(content[payload_start(content) :])


def _file(content: str | bytes) -> Source:
    if header := read_header(content):
        size = _checked(header.width, header.height)
        return Source(size, header.bytes, header.media_type, content, header)
    prefix = content[: payload_start(content)] if isinstance(content, str) else ""
    label = prefix.partition(":")[2].rstrip(",").partition(";")[0] or "application/octet-stream"
    return Source((0, 0), len(content_bytes(content)), label, content)


def _pixels(given: Pixels) -> Source:
    from PIL import Image

    image = given if isinstance(given, Image.Image) else _from_array(given)
    _checked(*image.size)
    try:
        image.load()  # This can turn it, so the size is read again.
    except (OSError, ValueError) as error:
        raise ImageError(f"the PIL image cannot be loaded: {error}") from error
    return Source(image.size, image.width * image.height * len(image.getbands()), image=image)


def _from_array(given: Pixels) -> "Image":
    if not hasattr(given, "__array_interface__"):
        raise ImageError(
            "expected bytes, a data URI, a path, a PIL image or a numpy array, "
            f"not {type(given).__name__}"
        )
    import numpy
    from PIL import Image

    array = numpy.asarray(given)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise ImageError(
            f"expected the shape (height, width) or (height, width, 1 to 4), not {array.shape}"
        )
    _checked(array.shape[1], array.shape[0])
    kind = array.dtype.kind
    if (kind, array.itemsize) == ("u", 2):
        array = array >> 8
    elif kind in "bf" and array.min() >= 0 and array.max() <= 1:
        array = array * 255.0 + 0.5
    elif array.dtype != "uint8" and not (kind in "iuf" and array.min() >= 0 and array.max() <= 255):
        raise ImageError(f"an array of {array.dtype} must hold numbers from 0 to 1, or 0 to 255")
    array = array.astype("uint8", copy=False)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _checked(width: int, height: int) -> Size:
    if past_pixel_limit(width, height) or not width or not height:
        raise ImageError(
            f"the image is {width:,} x {height:,} px; it must have from 1 to {MAX_PIXELS:,} "
            f"pixels, and at most {MAX_SIDE:,} on a side"
        )
    return width, height
