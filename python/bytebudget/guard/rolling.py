"""The summary that a chat gets in the background, after a reply."""

import time

from msgspec.structs import replace

from bytebudget.events import Event
from bytebudget.formats.base import Reply
from bytebudget.guard.background import Job
from bytebudget.guard.call import Call
from bytebudget.guard.flow import Flow
from bytebudget.guard.shaping import Shaped
from bytebudget.guard.summaries import ask_in_pieces, describe, is_about_form
from bytebudget.history import notes, rolling
from bytebudget.history.checkpoints import Checkpoint, open_steps
from bytebudget.history.compact import flaw
from bytebudget.history.transcript import dialogue


def job_after(call: Call, shaped: Shaped, reply: Reply | None) -> Job | None:
    """The summary to make now that `reply` has joined the history, if one is due."""
    history, settings, done = call.history, call.settings, call.records.checkpoint
    if history.is_partial or len(history.questions) < 2 or (reply and reply.calls_tool):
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
    text = yield from call.work(lambda: dialogue(history, span, settings.message_chars))
    if done:
        text = f"{rolling.HEADING}\n{done.text}\n\n{notes.PREFIX} it went on.]\n{text}"
    models = list(dict.fromkeys([settings.summary_model, None]))
    tries = [(model, True) for model in models]
    problem = None
    for model, capped in tries:
        if (timeout := deadline - time.monotonic()) <= 0:
            break
        try:
            words = rolling.instruction(settings)
            reply = yield from ask_in_pieces(call, text, words, model, capped, timeout)
        except Exception as error:
            problem = describe(error)
            if model is None and capped and is_about_form(error):
                tries.append((None, False))
            continue
        if (wrong := flaw(reply, len(text.encode(errors="replace")))) or reply is None:
            return f"the reply was {wrong}"
        if time.monotonic() > deadline:
            break
        summary, cut = rolling.finished(reply.text, settings), span.stop - history.lead
        made = Checkpoint(summary, cut, len(history.messages) - history.lead + 2, rolling=True)
        made = replace(made, offloaded=shaped.offloaded_after(span.stop))
        yield from call.on_store(lambda: call.records.add(made))  # noqa: B023
        message = f"Summarised {len(span)} messages in the background."
        call.emit(Event("roll", "tail_chars", message, count=len(span)))
        return None
    return problem or "timed out"
