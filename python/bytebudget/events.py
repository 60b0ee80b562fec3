"""What the guard tells the application. Nothing here ever holds text, images or keys."""

import logging
import traceback
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger("bytebudget")

EventKind = Literal[
    "offload",
    "repair",
    "inline",
    "cut",
    "drop",
    "unsign",
    "recall",
    "checkpoint",
    "compact",
    "roll",
    "recover",
    "prefix",
    "warning",
]


_GRAVE = ("refused", "paste", "instruction", "request", "transcript", "suspected_size")
"""The reasons for which something is lost that the user would expect the model to have."""


@dataclass(frozen=True, slots=True)
class Event:
    """One thing the guard did or noticed. Fields that do not apply to its kind are None."""

    kind: EventKind
    reason: str
    """A short fixed name to match on, such as "payload" or "body_too_large"."""
    message: str
    """The same for people."""
    count: int | None = None
    """How many images, messages or characters it concerns."""
    bytes_before: int | None = None
    bytes_after: int | None = None
    tokens_before: int | None = None
    tokens_after: int | None = None
    trigger: int | None = None
    """The figure that was passed, in bytes or tokens."""
    source: str | None = None
    """Where the trigger came from; for "prefix", who caused the change."""
    cache_lost: bool = False
    """Whether this gave up prompt cache that the call could have read."""
    repeated: bool = False
    """Whether this is an earlier call's edit, made again to keep the prefix the same."""

    @property
    def level(self) -> int:
        """The level at which it is logged."""
        if self.repeated or self.reason == "tail_rewritten":
            return logging.DEBUG
        if (
            self.kind in ("warning", "drop")
            or self.reason in _GRAVE
            or self.source == "application"
        ):
            return logging.WARNING
        return logging.INFO


def origin(error: BaseException) -> str:
    """An error's type and place. Its message, or its cause's, could quote a conversation."""
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + (f" in {frames[-1].name}" if frames else "")
