"""The last resort for a step that is too large by itself: cut its tool results in the middle.

Each step is judged alone, so a result is cut the same way on every later call.
"""

import msgspec

from bytebudget.formats.draft import Draft, Path
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.weight import GRAIN, NOTHING, Weight

_SHORTEST = 200


def cut_results(history: History, cap: Weight, min_fill: float) -> tuple[History, dict[int, int]]:
    """The edited history, and how many characters each edited message lost."""
    if history.fixed_weight(len(history.messages)).share_of(cap) < 1 - GRAIN:
        return history, {}
    draft, lost = Draft(history.messages), dict[int, int]()
    opening = range(history.lead, history.ends[0])
    for step in (opening, *history.steps()):
        fixed = history.fixed_weight(min(step.start, opening.stop))
        room = cap.left_by(fixed)
        weight = history.text_weight(step)
        if weight.share_of(room) > 1 and NOTHING.share_of(room) < 1:
            for path, text, short in _shortened(history, step, room - weight, min_fill):
                history.format.set_result(draft, path, short)
                lost[path[0]] = lost.get(path[0], 0) + len(text) - len(short)
    return (history.with_messages(draft.messages) if lost else history), lost


def as_text(result: object) -> str:
    return result if isinstance(result, str) else msgspec.json.encode(result).decode()


def _shortened(
    history: History, step: range, spare: Weight, min_fill: float
) -> list[tuple[Path, str, str]]:
    results = {
        (index, *path): as_text(result)
        for index in step
        for path, result in history.format.results(history.messages[index])
    }

    def weigh(most: int) -> Weight:
        return sum((history.weigh(notes.shortened(t, most)) for t in results.values()), NOTHING)

    lengths = [len(text) for text in results.values()]
    whole = weigh(max(lengths, default=0))
    allowed = (spare + whole) * min_fill
    most = notes.fair_share(lengths, int(sum(lengths) / max(1, whole.share_of(allowed))))
    while most > _SHORTEST and weigh(most).share_of(allowed) > 1.25:
        most //= 2  # the ends are denser than the middle was
    most = max(most, _SHORTEST)
    return [(path, t, notes.shortened(t, most)) for path, t in results.items() if len(t) > most]
