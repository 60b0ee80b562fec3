"""A summary that stands for the start of a history, and the history that results."""

import re
from collections.abc import Iterable
from functools import lru_cache

import msgspec

from bytebudget.history.model import History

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
        cut = lead + self.cut
        # What is pinned may not open a history, so it follows the first thing the user says.
        resume = history.call_of(cut) if self.rolling else cut
        opening = messages[cut:resume] if self.rolling else [history.format.user_message(self.text)]
        pinned = [messages[lead + index] for index in self.pinned]
        return history.with_messages([*messages[:lead], *opening, *pinned, *messages[resume:]])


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


def instructions(history: History, indices: Iterable[int], most: int) -> list[int]:
    """The system messages among `indices` that still hold: the latest, up to `most` characters.

    One without text changes the tools or the settings, and always holds.
    """
    format, messages = history.format, history.messages
    distinct = {
        history.digests[index]: index
        for index in indices
        if history.roles[index] == "system" and not format.is_fleeting(messages[index])
    }
    holding = []
    for index in sorted(distinct.values(), reverse=True):
        if (chars := len(format.text(messages[index]))) <= most:
            holding.append(index)
            most -= chars
    return holding[::-1]


def pinned(history: History, cut: int, most: int) -> tuple[int, ...]:
    """What a summary of the messages before `cut` cannot stand for."""
    lead = history.lead
    staying = {*instructions(history, range(lead, cut), most), *open_steps(history, cut)}
    return tuple(index - lead for index in sorted(staying))


def first_unique(history: History) -> int:
    """The index from which on a history can only be one conversation's.

    A summariser reads the system prompt. So a summary of anything before this message serves only
    under the same prompt: two users may well have typed the same, and been answered the same.
    An application's greeting, or its one worked example, is long but not unique.
    """
    asked, long_replies = False, 0
    for index, role in enumerate(history.roles):
        if role != "model":
            asked = asked or role != "system"
        elif asked:
            long_replies += _is_long(history, index)
            if long_replies == 2 or _is_stamped(history, index):
                return index
    return len(history.messages)


def is_unique(history: History, index: int) -> bool:
    """Whether no other conversation is likely to have this message."""
    is_reply = history.roles[index] == "model"
    return is_reply and (_is_stamped(history, index) or _is_long(history, index))


def _is_long(history: History, index: int) -> bool:
    return (
        history.sizes[index] > _LONG_REPLY
        and len(history.format.text(history.messages[index])) >= _LONG_REPLY
    )


def _is_stamped(history: History, index: int) -> bool:
    """Whether it has a provider's id or signature."""
    format, message = history.format, history.messages[index]
    return format.is_signed(message) or any(
        _looks_random(str(id)) for id, _ in format.calls(message)
    )


@lru_cache(1024)
def _looks_random(call_id: str) -> bool:
    """Providers' ids do; counters such as "call_0" or "functions.click:3" do not."""
    run = _ID.search(call_id.replace("-", ""))
    return bool(run and len(set(run[0])) >= 10 and sum(map(str.isdigit, run[0])) >= 2)
