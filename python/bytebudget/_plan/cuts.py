"""The last resorts for text: cutting what is too large by itself, and clearing old replies.

Each step is judged alone, so a text is cut the same way on every later call.
"""

from collections.abc import Iterable
from typing import NamedTuple

from bytebudget._plan.newest import moved_on
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._request import notes
from bytebudget._request.base64_runs import without_base64
from bytebudget._request.codec import result_text
from bytebudget._request.edits import SetText
from bytebudget._request.index import Index
from bytebudget._request.weight import GRAIN, NOTHING, Weight
from bytebudget.events import EventKind

_SHORTEST = 200
_PASTE_SHARE = 0.25
"""User text that takes less of the cap than this is no paste, however full the request is."""
_LARGE_SHARE = 0.1
_CLEARED = Weight(500, 130)
"""A result's placeholder, with the message around it."""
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
        SetText((at, *path), result_text(result), is_result=True)
        for at in positions
        for path, result in history.format.results(history.messages[at])
    ]


def cut_to(texts: list[SetText], length: int) -> list[Cut]:
    """Take the middle out of those that are longer. A result's base64 goes first, and whole."""

    def cut(each: SetText) -> SetText:
        text = without_base64(each.text) if each.is_result else each.text
        return each._replace(text=notes.shortened(text, length))

    return [Cut(each, cut(each)) for each in texts if len(each.text) > length]


def cut_results(history: Index, inputs: Inputs) -> Rewrite | None:
    """Cut the tool results of each step that could not fit even with all else given up."""
    cap, cuts = Weight.cap(inputs.state.settings.limit, inputs.window), list[Cut]()
    for step, before in _large_steps(history, inputs, cap):
        opening = history.text_weight(range(history.system_count, history.call_of(0)))
        room = cap.left_by(before + opening if _summarises(inputs) else before)
        if NOTHING.share_of(room) > 1:  # the opening will give way to a summary too
            room = cap.left_by(before)
        if (weight := history.text_weight(step)).share_of(room) <= 1:
            continue
        whole = results_in(history, step)
        texts = [each._replace(text=without_base64(each.text)) for each in whole]
        weight -= _weight(history, whole) - _weight(history, texts)
        shorter = (
            _cut_for(history, inputs, texts, room - weight) if weight.share_of(room) > 1 else []
        )
        after = {each.path: each for each in (*texts, *(cut.after for cut in shorter))}
        cuts += (Cut(each, after[each.path]) for each in whole if after[each.path] != each)
    what = "Cut {} characters from tool results that could not fit"
    return _rewrite(history, cuts, "cut", "oversized_step", what)


def cut_pastes(history: Index, inputs: Inputs) -> Rewrite | None:
    """Cut the user's texts that cannot fit, once the user has moved on from them."""
    settings, format, rejected_at = inputs.state.settings, history.format, inputs.rejected_at
    cap, cuts = Weight.cap(settings.limit, inputs.window), list[Cut]()
    if not (steps := _large_steps(history, inputs, cap)):
        return None
    # A summary makes room, and can read what the model has answered.
    summarises, saved = _summarises(inputs), NOTHING
    until = moved_on(history, rejected_at, inputs.state.old_parts)
    until = (len(history.messages) - 1,) if inputs.is_prefix else until
    for step, before in steps:
        weight, room = history.text_weight(step), (cap * (1 - 2 * GRAIN)).left_by(before - saved)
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
                    lost = history.weigh(cut.before.text) - history.weigh(cut.after.text)
                    saved += NOTHING if summarises else lost
                    cuts.append(cut)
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


def _summarises(inputs: Inputs) -> bool:
    return inputs.state.settings.strategy == "compact"


def _large_steps(history: Index, inputs: Inputs, cap: Weight) -> list[tuple[range, Weight]]:
    """The steps that may be too large, each with the least that has to be sent before it."""
    if not inputs.window and history.bytes <= inputs.state.settings.budget:
        return []
    if history.fixed_weight(len(history.messages)).share_of(cap) < 1 - 3 * GRAIN:
        return []
    before, counted = history.fixed_weight(history.system_count), history.system_count
    found = []
    for step in history.steps_over((cap - before) * _LARGE_SHARE):
        while not _summarises(inputs) and counted < step.start:
            before, counted = before + _once_cleared(history, counted), counted + 1
        found.append((step, before))
    return found


def _once_cleared(history: Index, at: int) -> Weight:
    weight = history.text_weight(range(at, at + 1))
    if history.roles[at] != "tool":
        return weight
    results = len(history.results(at))
    return weight.at_most(_CLEARED * results + history.weigh(history.user_text(at)))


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
