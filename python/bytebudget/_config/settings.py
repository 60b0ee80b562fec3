"""Every setting, with its default and its bounds. Keywords, rows and presets all pass here."""

import re
from collections.abc import Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from bytebudget.errors import SettingsError

KiB = 2**10
MiB = 2**20

DEFAULT_BUDGET = 40 * MiB
"""What a request may weigh when no limit is known."""
TRIGGER_SHARE = 0.8

Count = Annotated[int, Meta(ge=0, lt=2**53)]
Positive = Annotated[int, Meta(gt=0, lt=2**53)]
Share = Annotated[float, Meta(gt=0, le=1)]
ImageFormat = Literal["png", "jpeg", "webp", "gif", "bmp", "heic", "heif"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings in force for one endpoint and model. docs/settings.md explains each."""

    enabled: bool = True
    strategy: Literal["compact", "offload", "rolling"] = "compact"

    # What the endpoint takes
    limit: Positive | None = None
    window: Positive | None = None
    max_images: Count | None = None
    max_documents: Count | None = None
    max_document_bytes: Positive | None = None
    max_documents_bytes: Positive | None = None
    max_pdf_pages: Count | None = None
    documents_count_as_images: bool = False
    max_image_bytes: Positive | None = None
    max_image_edge: Positive | None = None
    max_image_patches: Positive | None = None
    many_images: Positive | None = None
    many_images_edge: Positive | None = None
    image_formats: tuple[ImageFormat, ...] | None = None
    animated_images: bool = True
    bound_thinking: bool = False

    # Offload
    reserve: Count = 256 * KiB
    min_fill: Share = 0.4
    target_turns: Count | None = None
    growth_window: Positive = 8
    protected_turns: Count = 2
    placeholder_bytes: Annotated[int, Meta(ge=64)] = 512

    # Compact
    trigger_bytes: Count = DEFAULT_BUDGET
    trigger_ratio: Share = 0.8
    mid_loop_tokens: bool = True
    background: bool = False
    summary_model: str | None = None
    summary_tokens: Positive = 8192

    # Images
    images: Literal["auto", "repair", "compress", "off"] = "auto"
    image_threshold: Positive = 3 * MiB // 2
    image_target: Positive = 6 * MiB // 5
    inline_urls: bool = False
    allow_hosts: tuple[str, ...] = ()

    # Rolling
    tail_chars: Positive = 16_000
    message_chars: Annotated[int, Meta(ge=200)] = 12_000
    summary_chars: Annotated[int, Meta(ge=100)] = 800
    summary_timeout: Annotated[float, Meta(gt=0)] = 15
    redact: tuple[str, ...] = ()

    # Cache
    breakpoints: bool | None = None

    def __post_init__(self) -> None:
        if self.image_target >= self.image_threshold:
            raise SettingsError("image_target must be below image_threshold", "image_target")

    @property
    def headroom(self) -> int:
        """The reserve, held to 5% of the limit."""
        return min(self.reserve, self.limit // 20) if self.limit else self.reserve

    @property
    def budget(self) -> int:
        """The bytes up to which a request is never trimmed."""
        return self.limit - self.headroom if self.limit else DEFAULT_BUDGET

    @property
    def byte_trigger(self) -> int:
        """The bytes at which a summary is due. 0 if that is only past the limit."""
        return min(self.trigger_bytes, int(TRIGGER_SHARE * (self.limit or 2**60)))


_TYPES = get_type_hints(Settings, include_extras=True)

SIZES = frozenset(
    {"limit", "reserve", "image_threshold", "image_target"}
    | {key for key in _TYPES if key.endswith("_bytes")}
)
"""The settings that count bytes, and so may be written with a unit."""

_SMALL_SIZES = ("reserve", "placeholder_bytes")
"""The only ones for which a few hundred bytes make sense."""

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": KiB, "mib": MiB, "gib": 2**30}
_UNITS |= {"k": KiB, "m": MiB, "g": 2**30}  # as nginx spells them
_SIZE = re.compile(r"(\d[\d_]{0,20}(?:\.\d{1,20})?)\s*([a-z]*)")


def parse_size(text: str) -> int:
    """The bytes in a size such as "16MiB", "10.5 mb", "10m" or "4096"."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError('expected a size such as "16MiB" or "4.5MB"')
    number, unit = match.groups()
    if unit not in _UNITS:
        raise ValueError(
            "the unit must be B, KB, MB, GB (powers of 10), KiB, MiB, GiB, k, m or g (of 2)"
        )
    if _UNITS[unit] == 1 and "." in number:
        raise ValueError('a size with decimals needs a unit, as in "4.5MB"')
    return int(Decimal(number) * _UNITS[unit])


def show_size(size: int) -> str:
    """A size for people, in decimal units."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("KB", 10**3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"


def check_settings(given: Mapping[str, object]) -> dict[str, Any]:
    """`given` with each value in its proper type. None means not set, and is left out."""
    checked = {}
    for key, value in given.items():
        if key not in _TYPES:
            raise SettingsError(unknown("setting", key, _TYPES), key)
        if value is not None:
            try:
                checked[key] = _convert(key, value)
            except (ValueError, re.error) as error:
                raise SettingsError(f"{key} = {value!r}: {error}", key) from None
    return checked


def unknown(what: str, name: str, known: Mapping[str, object]) -> str:
    """The message for a misspelt name, with the nearest valid one."""
    nearest = get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    return f"unknown {what} {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def _convert(key: str, value: object) -> object:
    if key in SIZES:
        value = _size(key, value)
    elif isinstance(value, str) and key != "summary_model":
        value = value.strip().lower()
    elif key == "redact" and isinstance(value, list | tuple):
        value = [_pattern(p) if isinstance(p, str | re.Pattern) else p for p in value]
    if get_origin(_TYPES[key]) is Literal and value not in get_args(_TYPES[key]):
        raise ValueError(f"expected one of {', '.join(get_args(_TYPES[key]))}")
    return msgspec.convert(value, _TYPES[key], strict=False)


def _size(key: str, given: object) -> object:
    size = parse_size(given) if isinstance(given, str) else given
    has_unit = isinstance(given, str) and given.rstrip()[-1].isalpha()
    if has_unit or key in _SMALL_SIZES or isinstance(size, bool):
        return size
    # Whoever writes limit=10 means megabytes, and would lose nearly all of every request.
    if isinstance(size, int | float) and 0 < size < 1000:
        raise ValueError(
            f'a size below 1000 needs a unit, as in "{size:g}MiB" (or "{size:.0f}B" for bytes)'
        )
    return size


def _pattern(given: str | re.Pattern[str]) -> str:
    """A regular expression as text, with the flags that it was compiled with."""
    compiled = re.compile(given)
    flags = "".join(flag for flag in "aimsx" if compiled.flags & re.RegexFlag[flag.upper()])
    return f"(?{flags}){compiled.pattern}" if flags else compiled.pattern
