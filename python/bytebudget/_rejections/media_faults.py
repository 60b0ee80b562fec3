"""Which media a provider's error points at, and why, by the rules of rules.toml."""

from dataclasses import dataclass
from typing import Literal

from bytebudget._rejections.numbers import stated_limit
from bytebudget._rejections.patterns import first_rule, named, pattern, table
from bytebudget._rejections.wording import Body, complaint, words

MediaKind = Literal["image", "document", "audio", "video"]
_KINDS: tuple[MediaKind, ...] = ("image", "document", "audio", "video")


@dataclass(frozen=True, slots=True)
class MediaFault:
    """A rejection that leaving out some media could cure."""

    kinds: tuple[MediaKind, ...]
    """What it can be about. Never empty."""
    why: Literal["invalid", "unsupported", "unreachable", "too_many"]
    """It is "unsupported" only if the model or the server takes nothing of these kinds."""
    media_type: str | None = None
    """The offending MIME type, in lower case, if the error names it."""
    where: tuple[int, ...] = ()
    """The index of the message that the error names, then those of the blocks within it."""
    figure: int | None = None
    """For "too_many", the stated cap."""


def media_fault(status: int | None, body: Body) -> MediaFault | None:
    """What an error says is wrong with the request's media, if anything. Never raises."""
    text, where = words(body)
    text = named("model_name").sub(" ", text)
    rule = first_rule("media", status, text)
    if rule is None or "why" not in rule:
        return None
    why = rule["why"]
    if why == "too_many":
        return MediaFault(_named_kinds(text) or _KINDS, why, None, where, _cap(text))
    match = named("media_type").search(complaint(text))
    media_type = match[0] if match else None
    if media_type and why == "unsupported":
        why = "invalid"  # other types of its kind may pass
    return MediaFault(_kinds(text, media_type, why), why, media_type, where)


def _cap(text: str) -> int | None:
    if stated := stated_limit(text, "items"):
        return stated[0]
    return 1 if named("only_one").search(text) else None


def _kinds(text: str, media_type: str | None, why: str) -> tuple[MediaKind, ...]:
    kinds = _named_kinds(complaint(text))
    if media_type:
        if of_type := _named_kinds(media_type, "media_types"):
            return of_type
        if media_type != "application/octet-stream":  # which says nothing of the kind
            return tuple(kind for kind in _KINDS if kind in (*kinds, "document"))
    if kinds:
        return kinds
    if named("vision").search(text):
        return ("image",)
    if why == "unsupported":  # so any kind that the text names is one that the server takes
        return tuple(kind for kind in _KINDS if kind not in _named_kinds(text)) or _KINDS
    return _KINDS


def _named_kinds(text: str, names: str = "media_words") -> tuple[MediaKind, ...]:
    return tuple(kind for kind in _KINDS if pattern(table()[names][kind]).search(text))
