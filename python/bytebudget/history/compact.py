"""When to summarise, what to ask for, and what the model is handed afterwards."""

from dataclasses import dataclass
from itertools import pairwise

from bytebudget.formats.base import Reply
from bytebudget.history import notes
from bytebudget.history.checkpoints import Checkpoint, pinned
from bytebudget.history.model import History
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import DEFAULT_BUDGET, Settings

QUIET_STEPS = 5
"""A conversation goes at least this many steps between summaries, if anything else will serve."""

WITHOUT_IMAGES = (
    "The history ({}) is too large to send with its images, so it is summarised without them "
    "and misses the cache."
)

_TRIGGER_SHARE = 0.8
_MARGIN = 64_000
_REQUEST_CHARS = 16_000

_INSTRUCTION = (
    notes.PREFIX + " The conversation so far is about to be replaced by a summary that you write "
    "now. Do not go on with the task and do not call a tool. Write a hand-over from which someone "
    "who has seen none of it could continue: the goal; the constraints; what was done and found; "
    "what the images showed; exact names, paths and figures; what comes next. Repeat nothing from "
    "the system prompt. Plain text, at most {words} words.]"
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


def is_futile(history: History, loads: list[int], fixed: int, trigger: float, window: int) -> bool:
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


def instruction(settings: Settings) -> str:
    return _INSTRUCTION.format(words=summary_words(settings))


def without_prefill(history: History) -> History:
    """`history` without a reply that the caller has begun, or whose calls have no results yet."""
    format, last = history.format, history.messages[-1:]
    if last and history.roles[-1] == "model" and (format.is_prefill(*last) or format.calls(*last)):
        return history.with_messages(history.messages[: max(history.starts, default=0)])
    return history


def flaw(reply: Reply | None, replaced_bytes: float) -> str | None:
    """Why `reply` is no summary, or None if it is one."""
    if reply is None:
        return "unreadable"
    if reply.calls_tool:
        return "a tool call"
    if not reply.complete:
        return "cut off or refused"
    if not reply.text.strip():
        return "empty"
    if len(reply.text.encode(errors="replace")) >= replaced_bytes:
        return "no smaller than what it replaces"
    return None


def checkpoint(history: History, cut: int, summary: str | None, settings: Settings) -> Checkpoint:
    """What replaces the messages before `cut`. With no summary, it says that they are gone."""
    lead, most = history.lead, _request_chars(settings)
    questions = [question for question in history.questions if question < cut]
    first = _first_request(history, questions)
    latest = _first_request(history, [q for q in reversed(questions) if first and q > first[0]])
    quotes = {"the user's first request": first, "the user's latest request": latest}
    # Where results and user text share a message, that text may be a request or just a reminder.
    after = range(cut - 1, max(questions, default=lead), -1)
    mixed = (i for i in after if history.format.role(history.messages[i]) == "tool")
    texts = ((index, history.format.text(history.messages[index])) for index in mixed)
    quotes["what last came with a tool result"] = next((pair for pair in texts if pair[1]), None)

    if summary is None:
        sections = [notes.messages_left_out(cut - lead)]
        if first and notes.is_ours(first[1]):  # an earlier summary outlives this
            sections.insert(0, first[1])
    else:
        heading = f"{notes.PREFIX} {cut - lead} earlier messages were replaced by this summary.]"
        sections = [f"{heading}\n{summary.strip()}"]
    for what, quote in quotes.items():
        if quote and quote[1] not in sections:
            text = notes.shortened(quote[1], most)
            sections.append(f"{notes.PREFIX} {what}, word for word.]\n{text}")
    made_at = len(history.messages) - lead
    return Checkpoint("\n\n".join(sections), cut - lead, made_at, False, pinned(history, cut, most))


def _first_request(history: History, questions: list[int]) -> tuple[int, str] | None:
    """The first of these turns of the user's that has text, and that text."""
    for question in questions:
        turn = range(question, history.call_of(question))
        asked = (history.messages[index] for index in turn if history.roles[index] == "user")
        if text := "\n".join(filter(None, map(history.format.text, asked))):
            return question, text
    return None


def _request_chars(settings: Settings) -> int:
    cap = Weight.cap(settings.limit, settings.window)
    return max(200, int(min(_REQUEST_CHARS, cap.bytes / 40, cap.tokens / 8)))


def without_summary(history: History, cap: Weight, settings: Settings) -> Checkpoint | None:
    """Drop the oldest steps, for when no summary can be had and nothing else makes room.

    Like offload it replays the calls and goes in batches, so the cut stays put between them.
    """
    ends, starts = history.ends, history.starts
    opening = history.fixed_weight(ends[0])
    fixed = history.fixed_weight(history.lead)
    if starts and notes.is_ours(history.format.text(history.messages[history.lead])):
        fixed = opening
    quotes = 3 * _request_chars(settings)
    room = cap.left_by(fixed + Weight(3 * quotes, quotes / 2))
    cut, made_at = history.lead, 0
    later = iter(starts)
    for newest, end in pairwise(ends):
        if history.text_weight(range(cut, end)).share_of(room) > 1:
            made_at = end
            while cut < newest and (
                history.text_weight(range(cut, end)).share_of(room) > settings.min_fill
            ):
                cut = next(later)
    if not made_at:
        return None
    return checkpoint(history.with_messages(history.messages[:made_at]), cut, None, settings)
