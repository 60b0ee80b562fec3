"""What the model is told in place of what was left out. All of it starts with `PREFIX`."""

import re
from collections.abc import Callable

from bytebudget import _core
from bytebudget._formats.media import Media
from bytebudget._request.weight import NOTHING, Weight

PREFIX = "[bytebudget:"
TO_SAVE_ROOM = "left out to save room"
REFUSED = "left out, as the provider would refuse it"
RESCALED_BYTES = 256
"""Room for the note beside a rescaled image."""

_MARKER = re.compile(r"[\[［](?=\W{0,3}bytebudget)", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}", re.ASCII)


def is_ours(text: str | None) -> bool:
    return text is not None and text.startswith(PREFIX)


def escaped(text: str) -> str:
    """`text` with nothing in it that could pass for a note of the guard's."""
    return _MARKER.sub("(", text)


def content_id(media: Media) -> str:
    return id_of(media.data or media.text or media.name or media.part)


def id_of(content: object) -> str:
    return _core.digest(content)[:8].hex()


def placeholder(media: Media, why: str, max_bytes: int) -> str:
    """A note of at most `max_bytes` that stands for `media`."""
    facts = f"id {content_id(media)}"
    if header := media.header:
        facts = f"{header.media_type}, {header.width}x{header.height}, {facts}"
    elif media.label and _MEDIA_TYPE.fullmatch(media.label):
        facts = f"{media.label}, {facts}"
    head = f"{PREFIX} {media.kind} {why} ({facts}"
    tail = "). To get it back, fetch it again or ask for it by its id.]"
    room = max_bytes - len(head) - len(tail)
    if room < 0:
        return f"{PREFIX} {media.kind} left out, id {content_id(media)}]"
    if media.name and room > 16:
        name = media.name.encode(errors="replace")[: min(room - 8, 200)].decode(errors="ignore")
        return f"{head}, from {escaped(name)}{tail}"
    return head + tail


def rescaled(width: int, height: int, scale: float) -> str:
    return (
        f"{PREFIX} this image was scaled by {scale:.4g}, to {width}x{height}. "
        f"Divide a coordinate in it by {scale:.4g} to get the original's.]"
    )


def shortened(text: str, longest: int) -> str:
    """`text` in at most `longest` characters: its start, a count of what was cut, and its end."""
    if len(text) <= longest:
        return text
    kept = max(0, longest - len(characters_left_out(len(text))))
    head, tail = text[: kept - kept // 2], text[len(text) - kept // 2 :]
    return head + characters_left_out(len(text) - kept) + tail


def fair_share(lengths: list[int], total: int) -> int:
    """The longest that each text may be for all to add up to `total`. Short ones stay whole."""
    for index, length in enumerate(ordered := sorted(lengths)):
        share = total // (len(ordered) - index)
        if length > share:
            return share
        total -= length
    return max(lengths, default=0)


def longest_within(
    texts: list[str], room: Weight, weigh: Callable[[str], Weight], each: Weight = NOTHING
) -> int:
    """The length to which `texts` must be `shortened` to fit in `room`, with `each` on top."""
    lengths = [len(text) for text in texts]
    room, longest = room - each * len(texts), max(lengths, default=0)
    # The ends of a text may be denser than its middle was, so one round is not always enough.
    while (
        longest
        and (share := sum((weigh(shortened(t, longest)) for t in texts), NOTHING).share_of(room))
        > 1
    ):
        total = sum(min(length, longest) for length in lengths)
        longest = min(fair_share(lengths, int(total / share * 0.99)), int(longest * 0.99))
    return longest


def characters_left_out(count: int) -> str:
    return f"\n{PREFIX} {count} characters left out]\n"


def messages_left_out(count: int) -> str:
    return f"{PREFIX} {count} earlier messages were left out to save room, with no summary.]"
