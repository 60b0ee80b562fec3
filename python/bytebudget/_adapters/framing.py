"""Splitting a reply's bytes into events: server-sent events, AWS event streams and plain JSON."""

import re
from contextlib import suppress
from struct import unpack_from

import msgspec

_EVENT_TYPE = re.compile(rb":(?:event|exception)-type\x07..(\w+)", re.DOTALL)
_PING = b'{"type":"ping"}'


def events_in(content: bytes) -> list[bytes]:
    """The events in the whole of a reply. One that is not streamed is a single event."""
    match content.lstrip()[:1]:
        case b"{":
            return [content]
        case b"[":  # Gemini streams an array unless it is asked for server-sent events
            with suppress(msgspec.DecodeError):
                return list(map(bytes, msgspec.json.decode(content, type=list[msgspec.Raw])))
    return split(content + b"\n")[0]


def split(data: bytes) -> tuple[list[bytes], bytes]:
    """The whole events at the start of a stream, and the rest of it."""
    first = data.lstrip()[:1]
    if first == b"\0":
        return _aws_events(data)
    if first in b"{[":
        return [], data
    whole, _, rest = data.rpartition(b"\n")
    lines = (line for line in whole.splitlines() if line.startswith((b"data:", b":")))
    return [_PING if line.startswith(b":") else line[5:] for line in lines], rest


class _Chunk(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes")


def _aws_events(data: bytes) -> tuple[list[bytes], bytes]:
    """Each frame has its length, its headers' length, a CRC, the headers, JSON and a CRC."""
    events, at = [], 0
    while at + 12 <= len(data):
        length, headers = unpack_from(">II", data, at)
        if length < 16 or at + length > len(data):
            break
        body = at + 12 + headers
        payload, named = data[body : at + length - 4], _EVENT_TYPE.search(data, at + 12, body)
        if named and named[1] == b"chunk":  # InvokeModel passes on the model's own events
            with suppress(msgspec.DecodeError):
                events.append(msgspec.json.decode(payload, type=_Chunk).data)
        elif named:
            events.append(b'{"%s":%s}' % (named[1], payload))
        at += length
    return events, data[at:]
