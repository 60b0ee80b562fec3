"""Whether a request has grown enough to be summarised, and by which measure."""

from dataclasses import dataclass

from bytebudget.guard.shaping import Shaped
from bytebudget.guard.state import CallState
from bytebudget.history import compact
from bytebudget.history.compact import Trigger


@dataclass(frozen=True)
class Cause:
    reason: str
    trigger: Trigger | None = None
    would_thrash: bool = False
    """Whether the next summary would be due too soon after this one."""
    scale: float = 1
    """The provider's tokens for each estimated one, in this conversation."""


MANUAL = Cause("manual")


def cause_of(state: CallState, shaped: Shaped) -> Cause | None:
    """The trigger that this request has passed, if any."""
    settings, view, sent = state.settings, shaped.view, shaped.sent
    by_bytes, by_tokens = compact.byte_trigger(settings), compact.token_trigger(settings)
    if by_bytes is None and settings.limit and sent.bytes > settings.limit:
        by_bytes = Trigger(settings.limit, "limit")
    if not by_tokens and (not by_bytes or (view.bytes < by_bytes.figure and not shaped.media)):
        return None
    shed = shaped.media.plan.causes if shaped.media else {}
    sizes = list(view.sizes)
    for media, growth in shaped.media.growth.items() if shaped.media else ():
        sizes[media.path[0]] += growth

    passed: dict[str, tuple[Trigger, list[int], int]] = {}
    tokens = state.tokens(sent) if by_tokens else 0
    scales = {"payload": 1, "tokens": tokens / sent.total_tokens if tokens else 1}
    if by_bytes and (sent.bytes >= by_bytes.figure or "limit" in shed):
        # What the user attached would stay without a summary, and could not stay beside one.
        turns = {view.call_of(index) for index in view.questions[:1] + view.questions[-1:]}
        attached = (m for m in view.media if m.from_user and m.path[0] < view.answered)
        fixed = sum(media.size for media in attached if view.call_of(media.path[0]) in turns)
        passed["payload"] = by_bytes, sizes, view.frame.bytes + fixed
    if by_tokens and (tokens >= by_tokens.figure or "window" in shed):
        checked = settings.mid_loop_tokens or view.roles[-1:] != ["tool"]
        if checked or tokens > (settings.window or 0):
            passed["tokens"] = by_tokens, view.tokens, view.frame.tokens
    if not passed or not view.starts or view.is_partial:
        return None
    thrashes = all(
        compact.would_thrash(
            view, loads, fixed, limit.figure / scales[name], settings.growth_window
        )
        for name, (limit, loads, fixed) in passed.items()
    )
    reason = "both" if len(passed) == 2 else next(iter(passed))
    return Cause(reason, next(iter(passed.values()))[0], thrashes, scales["tokens"])
