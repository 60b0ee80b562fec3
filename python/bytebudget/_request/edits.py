"""The changes that a plan can make, as values. Every position is one in the caller's request."""

from itertools import chain, repeat
from typing import Any, NamedTuple

from bytebudget._formats.base import Format
from bytebudget._formats.draft import GONE, Draft, Json, Path
from bytebudget._formats.media import Media


class Drop(NamedTuple):
    """Leave out whole messages."""

    positions: range

    def apply(self, draft: Draft, format: Format) -> None:
        draft.messages[self.positions.start : self.positions.stop] = [GONE] * len(self.positions)


class Replace(NamedTuple):
    position: int
    message: Json

    def apply(self, draft: Draft, format: Format) -> None:
        draft.messages[self.position] = self.message


class Insert(NamedTuple):
    """Add messages, which have no position of their own."""

    after: int
    messages: list[Json]

    def apply(self, draft: Draft, format: Format) -> None:
        draft.added[self.after] = [*draft.added.get(self.after, ()), *self.messages]


class SetText(NamedTuple):
    path: Path
    text: str
    is_result: bool = False

    def apply(self, draft: Draft, format: Format) -> None:
        (format.set_result if self.is_result else Draft.set)(draft, self.path, self.text)


class SetResult(NamedTuple):
    """Give the texts of one tool result new ones. A single new text stands for all of them."""

    paths: tuple[Path, ...]
    texts: tuple[str, ...]

    def apply(self, draft: Draft, format: Format) -> None:
        first, is_one = self.paths[0], len(self.texts) < len(self.paths)
        siblings = [(*first[:-2], number, "text") for number in range(len(self.paths))]
        if is_one and list(self.paths) == siblings and len(draft.at(first[:-2])) == len(siblings):
            parts = draft.at(first[:-2])
            if all(part.get("type") == format.text_type for part in parts):
                parts[:] = [format.text_part(self.texts[0]) | format.marker(parts[-1])]
                return
        for path, text in zip(self.paths, chain(self.texts, repeat("...")), strict=False):
            format.set_result(draft, path, text)


class RemoveMedia(NamedTuple):
    media: Media
    placeholder: str
    with_call: bool = False
    """Whether its tool call goes too, because the format demands an image in the result."""

    def apply(self, draft: Draft, format: Format) -> None:
        remove = format.remove_call if self.with_call else format.replace_media
        remove(draft, self.media, self.placeholder)


class SetImage(NamedTuple):
    media: Media
    data: str | bytes
    media_type: str
    note: str | None = None

    def apply(self, draft: Draft, format: Format) -> None:
        format.set_image(draft, self.media, self.data, self.media_type)
        if self.note:
            format.annotate(draft, self.media, self.note)


class Attach(NamedTuple):
    """Make a text and a media part the whole of a tool result."""

    path: Path
    text: str
    part: Json

    def apply(self, draft: Draft, format: Format) -> None:
        format.attach(draft, *self)


class MoveOut(NamedTuple):
    """Send a tool result's media after the results, under a label."""

    media: Media
    label: str
    model: str

    def apply(self, draft: Draft, format: Format) -> None:
        format.move_out(draft, *self)


class ReplaceSurrogates(NamedTuple):
    position: int

    def apply(self, draft: Draft, format: Format) -> None:
        if draft.messages[self.position] is not GONE:
            draft.messages[self.position] = encodable(draft.messages[self.position])
        if self.position in draft.added:
            draft.added[self.position] = encodable(draft.added[self.position])


class SetFields(NamedTuple):
    """Replace all of the request but its messages."""

    fields: Json


_MediaEdit = RemoveMedia | SetImage | Attach | MoveOut
Edit = Drop | Replace | Insert | SetText | SetResult | _MediaEdit | ReplaceSurrogates | SetFields


def encodable(value: Any) -> Any:
    """With U+FFFD for each lone surrogate. Two that make a pair become their character."""
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(encodable, value))
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
