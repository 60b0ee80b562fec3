"""Whether a request has grown enough to be summarised, and by which measure."""

from typing import NamedTuple

from bytebudget._config.settings import Settings
from bytebudget._formats.media import Media
from bytebudget._plan.media import MediaPlan
from bytebudget._plan.state import CallState
from bytebudget._request.index import Index

QUIET_STEPS = 5
"""A conversation goes at least this many steps between summaries, if anything else will serve."""
UNKNOWN_WINDOW = 128_000


class Trigger(NamedTuple):
    """A size at which to summarise, and the setting that it comes from."""

    value: int
    source: str


class Cause(NamedTuple):
    reason: str
    trigger: Trigger | None = None
    would_thrash: bool = False
    """Whether the next summary would be due too soon after this one."""
    scale: float = 1
    """The provider's tokens for each estimated one, in this conversation."""


MANUAL = Cause("manual")


def history_budget(window: int | None) -> int:
    """The characters of history that a request may carry under "rolling"."""
    return min(40_000, max(4_000, int(((window or UNKNOWN_WINDOW) - 60_000) * 1.5)))


def by_tail(chars: int, settings: Settings) -> Cause | None:
    is_due = chars > min(settings.tail_chars, history_budget(settings.window))
    return Cause("tail_chars") if is_due else None


def by_size(state: CallState, view: Index, sent: Index, media: MediaPlan | None) -> Cause | None:
    settings, evicted_for = state.settings, media.eviction.causes if media else {}
    passed: dict[str, tuple[Trigger, bool]] = {}
    if not view.starts or view.is_partial:
        return None
    trigger = _byte_trigger(settings, sent)
    if trigger and (sent.bytes >= trigger.value or "limit" in evicted_for):
        sizes = list(view.sizes)
        for item, growth in media.growth.items() if media else ():
            sizes[item.path[0]] += growth
        fixed = view.envelope.bytes + _attached_bytes(view, media.growth if media else {})
        passed["payload"] = trigger, _would_thrash(view, sizes, fixed, trigger.value, settings)

    tokens = state.tokens(sent) if settings.window else 0
    scale = tokens / sent.total_tokens if tokens else 1
    if window := settings.window:
        trigger = Trigger(int(settings.trigger_ratio * window), "window")
        is_checked = settings.mid_loop_tokens or view.roles[-1] != "tool" or tokens > window
        if is_checked and (tokens >= trigger.value or "window" in evicted_for):
            fixed, value = view.envelope.tokens, trigger.value / scale
            passed["tokens"] = trigger, _would_thrash(view, view.tokens, fixed, value, settings)
    if not passed:
        return None
    reason = "both" if len(passed) == 2 else next(iter(passed))
    triggers, thrashes = zip(*passed.values(), strict=True)
    return Cause(reason, triggers[0], all(thrashes), scale)


def _byte_trigger(settings: Settings, sent: Index) -> Trigger | None:
    limit, value = settings.limit, settings.byte_trigger
    if not value:
        return Trigger(limit, "limit") if limit and sent.bytes > limit else None
    return Trigger(value, "trigger_bytes" if value == settings.trigger_bytes else "limit")


def _attached_bytes(view: Index, growth: dict[Media, int]) -> int:
    """What the user attached would stay without a summary, and could not stay beside one."""
    turns = {view.call_of(at) for at in view.user_turns[:1] + view.user_turns[-1:]}
    attached = (media for media in view.media if media.from_user and media.path[0] < view.answered)
    kept = (media for media in attached if view.call_of(media.path[0]) in turns)
    return sum(media.size + growth.get(media, 0) for media in kept)


def _would_thrash(
    view: Index, loads: list[int], fixed: int, trigger: float, settings: Settings
) -> bool:
    """`loads` are each message's bytes or tokens, as `fixed` and `trigger` are."""
    starts = view.starts[-settings.growth_window :]
    least = fixed + sum(loads[: view.system_count]) + sum(loads[starts[-1] :])
    growth = sum(loads[starts[0] :]) / len(starts)
    return least >= trigger or trigger < QUIET_STEPS * growth
