"""When to summarise, what to ask for, and what the model is handed afterwards."""

from dataclasses import dataclass
from math import inf

from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import DEFAULT_BUDGET, Settings

QUIET_STEPS = 5
"""A conversation goes at least this many steps between summaries, if anything else will serve."""

_TRIGGER_SHARE = 0.8
_MARGIN = 64_000

_INSTRUCTION = (
    notes.PREFIX + " The conversation so far is about to be replaced by a summary that you write "
    "now. Do not go on with the task and do not call a tool. Write a hand-over from which someone "
    "who has seen none of it could continue: the goal; the constraints; what was done and found; "
    "what the images showed; exact names, paths and figures; what comes next. Repeat nothing from "
    "the system prompt. Plain text, at most {words} words.{form}]"
)


@dataclass(frozen=True)
class Trigger:
    """A size at which to summarise, and the setting that it comes from."""

    figure: int
    source: str


def byte_trigger(settings: Settings) -> Trigger | None:
    if not settings.trigger_bytes:
        return None
    share = int(_TRIGGER_SHARE * settings.limit) if settings.limit else settings.trigger_bytes
    if share < settings.trigger_bytes:
        return Trigger(share, "limit")
    return Trigger(settings.trigger_bytes, "trigger_bytes")


def token_trigger(settings: Settings) -> Trigger | None:
    window = settings.window
    return Trigger(int(settings.trigger_ratio * window), "window") if window else None


def would_thrash(
    history: History, loads: list[int], fixed: int, trigger: float, window: int
) -> bool:
    """Whether a summary would be followed by the next one too soon.

    Args:
        loads: Each message's bytes or tokens, as `fixed` and `trigger` are.
        window: Over how many steps growth is averaged.
    """
    starts = history.starts[-window:]
    least = fixed + sum(loads[: history.lead]) + sum(loads[starts[-1] :])
    growth = sum(loads[starts[0] :]) / len(starts)
    return least >= trigger or trigger < QUIET_STEPS * growth


def image_ceiling(settings: Settings) -> int:
    """The size from which a request for a summary goes without its images."""
    limit = settings.limit
    return limit - min(_MARGIN, limit // 10) if limit else DEFAULT_BUDGET


def summary_words(settings: Settings) -> int:
    """A length that leaves most of the limit, the window and the output cap free."""
    cap = Weight.cap(settings.limit, settings.window)
    return max(20, int(min(1200, cap.bytes / 100, cap.tokens / 32, settings.summary_tokens / 3)))


def instruction(settings: Settings, form: str = "") -> str:
    return _INSTRUCTION.format(words=summary_words(settings), form=form)


def quote_room(settings: Settings, scale: float) -> Weight:
    """What a checkpoint may keep beside its summary: a quarter of the budgets.

    A trigger that is set low counts as a budget, or the quotes alone could pass it.
    """
    by_bytes = min(settings.budget, (settings.trigger_bytes or inf) / _TRIGGER_SHARE)
    by_tokens = (settings.window or inf) * min(1, settings.trigger_ratio / _TRIGGER_SHARE)
    return Weight(by_bytes, by_tokens / scale) * 0.25


def without_prefill(history: History) -> History:
    """`history` without a reply that the caller has begun, or whose calls have no results yet."""
    format, last = history.format, history.messages[-1:]
    if last and history.roles[-1] == "model" and (format.is_prefill(*last) or format.calls(*last)):
        return history.with_messages(history.messages[: max(history.starts, default=0)])
    return history
