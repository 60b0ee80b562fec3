"""What a flow can ask its driver for. A flow does no I/O: it yields these, and is sent answers."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from math import inf
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from bytebudget._plan.needs import Need
from bytebudget._plan.outcomes import Failure, Response

T = TypeVar("T")


class Load(Struct):
    """Read these keys from the store. Answers with those that have a value."""

    keys: Sequence[bytes]
    local: bool = False
    """Whether this process's copy will do, so that nothing waits."""


class Save(Struct):
    """Write records, without waiting for the store."""

    records: Mapping[bytes, bytes]
    renew: Sequence[bytes] = ()
    concerns: float = inf
    """The size of the smallest request that these could lead to an edit of."""


class Add(Struct):
    """Store a value unless its key has one. Answers with the value that it then has."""

    key: bytes
    value: bytes


class Send(Struct):
    """Send a request. Answers with an `Outcome`, or throws in the application's own exception."""

    request: Any
    hold: bool = False
    """Whether to look for an error at the start of a stream before the caller gets it."""
    summary: bool = False
    """Whether the reply is the guard's own to read, and not the caller's."""
    model: str | None = None
    """For a summary by another model, which a URL may have to name."""
    timeout: float | None = None


class Summarize(Struct):
    """Call the application's own summariser. Answers with its text, or a `Failure`."""

    request: dict[str, Any]


class Discard(Struct):
    """Let go of an error response that the caller will not see."""

    failure: Failure


class Join(Struct):
    """Wait for whoever in this process is at work on `key`.

    If no one is, answers with the function to call when one's own work is done.
    """

    key: bytes


class Unblock(Struct):
    """What follows may take long, so it has to leave an event loop."""


class OnComplete(Struct):
    """Run a flow once a stream has ended. That flow must not wait for anything."""

    listen: Callable[[Callable[[Response], None]], None]
    flow: Callable[[Response], "Flow[None]"]


class Spawn(Struct):
    """Run a flow in the background. It returns what went wrong, if anything did."""

    key: bytes
    related: Collection[bytes]
    """The keys of the jobs that would do the same work, its own among them."""
    flow: "Flow[str | None]"
    timeout: float
    warn: Callable[[str], None]


class Await(Struct):
    """Wait for the background jobs of this process that have one of these keys."""

    keys: Collection[bytes]


_Waiting = Join | Await | Unblock | OnComplete | Spawn
Effect = Need | Load | Save | Add | Send | Summarize | Discard | _Waiting
Flow: TypeAlias = Generator[Effect, Any, T]
