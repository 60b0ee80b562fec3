"""Passes for what a provider rejects although it fits: stale thinking, and halves of characters."""

from itertools import compress, count

from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._request.edits import Drop, Edit, Replace, ReplaceSurrogates, SetFields, encodable
from bytebudget._request.index import Index


def strip_thinking(history: Index, inputs: Inputs, breaks_at: int) -> Rewrite | None:
    """Thinking that is bound to the history before it does not outlive an edit of that.

    All of it up to the edit goes, never some from the middle, and it stays gone: the model's later
    thinking is bound to a history without it.
    """
    state, end = inputs.state, len(history.messages)
    if not state.settings.bound_thinking:
        return None
    if state.overrides.edited_at:
        breaks_at = max(breaks_at, inputs.call.position(state.overrides.edited_at))
    breaks_at = end if inputs.no_media and history.media else min(breaks_at, end)
    edits = thinking_edits(history, breaks_at)
    what = "Left out the thinking of {} messages, which an edit had invalidated"
    notice = Notice("unsign", "bound_thinking", what, len(edits), breaks_at)
    return Rewrite(edits, [notice]) if edits else None


def thinking_edits(history: Index, end: int) -> list[Edit]:
    stripped = map(history.format.without_thinking, history.messages[:end])
    return [
        Replace(at, message) if message else Drop(range(at, at + 1))
        for at, message in enumerate(stripped)
        if message is not history.messages[at]
    ]


def replace_surrogates(history: Index, inputs: Inputs) -> Rewrite | None:
    # An escape carries a lone surrogate, and UTF-8 does not.
    is_escaped = history.envelope.dialect.ensure_ascii or inputs.call.request.is_serialised
    if not history.has_surrogate or (is_escaped and not inputs.state.overrides.rejects_surrogates):
        return None
    positions = list(compress(count(), history.surrogates))
    edits: list[Edit] = list(map(ReplaceSurrogates, positions))
    if history.envelope.has_surrogate:
        edits.append(SetFields(encodable({**history.body, history.format.history_key: []})))
    what = "Replaced halves of characters, which cannot be sent, in {} messages"
    since = history.call_of(max(positions, default=0))
    return Rewrite(edits, [Notice("repair", "surrogate", what, len(positions), since)])
