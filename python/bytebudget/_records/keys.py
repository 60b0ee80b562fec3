"""The store's keys for one request. Each is a hash of content, so no conversation needs an id.

They are part of the stored format: what a release has stored must stay under its key.
"""

from itertools import pairwise

from bytebudget import _core
from bytebudget._records import Kind
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.index import Index

VERSION = 1
_MESSAGES_BACK = 32
_STEPS_TO_TELL = 3
"""Any two conversations may share a step such as "Shall I go on?", "Yes."; hardly three."""


class Keys:
    """Positions count messages after the system prompt."""

    __slots__ = ("chain", "endpoint", "extras", "model", "path", "place", "prompt", "seed")

    def __init__(
        self, history: Index, endpoint: Endpoint, names: list[str], user: object, names_user: bool
    ) -> None:
        self.seed = _core.digest([VERSION, endpoint.host, endpoint.api_key, user, *names])
        self.chain = _core.chain(self.seed, history.digests[history.system_count :])
        """A hash of the seed and of each prefix of the messages."""
        self.prompt = _core.digest(history.system + b"/" + history.envelope.tools)
        extras = None if names_user else history.format.extras(history.envelope.fields)
        self.extras = _core.digest(extras) if extras else b""
        """Fields that the model may read too, and that a summary cannot be written without."""
        self.model = history.envelope.model.encode(errors="replace")[:256]
        self.path = endpoint.base_path.encode(errors="replace")
        where = [endpoint.host, endpoint.base_path, endpoint.route, endpoint.api_key, names]
        self.endpoint = _core.digest(where) + self.model
        """Without the user, since all users meet the same limits."""
        self.place = self.endpoint[:8]

    @property
    def limits(self) -> bytes:
        return Kind.LIMIT + self.endpoint

    @property
    def old_limits(self) -> bytes:
        """Where version 0.1 kept them."""
        return Kind.LIMIT + self.seed + self.model

    @property
    def high_water(self) -> bytes:
        return Kind.CALL + self.endpoint

    def any_call(self, position: int) -> bytes:
        """Of the last call with these messages, whoever made it."""
        return Kind.CALL + self.chain[position] + self.model

    def own_call(self, position: int) -> bytes:
        """Of the last call with these messages, this prompt and this endpoint."""
        return b"".join([Kind.CALL, self.chain[position], self.model, self.prompt[:16], self.place])

    def rejected(self, position: int) -> bytes:
        """Of the last failed call whose newest message came after these."""
        return self.own_call(max(0, position)) + b"rejected"

    def reported(self, position: int) -> bytes:
        return Kind.CALL + self.chain[position] + b"\0reported"

    def checkpoints(self, cut: int) -> tuple[bytes, bytes]:
        """For a summary that serves under this prompt, and for one that may serve under others."""
        key = Kind.CHECKPOINT + self.chain[cut] + self.extras
        return key + self.prompt, key

    def cause(self, position: int) -> bytes:
        """What marks the requests that extend the first `position` messages, at this path."""
        return _core.digest(self.chain[position] + self.path)[:16]

    def job(self, position: int) -> bytes:
        """Names the background summary of the call of this length. It is never stored."""
        return self.chain[position] + self.extras

    def piece(self, request: Index) -> bytes:
        """For the summary that `request` asks for."""
        digest = _core.digest([self.seed, self.model, self.extras, *request.digests])
        return Kind.CHECKPOINT + digest + b"piece"

    def marks(self, history: Index) -> tuple[tuple[bytes, ...], set[bytes]]:
        """What marks this request, and the marks of those that it may be a variant of.

        That is the same under another prompt, with its last message edited, or moved on by a few
        steps with its start trimmed.
        """
        recent = history.digests[history.system_count :][-_MESSAGES_BACK:]
        pairs = [_core.digest([self.seed, *pair])[:6] for pair in pairwise(recent)]
        stem = self.chain[-2 if len(self.chain) > 2 else -1][:6]
        return (stem, *pairs[-1:]), {stem, *pairs[:-1]}

    def attempts(self, history: Index, count: int) -> list[bytes]:
        """For a try at a summary at each of the last `count` steps, oldest first.

        A step is known without what came long before it, which a caller may trim or edit. Callers
        edit recent tool results too, so an agent's steps go by its calls alone.
        """
        steps, digests = list(history.steps()), history.digests

        def key(number: int) -> bytes:
            span = range(steps[max(0, number - _STEPS_TO_TELL + 1)].start, steps[number].stop)
            replies = [index for index in span if history.roles[index] == "model"]
            calls = any(any(history.format.calls(history.messages[i])) for i in replies)
            known_by = (digests[index] for index in (replies if calls else span))
            return Kind.CALL + _core.digest([self.seed, self.path, *known_by])

        return [key(number) for number in range(len(steps))[-count:]]
