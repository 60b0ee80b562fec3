"""What a pass is: a function from the history as it would be sent so far to its edits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bytebudget._plan.call import Call
from bytebudget._plan.state import CallState
from bytebudget._request.edits import Edit
from bytebudget._request.index import Index
from bytebudget.events import EventKind


class Inputs(NamedTuple):
    call: Call
    state: CallState
    window: int | None = None
    """A cap on the estimated tokens, if the request has to be edited for that."""
    is_prefix: bool = False
    """Whether the history is only the part that a summary is asked for."""
    no_media: bool = False

    @property
    def rejected_at(self) -> list[int]:
        """Where the conversation's last rejected requests ended."""
        return list(map(self.call.position, self.state.overrides.rejected_at))


class Notice(NamedTuple):
    """What the application is to be told of some edits."""

    kind: EventKind
    reason: str
    what: str
    """With {} for `total`."""
    total: int
    since: int
    """The end of the first call that had these edits."""


class Rewrite(NamedTuple):
    edits: Sequence[Edit]
    notices: Sequence[Notice] = ()
    breaks_at: int = 0
    """The end of the last call at which this changed what the model had already seen."""
    tail_chars: int = 0
    """Under "rolling", the characters since the checkpoint."""


Pass = Callable[[Index, Inputs], Rewrite | None]
