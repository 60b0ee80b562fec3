"""A history as plain text, for summaries that are asked for outside the conversation."""

from collections import defaultdict
from math import ceil

from bytebudget.history import notes
from bytebudget.history.cuts import as_text
from bytebudget.history.model import History
from bytebudget.history.weight import Weight

MOST_PIECES = 16
_SPEAKERS = {"system": "Instruction", "user": "User", "model": "Assistant", "tool": "User"}


def transcript(history: History) -> str:
    """All that was said and done after the system prompt, with a note for each piece of media."""
    format, lines = history.format, list[str]()
    shown = defaultdict(list)
    for media in history.media:
        shown[media.path[0]].append(f"({media.kind} {notes.shortened(media.name or '', 200)})")
    for index in range(history.lead, len(history.messages)):
        message = history.messages[index]
        lines += (f"Tool result: {as_text(result)}" for _, result in format.results(message))
        if said := " ".join(filter(None, (format.text(message), *shown[index]))):
            lines.append(f"{_SPEAKERS[history.roles[index]]}: {said}")
        lines += (f"Tool call: {as_text(call)}" for _, call in format.calls(message))
    return "\n\n".join(lines)


def dialogue(history: History, span: range, most: int) -> str:
    """Only the questions and answers in `span`, each in at most `most` characters."""
    return "\n\n".join(
        f"{_SPEAKERS[role]}: {notes.shortened(text, most)}"
        for index in span
        if (role := history.roles[index]) in ("user", "model")
        and (text := history.format.text(history.messages[index]))
    )


def pieces(history: History, text: str, room: Weight) -> list[str]:
    """`text` in pieces that each fit in `room`. Past `MOST_PIECES`, the middle is left out."""
    found = _split(history, text, room)
    if len(found) <= MOST_PIECES:
        return found
    lost = sum(map(len, found[1 : 1 - MOST_PIECES]))
    return [found[0] + notes.characters_left_out(lost), *found[1 - MOST_PIECES :]]


def _split(history: History, text: str, room: Weight) -> list[str]:
    share = history.weigh(text).share_of(room)
    if share <= 1 or len(text) <= 200:
        return [text]
    size = max(200, int(len(text) / min(ceil(share * 1.05), len(text))) + 1)
    parts = (text[at : at + size] for at in range(0, len(text), size))
    return [piece for part in parts for piece in _split(history, part, room)]
