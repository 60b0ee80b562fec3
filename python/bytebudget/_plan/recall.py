"""Puts what the model asked for in place of each recall marker.

It all comes from the caller's own request, so this needs no state and reaches no one else's.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bytebudget import _core
from bytebudget._config.settings import Settings
from bytebudget._formats.draft import Json, Path
from bytebudget._formats.media import Media
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._request import notes
from bytebudget._request.base64_runs import payload, runs_in, without_base64
from bytebudget._request.codec import as_text, result_text
from bytebudget._request.edits import Attach, Edit, MoveOut, SetText
from bytebudget._request.index import Index
from bytebudget._request.weight import Weight

MOVE_BYTES = 200
"""What moving media out of a result adds: a label, and the messages around it."""
_PAGE_CHARS = 40_000
_PAGE_SHARE = 0.1
"""Of the limit and of the window, so that reading a page does not push out much else."""
_SHORTEST_CUT = 100
"""No shorter text is ever cut, so none has an id."""


class Marker(NamedTuple):
    path: Path
    id: str
    offset: int


class Base64(NamedTuple):
    text: str
    start: int
    end: int


Content = Media | Base64 | str


class Contents:
    """A request's media and texts by id. It reads only as far as it has to."""

    def __init__(self, history: Index) -> None:
        self._seen: dict[str, tuple[int, Content]] = {}
        self._unseen = _contents(history)

    def find(self, id: str, before: int) -> Content | None:
        while id not in self._seen and (found := next(self._unseen, None)):
            self._seen.setdefault(found[0], found[1:])
        position, content = self._seen.get(id, (before, ""))
        return content if position < before else None


def expand(history: Index, inputs: Inputs) -> Rewrite | None:
    if not (markers := list(_markers(history, inputs.call.index))):
        return None
    contents, edits = Contents(inputs.call.index), list[Edit]()
    for path, id, offset in reversed(markers):
        content = contents.find(id, path[0])
        text = content.text if isinstance(content, Media) else content
        if content is None:
            edits.append(SetText(path, notes.unknown_id(id), True))
        elif isinstance(text, str):
            page = _page(history, inputs.state.settings, text, offset)
            edits.append(SetText(path, notes.recalled_text(id, page, offset, len(text)), True))
        elif part := as_part(history, content):
            edits.append(Attach(path, notes.recalled(id), part))
        else:
            edits.append(SetText(path, notes.cannot_be_shown(id), True))
    since = history.call_of(markers[-1].path[0])
    return Rewrite(edits, [Notice("recall", "marker", "Answered {} recalls", len(edits), since)])


def moves(history: Index, inputs: Inputs) -> list[MoveOut]:
    """Recalled media are planned inside their results. Not every format lets them stay there."""
    given, format, model = inputs.call.index, history.format, history.envelope.model
    if not (given.recalls and history.media):
        return []
    ids = {format.whole_result(path): id for path, id, _ in _markers(given, given)}
    return [
        MoveOut(media, notes.recalled(id), model)
        for media in reversed(history.media)
        if (id := ids.get(format.whole_result(media.path)))
        if not format.result_holds(media, model)
    ]


def move_out(history: Index, inputs: Inputs) -> Rewrite | None:
    return Rewrite(edits) if (edits := moves(history, inputs)) else None


def as_part(history: Index, content: Content) -> Json | None:
    """`content` in the shape that a message takes. None for a file that has none."""
    format = history.format
    if isinstance(content, str):
        return format.text_part(content)
    if isinstance(content, Media):
        return format.portable(content)
    header = _core.read_header(data := payload(*content))
    return format.image_part(data, header.media_type) if header else None


def _markers(history: Index, given: Index) -> Iterator[Marker]:
    """Only the whole result of a call that names the id counts: a web page can hold anything."""
    format = given.format
    for at in given.recalls:
        if history.roles[at : at + 1] != ["tool"]:
            continue
        results = [((at, *path), value) for path, value in format.results(given.messages[at])]
        wholes = [format.whole_result(path) for path, _ in results]
        wholes += (format.whole_result(media.path) for media in given.media if media.path[0] == at)
        for (path, value), whole in zip(results, wholes, strict=False):
            marker = notes.read_marker(result_text(value))
            if marker and wholes.count(whole) == 1 and _was_asked(given, whole, marker[0]):
                yield Marker(path, *marker)


def _was_asked(history: Index, result: Path, id: str) -> bool:
    format, at = history.format, result[0]
    answered = {call_id for call_id, _ in format.answers(format.alone(history.messages, result))}
    reply = history.messages[history.step_of(at) : at]
    calls = (call for message in reply for made, call in format.calls(message) if made in answered)
    return any(id in as_text(call).lower() for call in calls)


def _contents(history: Index) -> Iterator[tuple[str, int, Content]]:
    format = history.format
    for media in history.media:
        yield notes.content_id(media), media.path[0], media
    for at, message in enumerate(history.messages):
        for _, value in format.results(message):
            for run in runs_in(text := result_text(value)):
                yield run.id, at, Base64(text, run.start, run.end)
            yield notes.id_of(text := without_base64(text)), at, text
        written = (text for _, text in (*format.texts(message), *format.pasted(message)))
        for text in (*written, notes.escaped(history.user_text(at))):
            if len(text) >= _SHORTEST_CUT:
                yield notes.id_of(text), at, text


def _page(history: Index, settings: Settings, text: str, offset: int) -> str:
    page = text[offset : offset + _PAGE_CHARS]
    share = history.weigh(page).share_of(Weight.cap(settings.limit, settings.window) * _PAGE_SHARE)
    return page[: max(_SHORTEST_CUT, int(len(page) / max(1, share)))]
