"""From the caller's request to the edits that make it sendable. Equal inputs give equal plans."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from bytebudget._formats.base import bare_base64
from bytebudget._plan import cache_markers, checkpoints, cuts, recall, repairs, rolling, triggers
from bytebudget._plan.call import Call
from bytebudget._plan.media import MediaPlan, plan_media
from bytebudget._plan.needs import Planning
from bytebudget._plan.passes import Inputs, Pass, Rewrite
from bytebudget._plan.state import CallState
from bytebudget._plan.triggers import Cause
from bytebudget._request import notes
from bytebudget._request.edits import SetImage
from bytebudget._request.index import Index

_LIGHT_BYTES = 16_000
_LIGHT_TOKENS = 2048
"""The smallest window that a server has by default."""


class Applied(NamedTuple):
    rewrite: Rewrite
    bytes_before: int
    bytes_after: int


class Plan(Struct, frozen=True):
    state: CallState
    view: Index
    """The history after its checkpoint and cuts, with all of its media."""
    sent: Index
    rewrites: tuple[Applied, ...] = ()
    media: MediaPlan | None = None
    cause: Cause | None = None
    """Why a summary is due, if one is."""

    @property
    def tail_chars(self) -> int:
        return sum(applied.rewrite.tail_chars for applied in self.rewrites)

    @property
    def fits_whole(self) -> bool:
        """Whether it fits with no tool result cleared."""
        return self.state.fits(self.sent) and not (self.media and self.media.eviction.cleared)

    @property
    def originals(self) -> dict[str, str]:
        """For each image that the guard made, by content id, that of the caller's."""
        edits = self.media.rewrite.edits if self.media else ()
        return {
            notes.id_of(data): notes.content_id(edit.media)
            for edit in edits
            if isinstance(edit, SetImage)
            for data in (edit.data, bare_base64(edit.data))
        }


class Strategy(NamedTuple):
    passes: tuple[Pass, ...]
    """For text. Under every strategy, those for media, thinking and markers follow."""
    trigger: Callable[[Plan], Cause | None]
    in_background: bool = False
    """Whether a summary is made after the reply, and not before the call."""


_SHARED = (checkpoints.place_instructions, cuts.clear_replies, cuts.cut_pastes)
STRATEGIES = {
    "offload": Strategy(
        (checkpoints.apply, recall.expand, *_SHARED, cuts.cut_results), lambda plan: None
    ),
    "compact": Strategy(
        (checkpoints.apply, recall.expand, *_SHARED, cuts.cut_results),
        lambda plan: triggers.by_size(plan.state, plan.view, plan.sent, plan.media),
    ),
    "rolling": Strategy(
        (checkpoints.apply, recall.expand, rolling.bound_tail, *_SHARED),
        lambda plan: triggers.by_tail(plan.tail_chars, plan.state.settings),
        in_background=True,
    ),
}


def untouched(call: Call, state: CallState) -> Plan:
    return Plan(
        replace(state, checkpoint=None) if state.checkpoint else state, call.index, call.index
    )


def is_light(call: Call, nothing_stored_below: float) -> bool:
    """Whether it is so small that no pass, no trigger and no stored record could concern it."""
    index, settings = call.index, call.settings
    if index.media or index.recalls or index.bytes >= min(_LIGHT_BYTES, nothing_stored_below):
        return False
    if not settings.enabled or settings.strategy == "rolling" or settings.breakpoints:
        return False
    tokens = settings.trigger_ratio * (settings.window or inf)  # a token takes a byte at least
    room = min(settings.budget / 2, (settings.trigger_bytes or inf) / 2, tokens)
    return index.bytes < room and index.total_tokens < _LIGHT_TOKENS and not index.has_surrogate


def plan(call: Call, state: CallState) -> Planning[Plan]:
    """A checkpoint that was made for another request serves only one that is past its trigger."""
    planned = yield from plan_edits(call.index, Inputs(call, state))
    if not (cause := STRATEGIES[state.settings.strategy].trigger(planned)):
        return planned
    own, latest = state.checkpoint, next(iter(state.checkpoints), None)
    if latest and latest.cut > (own.cut if own else 0):
        made_at = call.length if state.last else min(call.length, latest.made_at)
        return (yield from plan(call, replace(state, checkpoint=replace(latest, made_at=made_at))))
    return replace(planned, cause=cause)


def plan_edits(history: Index, inputs: Inputs) -> Planning[Plan]:
    """It is edited for the window only if that is passed: an edit can go by estimates alone."""
    state, planned = inputs.state, (yield from _run_passes(history, inputs))
    if not state.settings.window:
        return planned
    window = max(1, int(state.settings.window / state.overrides.scale))
    # Other caps make the request shrink and grow, and what went for the window must stay gone.
    has_evicted = planned.media and planned.media.eviction.causes
    if state.tokens(planned.sent) > state.settings.window or (
        has_evicted and planned.view.total_tokens > window
    ):
        return (yield from _run_passes(history, inputs._replace(window=window)))
    return planned


def _run_passes(history: Index, inputs: Inputs) -> Planning[Plan]:
    state, rewrites = inputs.state, list[Applied]()

    def after(history: Index, rewrite: Rewrite | None) -> Index:
        if rewrite is None:
            return history
        edited = history.after(rewrite.edits)
        rewrites.append(Applied(rewrite, history.bytes, edited.bytes))
        return edited

    for text_pass in STRATEGIES[state.settings.strategy].passes:
        history = after(history, text_pass(history, inputs))
    view, media = history, None
    if view.media or inputs.window or view.bytes > state.settings.budget:
        media = yield from plan_media(view, inputs)
        history = after(history, media.rewrite)
        history = after(history, recall.move_out(history, inputs))
    breaks_at = max((applied.rewrite.breaks_at for applied in rewrites), default=0)
    history = after(history, repairs.strip_thinking(history, inputs, breaks_at))
    history = after(history, repairs.replace_surrogates(history, inputs))
    history = after(history, cache_markers.add_markers(history, inputs))
    return Plan(state, view, history.rendered(), tuple(rewrites), media)
