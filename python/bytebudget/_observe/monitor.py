"""Whether a request still starts with the one before it, which is what the cache needs."""

import threading
from collections.abc import Iterable
from typing import Literal, NamedTuple

from cachetools import FIFOCache

from bytebudget._forking import at_fork
from bytebudget._request.index import Index

_DIGEST = 32
_MAX_BYTES = 8_000_000
_ENTRY_BYTES = 600
_OPENING = 5 * _DIGEST

Verdict = Literal["appended", "tail_rewritten", "tools", "system", "message"]


class Outline(NamedTuple):
    """A request reduced to hashes, in the order in which providers cache it."""

    tools: bytes
    system: bytes
    messages: bytes
    """Those after the system prompt."""
    system_count: int
    tail: int
    """The first of `messages` that no reply has followed yet."""

    @classmethod
    def of(cls, history: Index, tail: int | None = None) -> "Outline":
        system_count, roles = history.system_count, history.roles
        if tail is None:
            tail = len(roles) - 1
            while tail > system_count and roles[tail - 1] != "model":
                tail -= 1
        messages = b"".join(history.digests[system_count:])
        return cls(
            history.envelope.tools, history.system, messages, system_count, tail - system_count
        )


class Change(NamedTuple):
    verdict: Verdict
    message: int | None = None
    """The first message that differs, counted as in the later request."""

    @property
    def diverged(self) -> bool:
        return self.verdict not in ("appended", "tail_rewritten")

    def __str__(self) -> str:
        if self.verdict == "message":
            return f"diverged at message {self.message}"
        return f"diverged at {self.verdict}" if self.diverged else self.verdict.replace("_", " ")


APPENDED = Change("appended")


def compare(before: Outline, after: Outline) -> Change:
    if before.tools != after.tools:
        return Change("tools")
    if before.system != after.system:
        return Change("system")
    if after.messages.startswith(before.messages):
        return APPENDED
    same = 0
    while before.messages[same : same + _DIGEST] == after.messages[same : same + _DIGEST]:
        same += _DIGEST
    index = same // _DIGEST
    return Change(
        "tail_rewritten" if index >= before.tail else "message", after.system_count + index
    )


class Seen(NamedTuple):
    """One call: what the application gave, what was sent, and the keys to find it by."""

    given: Outline
    sent: Outline
    keys: tuple[bytes, ...]


class Monitor:
    """The latest call of each conversation in this process."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._seen = FIFOCache[bytes, Seen](_MAX_BYTES, _weight)
        self._lock = threading.Lock()

    def find(self, keys: Iterable[bytes]) -> Seen | None:
        with self._lock:
            return next(filter(None, map(self._seen.get, keys)), None)

    def remember(self, seen: Seen, previous: Seen | None) -> None:
        # A short opening may be the same for several conversations, and stays for the others.
        superseded = previous.keys if previous and len(previous.given.messages) > _OPENING else ()
        with self._lock:
            for key in superseded:
                self._seen.pop(key, None)
            for key in seen.keys:
                self._seen[key] = seen


def _weight(seen: Seen) -> int:
    return min(_MAX_BYTES, _ENTRY_BYTES + len(seen.given.messages))


def follow(
    given: Index, sent: Index, scope: bytes, chain: list[bytes], tail: int | None
) -> tuple[Change, bool] | None:
    """How `sent` differs from this conversation's last request, and whether the guard caused that.

    Args:
        scope: The namespace and the model.
        chain: A hash of each prefix of `given` after its system prompt.
        tail: Where in `sent` the next call may rewrite it, if not after its last reply.
    """
    outline = Outline.of(given)
    as_sent = outline if sent is given and tail is None else Outline.of(sent, tail)
    system_count, starts, digests = given.system_count, given.starts, given.digests

    def whole(end: int) -> bytes:
        return b"".join([scope, chain[end - system_count], outline.system])

    def by_replies(count: int) -> bytes:
        """Applications edit and trim all else, but seldom the model's last two replies."""
        replies = starts[max(0, count - 2) : count] or range(system_count, given.ends[0])
        return b"".join([scope, *[digests[index] for index in replies]])

    keys = (whole(len(digests)), by_replies(len(starts)))
    before = (whole(starts[-1]), by_replies(len(starts) - 1), keys[1]) if starts else ()
    previous = _monitor.find(before)
    _monitor.remember(Seen(outline, as_sent, keys), previous)
    if previous is None:
        return None
    change = compare(previous.sent, as_sent)
    if change is APPENDED:
        return change, False
    own = compare(previous.given, outline)
    return change, not own.diverged if change.diverged else own is APPENDED


_monitor = Monitor()
at_fork(after_in_child=_monitor._start_afresh)
