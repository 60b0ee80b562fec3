"""The last resorts for text: cutting what is too large by itself, and clearing old replies.

Each step is judged alone, so a text is cut the same way on every later call.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from bytebudget.formats.draft import Draft, Json, Path
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.weight import GRAIN, NOTHING, Weight

_SHORTEST = 200
_PASTE_SHARE = 0.25
"""User text that takes less of the cap than this is no paste, however full the request is."""
_REPLY_LEFT_OUT = f"{notes.PREFIX} this reply was {notes.TO_SAVE_ROOM}, with no summary.]"

Cut = tuple[History, dict[int, int]]
"""The edited history, and how many characters each edited message lost."""


def cut_results(history: History, cap: Weight, min_fill: float) -> Cut:
    """Cut the tool results of each step that could not fit even after a summary."""
    cutter = _Cutter(history, min_fill)
    opening = range(history.lead, history.ends[0])
    for step in (opening, *history.steps()) if _is_near(history, cap) else ():
        room = cap.left_by(history.fixed_weight(min(step.start, opening.stop)))
        if NOTHING.share_of(room) > 1:  # the opening will give way to a summary too
            room = cap.left_by(history.fixed_weight(history.lead))
        if history.text_weight(step).share_of(room) > 1:
            texts = _texts(history, step, history.format.results)
            cutter.cut(texts, room - history.text_weight(step), history.format.set_result)
    return cutter.result()


def cut_pastes(
    history: History,
    cap: Weight,
    min_fill: float,
    moved_on: Path,
    rejected: list[int],
    summarises: bool,
) -> Cut:
    """Cut the user's texts before `moved_on` that cannot fit.

    Args:
        rejected: How many messages each of the last rejected requests had.
        summarises: Whether a summary can make room, and can read what the model has answered.
    """
    cutter, before = _Cutter(history, min_fill), history.fixed_weight(history.lead)
    opening = range(history.lead, history.ends[0])
    for step in (opening, *history.steps()) if _is_near(history, cap) else ():
        weight, room = history.text_weight(step), (cap * (1 - 2 * GRAIN)).left_by(before)
        if weight.share_of(room) > 1:
            users = [
                index
                for index in step
                if history.roles[index] == "user" or history.user_text(index)
            ]
            if summarises and step.stop not in rejected:
                users = users[:-1]
            texts = _texts(history, users, history.format.pasted)
            texts = {path: text for path, text in texts.items() if path < moved_on}
            pasted = sum(map(history.weigh, texts.values()), NOTHING)
            # Where a tool result is what does not fit, that is cut instead.
            spare = room - weight
            if pasted.share_of(cap) > 1:  # but this could not fit even alone
                spare = spare.at_least(cap * GRAIN - pasted)
            if pasted.share_of(cap) > _PASTE_SHARE and NOTHING.share_of(spare + pasted) < 1:
                weight -= cutter.cut(texts, spare, Draft.set)
        before += NOTHING if summarises else weight
    return cutter.result()


def clear_replies(history: History, end: int) -> Cut:
    """Put a placeholder in place of what the model said in the messages before `end`."""
    cutter = _Cutter(history, 0)
    for path, text in _replies(history, range(end)).items():
        cutter.replace(path, text, _REPLY_LEFT_OUT, Draft.set)
    return cutter.result()


def replies_to_clear(history: History, excess: Weight) -> int:
    """The `end` at which `clear_replies` frees `excess`, or all that it can."""
    for step in history.steps():
        if step.stop == len(history.messages) or max(excess.bytes, excess.tokens) <= 0:
            return step.start
        for text in _replies(history, step).values():
            excess -= history.weigh(text) - history.weigh(_REPLY_LEFT_OUT)
    return 0


def as_text(result: object) -> str:
    return result if isinstance(result, str) else msgspec.json.encode(result).decode()


def _is_near(history: History, cap: Weight) -> bool:
    return history.fixed_weight(len(history.messages)).share_of(cap) >= 1 - 3 * GRAIN


def _texts(
    history: History, indices: Iterable[int], read: Callable[[Json], Iterable[tuple[Path, Any]]]
) -> dict[Path, str]:
    return {
        (index, *path): as_text(value)
        for index in indices
        for path, value in read(history.messages[index])
    }


def _replies(history: History, span: range) -> dict[Path, str]:
    """A reply whose signature cannot be taken off stays as it is."""
    format, messages = history.format, history.messages
    replies = (i for i in span if history.roles[i] == "model")
    free = (i for i in replies if not format.is_signed(format.unsigned(messages[i]) or {}))
    texts = _texts(history, free, format.texts)
    return {path: text for path, text in texts.items() if len(text) > _SHORTEST}


class _Cutter:
    def __init__(self, history: History, min_fill: float) -> None:
        self.history, self.min_fill = history, min_fill
        self.draft, self.lost = Draft(history.messages), dict[int, int]()

    def cut(
        self, texts: dict[Path, str], spare: Weight, edit: Callable[[Draft, Path, str], None]
    ) -> Weight:
        """Shorten `texts` to `min_fill` of the room that the rest leaves. Returns what is saved."""
        weigh, saved = self.history.weigh, NOTHING
        room = sum(map(weigh, texts.values()), spare)
        if NOTHING.share_of(room) < 1:
            most = notes.longest_within(list(texts.values()), room * self.min_fill, weigh)
            for path, text in texts.items():
                if len(short := notes.shortened(text, max(most, _SHORTEST))) < len(text):
                    self.replace(path, text, short, edit)
                    saved += weigh(text) - weigh(short)
        return saved

    def replace(
        self, path: Path, text: str, short: str, edit: Callable[[Draft, Path, str], None]
    ) -> None:
        edit(self.draft, path, short)
        self.lost[path[0]] = self.lost.get(path[0], 0) + len(text) - len(short)

    def result(self) -> Cut:
        history = self.history
        return (history.with_messages(self.draft.messages) if self.lost else history), self.lost
