"""The request as it would go now, under the best checkpoint that may serve it."""

from typing import NamedTuple

from msgspec.structs import replace

from bytebudget.guard.call import Call
from bytebudget.guard.shaping import Shaped, shape
from bytebudget.guard.state import CallState
from bytebudget.guard.triggers import Cause, cause_of
from bytebudget.history import rolling


class Planned(NamedTuple):
    state: CallState
    shaped: Shaped
    cause: Cause | None = None
    """Why a compaction is due, if one is."""


def plan(call: Call, state: CallState) -> Planned:
    """A checkpoint that was made for another request serves only one that is past its trigger."""
    shaped, settings, own = shape(call, state), state.settings, state.checkpoint
    cause = cause_of(state, shaped) if settings.strategy == "compact" else None
    is_due = cause or (settings.strategy == "rolling" and rolling.is_due(shaped.chars, settings))
    if (
        is_due
        and state.checkpoints
        and (latest := state.checkpoints[0]).cut > (own.cut if own else 0)
    ):
        made_at = call.length if state.last else min(call.length, latest.made_at)
        return plan(call, replace(state, checkpoint=replace(latest, made_at=made_at)))
    return Planned(state, shaped, cause)
