"""What planning can ask for. A function that needs one yields it, and is sent the answer."""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from bytebudget._config.settings import Settings
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault

T = TypeVar("T")


class Encode(NamedTuple):
    """Repair images. Answers with a `Repaired` for each, or None for one that does not open."""

    images: list[tuple[Data, Fault]]
    lengths_only: bool = False
    """Answer with each one's base64 length, which is remembered for longer than the image."""


class EncodeAhead(NamedTuple):
    """Start on images that a later call is likely to need. Nothing waits for it."""

    images: list[tuple[Data, Fault]]


class Fetch(NamedTuple):
    """Download images. Answers with a data URI for each, or None for one that failed."""

    urls: list[str]
    settings: Settings
    scope: bytes
    """Only calls with the same one share a download."""
    lengths_only: bool = False


Need = Encode | EncodeAhead | Fetch
Planning: TypeAlias = Generator[Need, Any, T]
