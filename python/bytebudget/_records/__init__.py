"""What is stored, and under which keys."""

from typing import Final, TypeVar

import msgspec

T = TypeVar("T")


class Kind:
    """The first byte of every key."""

    CHECKPOINT: Final = b"c"
    """A summary. It never changes, and lives on for as long as it is renewed."""
    CALL: Final = b"t"
    """What one call leaves for the next."""
    LIMIT: Final = b"l"
    """The rejections that an endpoint has given."""


encode = msgspec.json.Encoder().encode


def decode(value: bytes | None, kind: type[T]) -> T | None:
    """None also for a record that this release cannot read."""
    if value is None:
        return None
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError:
        return None
