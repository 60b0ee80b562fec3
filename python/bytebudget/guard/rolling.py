"""The summary that a chat gets in the background, after a reply."""

import time

from bytebudget.events import Event
from bytebudget.formats.base import Reply
from bytebudget.guard.call import Call
from bytebudget.guard.effects import Flow, Spawn
from bytebudget.guard.planning import Planned
from bytebudget.guard.state import Failed
from bytebudget.guard.summarizing import look_again, summarize
from bytebudget.guard.summary import Summary
from bytebudget.history import rolling
from bytebudget.history.checkpoints import open_steps


def job_after(call: Call, planned: Planned, reply: Reply | None) -> Spawn | None:
    """The summary to make now that `reply` has joined the history, if one is due."""
    history, settings, done = call.history, planned.state.settings, planned.state.checkpoint
    if (
        history.is_partial
        or not history.starts
        or len(history.questions) < 2
        or (reply and reply.calls_tool)
    ):
        return None
    chars = planned.shaped.chars + min(settings.message_chars, len(reply.text) if reply else 0)
    span = range(history.lead + (done.cut if done else 0), history.questions[-1])
    if not rolling.is_due(chars, settings) or not span or open_steps(history, span.stop):
        return None

    def warn(problem: str) -> None:
        message = f"No rolling summary could be had ({problem}); the next call tries again."
        call.emit(Event("warning", "summary_failed", message))

    # Turns that come while it runs would start others that cover the same messages.
    key = call.keys.chain[max(1, span.start - history.lead)] + call.keys.chain[2]
    flow = _roll(call, planned, span, time.monotonic() + settings.summary_timeout)
    return Spawn(key, flow, settings.summary_timeout, warn)


def _roll(call: Call, planned: Planned, span: range, deadline: float) -> Flow[str | None]:
    """Store the checkpoint. Returns what went wrong, if anything did."""
    state, recent = yield from look_again(call, planned.state)
    cut = span.stop - call.history.lead
    if (recent and recent.missed) or any(each.cut == cut for each in state.checkpoints):
        return None
    settings = state.settings
    summary = Summary(
        state=state,
        sent_under=settings,
        cuts=(span.stop,),
        rolling=True,
        in_pieces=True,
        model=settings.summary_model,
    )
    _, result = yield from summarize(call, summary, planned.shaped, deadline)
    if isinstance(result, Failed):
        return result.why
    message = f"Summarised {len(span)} messages in the background."
    call.emit(Event("roll", "tail_chars", message, count=len(span)))
    return None
