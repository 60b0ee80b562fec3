"""A history as plain text, for summaries that are asked for outside the conversation."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bytebudget._formats.base import Role
from bytebudget._formats.media import Media
from bytebudget._request import notes
from bytebudget._request.base64_runs import without_base64
from bytebudget._request.codec import as_text, result_text
from bytebudget._request.index import Index
from bytebudget._request.weight import NOTHING, Weight

MAX_PIECES = 16
_SHORTEST = 200
_SPEAKERS = {"system": "Instruction", "user": "User", "model": "Assistant", "tool": "User"}


class Line(NamedTuple):
    source: Role
    text: str


class Pieces(NamedTuple):
    texts: tuple[str, ...]
    unseen_chars: int


def transcript(history: Index, span: range) -> list[Line]:
    """All that was said and done in `span`, with a note for each image or file."""
    format, lines = history.format, list[Line]()
    attached = defaultdict[int, list[Media]](list)
    for item in history.media:
        attached[item.path[0]].append(item)
    for at in span:
        message, role, media = history.messages[at], history.roles[at], attached[at]
        results = (without_base64(result_text(result)) for _, result in format.results(message))
        lines += (Line("tool", f"Tool result: {result}") for result in results)
        if role == "gone":
            continue
        known = {id(item.part) for item in media}
        rest = [as_text(part) for part in format.others(message) if id(part) not in known]
        files = [item.text or f"({item.kind} {(item.name or '')[:200]})" for item in media]
        if said := "\n".join(filter(None, (format.text(message), *rest, *files))):
            source = "user" if role == "tool" and format.text(message) else role
            lines.append(Line(source, f"{_SPEAKERS[role]}: {said}"))
        lines += (Line("model", f"Tool call: {as_text(call)}") for _, call in format.calls(message))
    return lines


def dialogue(history: Index, span: range) -> list[Line]:
    """Only what the user and the model said in `span`."""
    said = ((history.roles[i], history.format.text(history.messages[i])) for i in span)
    return [
        Line("model" if role == "model" else "user", f"{_SPEAKERS[role]}: {text}")
        for role, text in said
        if text and role != "system"
    ]


def pieces(history: Index, lines: list[Line], room: Weight) -> Pieces:
    """`lines` in at most `MAX_PIECES` pieces that each fit in `room`.

    Where they are too many, tool results are shortened, then the model's words, then the user's.
    Last, the middle is left out.
    """
    texts, unseen = [notes.escaped(line.text) for line in lines], 0
    found = _packed(history, texts, room)
    for sources in (("tool",), ("model",), ("user", "system")):
        if len(found) <= MAX_PIECES:
            break
        own = {n: texts[n] for n, line in enumerate(lines) if line.source in sources}
        others = sum((history.weigh(t) for n, t in enumerate(texts) if n not in own), NOTHING)
        left = room * (0.9 * MAX_PIECES) - others
        longest = max(_SHORTEST, notes.longest_within(list(own.values()), left, history.weigh))
        for number, text in own.items():
            texts[number] = notes.shortened(text, longest, recallable=False)
            unseen += len(text) - len(texts[number])
        found = _packed(history, texts, room)
    if lost := sum(map(len, found[1 : 1 - MAX_PIECES])):
        found = [found[0] + notes.characters_left_out(lost), *found[1 - MAX_PIECES :]]
    return Pieces(tuple(found) or ("",), unseen + lost)


def _packed(history: Index, texts: list[str], room: Weight) -> list[str]:
    """Filled from the start, so that a longer history has the same first pieces."""
    found, left = list[list[str]](), NOTHING
    for part, weight in (part for text in texts for part in _split(history, text, room * 0.1)):
        if weight.share_of(left) > 1:
            found.append([])
            left = room
        found[-1].append(part)
        left -= weight
    return ["".join(parts) for parts in found]


def _split(history: Index, text: str, longest: Weight) -> Iterator[tuple[str, Weight]]:
    """`text` and a blank line, in slices small enough to leave little of a piece empty."""
    text += "\n\n"
    size = max(_SHORTEST, int(len(text) / max(1, history.weigh(text).share_of(longest))))
    for at in range(0, len(text), size):
        yield (part := text[at : at + size]), history.weigh(part)
