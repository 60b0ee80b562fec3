"""What came of one send, in terms that are the same for every client."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bytebudget._formats import FORMATS, read_reply
from bytebudget._formats.base import Format, Reply
from bytebudget._formats.draft import Json, dig
from bytebudget._formats.stream_events import error_in
from bytebudget._request.codec import as_object

_LAST_EVENTS = 4
"""Usage and errors come in a stream's first event, or among this many at its end."""
_ALIKE = {"openai-chat": "choices", "anthropic": "type"}


class Response:
    """A finished reply: a stream's events, or a body as one event. Parsed only as far as needed."""

    __slots__ = ("_ends", "_events")

    def __init__(self, events: list[Any]) -> None:
        self._events = events
        self._ends = _parsed(events[:1] + events[1:][-_LAST_EVENTS:])

    def usage(self, format: Format) -> Json | None:
        found = filter(None, map(format.usage, self._ends))
        # Later events give running totals, or null for what has not changed.
        return {k: v for usage in found for k, v in usage.items() if v is not None} or None

    def reply(self) -> Reply | None:
        return read_reply(_parsed(self._events))

    def rejection(self) -> "Rejected | None":
        """An error that came under a 200."""
        error = next(filter(None, map(error_in, self._ends)), None)
        if error is None:
            return None
        code = dig(error, "code")
        return Rejected(code if isinstance(code, int) and 400 <= code < 600 else None, error)

    def format(self, guess: Format) -> Format:
        """A request of plain text can be Chat or Anthropic alike. Its reply tells which."""
        if guess.name not in _ALIKE or not self._ends:
            return guess
        return next((FORMATS[name] for name, key in _ALIKE.items() if key in self._ends[0]), guess)


def _parsed(events: list[Any]) -> list[Json]:
    return list(filter(None, map(as_object, events)))


@dataclass(slots=True)
class Accepted:
    reply: Any
    """As the caller gets it."""
    response: Response | None = None
    """None while it is still being streamed."""
    listen: Callable[[Callable[[Response], None]], None] | None = None
    """For a stream: takes the function to call at its end."""


@dataclass(slots=True)
class Rejected:
    """The provider's error response."""

    status: int | None
    body: Any
    error: Exception | None = None
    """What the client raised, if it did not return `reply`."""
    reply: Any = None
    close: Callable[[], Any] | None = None
    """Lets go of `reply`, where the caller is not to get it."""


@dataclass(slots=True)
class Disconnected:
    """The connection was made, and then closed with no response."""

    error: Exception
    status = reply = close = None


Failure = Rejected | Disconnected
Outcome = Accepted | Failure


def as_it_came(outcome: Outcome) -> Any:
    """Return or raise what the bare client would have."""
    if not isinstance(outcome, Accepted) and outcome.error:
        raise outcome.error
    return outcome.reply
