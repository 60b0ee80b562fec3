"""An image, document or recording in a request, whatever the wire format."""

from dataclasses import dataclass
from typing import Literal

from bytebudget.formats.draft import Json, Path

MediaKind = Literal["image", "document", "audio", "video"]


@dataclass(slots=True, eq=False)
class Media:
    path: Path
    """Where its part is: the message's index, then keys and indices."""
    part: Json
    size: int
    """The part's bytes as JSON."""
    kind: MediaKind
    data: str | bytes | None = None
    """A data URI, base64 or raw bytes; None if the request only refers to it."""
    label: str | None = None
    """The media type that the request claims for it."""
    name: str | None = None
    """Its file name, URL or file id."""
    text: str | None = None
    """The content of a document that is given as text."""
    detail: str | None = None
    stand_in: bool = False
    """Whether the format demands an image in its place."""
    repairable: bool = True
    removable: bool = True

    @property
    def url(self) -> str | None:
        """Where to download it from, if it is a remote image."""
        remote = self.kind == "image" and self.data is None and self.repairable
        return self.name if remote and (self.name or "").startswith(("http:", "https:")) else None

    def at(self, location: object) -> "Media":
        """Fill in from a string that is either a data URI or the address of something else."""
        if isinstance(location, str):
            if location[:5].lower() == "data:":
                self.data = location
                self.label = location[5:100].partition(",")[0].partition(";")[0]
            else:
                self.name = self.name or location
        return self


def kind_of(media_type: str | None) -> MediaKind:
    kinds: tuple[MediaKind, ...] = ("image", "audio", "video")
    return next((kind for kind in kinds if (media_type or "").startswith(f"{kind}/")), "document")
