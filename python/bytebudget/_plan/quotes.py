"""What a checkpoint keeps beside its summary: instructions, and the user's own words.

All of it is taken from the request on each call, so none of it is stored.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf

from bytebudget._config.settings import TRIGGER_SHARE, Settings
from bytebudget._formats.draft import Json, without
from bytebudget._plan.reencoding import expected_size
from bytebudget._plan.state import CallState
from bytebudget._request import notes
from bytebudget._request.base64_runs import without_base64
from bytebudget._request.codec import result_text
from bytebudget._request.index import Index
from bytebudget._request.weight import Weight

LOST_INSTRUCTIONS = "Left out {} system messages for which there is no room"

_LABEL = Weight(80, 20)
_SHORTEST_QUOTE = 200
_LISTED = 10
_SHORTEST_LISTED = 1000


def room_for_quotes(state: CallState) -> Weight:
    """A quarter of the budgets. A trigger that is set low counts too, or quotes could pass it."""
    settings = state.settings
    by_bytes = min(settings.budget, (settings.trigger_bytes or inf) / TRIGGER_SHARE)
    by_tokens = (settings.window or inf) * min(1, settings.trigger_ratio / TRIGGER_SHARE)
    return Weight(by_bytes, by_tokens / state.overrides.scale) * 0.25


class Quotes:
    """Hands out `room` in the order in which it is asked for."""

    def __init__(self, history: Index, room: Weight, reencoding: Settings | None = None) -> None:
        self.history, self.room = history, room
        self.reencoding = reencoding
        """The settings under which attached images are re-encoded, if they are."""
        self.lost_instructions = 0
        self.lost_requests = 0
        """Texts and attachments of the user's first and latest turns that were cut or left out."""
        self.lost_messages = 0
        """The user's other messages that were left out."""

    def _take(self, weight: Weight) -> bool:
        if fits := weight.share_of(self.room) <= 1:
            self.room -= weight
        return fits

    def instructions(self, positions: Iterable[int]) -> list[int]:
        """The system messages among `positions` that stay, whole. The newest are served first."""
        history, format = self.history, self.history.format
        distinct = {
            history.digests[at]: at
            for at in positions
            if history.roles[at] == "system" and not format.is_fleeting(history.messages[at])
        }
        kept = [
            at
            for at in sorted(distinct.values(), reverse=True)
            # One without text changes the tools or the settings, which no summary can stand for.
            if not format.text(history.messages[at])
            or self._take(Weight(history.sizes[at], history.tokens[at]))
        ]
        self.lost_instructions += len(distinct) - len(kept)
        return kept[::-1]

    def users_words(self, positions: Iterable[int]) -> list[str | Json]:
        """Labelled quotes of what the user wrote in these messages, and attachments, in order."""
        history, roles = self.history, self.history.roles
        spoken = [at for at in positions if roles[at] in ("user", "tool")]
        asked = [at for at in spoken if roles[at] == "user"]
        turns = (history.call_of(asked[-1]), history.call_of(asked[0])) if asked else ()
        labels = dict(zip(turns, ("latest request", "first request"), strict=False))
        requests = {i: labels[turn] for i in asked if (turn := history.call_of(i)) in labels}

        quoted = self._requests(requests)
        for at, parts in self._attachments(sorted(requests, reverse=True)).items():
            quoted.setdefault(at, [_label(requests[at], "an attachment")]).extend(parts)
        seen = set(map(history.user_text, requests))
        for at in reversed(spoken):
            if (text := history.user_text(at)) and text not in seen:
                seen.add(text)
                if self._take(history.weigh(text) + _LABEL):
                    what = "message" if roles[at] == "user" else "words beside a tool result"
                    quoted[at] = [f"{_label(what)}\n{notes.escaped(text)}"]
                else:
                    self.lost_messages += 1
        return [part for at in sorted(quoted) for part in quoted[at]]

    def ids(self, positions: list[int]) -> list[str]:
        """A list of the latest media in these messages, and of long results if those can be had."""
        history, among = self.history, set(positions)
        media = [item for item in history.media if item.path[0] in among and item.removable]
        lines = list(map(notes.listed, media[-_LISTED:]))
        results = islice(_long_results(history, positions), _LISTED if history.recall_tool else 0)
        lines += reversed(list(results))
        how = f" Call {history.recall_tool} with an id to get one back." * bool(history.recall_tool)
        heading = f"{notes.PREFIX} the latest files and results that it replaced, in order.{how}]"
        text = "\n".join([heading, *lines])
        return [text] if lines and self._take(history.weigh(text)) else []

    def _requests(self, requests: dict[int, str]) -> dict[int, list[str | Json]]:
        history = self.history
        texts = {at: text for at in requests if (text := history.user_text(at))}
        longest = notes.longest_within(list(texts.values()), self.room, history.weigh, _LABEL)
        quoted: dict[int, list[str | Json]] = {}
        for at, text in reversed(texts.items()):
            quote = notes.shortened(notes.escaped(text), max(longest, _SHORTEST_QUOTE))
            is_whole = len(quote) == len(text)
            # Even with no room at all, the model gets a little of the latest request.
            if fits := self._take(history.weigh(quote) + _LABEL) or not quoted:
                how = "word for word" if is_whole else "with its middle cut"
                quoted[at] = [f"{_label(requests[at], how)}\n{quote}"]
            self.lost_requests += not (fits and is_whole)
        return quoted

    def _attachments(self, positions: list[int]) -> dict[int, list[str | Json]]:
        """Each attachment of these messages, or its placeholder."""
        history, format = self.history, self.history.format
        parts = [
            (at, without(part, *format.marker_keys))
            for at in positions
            for part in format.others(history.messages[at])
        ]
        if not parts:
            return {}
        apart = history.with_messages([format.user_message([part]) for _, part in parts])
        media = {item.path[0]: item for item in reversed(apart.media)}
        found: dict[int, list[str | Json]] = {}
        for number, (at, part) in enumerate(parts):
            kept: str | Json = part
            size, item = apart.sizes[number], media.get(number)
            size -= item.size - expected_size(apart, item, self.reencoding) if item else 0
            if not self._take(Weight(size, apart.tokens[number])):
                self.lost_requests += 1
                kept = f"{notes.PREFIX} an attachment was {notes.TO_SAVE_ROOM}.]"
                if item:
                    kept = notes.placeholder(item, notes.TO_SAVE_ROOM, 512, history.recall_tool)
                if not self._take(history.weigh(kept)) and at in found:
                    continue
            found.setdefault(at, []).append(kept)
        return found


def _long_results(history: Index, positions: list[int]) -> Iterator[str]:
    """Newest first, each with its first words."""
    for at in reversed(positions):
        for result in reversed(history.results(at)):
            text = "\n".join(without_base64(result_text(value)) for _, value in result)
            if len(text) > _SHORTEST_LISTED:
                yield notes.listed_result(text)


def _label(what: str, how: str = "word for word") -> str:
    return f"{notes.PREFIX} the user's {what}, {how}.]"
