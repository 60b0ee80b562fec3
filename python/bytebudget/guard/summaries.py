"""Getting one summary from a model, for compaction and for rolling alike."""

from inspect import iscoroutine
from math import inf

from bytebudget.errors import ByteBudgetError, CompactionError
from bytebudget.formats.base import Reply
from bytebudget.formats.draft import Json
from bytebudget.guard.call import Call
from bytebudget.guard.flow import Flow, Send
from bytebudget.guard.records import Recent
from bytebudget.guard.replies import Heard, failure, watch
from bytebudget.history import notes
from bytebudget.history.compact import flaw, summary_words
from bytebudget.history.model import History
from bytebudget.history.rolling import UNKNOWN_WINDOW
from bytebudget.history.transcript import pieces
from bytebudget.history.weight import Weight


def carrying_on(summary: str) -> str:
    """What opens the text to summarise when its start has been summarised already."""
    return (
        f"{notes.PREFIX} summary of what came before.]\n{summary}\n\n{notes.PREFIX} it went on.]\n"
    )


def recent_attempt(call: Call) -> Flow[Recent | None]:
    recent = yield from call.on_store(call.records.recent_attempt)
    if recent and recent.missed:
        call.warn(
            "checkpoint_missed",
            "This conversation was summarised a few steps ago, but that checkpoint does not fit "
            "it now. Is the history trimmed or edited between calls, does the system prompt "
            "change, or do several workers run without a shared store?",
        )
    return recent


def with_output_cap(call: Call, request: History, tokens: int, capped: bool) -> History:
    """`request` set to give one whole reply, in what the window leaves after its `tokens`."""
    settings = call.settings
    cap = min(settings.summary_tokens, int(0.98 * (settings.window or 2**31)) - tokens)
    body = request.format.for_summary(request.request, max(16, cap) if capped else None)
    return request.with_request(body)


def for_model(request: History, model: str | None) -> History:
    body: Json = {**request.request, request.format.model_key: model}
    return request.with_request(body) if model else request


def ask(call: Call, request: History, timeout: float | None = None) -> Flow[Reply | None]:
    via = call.context.summarize
    answer = yield from call.send(request, Send(request.request, True, timeout, via))
    if iscoroutine(answer):
        answer.close()
        raise CompactionError("an async summariser needs asend, acompact or an async client")
    if isinstance(answer, str):
        return Reply(answer, calls_tool=False)
    heard = [Heard()]
    watch(answer, heard.append)
    call.record(request, heard[-1], summary=True)
    return heard[-1].reply(request.format)


def ask_in_pieces(
    call: Call,
    text: str,
    instruction: str,
    model: str | None,
    capped: bool,
    timeout: float | None = None,
) -> Flow[Reply | None]:
    """Summarise `text` outside the conversation, oldest first, carrying the summary along."""
    history, settings = call.history, call.settings
    format, so_far = history.format, ""
    most = 8 * summary_words(settings)  # characters
    cap = Weight(settings.budget, 0.85 * (settings.window or UNKNOWN_WINDOW) / call.quirks.scale)
    room = cap - history.weigh(instruction + carrying_on("")) - Weight(2 * most + 500, most // 2)
    room = Weight(max(room.bytes, cap.bytes / 4), max(room.tokens, cap.tokens / 4))
    reply = None
    for piece in (yield from call.work(lambda: pieces(history, text, room))):
        body = format.standalone(history.frame.request, f"{so_far}{piece}\n\n{instruction}")
        request = for_model(history.with_request(body), model)
        request = with_output_cap(call, request, request.total_tokens, capped)
        reply = yield from ask(call, request, timeout)
        if reply is None or flaw(reply, inf):
            break
        so_far = carrying_on(notes.shortened(reply.text, most))
    return reply


def describe(error: Exception) -> str:
    """An error for the log. Its own words could quote the conversation."""
    if isinstance(error, ByteBudgetError):
        return str(error)
    status = failure(error)[0]
    return type(error).__name__ + (f", status {status}" if status else "")


def is_about_form(error: Exception) -> bool:
    """Whether the provider objects to a field, which may be the output cap that we set."""
    return failure(error)[0] in (400, 422) or isinstance(error, TypeError | ValueError)
