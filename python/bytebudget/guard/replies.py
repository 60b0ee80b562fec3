"""Reading what a call gave back, whichever client made it, without holding any of it up."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bytebudget.formats import FORMATS, read_reply
from bytebudget.formats.base import Format, Reply
from bytebudget.formats.draft import Json, dig
from bytebudget.guard.codec import parsed
from bytebudget.guard.streams import Begun, Entered, Tap, events_in, response_of

_USAGE_EVENTS = 4
_ALIKE = {"openai-chat": "choices", "anthropic": "type"}
_HANG_UPS = ("ReadError", "WriteError", "RemoteProtocolError", "ConnectionClosedError")


class Refused(Exception):
    """An error response that `call` returned, where an SDK would have raised."""

    def __init__(self, response: Any) -> None:
        self.response = response


def is_error(reply: Any) -> bool:
    """Whether `call` has returned an error response, or just its body."""
    if isinstance(reply, dict):
        return bool(reply.get("error")) and not (reply.get("choices") or reply.get("output"))
    status = None if hasattr(type(reply), "model_dump") else getattr(reply, "status_code", None)
    return isinstance(status, int) and status >= 400


def failure(error: Exception) -> tuple[int | None, Any]:
    """The HTTP status and the body of an error that any of the usual clients raised."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's, or an error's body that `call` returned
        return dig(response, "ResponseMetadata", "HTTPStatusCode"), response.get("Error", response)
    statuses = (getattr(error, name, None) for name in ("status_code", "code", "status"))
    found = (s for s in (getattr(response, "status_code", None), *statuses) if isinstance(s, int))
    text = None
    with suppress(Exception):  # a streamed body may not have been read
        text = getattr(response, "text", None)
    body = text if text and isinstance(text, str) else getattr(error, "body", None)
    return next(found, None), body or getattr(error, "details", None) or str(error)


def is_hang_up(error: BaseException | None) -> bool:
    """Whether the connection was made and then closed."""
    for _ in range(8):
        if error is None:
            break
        if type(error).__name__ in _HANG_UPS or isinstance(
            error, ConnectionResetError | BrokenPipeError
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


@dataclass(slots=True)
class Heard:
    """A finished reply: a body, or a stream's events, parsed only as far as they are needed."""

    body: Json | None = None
    events: list[Any] | None = None

    def usage(self, format: Format) -> Json | None:
        if self.events is None:
            return format.usage(self.body) if self.body else None
        ends = self.events[:1] + self.events[1:][-_USAGE_EVENTS:]
        found = filter(None, map(format.usage, _parsed(ends)))
        # Later events give running totals, or null for what has not changed.
        return {k: v for usage in found for k, v in usage.items() if v is not None} or None

    def reply(self, format: Format) -> Reply | None:
        if self.events is not None:
            return format.streamed(_parsed(self.events))
        return read_reply(self.body) if self.body else None

    def format(self, guess: Format) -> Format:
        """A request of plain text can be Chat or Anthropic alike. Its reply tells which."""
        if guess.name not in _ALIKE:
            return guess
        body = self.body or dig(_parsed((self.events or [])[:1]), 0) or {}
        return next((FORMATS[name] for name, key in _ALIKE.items() if key in body), guess)


def _parsed(events: list[Any]) -> list[Json]:
    bodies = [_object(e) if isinstance(e, bytes) else _plain(e) for e in events]
    return list(filter(None, bodies))


def _object(text: bytes) -> Json | None:
    body = parsed(text)
    return body if isinstance(body, dict) else None


def _plain(reply: Any) -> Json | None:
    if isinstance(reply, dict):
        return reply
    if hasattr(reply, "model_dump"):
        body: Json = reply.model_dump(by_alias=True, exclude_none=True, warnings=False)
        return body
    return None


def watch(reply: Any, done: Callable[[Heard], None]) -> bool:
    """Call `done` once `reply` is whole. Returns whether that is still to come."""
    source = _source(reply)
    if isinstance(source, Tap):
        return source.listen(lambda events: done(_heard(events)))
    done(_heard(events_in(source)) if isinstance(source, bytes) else Heard(source))
    return False


def _source(reply: Any) -> Json | bytes | Tap | None:
    """A reply's body, or a tap on it if it is still to be read."""
    if isinstance(reply, Entered):
        reply = reply.stream
    if isinstance(reply, dict):
        # boto3 has what is unread under one of these keys, on top of a urllib3 response.
        stream = reply.get("stream") or reply.get("body")
        if (raw := getattr(stream, "_raw_stream", None)) is None:
            return reply
        reader = {"read": Tap.read} if hasattr(stream, "read") else {"stream": Tap.iterate}
        return Tap().on(raw, close=Tap.close, **reader)
    if body := _plain(reply):
        return body
    if isinstance(reply, Begun):
        return reply.tap
    if hasattr(reply, "async_segments"):  # inside google-genai
        if isinstance(reply.response_stream, list):
            return "".join(reply.response_stream).encode()
        return Tap().on(reply, segments=Tap.iterate, async_segments=Tap.aiterate)
    if hasattr(reply, "completion_stream"):  # LiteLLM's, which converts its provider's events
        return Tap().on_iterator(reply)
    response = response_of(reply)
    if getattr(response, "is_stream_consumed", True) is False and not response.is_closed:
        readers = {"iter_bytes": Tap.iterate, "aiter_bytes": Tap.aiterate}
        return Tap().on(response, close=Tap.close, aclose=Tap.aclose, **readers)
    content = getattr(response, "_content", None)  # `.content` could read a stream to its end
    if content is False:  # how requests marks a stream
        return Tap().on(response, iter_content=Tap.iterate, close=Tap.close)
    return content if isinstance(content, bytes) else None


def _heard(events: list[Any]) -> Heard:
    return Heard(dig(_parsed(events), 0)) if len(events) == 1 else Heard(events=events)
