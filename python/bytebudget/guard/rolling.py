"""The summary that a chat gets in the background, after a reply."""

import time
from contextlib import suppress

from bytebudget.events import Event
from bytebudget.formats.base import Reply
from bytebudget.guard.background import Job
from bytebudget.guard.call import Call
from bytebudget.guard.flow import Flow
from bytebudget.guard.shaping import Shaped
from bytebudget.guard.summaries import (
    ask_in_pieces,
    carrying_on,
    describe,
    is_about_form,
    recent_attempt,
)
from bytebudget.history import rolling
from bytebudget.history.checkpoints import Checkpoint, open_steps, pinned
from bytebudget.history.compact import flaw
from bytebudget.history.transcript import dialogue


def job_after(call: Call, shaped: Shaped, reply: Reply | None) -> Job | None:
    """The summary to make now that `reply` has joined the history, if one is due."""
    history, settings, done = call.history, call.settings, call.records.checkpoint
    if (
        history.is_partial
        or not history.starts
        or len(history.questions) < 2
        or (reply and reply.calls_tool)
    ):
        return None
    chars = shaped.chars + min(settings.message_chars, len(reply.text) if reply else 0)
    span = range(history.lead + (done.cut if done else 0), history.questions[-1])
    if chars <= min(settings.tail_chars, rolling.history_budget(settings.window)) or not span:
        return None
    if open_steps(history, span.stop):
        return None

    def warn(problem: str) -> None:
        message = f"No rolling summary could be had ({problem}); the next call tries again."
        call.warn("summary_failed", message)

    # Turns that come while it runs would start others that cover the same messages.
    key = call.records.chain[max(1, span.start - history.lead)] + call.records.chain[2]
    flow = _summarise(call, shaped, span, time.monotonic() + settings.summary_timeout)
    return Job(key, flow, settings.summary_timeout, warn)


def _summarise(call: Call, shaped: Shaped, span: range, deadline: float) -> Flow[str | None]:
    """Store the checkpoint. Returns what went wrong, if anything did."""
    history, settings, done = call.history, call.settings, call.records.checkpoint
    recent = yield from recent_attempt(call)
    if (recent and recent.missed) or call.records.checkpoint != done:
        return None
    text = yield from call.work(lambda: dialogue(history, span, settings.message_chars))
    try:
        reply = yield from _ask(call, (carrying_on(done.text) if done else "") + text, deadline)
    except Exception as error:
        return describe(error)
    replaced = sum(history.sizes[span.start : span.stop]) + (len(done.text) if done else 0)
    if (wrong := flaw(reply, replaced)) or reply is None:
        return f"the reply was {wrong}"
    if time.monotonic() > deadline:
        return "timed out"
    made = Checkpoint(
        rolling.finished(reply.text, settings),
        span.stop - history.lead,
        made_at=len(history.messages) - history.lead + 2,  # with the answer and the next question
        rolling=True,
        pinned=pinned(history, span.stop, rolling.INSTRUCTION_CHARS),
        offloaded=shaped.offloaded_after(span.stop),
    )
    yield from call.on_store(lambda: call.records.add(made))
    call.records.note_attempt(failed=False)
    message = f"Summarised {len(span)} messages in the background."
    call.emit(Event("roll", "tail_chars", message, count=len(span)))
    return None


def _ask(call: Call, text: str, deadline: float) -> Flow[Reply | None]:
    """Try `summary_model`, then the conversation's, then that without our output cap."""

    def ask(model: str | None, capped: bool) -> Flow[Reply | None]:
        if (timeout := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return ask_in_pieces(call, text, rolling.instruction(call.settings), model, capped, timeout)

    if model := call.settings.summary_model:
        with suppress(Exception):
            return (yield from ask(model, capped=True))
    try:
        return (yield from ask(None, capped=True))
    except Exception as error:
        if not is_about_form(error):
            raise
    return (yield from ask(None, capped=False))
