"""What a flow can ask its driver for. A flow does no I/O: it yields these, and is sent answers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from bytebudget.guard.outcomes import Accepted, Failure, Response

T = TypeVar("T")


@dataclass(slots=True)
class Load:
    """Read these keys from the store. Answers with those that have a value."""

    keys: Sequence[bytes]
    local: bool = False
    """Whether this process's copy will do, so that nothing waits."""


@dataclass(slots=True)
class Add:
    """Store a value unless its key has one. Answers with the value that it then has."""

    key: bytes
    value: bytes


@dataclass(slots=True)
class Send:
    """Send a request. Answers with an `Outcome`, or throws in the application's own exception."""

    request: Any
    summary: bool = False
    """Whether the reply is the guard's own to read, and not the caller's."""
    hold: bool = False
    """Whether to look for an error at the start of a stream before the caller gets it."""
    timeout: float | None = None


@dataclass(slots=True)
class Summarize:
    """Call the application's own summariser. Answers with its text, or a `Failure`."""

    request: Any


@dataclass(slots=True)
class Discard:
    """Let go of an error response that the caller will not see."""

    failure: Failure


@dataclass(slots=True)
class Join:
    """Wait for whoever in this process is at work on `key`.

    If no one is, answers with the function to call when one's own work is done.
    """

    key: bytes


@dataclass(slots=True)
class Work:
    """Call a function that may take long: on an image, or on a long scan."""

    run: Callable[[], Any]
    is_slow: Callable[[], bool]
    """Whether it has to leave an event loop. Only the async driver asks."""


@dataclass(slots=True)
class Then:
    """Run a flow once a reply is complete. That flow must not wait for anything."""

    accepted: Accepted
    flow: Callable[[Response], "Flow[None]"]


@dataclass(slots=True)
class Spawn:
    """Run a flow in the background. It returns what went wrong, if anything did."""

    key: bytes
    """Jobs with one key do the same work."""
    flow: "Flow[str | None]"
    timeout: float
    warn: Callable[[str], None]


Effect = Load | Add | Send | Summarize | Discard | Join | Work | Then | Spawn
Flow: TypeAlias = Generator[Effect, Any, T]


async def off_loop(run: Callable[[], T]) -> T:
    from anyio import to_thread

    return await to_thread.run_sync(run, abandon_on_cancel=True)
