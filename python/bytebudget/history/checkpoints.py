"""A summary that stands for the start of a history, and the history that results."""

from itertools import groupby

import msgspec

from bytebudget.formats.draft import Json
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.quotes import Quotes
from bytebudget.history.weight import GRAIN, Weight


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """As stored. Positions count from the first message after the system prompt."""

    summary: str = ""
    text: str = ""
    """Version 0.1 stored this instead: for compaction, with its heading and its quotes."""
    cut: int
    """How many messages it replaces."""
    made_at: int
    """How many messages the first request that used it had."""
    caused_at: int = 0
    cause: bytes = b""
    """The length and the hash of the request that it was made for."""
    prompt: bytes = b""
    """The hash of the system prompt and the tools that its writer saw, if it saw any."""
    rolling: bool = False
    pinned: tuple[int, ...] = ()
    """Replaced messages that stay all the same."""
    offloaded: tuple[tuple[int, str], ...] = ()
    """Media after the cut that had been offloaded already: position and content id."""
    unseen_chars: int = 0
    unseen_media: int = 0
    """What its writer was not shown."""

    def apply(self, history: History, room: Weight, cap: Weight) -> tuple[History, Quotes]:
        """The system prompt, the summary, what is kept beside it, and all after the cut.

        Args:
            room: For what is kept beside the summary.
            cap: For the whole request.
        """
        lead, messages, format = history.lead, history.messages, history.format
        cut = lead + self.cut
        quotes = Quotes(history, room.at_most(self._left_for_quotes(history, cap)))
        first = min([*history.questions[:1], cut])
        prompt = [i for i in range(lead, first) if history.roles[i] == "system"]
        pinned = {lead + index for index in self.pinned}.difference(prompt)
        replaced = [index for index in range(first, cut) if index not in pinned]
        pinned.update(quotes.instructions(replaced))

        # What is pinned may not open a history, so it follows the first thing the user says.
        resume = history.call_of(cut) if self.rolling else cut
        if self.rolling:
            opening = messages[cut:resume]
        else:
            opening = [format.user_message(self.text or self._content(quotes, replaced))]
        before, after = ([messages[i] for i in sorted(some)] for some in (prompt, pinned))
        kept = [*messages[:lead], *before, *opening, *after, *messages[resume:]]
        return history.with_messages(kept), quotes

    def _left_for_quotes(self, history: History, cap: Weight) -> Weight:
        """The quotes give way to the step that the first call to use this had to carry."""
        lead, end = history.lead, min(len(history.messages), history.lead + self.made_at)
        needed = history.fixed_weight(lead) + history.text_weight(range(lead + self.cut, end))
        for media in history.media:
            if media.from_user and lead + self.cut <= media.path[0] < end:
                needed += Weight(media.size, history.tokens_of(media))
        return (cap * (1 - 4 * GRAIN)).left_by(needed + history.weigh(self.summary))

    def _content(self, quotes: Quotes, replaced: list[int]) -> str | list[Json]:
        words = quotes.users_words(replaced)
        gaps = {
            "Its writer did not see {} characters of them.": self.unseen_chars,
            "Its writer did not see {} of their images or files.": self.unseen_media,
            "{} of the system messages did not fit beside it.": quotes.lost_instructions,
            "{} of the user's messages did not fit beside it.": quotes.lost_messages,
        }
        heading = " ".join(
            [
                f"{notes.PREFIX} {self.cut} earlier messages were replaced by this summary.",
                *(gap.format(count) for gap, count in gaps.items() if count),
            ]
        )
        sections = [f"{heading}]\n{notes.escaped(self.summary)}", *words]
        parts: list[Json] = []
        for is_text, run in groupby(sections, lambda section: isinstance(section, str)):
            if is_text:
                parts.append(quotes.history.format.text_part("\n\n".join(map(str, run))))
            else:
                parts += (part for part in run if isinstance(part, dict))
        return parts if len(parts) > 1 else str(parts[0]["text"])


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
