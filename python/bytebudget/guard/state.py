"""What is known when a call is planned. All of it is frozen: learning gives a new state."""

import builtins
from math import inf
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from bytebudget import _core
from bytebudget.formats.draft import without
from bytebudget.guard.outcomes import Failure
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.model import History
from bytebudget.limits.learned import LearnedLimit, tightened
from bytebudget.limits.settings import Settings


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


class Trace(Struct, frozen=True, omit_defaults=True):
    """What one call leaves for the next. As stored."""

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

    def opens(self, sent: History) -> bool:
        return self.digest == digest_of(sent, self.sent)


class Failed(NamedTuple):
    why: str
    """For the log, so without the error's own words, which could quote the conversation."""
    cause: Failure | Exception | None = None
    is_curable: bool = False
    """Whether a later try may well pass."""
    unreadable: bool = False


class CallState(Struct, frozen=True, kw_only=True):
    configured: Settings
    settings: Settings
    """Those in force: `configured`, lowered by `shared` and `overrides`."""
    shared: dict[str, int] = {}
    """The learned limits that bind the whole endpoint."""
    peak: dict[str, int] = {}
    """The most that the endpoint has accepted in the last hour."""
    overrides: Overrides = NO_OVERRIDES
    certain: Overrides = NO_OVERRIDES
    """Without the suspicions that only an accepted request would confirm."""
    traces: tuple[Trace, ...] = ()
    """Of accepted requests that this one opens with, newest first."""
    last: Trace | None = None
    """Of this conversation's last call."""
    prompt_changed_at: int = 0
    checkpoint: Checkpoint | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    """All that this call may read, latest first."""
    reported: tuple[str, ...] = ()
    """The edits that the previous call told the application of."""

    is_shared: bool = False
    """Whether this is a short opening that has been sent before, perhaps by someone else."""
    old_parts: int = 0
    """How many parts of the last message were rejected before the user added the others."""

    # What this call has been through
    learned: tuple[LearnedLimit, ...] = ()
    rejected_bytes: float = inf
    """The smallest request that was rejected for its bytes."""
    least_tail: bool = False
    suspects: tuple[str, ...] = ()
    """Media of which one at least has been rejected."""
    cleared_suspects: int = 0
    """How many of them, from the first, have been left out to no avail."""
    suspects_size: bool = False
    summary_tried: bool = False
    summary_failure: Failed | None = None

    def tokens(self, sent: History) -> int:
        return self.anchored_tokens(sent) or int(sent.total_tokens * self.overrides.scale)

    def anchored_tokens(self, sent: History) -> int | None:
        """The count reported for the longest prefix of `sent`, plus an estimate of the rest."""
        for trace in self.traces:
            if trace.tokens and trace.opens(sent):
                rest = sum(sent.tokens[sent.lead + trace.sent :])
                return max(0, trace.tokens + fixed_tokens(sent) - trace.fixed) + rest
        return None

    def fits(self, sent: History) -> bool:
        limit, window = self.settings.limit, self.settings.window
        return (not limit or sent.bytes <= limit) and (not window or self.tokens(sent) <= window)

    def knowing(self, history: History, certainly: bool = True, **facts: Any) -> "CallState":
        """With these fields of the overrides changed, and the settings that follow from them."""
        overrides = replace(self.overrides, **facts)
        settings = tightened(tightened(self.configured, self.shared), overrides.limits)
        output_cap = history.format.allowance(history.frame.request)
        if overrides.room and output_cap >= (overrides.output_cap or 0):
            settings = tightened(settings, {"window": overrides.room})
        if settings.window and history.is_partial:  # what the server holds cannot be counted
            settings = replace(settings, window=None)
        certain = replace(self.certain, **facts) if certainly else self.certain
        return replace(self, settings=settings, overrides=overrides, certain=certain)


def digest_of(sent: History, count: int) -> bytes:
    return _core.digest(b"".join(sent.digests[sent.lead : sent.lead + count]))


def parts_of(history: History, count: int | None = None) -> tuple[int, bytes]:
    """The number and the hash of the last message's first parts."""
    format = history.format
    parts = format.parts(history.messages[-1])[:count] if history.messages else []
    return len(parts), _core.digest([without(part, *format.marker_keys) for part in parts])


def fixed_tokens(sent: History) -> int:
    return sent.frame.tokens + sum(sent.text_tokens[: sent.lead])
