"""The last resorts for text: cutting what is too large by itself, and clearing old replies.

Each step is judged alone, so a text is cut the same way on every later call.
"""

from collections.abc import Iterable
from typing import NamedTuple

from bytebudget._plan.newest import moved_on
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._request import notes
from bytebudget._request.codec import as_text
from bytebudget._request.edits import SetText
from bytebudget._request.index import Index
from bytebudget._request.weight import GRAIN, NOTHING, Weight
from bytebudget.events import EventKind

_SHORTEST = 200
_PASTE_SHARE = 0.25
"""User text that takes less of the cap than this is no paste, however full the request is."""
_REPLY_LEFT_OUT = f"{notes.PREFIX} this reply was {notes.TO_SAVE_ROOM}, with no summary.]"


class Cut(NamedTuple):
    before: SetText
    after: SetText

    @property
    def lost(self) -> int:
        return len(self.before.text) - len(self.after.text)


def texts_in(history: Index, positions: Iterable[int]) -> list[SetText]:
    """What was written in these messages, each as the edit that would leave it as it is."""
    texts, messages = history.format.texts, history.messages
    return [SetText((at, *path), text) for at in positions for path, text in texts(messages[at])]


def results_in(history: Index, positions: Iterable[int]) -> list[SetText]:
    return [
        SetText((at, *path), as_text(result), is_result=True)
        for at in positions
        for path, result in history.format.results(history.messages[at])
    ]


def cut_to(texts: list[SetText], length: int) -> list[Cut]:
    """Take the middle out of those that are longer."""
    longer = (text for text in texts if len(text.text) > length)
    return [Cut(text, text._replace(text=notes.shortened(text.text, length))) for text in longer]


def cut_results(history: Index, inputs: Inputs) -> Rewrite | None:
    """Cut the tool results of each step that could not fit even after a summary."""
    cap, cuts = Weight.cap(inputs.state.settings.limit, inputs.window), list[Cut]()
    for step in _steps_to_check(history, inputs, cap):
        room = cap.left_by(history.fixed_weight(min(step.start, history.call_of(0))))
        if NOTHING.share_of(room) > 1:  # the opening will give way to a summary too
            room = cap.left_by(history.fixed_weight(history.system_count))
        if (weight := history.text_weight(step)).share_of(room) > 1:
            cuts += _cut_for(history, inputs, results_in(history, step), room - weight)
    what = "Cut {} characters from tool results that could not fit"
    return _rewrite(history, cuts, "cut", "oversized_step", what)


def cut_pastes(history: Index, inputs: Inputs) -> Rewrite | None:
    """Cut the user's texts that cannot fit, once the user has moved on from them."""
    settings, format, rejected_at = inputs.state.settings, history.format, inputs.rejected_at
    cap, cuts = Weight.cap(settings.limit, inputs.window), list[Cut]()
    if not (steps := _steps_to_check(history, inputs, cap)):
        return None
    # A summary makes room, and can read what the model has answered.
    summarises = settings.strategy == "compact"
    until = moved_on(history, rejected_at, inputs.state.old_parts)
    until = (len(history.messages) - 1,) if inputs.is_prefix else until
    before = history.fixed_weight(history.system_count)
    for step in steps:
        weight, room = history.text_weight(step), (cap * (1 - 2 * GRAIN)).left_by(before)
        if weight.share_of(room) > 1:
            users = [at for at in step if history.roles[at] == "user" or history.user_text(at)]
            users = users[:-1] if summarises and step.stop not in rejected_at else users
            found = ((at, text) for at in users for text in format.pasted(history.messages[at]))
            texts = [
                SetText((at, *path), text) for at, (path, text) in found if (at, *path) < until
            ]
            pasted, spare = _weight(history, texts), room - weight
            if pasted.share_of(cap) > 1:  # it could not fit even alone
                spare = spare.at_least(cap * GRAIN - pasted)
            # Where a tool result is what does not fit, that is cut instead.
            if pasted.share_of(cap) > _PASTE_SHARE:
                for cut in _cut_for(history, inputs, texts, spare):
                    weight -= history.weigh(cut.before.text) - history.weigh(cut.after.text)
                    cuts.append(cut)
        before += NOTHING if summarises else weight
    what = "Cut {} characters from a user's message that cannot fit"
    return _rewrite(history, cuts, "cut", "paste", what)


def clear_replies(history: Index, inputs: Inputs) -> Rewrite | None:
    """Put placeholders in place of the model's oldest replies, if an earlier call had to."""
    if not (cleared := inputs.state.overrides.cleared):
        return None
    replies = _replies(history, range(min(inputs.call.position(cleared), len(history.messages))))
    cuts = [Cut(reply, reply._replace(text=_REPLY_LEFT_OUT)) for reply in replies]
    what = "Replaced {} characters of the model's oldest replies, for want of a summary"
    return _rewrite(history, cuts, "drop", "no_summary", what)


def replies_to_clear(history: Index, excess: Weight) -> int:
    """The position up to which clearing replies frees `excess`, or all that it can."""
    for step in history.steps():
        if step.stop == len(history.messages) or max(excess.bytes, excess.tokens) <= 0:
            return step.start
        for reply in _replies(history, step):
            excess -= history.weigh(reply.text) - history.weigh(_REPLY_LEFT_OUT)
    return 0


def _steps_to_check(history: Index, inputs: Inputs, cap: Weight) -> list[range]:
    """The opening and each step, or none if the whole is well within the cap."""
    if not inputs.window and history.bytes <= inputs.state.settings.budget:
        return []
    if history.fixed_weight(len(history.messages)).share_of(cap) < 1 - 3 * GRAIN:
        return []
    return [range(history.system_count, history.call_of(0)), *history.steps()]


def _weight(history: Index, texts: list[SetText]) -> Weight:
    return sum((history.weigh(each.text) for each in texts), NOTHING)


def _cut_for(history: Index, inputs: Inputs, texts: list[SetText], spare: Weight) -> list[Cut]:
    """Shorten `texts` to `min_fill` of the room that the rest of the request leaves them."""
    room = _weight(history, texts) + spare
    if NOTHING.share_of(room) > 1:
        return []
    room *= inputs.state.settings.min_fill
    length = notes.longest_within([each.text for each in texts], room, history.weigh)
    return cut_to(texts, max(length, _SHORTEST))


def _replies(history: Index, span: range) -> list[SetText]:
    """A reply whose signature cannot be taken off stays as it is."""
    format, messages = history.format, history.messages
    replies = (at for at in span if history.roles[at] == "model")
    free = (
        at for at in replies if not format.is_signed(format.without_thinking(messages[at]) or {})
    )
    return [reply for reply in texts_in(history, free) if len(reply.text) > _SHORTEST]


def _rewrite(
    history: Index, cuts: list[Cut], kind: EventKind, reason: str, what: str
) -> Rewrite | None:
    if not cuts:
        return None
    positions = {cut.after.path[0] for cut in cuts}
    since = history.call_of(max(positions))
    notice = Notice(kind, reason, what, sum(cut.lost for cut in cuts), since)
    is_models = any(history.roles[at] == "model" for at in positions)  # its thinking saw it whole
    return Rewrite([cut.after for cut in cuts], [notice], since if is_models else 0)
