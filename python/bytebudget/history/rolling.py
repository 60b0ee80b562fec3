"""A chat as a short summary, a bounded tail, and the current question."""

from bisect import bisect_left
from dataclasses import dataclass

from bytebudget.formats.draft import Draft, Path
from bytebudget.history import notes
from bytebudget.history.cuts import as_text
from bytebudget.history.model import History
from bytebudget.history.quotes import Quotes
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import Settings

UNKNOWN_WINDOW = 128_000
HEADING = f"{notes.PREFIX} summary of the earlier conversation.]"

_INSTRUCTION = (
    notes.PREFIX + " Summarise the above for the assistant that will go on with this chat, in at "
    "most {chars} characters and in the user's language. Use four short sections: questions "
    "asked; conclusions given; facts the user supplied; open points.{form}]"
)


def history_budget(window: int | None) -> int:
    """The characters of history that a request may carry."""
    return min(40_000, max(4_000, int(((window or UNKNOWN_WINDOW) - 60_000) * 1.5)))


def is_due(chars: int, settings: Settings) -> bool:
    return chars > min(settings.tail_chars, history_budget(settings.window))


def instruction(settings: Settings, form: str) -> str:
    return _INSTRUCTION.format(chars=settings.summary_chars, form=form)


def trimmed(summary: str, settings: Settings) -> str:
    most = settings.summary_chars
    return summary if len(summary) <= most else summary[: most - 1] + "…"


@dataclass(frozen=True)
class Tail:
    history: History
    chars: int
    """Of all after the checkpoint, the current question too, before anything was dropped."""
    cut: int
    """Characters cut from long messages."""
    dropped: int
    """Whole messages dropped."""
    lost_instructions: int = 0


def bounded(
    history: History, summary: str | None, settings: Settings, least: bool, room: Weight
) -> Tail:
    """Hold the messages before the current question to the budget, and give it the summary.

    Args:
        history: What is left after the checkpoint.
        least: Keep only the last question and answer.
        room: For the system messages among those that are dropped.
    """
    format, lead, questions = history.format, history.lead, history.questions
    if not questions:
        return Tail(history, 0, 0, 0)
    current, draft = questions[-1], Draft(history.messages)
    chars, cuts = [0] * len(history.messages), [0] * len(history.messages)
    for index in range(lead, len(chars)):
        if history.roles[index] != "system":
            editor = draft if index < current else None
            chars[index], cuts[index] = _capped(history, index, settings.message_chars, editor)

    budget = -1 if least else history_budget(settings.window)
    dropped, total = set[int](), sum(chars[:current])
    for span in _droppable(history) if total > budget else ():
        if total > budget:
            dropped.update(span)
            total -= sum(chars[span.start : span.stop])

    quotes = Quotes(history, room)
    carried = quotes.instructions(sorted(dropped))
    preface = [f"{HEADING}\n{notes.escaped(summary)}"] if summary else []
    preface += [notes.messages_left_out(len(dropped))] if dropped else []
    cut = sum(count for index, count in enumerate(cuts) if index not in dropped)
    if preface:
        text = "\n\n".join([*preface, f"{notes.PREFIX} the user's message follows.]\n"])
        draft.messages[current] = format.prepend_text(draft.messages[current], text)
    if preface or cut:
        kept = [index for index in range(len(chars)) if index not in dropped]
        if carried:  # after the first question that stays, as a history may not open with them
            at = bisect_left(kept, history.call_of(kept[lead]))
            kept[at:at] = carried
        history = history.with_messages([draft.messages[index] for index in kept])
    return Tail(history, sum(chars), cut, len(dropped), quotes.lost_instructions)


def _capped(history: History, index: int, most: int, draft: Draft | None) -> tuple[int, int]:
    """The characters that a message counts for, and how many were cut from it in `draft`."""
    format, message = history.format, history.messages[index]
    texts: dict[Path, str] = dict(format.texts(message))
    results = {path: as_text(result) for path, result in format.results(message)}
    lengths = [len(text) for text in (*texts.values(), *results.values())]
    calls = sum(len(as_text(call)) for _, call in format.calls(message))
    if sum(lengths) <= most or draft is None:
        return min(most, sum(lengths)) + calls, 0
    if format.is_signed(message) or any(map(notes.is_ours, texts.values())):
        return sum(lengths) + calls, 0
    share, cut = max(100, notes.fair_share(lengths, most)), 0
    for path, text in (texts | results).items():
        if len(text) > share:
            edit = format.set_result if path in results else Draft.set
            edit(draft, (index, *path), notes.shortened(text, share))
            cut += len(text) - share
    return sum(lengths) - cut + calls, cut


def _droppable(history: History) -> list[range]:
    """What may go, in order: whole turns, then the tool steps of the last finished turn."""
    *earlier, current = history.questions
    if not earlier:
        return []
    steps = [step for step in history.steps() if earlier[-1] < step.start < current][:-1]
    edges = [history.lead, *earlier[1:]]
    if "system" in history.roles[history.lead : earlier[0]]:  # the prompt, after a greeting
        edges[0] = earlier[0]
    spans = [*map(range, edges, edges[1:]), *steps]
    return [span for span in spans if _is_closed(history, span)]


def _is_closed(history: History, span: range) -> bool:
    """Whether each call in `span` ends in it, and each result in it has its call there."""
    format, messages = history.format, history.messages[span.start : span.stop]
    calls = {call_id for message in messages for call_id, _ in format.calls(message)}
    answers = dict(answer for message in messages for answer in format.answers(message))
    return calls == answers.keys() and all(answers.values())
