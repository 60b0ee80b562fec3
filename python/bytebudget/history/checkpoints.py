"""A summary that stands for the start of a history, and the history that results."""

import re

import msgspec

from bytebudget.formats.draft import Json
from bytebudget.history.model import History

_MOST_SYSTEM_MESSAGES = 16
_LONG_REPLY = 400
_ID = re.compile(r"[A-Za-z0-9]{16,}")


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """As stored. Positions count from the first message after the system prompt."""

    text: str
    cut: int
    """How many messages it replaces."""
    made_at: int
    """How many messages the first request that used it had."""
    rolling: bool = False
    pinned: tuple[int, ...] = ()
    """Replaced messages that stay all the same."""
    offloaded: tuple[tuple[int, str], ...] = ()
    """Media after the cut that had been offloaded already: position and content id."""

    def apply(self, history: History) -> History:
        """System, the summary, what is pinned, and all after the cut."""
        lead, messages = history.lead, history.messages
        summary = [] if self.rolling else [history.format.user_message(self.text)]
        pinned = [messages[lead + index] for index in self.pinned]
        return history.with_messages(
            [*messages[:lead], *summary, *pinned, *messages[lead + self.cut :]]
        )


def open_steps(history: History, cut: int) -> list[int]:
    """The messages before `cut` that a result after it may still need.

    A tool that runs in the background, or on the server, is answered steps later. Its step has to
    stay, and so does each step that shares a call with one that stays.
    """
    format, messages = history.format, history.messages
    steps = [step for step in history.steps() if step.start < cut]
    linked: dict[range, set[range]] = {step: set() for step in steps}
    made_in: dict[object, range] = {}
    unanswered = set()
    for step in steps:
        for index in range(step.start, min(step.stop, cut)):
            for call_id, _ in format.calls(messages[index]):
                made_in[call_id] = step
                unanswered.add(call_id)
            for call_id, last in format.answers(messages[index]):
                if call_id in made_in:
                    linked[step].add(made_in[call_id])
                    linked[made_in[call_id]].add(step)
                if last:
                    unanswered.discard(call_id)
    staying = {made_in[call_id] for call_id in unanswered if call_id is not None}
    reached = list(staying)
    for step in reached:
        reached += linked[step] - staying
        staying |= linked[step]
    return sorted(index for step in staying for index in step if index < cut)


def pinned(history: History, cut: int) -> tuple[int, ...]:
    """What a summary of the messages before `cut` cannot stand for."""
    lead = history.lead
    instructions = {
        history.digests[index]: index
        for index in range(lead, cut)
        if history.roles[index] == "system"
        and not history.format.is_fleeting(history.messages[index])
    }
    latest = sorted(instructions.values())[-_MOST_SYSTEM_MESSAGES:]
    return tuple(index - lead for index in sorted({*latest, *open_steps(history, cut)}))


def first_unique(history: History) -> int:
    """The index of the first message that only one conversation can have.

    A summariser reads the system prompt. So a summary of anything before this message serves only
    under the same prompt: two users may well have typed the same, and been answered the same.
    """
    for index, role in enumerate(history.roles):
        if role == "model" and _is_unique(history, history.messages[index], history.sizes[index]):
            return index
    return len(history.messages)


def _is_unique(history: History, message: Json, size: int) -> bool:
    format = history.format
    return (
        any(_looks_random(call_id) for call_id, _ in format.calls(message))
        or format.is_signed(message)
        or (size > _LONG_REPLY and len(format.text(message)) >= _LONG_REPLY)
    )


def _looks_random(call_id: object) -> bool:
    """Providers' ids do; counters such as "call_0" or "functions.click:3" do not."""
    run = _ID.search(str(call_id).replace("-", ""))
    return bool(run and len(set(run[0])) >= 10 and sum(map(str.isdigit, run[0])) >= 2)
