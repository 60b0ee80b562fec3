"""An image, document or recording in a request, whatever the wire format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from bytebudget._core import Blob, Header, read_header
from bytebudget._formats.draft import Json, Path

Data = str | bytes | Blob
"""A file: a data URI, base64 or raw bytes."""
MediaKind = Literal["image", "document", "audio", "video"]

_EXTENSIONS = {"application/pdf": "pdf", "video/": "mp4|mov|webm|mpeg", "audio/": "mp3|wav|m4a|ogg"}
_LABEL_KEYS = ("media_type", "mime_type", "mimeType")


@dataclass(slots=True, eq=False)
class Media:
    path: Path
    """Where its part is: the message's index, then keys and indices."""
    part: Json
    size: int
    """The part's bytes as JSON."""
    kind: MediaKind
    data: Data | None = None
    """None if the request only refers to it."""
    label: str | None = None
    """The media type that the request claims for it."""
    name: str | None = None
    """Its file name, URL or file id."""
    text: str | None = None
    """The content of a document that is given as text."""
    detail: str | None = None
    header: Header | None = None
    """Of an inline image."""
    stand_in: bool = False
    """Whether the format demands an image in its place."""
    is_named: bool = True
    """Whether the format knows its kind of part."""
    repairable: bool = True
    removable: bool = True
    from_user: bool = False
    """Whether the user attached it. If not, it is a tool's or the model's."""
    is_instruction: bool = False
    """Whether it is in a system message."""

    @property
    def url(self) -> str | None:
        """Where to download it from, if it is a remote image."""
        remote = self.kind == "image" and self.data is None and self.repairable
        return self.name if remote and (self.name or "").startswith(("http:", "https:")) else None

    def at(self, location: object) -> "Media":
        """Fill in from a string that is either a data URI or the address of something else."""
        if isinstance(location, str | Blob):
            if location[:5].lower() == "data:":
                self.data = location
                self.label = location[5:100].partition(",")[0].partition(";")[0]
            else:
                self.name = self.name or str(location)
        return self

    def by_label(self) -> "Media":
        """A part is what its label says: a PDF in an image's place is a document."""
        label = (self.label or "").lower()
        if label.startswith(self.kind):
            return self
        if not label and self.data is None and self.kind == "image":
            path = re.split("[?#]", (self.name or "").lower(), maxsplit=1)[0]
            ends = _EXTENSIONS.items()
            label = next((t for t, e in ends if re.fullmatch(e, path.rpartition(".")[2])), "")
        differs = "/" in label and kind_of(label) != self.kind
        if differs and not (self.kind == "image" and self.data and read_header(self.data)):
            self.kind, self.repairable = kind_of(label), False
        return self


def unnamed_media(path: Path, part: Json, size: int) -> Media:
    """A part of a kind that the format does not name, which holds a file."""
    leaves = list(_leaves("", part))
    files = (value for _, value in leaves if isinstance(value, Data))
    data = max(files, key=len)
    label = next((str(value) for key, value in leaves if key in _LABEL_KEYS), None)
    media = Media(path, part, size, "document", data, label, is_named=False, repairable=False)
    if data[:5] == "data:":
        media.at(data)
    header, keys = read_header(data), " ".join(key for key, _ in leaves)
    named = re.search("image|audio|video", f"{part.get('type')} {' '.join(part)} {keys}")
    media.kind = kind_of(header.media_type if header else media.label or (named and f"{named[0]}/"))
    return media


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(str(inner), item)
    else:
        yield key, value


@lru_cache(256)
def kind_of(media_type: str | None) -> MediaKind:
    kinds: tuple[MediaKind, ...] = ("image", "audio", "video")
    return next((kind for kind in kinds if (media_type or "").startswith(f"{kind}/")), "document")
