"""What is known when a call is planned. All of it is frozen: learning gives a new state."""

from math import inf
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from bytebudget import _core
from bytebudget._config.settings import Settings
from bytebudget._formats.draft import without
from bytebudget._media.faults import without_webp
from bytebudget._plan.outcomes import Failure
from bytebudget._records.calls import NO_OVERRIDES, CallRecord, Overrides
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._records.limits import LearnedLimit, tightened
from bytebudget._request.index import Index

_SAFE_TOKENS = 1000
"""No window is smaller."""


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
    high_water: dict[str, int] = {}
    """The most that the endpoint has accepted in the last hour."""
    overrides: Overrides = NO_OVERRIDES
    certain: Overrides = NO_OVERRIDES
    """Without the suspicions that only an accepted request would confirm."""
    accepted: tuple[CallRecord, ...] = ()
    """Of the accepted requests that this one opens with, newest first."""
    last: CallRecord | None = None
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

    is_light: bool = False
    """Whether the call is so small that nothing has been loaded for it."""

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

    def tokens(self, sent: Index) -> int:
        return self.anchored_tokens(sent) or int(sent.total_tokens * self.overrides.scale)

    def anchored_tokens(self, sent: Index) -> int | None:
        """The count reported for the longest prefix of `sent`, plus an estimate of the rest."""
        for record in self.accepted:
            if record.tokens and opens(record, sent):
                rest = sum(sent.tokens[sent.system_count + record.sent :])
                return max(0, record.tokens + fixed_tokens(sent) - record.fixed) + rest
        return None

    def was_sent(self, length: int) -> bool:
        """Whether the guard has seen a call with so many of these messages accepted."""
        return any(record.given == length for record in self.accepted)

    def is_at_risk(self, sent: Index) -> bool:
        """Whether the request is larger than any that the endpoint has taken of late."""
        if self.is_light or (tokens := self.tokens(sent)) < _SAFE_TOKENS:
            return False
        taken = self.high_water
        return sent.bytes > taken.get("limit", 0) or tokens > (taken.get("window") or tokens)

    def fits(self, sent: Index) -> bool:
        limit, window = self.settings.limit, self.settings.window
        return (not limit or sent.bytes <= limit) and (not window or self.tokens(sent) <= window)

    def knowing(self, history: Index, certainly: bool = True, **facts: Any) -> "CallState":
        """With these fields of the overrides changed, and the settings that follow from them."""
        overrides = replace(self.overrides, **facts)
        settings = tightened(tightened(self.configured, self.shared), overrides.limits)
        if overrides.rejects_webp:
            settings = without_webp(settings)
        output_cap = history.format.max_output_tokens(history.envelope.fields)
        if overrides.room and output_cap >= (overrides.output_cap or 0):
            settings = tightened(settings, {"window": overrides.room})
        if settings.window and history.is_partial:  # what the server holds cannot be counted
            settings = replace(settings, window=None)
        certain = replace(self.certain, **facts) if certainly else self.certain
        return replace(self, settings=settings, overrides=overrides, certain=certain)


def digest_of(sent: Index, count: int) -> bytes:
    return _core.digest(b"".join(sent.digests[sent.system_count : sent.system_count + count]))


def opens(record: CallRecord, sent: Index) -> bool:
    """Whether `sent` starts with the messages that the recorded call sent."""
    return record.digest == digest_of(sent, record.sent)


def parts_of(history: Index, count: int | None = None) -> tuple[int, bytes]:
    """The number and the hash of the last message's first parts."""
    format = history.format
    parts = format.parts(history.messages[-1])[:count] if history.messages else []
    return len(parts), _core.digest([without(part, *format.marker_keys) for part in parts])


def fixed_tokens(sent: Index) -> int:
    return sent.envelope.tokens + sum(sent.text_tokens[: sent.system_count])
