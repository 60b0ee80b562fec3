"""What the application is told of a call: events, and its row in the usage ledger."""

import time
from dataclasses import replace

from bytebudget.cache import monitor, usage
from bytebudget.errors import RequestError
from bytebudget.events import Event, origin
from bytebudget.formats.draft import Json
from bytebudget.guard.call import Call
from bytebudget.guard.outcomes import Failure, Response
from bytebudget.guard.planning import Planned
from bytebudget.guard.recovery import Recovery, describe
from bytebudget.guard.state import CallState
from bytebudget.history.model import History
from bytebudget.limits.settings import show_size

CHECKPOINT_MISSED = Event(
    "warning",
    "checkpoint_missed",
    "This conversation was summarised a few steps ago, but that checkpoint does not fit it now. "
    "Is the history trimmed or edited between calls?",
)
NO_SHARED_STORE = Event(
    "warning",
    "store",
    "This process has not seen the previous call of a conversation that needs a summary. If "
    "several workers or short-lived processes take turns, each pays for its own: give them one "
    "store= to share.",
)


def unseen_media(count: int) -> Event:
    message = (
        f"The history is too large to send with its media, so the summary was written without "
        f"{count} images or files, and missed the cache."
    )
    return Event("warning", "summary_without_images", message, count=count)


def endpoint_bound(limits: dict[str, int]) -> Event:
    keywords = ", ".join(f"{key}={value}" for key, value in limits.items())
    message = (
        f"Three conversations have met the same limit, so {keywords} holds for all conversations "
        "at this endpoint for an hour. Pass it as a setting to spare them their rejections."
    )
    return Event("warning", "learned_limit", message, trigger=next(iter(limits.values())))


def truncated(tokens: int) -> Event:
    message = (
        f"The server goes on reporting about {tokens:,} input tokens while the history grows, so "
        "it seems to drop the rest silently. Set window= to its context size."
    )
    return Event("warning", "truncated", message, tokens_after=tokens)


def unreadable(error: Exception) -> Event:
    # Only our own errors are known not to quote the request.
    why = str(error) if isinstance(error, RequestError) else f"unexpected shape: {origin(error)}"
    return Event("warning", "unreadable", f"The request goes out as it is: {why}.")


def announce(call: Call, planned: Planned) -> None:
    """Tell of each edit. One counts as repeated only if the previous call told of it."""
    state, shaped = planned.state, planned.shaped
    names = [f"{event.kind}/{event.reason}/{event.count}" for event in shaped.events]
    is_new = any(event.kind == "compact" for event in call.events)
    for name, event in zip(names, shaped.events, strict=True):
        if not (is_new and event.kind == "checkpoint"):
            was_told = name in state.reported or not event.repeated
            call.emit(event if was_told else replace(event, repeated=False))
    if names:
        call.context.store.put(call.keys.reported(call.length), " ".join(names).encode())
    if (used := state.checkpoint) and used.prompt != b"unknown":
        for key in call.keys.checkpoints(used.cut)[: 2 if used.cause else 1]:
            call.context.store.renew(key)

    sent, limit, window = shaped.sent, state.settings.limit, state.settings.window
    over = [f"its {name}" for name in shaped.media.plan.exceeded] if shaped.media else []
    if limit and sent.bytes > limit:
        over.append(f"the limit ({show_size(sent.bytes)} of {show_size(limit)})")
    if window and (tokens := state.tokens(sent)) > window:
        over.append(f"the window (about {tokens:,} of {window:,} tokens)")
    if over:
        message = (
            f"The smallest allowed version of this request is over {' and '.join(over)}. "
            "It goes out, and the provider decides."
        )
        call.emit(Event("warning", "over_limit", message, bytes_after=sent.bytes, trigger=limit))


def summary_rejected(
    call: Call, before: CallState, after: CallState, sent: History, failure: Failure
) -> None:
    if len(after.learned) > len(before.learned):
        call.emit(describe(before, Recovery(after, after.learned[-1].kind), sent, failure))


def follow_prefix(call: Call, planned: Planned) -> str | None:
    """Compare with the conversation's last request, and say if the cache has lost by it."""
    sent, rolls = planned.shaped.sent, planned.state.settings.strategy == "rolling"
    if call.history.is_partial:
        return None
    tail = sent.questions[-1] if rolls and sent.questions else None
    scope = call.keys.seed + call.keys.model
    followed = monitor.follow(call.history, sent, scope, call.keys.chain, tail)
    if followed is None:
        return None
    change, by_guard = followed
    if change is not monitor.APPENDED:
        source = "guard" if by_guard else "application"
        message = f"Against the previous request, this one has {change}; the {source} caused it."
        facts = {"count": change.message, "source": source, "cache_lost": change.diverged}
        call.emit(Event("prefix", change.verdict, message, **facts))  # type: ignore[arg-type]
    return change.verdict


def record_usage(
    call: Call,
    state: CallState,
    sent: History,
    response: Response,
    summary: bool = False,
    prefix: str | None = None,
) -> Json | None:
    """Put one send in the usage ledger, and return the provider's figures for it."""
    format = response.format(sent.format)
    figures = response.usage(format)
    given = call.endpoint.given_bytes if call.goes_as_given(sent, state.settings) else None
    row = usage.Call(
        time=time.time(),
        host=call.endpoint.host,
        provider=call.provider,
        model=sent.frame.model,
        format=format.name,
        summary=summary,
        bytes=given or sent.bytes,
        limit=state.settings.limit,
        usage=figures,
        prefix=prefix,
        events=() if summary else tuple(call.events),
    )
    usage.record(call.context.store, row)
    return figures
