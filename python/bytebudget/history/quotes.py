"""What a checkpoint keeps beside its summary: instructions, and the user's own words.

All of it is taken from the request on each call, so none of it is stored.
"""

from collections.abc import Iterable

from bytebudget.formats.draft import Json, without
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.weight import Weight

_LABEL = Weight(80, 20)
_SHORTEST_QUOTE = 200


class Quotes:
    """Hands out `room` in the order in which it is asked for."""

    def __init__(self, history: History, room: Weight) -> None:
        self.history, self.room = history, room
        self.lost_instructions = 0
        self.lost_requests = 0
        """Texts and attachments of the user's first and latest turns that were cut or left out."""
        self.lost_messages = 0
        """The user's other messages that were left out."""

    def _take(self, weight: Weight) -> bool:
        if fits := weight.share_of(self.room) <= 1:
            self.room -= weight
        return fits

    def instructions(self, indices: Iterable[int]) -> list[int]:
        """The system messages among `indices` that stay, whole. The newest are served first."""
        history, format = self.history, self.history.format
        distinct = {
            history.digests[index]: index
            for index in indices
            if history.roles[index] == "system" and not format.is_fleeting(history.messages[index])
        }
        kept = [
            index
            for index in sorted(distinct.values(), reverse=True)
            # One without text changes the tools or the settings, which no summary can stand for.
            if not format.text(history.messages[index])
            or self._take(Weight(history.sizes[index], history.tokens[index]))
        ]
        self.lost_instructions += len(distinct) - len(kept)
        return kept[::-1]

    def users_words(self, indices: Iterable[int]) -> list[str | Json]:
        """Labelled quotes of what the user wrote in these messages, and attachments, in order."""
        history, roles = self.history, self.history.roles
        spoken = [index for index in indices if roles[index] in ("user", "tool")]
        asked = [index for index in spoken if roles[index] == "user"]
        turns = (history.call_of(asked[-1]), history.call_of(asked[0])) if asked else ()
        labels = dict(zip(turns, ("latest request", "first request"), strict=False))
        requests = {i: labels[turn] for i in asked if (turn := history.call_of(i)) in labels}

        quoted = self._requests(requests)
        for index, parts in self._attachments(sorted(requests, reverse=True)).items():
            quoted.setdefault(index, [_label(requests[index], "an attachment")]).extend(parts)
        seen = set(map(history.user_text, requests))
        for index in reversed(spoken):
            if (text := history.user_text(index)) and text not in seen:
                seen.add(text)
                if self._take(history.weigh(text) + _LABEL):
                    what = "message" if roles[index] == "user" else "words beside a tool result"
                    quoted[index] = [f"{_label(what)}\n{notes.escaped(text)}"]
                else:
                    self.lost_messages += 1
        return [part for index in sorted(quoted) for part in quoted[index]]

    def _requests(self, requests: dict[int, str]) -> dict[int, list[str | Json]]:
        history = self.history
        texts = {index: text for index in requests if (text := history.user_text(index))}
        most = notes.longest_within(list(texts.values()), self.room, history.weigh, _LABEL)
        quoted: dict[int, list[str | Json]] = {}
        for index, text in reversed(texts.items()):
            quote = notes.shortened(notes.escaped(text), max(most, _SHORTEST_QUOTE))
            is_whole = len(quote) == len(text)
            # Even with no room at all, the model gets a little of the latest request.
            if fits := self._take(history.weigh(quote) + _LABEL) or not quoted:
                how = "word for word" if is_whole else "with its middle cut"
                quoted[index] = [f"{_label(requests[index], how)}\n{quote}"]
            self.lost_requests += not (fits and is_whole)
        return quoted

    def _attachments(self, indices: list[int]) -> dict[int, list[str | Json]]:
        """Each attachment of these messages, or its placeholder."""
        history, format = self.history, self.history.format
        parts = [
            (index, without(part, *format.marker_keys))
            for index in indices
            for part in format.others(history.messages[index])
        ]
        if not parts:
            return {}
        apart = history.with_messages([format.user_message([part]) for _, part in parts])
        media = {item.path[0]: item for item in reversed(apart.media)}
        found: dict[int, list[str | Json]] = {}
        for number, (index, part) in enumerate(parts):
            kept: str | Json = part
            if not self._take(Weight(apart.sizes[number], apart.tokens[number])):
                self.lost_requests += 1
                kept = f"{notes.PREFIX} an attachment was {notes.TO_SAVE_ROOM}.]"
                if item := media.get(number):
                    kept = notes.placeholder(item, apart.header(item), notes.TO_SAVE_ROOM, 512)
                if not self._take(history.weigh(kept)) and index in found:
                    continue
            found.setdefault(index, []).append(kept)
        return found


def _label(what: str, how: str = "word for word") -> str:
    return f"{notes.PREFIX} the user's {what}, {how}.]"
