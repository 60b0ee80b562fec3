"""Puts what the model asked for in place of each recall marker.

It all comes from the caller's own request, so this needs no state and reaches no one else's.
"""

from collections.abc import Iterator
from contextlib import suppress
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
        if (content := contents.find(id, path[0])) is None:
            edits.append(SetText(path, notes.unknown_id(id), True))
        elif isinstance(shown := to_show(history, content), str):
            page = _page(history, inputs.state.settings, shown, offset)
            edits.append(SetText(path, notes.recalled_text(id, page, offset, len(shown)), True))
        elif shown:
            edits.append(Attach(path, notes.recalled(id), shown))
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


def to_show(history: Index, content: Content) -> str | Json | None:
    """A text, or a part. None for media that only its own kind of message can hold."""
    if isinstance(content, str):
        return content
    if isinstance(content, Media):
        return history.format.portable(content) if content.text is None else content.text
    with suppress(ValueError):  # it is not base64 after all, or the file is no text
        file = _core.from_base64(payload(*content))
        header, is_pdf = _core.read_header(file), file.startswith(b"%PDF-")
        if not (header or is_pdf):
            return file.decode()
        media_type = header.media_type if header else "application/pdf"
        return history.format.file_part(_core.to_base64(file), media_type)
    return content.text[content.start : content.end]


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
    message = format.alone(history.messages, result)
    answered = {call_id for call_id, _ in format.answers(message)}
    reply = history.messages[history.step_of(at) : at]
    calls = [call for each in reply for made, call in format.calls(each) if made in answered]
    if None in answered and result[1:]:  # Gemini's calls may have no ids, and then go by order
        earlier = {**message, result[1]: history.messages[at][result[1]][: result[2]]}
        calls = calls[len(list(format.answers(earlier))) :][:1]
    return any(id in as_text(call).lower() for call in calls)


def _contents(history: Index) -> Iterator[tuple[str, int, Content]]:
    format, files = history.format, list[tuple[int, Content]]()
    for media in history.media:
        files.append((media.path[0], media))
        yield notes.content_id(media), media.path[0], media
    for at, message in enumerate(history.messages):
        for result in history.results(at):
            texts = [result_text(value) for _, value in result]
            for text in texts:
                for run in runs_in(text):
                    files.append((at, Base64(text, run.start, run.end)))
                    yield run.id, *files[-1]
            texts = list(map(without_base64, texts))
            for text in (*texts, "\n".join(texts)) if len(texts) > 1 else texts:
                yield notes.id_of(text), at, text
        written = (text for _, text in (*format.texts(message), *format.pasted(message)))
        for text in (*written, notes.escaped(history.user_text(at))):
            if len(text) >= _SHORTEST_CUT:
                yield notes.id_of(text), at, text
    # A file may come back in another form, and has that form's id once it is left out again.
    for at, content in files:
        if isinstance(part := to_show(history, content), dict):
            for media in history.with_messages([format.user_message([part])]).media:
                yield notes.content_id(media), at, content


def _page(history: Index, settings: Settings, text: str, offset: int) -> str:
    page = text[offset : offset + _PAGE_CHARS]
    share = history.weigh(page).share_of(Weight.cap(settings.limit, settings.window) * _PAGE_SHARE)
    return page[: max(_SHORTEST_CUT, int(len(page) / max(1, share)))]
