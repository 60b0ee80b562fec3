"""Whether a request still starts with the one before it, which is what the cache needs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from bytebudget.forking import at_fork
from bytebudget.history.model import History

_DIGEST = 32
_MOST_BYTES = 8_000_000
_ENTRY_BYTES = 600
_OPENING = 5 * _DIGEST

Verdict = Literal["appended", "tail_rewritten", "tools", "system", "message"]


class Outline(NamedTuple):
    """A request reduced to hashes, in the order in which providers cache it."""

    tools: bytes
    system: bytes
    messages: bytes
    """Those after the system prompt."""
    lead: int
    tail: int
    """The first of `messages` that no reply has followed yet."""

    @classmethod
    def of(cls, history: History, tail: int | None = None) -> "Outline":
        lead, roles = history.lead, history.roles
        if tail is None:
            tail = len(roles) - 1
            while tail > lead and roles[tail - 1] != "model":
                tail -= 1
        messages = b"".join(history.digests[lead:])
        return cls(history.frame.tools, history.system, messages, lead, tail - lead)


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
    return Change("tail_rewritten" if index >= before.tail else "message", after.lead + index)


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
        self._seen: OrderedDict[bytes, Seen] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def find(self, keys: Iterable[bytes]) -> Seen | None:
        return next(filter(None, map(self._seen.get, keys)), None)

    def remember(self, seen: Seen, previous: Seen | None) -> None:
        # A short opening may be the same for several conversations, and stays for the others.
        superseded = previous.keys if previous and len(previous.given.messages) > _OPENING else ()
        with self._lock:
            for key in (*superseded, *seen.keys):
                if old := self._seen.pop(key, None):
                    self._bytes -= _weight(old)
            for key in seen.keys:
                self._seen[key] = seen
                self._bytes += _weight(seen)
            while self._bytes > _MOST_BYTES:
                self._bytes -= _weight(self._seen.popitem(last=False)[1])


def _weight(seen: Seen) -> int:
    return _ENTRY_BYTES + len(seen.given.messages)


def follow(
    given: History, sent: History, scope: bytes, chain: list[bytes], tail: int | None
) -> tuple[Change, bool] | None:
    """How `sent` differs from this conversation's last request, and whether the guard caused that.

    Args:
        scope: The namespace and the model.
        chain: A hash of each prefix of `given` after its system prompt.
        tail: Where in `sent` the next call may rewrite it, if not after its last reply.
    """
    outline = Outline.of(given)
    as_sent = outline if sent is given and tail is None else Outline.of(sent, tail)
    lead, starts, digests = given.lead, given.starts, given.digests

    def whole(end: int) -> bytes:
        return b"".join([scope, chain[end - lead], outline.system])

    def by_replies(count: int) -> bytes:
        """Applications edit and trim all else, but seldom the model's last two replies."""
        replies = starts[max(0, count - 2) : count] or range(lead, given.ends[0])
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
