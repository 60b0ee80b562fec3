"""A summary that stands for the start of a history."""

import msgspec


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Positions count from the first message after the system prompt."""

    summary: str = ""
    text: str = ""
    """Version 0.1 stored this instead: for compaction, with its heading and its quotes."""
    cut: int
    """How many messages it replaces."""
    made_at: int
    """How many messages the first request that used it had. 0 if it was made in the background: the
    record of that request then says."""
    caused_at: int = 0
    cause: bytes = b""
    """The length and the hash of the request that it was made for."""
    prompt: bytes = b""
    """The hash of the system prompt and the tools that its writer saw, if it saw any."""
    rolling: bool = False
    pinned: tuple[int, ...] = ()
    """Replaced messages that stay all the same."""
    offloaded: tuple[tuple[int, str], ...] = ()
    """Media after the cut that had been offloaded already: position and content id."""
    reencodes: bool = False
    """Whether images were being re-encoded, as they then still are."""
    unseen_chars: int = 0
    unseen_media: int = 0
    """What its writer was not shown."""
