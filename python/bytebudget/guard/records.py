"""What the store knows that bears on one call, read in one round trip.

Every key is a hash of the namespace and of content, so no conversation needs an id. The records'
layouts are part of the stored format: a change that old records cannot be read under needs a new
`VERSION` and a migration.
"""

import builtins
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from bytebudget import _core
from bytebudget.history.checkpoints import Checkpoint, first_unique, is_unique
from bytebudget.history.compact import QUIET_STEPS
from bytebudget.history.model import History
from bytebudget.limits.learned import Learned, Lesson
from bytebudget.store import Kind, Store

VERSION = 1
STEPS_BACK = 8
"""How many of a conversation's last calls are looked up."""
_STEPS_TO_TELL = 3
"""Any two conversations may share a step such as "Shall I go on?", "Yes."; hardly three."""

T = TypeVar("T")


class Quirks(msgspec.Struct, frozen=True, omit_defaults=True):
    """What refusals have shown about one conversation. Each call hands it to the next."""

    limit: int | None = None
    window: int | None = None
    allowance: int = 0
    """The window holds only for a request whose output cap is at least this."""
    scale: float = 1.0
    """The provider's tokens for each estimated one."""
    unsigned: int = 0
    """Thinking is left out of this many messages after the system prompt."""
    refused: tuple[str, ...] = ()
    """The content ids of images that the provider would not take."""


NO_QUIRKS = Quirks()


class Trace(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request that was accepted."""

    given: int
    sent: int
    """How many messages after the system prompt the caller gave, and how many were sent."""
    digest: builtins.bytes  # from Python 3.14, plain `bytes` would mean the field below
    """Of those sent."""
    bytes: int
    fixed: int
    """The estimated tokens of the system prompt and the tools."""
    tokens: int | None
    """As the provider counted them."""
    quirks: Quirks = NO_QUIRKS

    def opens(self, sent: History) -> bool:
        return self.digest == _digest(sent, self.sent)


class Peak(msgspec.Struct, frozen=True):
    """The most that an endpoint has accepted."""

    bytes: int = 0
    tokens: int = 0
    images: int = 0


class Attempt(msgspec.Struct, frozen=True):
    """A conversation's try at a summary."""

    length: int
    chain: bytes
    prompt: bytes
    failed: bool


class Recent(NamedTuple):
    failed: bool
    missed: bool
    """Whether it made a checkpoint that this call does not find."""


class Records:
    def __init__(self, store: Store, history: History, seed: bytes, rolling: bool) -> None:
        self._store, self._history, self._seed = store, history, seed
        self._lead = lead = history.lead
        self.chain = chain = _core.chain(seed, history.digests[lead:])
        model = history.frame.model.encode(errors="replace")[:256]
        self.scope = seed + model
        self.prompt = _core.digest(history.system + b"/" + history.frame.tools)
        cuts = sorted(history.starts + history.questions[1:-1]) if rolling else history.starts
        self._unique = first_unique(history) if cuts else 0
        self._checkpoint_keys = list(map(self._checkpoint_key, reversed(cuts)))
        ends = history.ends[: -STEPS_BACK - 2 : -1]
        self._trace_keys = [Kind.TRACE + chain[end - lead] + model for end in ends]

        self.checkpoint: Checkpoint | None = None
        self._traces: list[bytes] = []
        self.lessons: dict[str, Lesson] = {}
        self.peak = Peak()

    def _checkpoint_key(self, cut: int) -> bytes:
        key = Kind.CHECKPOINT + self.chain[cut - self._lead]
        return key if cut > self._unique else key + self.prompt

    def load(self) -> None:
        limits, peak = Kind.LIMIT + self.scope, Kind.TRACE + self.scope
        found = self._store.get([limits, peak, *self._trace_keys, *self._checkpoint_keys])
        if not found:
            return
        if learned := _decode(found.pop(limits, None), Learned):
            self.lessons = learned.current()
        self.peak = _decode(found.pop(peak, None), Peak) or self.peak
        self._traces = [found.pop(key) for key in self._trace_keys if key in found]
        if found:
            self._take_checkpoint(found)

    def _take_checkpoint(self, found: dict[bytes, bytes]) -> None:
        stored = (_decode(found[key], Checkpoint) for key in self._checkpoint_keys if key in found)
        self.checkpoint = next(filter(None, stored), self.checkpoint)

    @property
    def traces(self) -> Iterator[Trace]:
        """Of this conversation's last calls, newest first."""
        return filter(None, (_decode(value, Trace) for value in self._traces))

    @property
    def last(self) -> Trace | None:
        return _decode(self._traces[0], Trace) if self._traces else None

    def anchored_tokens(self, sent: History) -> int | None:
        """The count reported for the longest prefix of `sent`, plus an estimate of the rest."""
        for trace in self.traces:
            if trace.tokens and trace.opens(sent):
                rest = sum(sent.tokens[sent.lead + trace.sent :])
                return max(0, trace.tokens + _fixed_tokens(sent) - trace.fixed) + rest
        return None

    def add(self, checkpoint: Checkpoint) -> Checkpoint:
        """Store `checkpoint` and return it, or the one that another caller stored first."""
        key = self._checkpoint_key(self._lead + checkpoint.cut)
        text = checkpoint.text.encode(errors="replace").decode()  # JSON has no lone surrogates
        checkpoint = msgspec.structs.replace(checkpoint, text=text)
        return _decode(self._store.add(key, _encode(checkpoint)), Checkpoint) or checkpoint

    def note_accepted(self, sent: History, tokens: int | None, quirks: Quirks) -> None:
        count = len(sent.messages) - sent.lead
        given, digest, fixed = len(self.chain) - 1, _digest(sent, count), _fixed_tokens(sent)
        trace = Trace(given, count, digest, sent.bytes, fixed, tokens, quirks)
        self._store.put(self._trace_keys[0], _encode(trace))
        old = self.peak
        peak = Peak(
            max(old.bytes, sent.bytes),
            max(old.tokens, tokens or 0),
            max(old.images, len(sent.images)),
        )
        if peak != old:
            self._store.put(Kind.TRACE + self.scope, _encode(peak))

    def note_lessons(self, host: str, lessons: dict[str, Lesson]) -> None:
        learned = Learned(host, self._history.frame.model, self.lessons | lessons)
        self._store.put(Kind.LIMIT + self.scope, _encode(learned))

    def note_attempt(self, failed: bool) -> None:
        attempt = Attempt(len(self.chain) - 1, self.chain[-1], self.prompt, failed)
        self._store.put(self._step_keys()[-1], _encode(attempt))

    def recent_attempt(self) -> Recent | None:
        """This conversation's try at a summary within its last few steps, if there was one.

        Another caller may have just made it, so the checkpoint is looked up again too.
        """
        keys = self._step_keys()
        found = self._store.get([*keys, *self._checkpoint_keys])
        self._take_checkpoint(found)
        for attempt in filter(None, (_decode(found.get(key), Attempt) for key in reversed(keys))):
            if self.chain[attempt.length : attempt.length + 1] == [attempt.chain]:
                since = sum(start - self._lead >= attempt.length for start in self._history.starts)
                # Steps that repeat look recent for ever; and the very same messages under
                # another prompt are someone else's.
                if since > QUIET_STEPS or (since == 0 and attempt.prompt != self.prompt):
                    continue
            used = self.checkpoint is not None and self.checkpoint.made_at >= attempt.length
            return Recent(attempt.failed, missed=not (used or attempt.failed))
        return None

    def _step_keys(self) -> list[bytes]:
        """A step is known without what came long before it, which a caller may trim or edit."""
        history, steps = self._history, list(self._history.steps())

        def key(number: int) -> bytes:
            step = steps[number]
            known_by = [history.digests[index] for index in step if is_unique(history, index)]
            start = steps[max(0, number - _STEPS_TO_TELL + 1)].start
            known_by = known_by or history.digests[start : step.stop]
            return Kind.TRACE + _core.digest([self._seed, *known_by])

        return [key(number) for number in range(len(steps))[-QUIET_STEPS - 1 :]]


def _digest(sent: History, count: int) -> bytes:
    return _core.digest(b"".join(sent.digests[sent.lead : sent.lead + count]))


def _fixed_tokens(sent: History) -> int:
    return sent.frame.tokens + sum(sent.text_tokens[: sent.lead])


_encode = msgspec.json.Encoder().encode


def _decode(value: bytes | None, kind: type[T]) -> T | None:
    if value is None:
        return None
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError:
        return None
