from collections.abc import Iterator, Sequence
from typing import Any, final

__all__ = [
    "Blob",
    "Header",
    "Items",
    "Raster",
    "Schema",
    "chain",
    "digest",
    "estimate",
    "from_base64",
    "index",
    "measure",
    "payload_start",
    "plain",
    "read_header",
    "read_json",
    "splice",
    "sweep",
    "to_base64",
    "tokens",
]

def measure(
    request: object, /, *, ensure_ascii: bool = False, separators: tuple[str, str] = (",", ":")
) -> int:
    """The exact size in bytes of `request` as JSON."""

def estimate(
    request: object, /, *, ensure_ascii: bool = False, separators: tuple[str, str] = (",", ":")
) -> int:
    """The size in bytes of `request` as JSON, from samples, leaning high."""

def plain(value: object, /) -> Any:
    """`value` made of dicts, lists, strings, bytes and scalars alone.

    Only the containers above something else are copied, so plain data comes back as itself.
    """

def digest(value: object, /) -> bytes:
    """A 32-byte cryptographic hash of plain data, whatever the order of its keys."""

def chain(seed: bytes, digests: Sequence[bytes], /) -> list[bytes]:
    """A hash for each prefix: item `n` covers `seed` and `digests[:n]`, from 0 to all of them."""

def tokens(text: str, /) -> int:
    """An estimate of the tokens in `text`."""

def sweep() -> None:
    """Forget the remembered strings that nothing else holds."""

@final
class Schema:
    """What a wire format's keys mean to `index`."""

    def __new__(
        cls,
        *,
        nests: Sequence[str] = (),
        media_types: Sequence[str] = (),
        media_keys: Sequence[str] = (),
        marker_keys: Sequence[str] = (),
        text_types: Sequence[str] = (),
        opaque_keys: Sequence[str] = (),
        literal_keys: Sequence[str] = (),
    ) -> Schema:
        """
        Args:
            nests: Keys under which media can sit. Lists on the way are entered too. Anything
                under another key, such as a tool's arguments, is never media.
            media_types: A dict whose "type" is one of these is a media part.
            media_keys: So is a dict with a dict under one of these keys.
            marker_keys: Cache markers, in an item or in a dict reached through `nests`. The entry
                counts for nothing, and so does a list item that holds nothing else.
            text_types: `[{"type": one of these, "text": s}]` hashes like `s`.
            opaque_keys: Signatures and the like, which hold no tokens.
            literal_keys: Any other part is media if it holds a data URI, bytes, or base64 under
                "data" or "bytes". Under these keys, such as a tool's arguments, those are text.
        """

@final
class Items:
    """Facts about each item of a list. Each attribute is built once."""

    @property
    def sizes(self) -> list[int]:
        """Exact bytes as JSON, as if the cache markers were absent."""

    @property
    def marker_bytes(self) -> list[int]:
        """What the cache markers add to that."""

    @property
    def tokens(self) -> list[int]:
        """Estimated tokens of everything but media parts."""

    @property
    def digests(self) -> list[bytes]:
        """As `digest`, ignoring cache markers, null entries and a string versus a text block."""

    @property
    def media(self) -> list[tuple[tuple[Any, ...], dict[str, Any], int]]:
        """Each outermost media part in order: its path from the list, itself, and its size."""

    @property
    def surrogates(self) -> list[bool]:
        """Whether any string in it holds half of a UTF-16 pair."""

    @property
    def recalls(self) -> list[int]:
        """The positions of the items in which a string may be a recall marker."""

def index(
    items: list[Any], schema: Schema, ensure_ascii: bool, separators: tuple[str, str], /
) -> Items:
    """Size, hash and search plain data in one walk, remembering long strings by identity."""

@final
class Blob:
    """A data URI or base64 that stays in the body it came in. It sizes and hashes as its string."""

    def __len__(self) -> int: ...
    def __getitem__(self, key: slice, /) -> str: ...
    def __eq__(self, value: object, /) -> bool: ...

def read_json(body: bytes, /, two_threads: bool = True) -> tuple[Any, list[list[tuple[int, int]]]]:
    """`body` as plain data and blobs; and for each entry of its root, where its items lie.

    Raises RequestError if it is malformed, too deep, or has a key twice in one object.
    """

def splice(body: bytes, pieces: Sequence[bytes | tuple[int, int]], /) -> bytes:
    """The pieces joined: each is new bytes, or the start and the end of a run of `body`."""

@final
class Header:
    """What a picture's first and last bytes say. The size is as stored, before EXIF rotation."""

    @property
    def format(self) -> str:
        """The subtype of `media_type`, such as "png"."""

    @property
    def media_type(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def animated(self) -> bool: ...
    @property
    def alpha(self) -> bool:
        """Whether it is a PNG or WebP of a kind that can have an alpha channel."""

    @property
    def complete(self) -> bool:
        """Whether it ends with its trailer. If not, it is either cut short or padded."""

    @property
    def bytes(self) -> int:
        """The size of the file."""

def read_header(data: str | bytes | Blob, /) -> Header | None:
    """The header of a data URI, bare base64 or a file; None if it is no known raster format."""

def payload_start(text: str | Blob, /) -> int:
    """The index after a data URI's comma, or 0 for any other text."""

def from_base64(text: str | Blob, /) -> bytes:
    """The bytes in a data URI or in bare base64, of either alphabet. Raises ValueError."""

def to_base64(data: bytes, /) -> str: ...

@final
class Raster:
    """Grey, RGB or, only if some are transparent, RGBA pixels. Methods raise ValueError."""

    @staticmethod
    def from_png(
        file: bytes, to: tuple[int, int]
    ) -> tuple[Raster, bytes | None, bytes | None] | None:
        """A PNG scaled down, its colour profile and its EXIF; None if interlaced or grey-alpha."""

    @staticmethod
    def from_rows(
        rows: Iterator[bytes], channels: int, size: tuple[int, int], to: tuple[int, int]
    ) -> Raster:
        """A picture of `size`, given some whole rows at a time, scaled down."""

    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def channels(self) -> int: ...
    def scaled(self, to: tuple[int, int], top: int, bottom: int) -> Raster:
        """The rows from `top` up to `bottom`, scaled down."""

    def sample(self) -> Raster:
        """A few rows from all the way down, to try an encoding on."""

    def padded(self) -> bytes:
        """The pixels as Pillow holds them, with RGB padded to four bytes."""

    def png(self, filtered: bool) -> bytes: ...
