"""The replay's part for tool results: which become placeholders, and in what order.

This is a way to fit, and not to save tokens. An agent that loses results early reads them again.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import chain, takewhile
from math import inf
from typing import NamedTuple

from bytebudget import _core
from bytebudget._config.settings import Settings
from bytebudget._forking import cached_property
from bytebudget._formats.draft import Draft, Path
from bytebudget._plan.gauge import Gauge
from bytebudget._request import notes
from bytebudget._request.base64_runs import without_base64
from bytebudget._request.codec import as_text, result_text
from bytebudget._request.edits import SetResult
from bytebudget._request.index import Index
from bytebudget._request.known import Known
from bytebudget._request.weight import NOTHING, Weight

_CROWDED = 0.7
"""With more of a cap taken by text, leaving out media alone would not help for long."""
_SLIGHT = 0.05
_RECENT = 0.16
"""The share of a cap that the newest text keeps through a batch."""
_TINY = 200
"""A result of fewer characters is shorter than its placeholder."""
_SHORT = 1000
_ERROR = re.compile(r"\W{0,9}(error|exception|traceback|fatal|failed)\b", re.IGNORECASE)


class Clear(NamedTuple):
    place: Path
    edit: SetResult
    gain: Weight


class Clearable(NamedTuple):
    """Each is oldest first. A result may be in the first, and again in one of the others."""

    base64: deque[Clear]
    long: deque[Clear]
    short: deque[Clear]
    """With the errors, which stop a model from making the same mistake again."""


class Clearing:
    def __init__(
        self,
        history: Index,
        may_clear: bool,
        settings: Settings,
        gauges: list[Gauge],
        causes: dict[str, int],
    ) -> None:
        self.history, self.may_clear, self.settings = history, may_clear, settings
        self.gauges, self.causes = gauges, causes
        self.edits: dict[Path, SetResult] = {}

    def batch(self, gauge: Gauge, end: int, protected: int, target: float) -> None:
        """Join a batch of media at the call that ends at `end`, if text is the problem."""
        if self._text(gauge, end) > _CROWDED * gauge.cap:
            self._clear(gauge, end, self._before_recent(gauge, end, protected), target)

    def make_room(
        self,
        gauge: Gauge,
        end: int,
        protected: int,
        newest: int,
        target: float,
        shortfalls: Iterable[float],
    ) -> None:
        """Free the first of `shortfalls` that can be freed. Only the `newest` step is spared."""
        if (text := self._text(gauge, end)) <= _SLIGHT * gauge.cap:
            return
        for shortfall in shortfalls:
            if shortfall <= 0:
                return
            clears = (takewhile(lambda c: c.place[0] < newest, each) for each in self._results)
            if shortfall <= sum(gauge.of(clear.gain) for clear in chain(*clears)):
                needed, recent = text - shortfall, self._before_recent(gauge, end, protected)
                # Deep, so that the next call need not rewrite again.
                self._clear(gauge, end, recent, min(needed, target), needed)
                self._clear(gauge, end, newest, needed, needed)
                return

    def _clear(
        self, gauge: Gauge, end: int, before: int, target: float, needed: float = inf
    ) -> None:
        """Down to `target`, but with no further kind of result once enough has gone."""
        text = self._text(gauge, end)
        for queue in self._results:
            if text <= min(needed, _CROWDED * gauge.cap):
                return
            while queue and text > target and queue[0].place[0] < before:
                place, edit, gain = queue.popleft()
                for each in self.gauges:
                    each.freed += each.of(gain)
                    each.cleared += each.of(gain)
                self.edits[place], self.causes[gauge.name] = edit, end
                text -= gauge.of(gain)

    def _text(self, gauge: Gauge, end: int) -> float:
        """The load with no media at all."""
        start = min(end, self.history.system_count)
        text = gauge.of(self.history.text_weight(range(start, end)))
        return text and gauge.totals[start] + text - gauge.cleared

    def _before_recent(self, gauge: Gauge, end: int, protected: int) -> int:
        def is_recent(at: int) -> bool:
            return gauge.of(self.history.text_weight(range(at + 1, end))) < _RECENT * gauge.cap

        return bisect_left(range(protected), True, key=is_recent)

    @cached_property
    def _results(self) -> Clearable:
        found = Clearable(deque(), deque(), deque())
        if self.may_clear:
            _collect(self.history, self.settings.placeholder_bytes, found)
        return found


class _Facts(NamedTuple):
    """What clearing one result comes to."""

    note: str
    gain: Weight
    base64_gain: Weight | None
    stays_long: bool


_known = Known[_Facts](16_384)


def _collect(history: Index, max_bytes: int, found: Clearable) -> None:
    format = history.format
    in_media = {media.path for media in history.media if media.removable and media.text}
    how = max_bytes, history.recall_tool, format.name, history.envelope.dialect
    for at, (message, role) in enumerate(zip(history.messages, history.roles, strict=True)):
        if history.sizes[at] < _TINY or (role != "tool" and not _is_open(history, at)):
            continue
        for result in history.results(at):
            if in_media:
                result = [
                    (path, value)
                    for path, value in result
                    if not any(path[:n] in in_media for n in range(len(path)))
                ]
            if not result:
                continue
            paths, values = zip(*result, strict=True)
            # The digest of a message does not tell all of its shapes apart, or its keys' order.
            key = history.digests[at], paths[0][1:], _core.digest(as_text(values[0])), how
            facts = _known.get(key) or _known.keep(key, _facts(history, paths, values, max_bytes))
            if facts.base64_gain:
                found.base64.append(Clear(paths[0], _stripped(paths, values), facts.base64_gain))
            if facts.gain.bytes > 0 and facts.gain.tokens > 0:
                stays_long = facts.stays_long or format.is_error(message, paths[0][1:])
                clear = Clear(paths[0], SetResult(paths, (facts.note,)), facts.gain)
                (found.short if stays_long else found.long).append(clear)


def _stripped(paths: tuple[Path, ...], values: tuple[object, ...]) -> SetResult:
    """The edit that takes the base64 out."""
    texts = zip(paths, map(result_text, values), strict=True)
    changed = {path: new for path, text in texts if (new := without_base64(text)) is not text}
    return SetResult(tuple(changed), tuple(changed.values()))


def _facts(
    history: Index, paths: tuple[Path, ...], values: tuple[object, ...], max_bytes: int
) -> _Facts:
    def weight_after(edit: SetResult) -> Weight:
        draft = Draft([history.messages[paths[0][0]]])
        edit._replace(paths=tuple((0, *path[1:]) for path in edit.paths)).apply(
            draft, history.format
        )
        return history.weigh_message(draft.messages[0])

    text = "\n".join(without_base64(result_text(value)) for value in values)
    weight, base64_gain = history.weigh_message(history.messages[paths[0][0]]), None
    if (stripped := _stripped(paths, values)).paths:
        base64_gain = weight - weight_after(stripped)
        weight -= base64_gain
    if len(text) < _TINY or notes.is_placeholder(text):
        return _Facts("", NOTHING, base64_gain, True)
    note = notes.cleared(text, notes.text_id(text), max_bytes, history.recall_tool)
    stays_long = len(text) < _SHORT or bool(_ERROR.match(text))
    return _Facts(note, weight - weight_after(SetResult(paths, (note,))), base64_gain, stays_long)


def _is_open(history: Index, at: int) -> bool:
    """Whether a reply can be edited. It holds the results of the tools that the server ran."""
    format, message = history.format, history.messages[at]
    if history.roles[at] != "model" or not format.is_signed(message):
        return history.roles[at] == "model"
    is_latest = bool(history.starts) and at >= history.starts[-1]
    return not (is_latest or format.is_signed(format.without_thinking(message) or {}))
