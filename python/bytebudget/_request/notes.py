"""What the model is told in place of what was left out. All of it starts with `PREFIX`."""

import json
import re
from collections.abc import Callable

from bytebudget import _core
from bytebudget._core import Header
from bytebudget._formats.media import Media
from bytebudget._request.weight import NOTHING, Weight

PREFIX = "[bytebudget:"
TO_SAVE_ROOM = "left out to save room"
REFUSED = "left out, as the provider would refuse it"
TOO_LARGE = "left out to save room, as it cannot fit"
RECALLED = f"{PREFIX} recalled id "
RESCALED_BYTES = 256
"""Room for the note beside a rescaled image."""

_MARKER = re.compile(r"[\[［](?=\W{0,3}bytebudget)", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}", re.ASCII)
_ID = re.compile("[0-9a-f]{16}")
_RECALL = re.compile(r'("?)\[bytebudget: recall id ([0-9a-f]{16}), offset (\d{1,12})\]\1\s*')
_CUT = re.compile(r"\n\[bytebudget: \d+ characters left out, id (\w{16}), from offset (\d+)\]\n")
_PAGE = re.compile(r"\[bytebudget: recalled id \w{16}, characters (\d{1,12}) to .*\n")
_LINE_CHARS = 80
_LONGEST_NOTE = 600


def is_ours(text: str | None) -> bool:
    return text is not None and text.startswith(PREFIX)


def escaped(text: str) -> str:
    """`text` with nothing in it that could pass for a note of the guard's."""
    return _MARKER.sub("(", text)


def content_id(media: Media) -> str:
    return id_of(media.data or media.text or media.name or media.part)


def id_of(content: object) -> str:
    return _core.digest(content)[:8].hex()


def placeholder(media: Media, why: str, max_bytes: int, tool: str | None = None) -> str:
    """A note of at most `max_bytes` that stands for `media`. `tool` is the one that recalls it."""
    id = content_id(media)
    head = f"{PREFIX} {media.kind} {why} ({_kind_of_file(media.header, media.label)}id {id}"
    tail = f").{_way_back(tool) if why == TO_SAVE_ROOM else ''}]"
    room = max_bytes - len(head) - len(tail)
    if room < 0:
        return f"{PREFIX} {media.kind} left out, id {id}]"
    if media.name and room > 16:
        return f"{head}, from {_clipped(media.name, min(room - 8, 200))}{tail}"
    return head + tail


def cleared(result: str, id: str, max_bytes: int, tool: str | None) -> str:
    """A note that stands for a tool result, and then its first and last lines."""
    head = f"{PREFIX} result {TO_SAVE_ROOM} ({len(result)} characters, id {id}).{_way_back(tool)}]"
    room = min(_LINE_CHARS, (max_bytes - len(head)) // 2 - 4)
    if room < 8:
        return f"{PREFIX} result left out, id {id}]"
    first = result[: 4 * room].lstrip().partition("\n")[0]
    last = result[-4 * room :].rstrip().rpartition("\n")[2]
    return f"{head}\n{_clipped(first, room)}\n...\n{_clipped(last, -room)}"


def base64_left_out(length: int, header: Header | None, id: str) -> str:
    return f"{PREFIX} {length} characters of base64 left out ({_kind_of_file(header)}id {id})]"


def listed(media: Media) -> str:
    name = f", from {_clipped(media.name, 60)}" if media.name else ""
    return f"{media.kind} ({_kind_of_file(media.header, media.label)}id {content_id(media)}{name})"


def listed_result(result: str) -> str:
    start = json.dumps(_clipped(result[:_LINE_CHARS], 60), ensure_ascii=False)
    return f"tool result ({len(result)} characters, id {id_of(result)}), which starts {start}"


def _kind_of_file(header: Header | None, label: str | None = None) -> str:
    if header:
        return f"{header.media_type}, {header.width}x{header.height}, "
    return f"{label}, " if label and _MEDIA_TYPE.fullmatch(label) else ""


def _way_back(tool: str | None) -> str:
    return f" To get it back, call {tool[:64]} with this id." if tool else ""


def _clipped(text: str, size: int) -> str:
    """Its first bytes, or for a negative `size` its last, with no half of a character."""
    data = text.encode(errors="replace")
    return escaped((data[:size] if size > 0 else data[size:]).decode(errors="ignore"))


def rescaled(width: int, height: int, scale: float) -> str:
    return (
        f"{PREFIX} this image was scaled by {scale:.4g}, to {width}x{height}. "
        f"Divide a coordinate in it by {scale:.4g} to get the original's.]"
    )


def shortened(text: str, longest: int, recallable: bool = True) -> str:
    """`text` in at most `longest` characters: its start, a note of what was cut, and its end."""
    if len(text) <= longest:
        return text
    id = recallable and text_id(text)

    page = _PAGE.match(text)
    shift = int(page[1]) - page.end() if page else 0  # from a place in a page to the original's

    def note(count: int, at: int) -> str:
        return characters_left_out(
            count, f", id {id}, from offset {max(0, at + shift)}" if id else ""
        )

    kept = max(0, longest - len(note(len(text), longest)))
    head, tail = text[: kept - kept // 2], text[len(text) - kept // 2 :]
    return head + note(len(text) - kept, len(head)) + tail


def text_id(text: str) -> str:
    """The id that recalls `text`, or the one that it was cut or recalled from."""
    if text.startswith(RECALLED) and (match := _ID.match(text, len(RECALLED))):
        return match[0]
    # A note that is only quoted does not stand at its own offset.
    cuts = (match[1] for match in _CUT.finditer(text) if match[2] == str(match.start()))
    return next(cuts, None) or id_of(text)


def is_placeholder(text: str) -> bool:
    """Gemini's result is an object, in which a note may have other fields beside it."""
    return (len(text) < _LONGEST_NOTE and is_ours(text)) or (
        len(text) < 3 * _LONGEST_NOTE and f'"{PREFIX} result left out' in text
    )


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


def characters_left_out(count: int, where: str = "") -> str:
    return f"\n{PREFIX} {count} characters left out{where}]\n"


def messages_left_out(count: int) -> str:
    return f"{PREFIX} {count} earlier messages were left out to save room, with no summary.]"


def recall_marker(id: object, offset: object) -> str:
    """A model wrote both, so neither need be what was asked for."""
    if not (match := _ID.search(str(id).lower())):
        return f"{PREFIX} that is not an id. An id has 16 digits and letters from a to f.]"
    start = re.match(r"\s*([0-9]{1,12})", str(offset))
    return f"{PREFIX} recall id {match[0]}, offset {int(start[1]) if start else 0}]"


def read_marker(result: str) -> tuple[str, int] | None:
    """The id and the offset. Some frameworks send every result as JSON, so in quotes."""
    match = _RECALL.fullmatch(result)
    return (match[2], int(match[3])) if match else None


def recalled(id: str) -> str:
    return f"{RECALLED}{id}.]"


def recalled_text(id: str, page: str, offset: int, length: int) -> str:
    if not page:
        return f"{RECALLED}{id} has only {length} characters.]"
    end = offset + len(page)
    more = f" For more, call again with offset {end}." if end < length else ""
    return f"{RECALLED}{id}, characters {offset} to {end} of {length}.{more}]\n{page}"


def unknown_id(id: str) -> str:
    return f"{PREFIX} nothing in this conversation has the id {id}.]"


def cannot_be_shown(id: str) -> str:
    return f"{PREFIX} {id} is a kind of file that cannot be shown in a tool result.]"
