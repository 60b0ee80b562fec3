"""What the application is told, worked out from a plan or a recovery."""

from bytebudget._config.settings import SIZES, show_size
from bytebudget._plan.outcomes import Disconnected, Failure
from bytebudget._plan.passes import Notice
from bytebudget._plan.planner import Plan
from bytebudget._plan.recovery import OUTAGES, Recovery
from bytebudget._plan.state import CallState
from bytebudget._plan.summary.requests import Summary
from bytebudget._plan.triggers import Cause
from bytebudget._request.index import Index
from bytebudget.errors import RequestError
from bytebudget.events import Event, EventKind, origin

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
SERVER_STATE = Event(
    "warning", "server_state", "The server holds part of this history; it cannot be summarised."
)
OTHER_MODEL = Event(
    "warning", "summary_model", "summary_model is another model: it will miss the cache."
)
_NEXT_TRY = {
    "image_format": " It may not take WebP, so the images are sent in another format.",
    "outage": " So did the call before it, so the guard tries again if re-encoding helps.",
}
_REWRITES = ("many_images", "reencode")
"""The repairs that change what earlier calls sent."""


def of_plan(plan: Plan, is_compacted: bool) -> list[Event]:
    """An edit counts as repeated only if the previous call told of it."""
    end, events = len(plan.view.messages), []
    for rewrite, before, after in plan.rewrites:
        for notice in rewrite.notices:
            if is_compacted and notice.kind == "checkpoint":
                continue
            what, is_new = notice.what.format(notice.total), notice.since >= end
            breaks_cache = notice.kind in ("offload", "drop") or notice.reason in _REWRITES
            event = Event(
                notice.kind,
                notice.reason,
                f"{what} ({show_size(before)} to {show_size(after)}).",
                count=notice.total,
                bytes_before=before,
                bytes_after=after,
                cache_lost=is_new and breaks_cache,
                repeated=not is_new and _name(notice) in plan.state.reported,
            )
            events.append(event)
    return events + _over_limit(plan)


def reported(plan: Plan) -> list[str]:
    return [_name(notice) for applied in plan.rewrites for notice in applied.rewrite.notices]


def _name(notice: Notice) -> str:
    return f"{notice.kind}/{notice.reason}/{notice.total}"


def _over_limit(plan: Plan) -> list[Event]:
    sent, limit, window = plan.sent, plan.state.settings.limit, plan.state.settings.window
    over = [f"its {name}" for name in plan.media.eviction.exceeded] if plan.media else []
    if limit and sent.bytes > limit:
        over.append(f"the limit ({show_size(sent.bytes)} of {show_size(limit)})")
    if window and (tokens := plan.state.tokens(sent)) > window:
        over.append(f"the window (about {tokens:,} of {window:,} tokens)")
    if not over:
        return []
    message = (
        f"The smallest allowed version of this request is over {' and '.join(over)}. "
        "It goes out, and the provider decides."
    )
    return [Event("warning", "over_limit", message, bytes_after=sent.bytes, trigger=limit)]


def compacted(before: Plan, after: Plan, cause: Cause, cache_lost: bool) -> Event:
    state, trigger, view, sent = after.state, cause.trigger, before.view.rendered(), after.sent
    count = state.checkpoint.cut if state.checkpoint else 0
    source = trigger.source if trigger else None
    if source and getattr(state.settings, source) != getattr(state.configured, source):
        source = f"learned {source}"
    sizes = f"{show_size(view.bytes)} to {show_size(sent.bytes)}"
    return Event(
        "compact",
        cause.reason,
        f"Summarised {count} messages ({cause.reason}; {sizes}).",
        count=count,
        bytes_before=view.bytes,
        bytes_after=sent.bytes,
        tokens_before=state.tokens(view),
        tokens_after=state.tokens(sent),
        trigger=trigger.value if trigger else None,
        source=source,
        cache_lost=cache_lost,
    )


def summarised(summary: Summary, cause: Cause, count: int) -> Event:
    """In the background, so the call that will use it is not known yet."""
    message = f"Summarised {count} messages in the background."
    trigger, source = cause.trigger or (None, None)
    kind: EventKind = "roll" if summary.rolling else "compact"
    return Event(kind, cause.reason, message, count=count, trigger=trigger, source=source)


def rejected(before: CallState, recovery: Recovery, sent: Index, failure: Failure) -> Event:
    """For the log: the status, the size, and the limit that is now in use."""
    settings, learned = recovery.state.settings, recovery.state.learned[len(before.learned) :]
    if isinstance(failure, Disconnected):
        how = "closed the connection on"
    else:
        how = f"answered {failure.status or 'with an error inside a 200'} to"
    message = f"The provider {how} a request of {show_size(sent.bytes)} ({recovery.kind})."
    if recovery.kind == "suspected_size":
        message += f" So did the {OUTAGES} calls before it, so content is left out to try again."
    if recovery.kind in _NEXT_TRY:
        return Event(
            "recover", recovery.kind, message + _NEXT_TRY[recovery.kind], bytes_before=sent.bytes
        )
    keys = [limit.setting for limit in learned] or ["limit"]
    values = {key: value for key in keys if (value := getattr(settings, key)) is not None}
    if values:
        shown = (f"{k} = {show_size(v) if k in SIZES else v}" for k, v in values.items())
        message += f" This conversation now uses {', '.join(shown)}."
    else:
        message += " No size limit is in use."
    if values and learned:
        keywords = ", ".join(f"{key}={value}" for key, value in values.items())
        message += f" To make that a setting, pass {keywords}."
    trigger = next(iter(values.values()), None) if learned else None
    return Event("recover", recovery.kind, message, bytes_before=sent.bytes, trigger=trigger)


def unseen_text(count: int) -> Event:
    message = f"The history is too long to summarise whole: {count:,} characters were skipped."
    return Event("cut", "transcript", message, count=count)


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
