"""What one call of a conversation leaves for the next."""

import builtins

from msgspec import Struct


class Overrides(Struct, frozen=True, omit_defaults=True):
    """What rejections have shown about one conversation. Each call hands it to the next.

    Positions count messages after the system prompt.
    """

    id: bytes = b""
    """Given at its first rejection, to tell it from other conversations."""
    limits: dict[str, int | bool] = {}
    rejected: dict[str, int] = {}
    """For those that are guesses, the figure that was rejected."""
    learned_at: float = 0
    room: int | None = None
    output_cap: int | None = 0
    """The window is only `room` if the output cap is at least this. None is for one call only."""
    scale: float = 1.0
    """The provider's tokens for each estimated one."""
    edited_at: int = 0
    """The last call at which a rejection changed what had been sent before."""
    rejected_at: tuple[int, ...] = ()
    """The last few calls that failed for what they held."""
    rejected_media: tuple[str, ...] = ()
    """By content id."""
    unsupported: tuple[str, ...] = ()
    """The kinds of media that the model does not take."""
    rejects_surrogates: bool = False
    rejects_webp: bool = False
    reencoded_at: int = 0
    """The call since which images are re-encoded, because an outage may have been about size."""
    outages: int = 0
    """How many calls in a row have met a 502 or a closed connection on the largest body yet."""
    cleared: int = 0
    """The model's replies before this position are placeholders, for want of a summary."""
    unreadable: bool = False
    """Whether replies come in a format that the guard does not know."""

    def about_content(self) -> "Overrides":
        """Only what concerns the very messages that were rejected, and no later ones."""
        return Overrides(
            edited_at=self.edited_at,
            rejected_at=self.rejected_at,
            rejected_media=self.rejected_media,
        )


NO_OVERRIDES = Overrides()


class CallRecord(Struct, frozen=True, omit_defaults=True):
    """A call that was accepted, or that failed for what it held."""

    given: int
    """How many messages after the system prompt the caller gave."""
    sent: int = 0
    digest: builtins.bytes = b""  # from Python 3.14, plain `bytes` would mean the field below
    """How many of those were sent and accepted, and their hash. Empty if the call failed."""
    bytes: int = 0
    fixed: int = 0
    """The estimated tokens of the system prompt and the tools."""
    tokens: int | None = None
    """As the provider counted them."""
    place: builtins.bytes = b""
    prompt: builtins.bytes = b""
    """Short hashes of the endpoint and of the prompt. Version 0.1 stored neither."""
    prompt_changed_at: int = 0
    overrides: Overrides = NO_OVERRIDES
    checkpoint: tuple[int, int] | None = None
    """The `cut` and the `made_at` of the one that it used."""
    plateau: tuple[int, int] | None = None
    """The provider's count and the text's estimate, as of the last call at which both grew."""
    parts: tuple[int, builtins.bytes] | None = None
    """If it failed, how many parts its last message had, and their hash."""


class Attempt(Struct, frozen=True):
    """A conversation's try at a summary."""

    length: int
    chain: bytes
    prompt: bytes
    failed: bool
