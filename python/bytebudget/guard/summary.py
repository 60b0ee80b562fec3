"""One try at a summary: which request to make next, and what its answer leads to. No I/O.

Each request that fails gives way to a costlier, surer one: first the previous call's request with
an instruction added, then that with tools off, then a transcript in pieces.
"""

import re
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from bytebudget import _core
from bytebudget.cache.breakpoints import carry_marker
from bytebudget.errors import ByteBudgetError
from bytebudget.formats.base import Reply
from bytebudget.formats.draft import without
from bytebudget.guard.call import Call
from bytebudget.guard.outcomes import Failure, Rejected
from bytebudget.guard.recovery import MOST_SENDS, recover
from bytebudget.guard.shaping import Shaped, shape, without_surrogates
from bytebudget.guard.state import CallState, Failed
from bytebudget.history import compact, notes, rolling
from bytebudget.history.checkpoints import Checkpoint, open_steps
from bytebudget.history.model import History
from bytebudget.history.redaction import redacted
from bytebudget.history.summary_text import FORM, REMINDER, Junk, summary_in, without_tags
from bytebudget.history.transcript import Pieces, dialogue, pieces, transcript
from bytebudget.history.weight import Weight
from bytebudget.limits.refusals import mentions
from bytebudget.limits.settings import Settings

_TAKES_NO_USER_AFTER_TOOL = re.compile("(mis|mix|code|dev|magi|pix|minis|vox)s?tral", re.IGNORECASE)


class Summary(Struct, frozen=True, kw_only=True):
    """How far a try has come."""

    state: CallState
    """For its own requests. Its checkpoint is the one that the summary carries on from."""
    sent_under: Settings
    """The settings that the previous call had."""
    cuts: tuple[int, ...]
    """The indices at which the new history may resume, best first."""
    sees_prompt: bool = True
    rolling: bool = False
    scale: float = 1
    model: str | None = None

    capped: bool = True
    bridged: bool = False
    """Whether a reply comes before the instruction, for providers that are strict on roles."""
    tools_off: bool = False
    in_pieces: bool = False
    second_try: bool = False
    rejections: int = 0
    too_large: float = inf
    """The bytes of its last request that was rejected for its size."""

    pieces: Pieces | None = None
    done: int = 0
    so_far: str = ""
    """The summary of the first `done` pieces."""


class Ask(NamedTuple):
    """One request for a summary."""

    request: History
    cut: int
    instruction: str
    most_bytes: float
    """What a summary has to be smaller than."""
    is_last: bool = True
    unseen_media: int = 0
    cache_lost: bool = True


# The next request


def next_ask(call: Call, summary: Summary) -> tuple[Summary, Ask]:
    ask = None if summary.in_pieces else _in_place(call, summary)
    if ask and ask.request.bytes < summary.too_large:
        return summary, ask
    history, cut, base = call.history, summary.cuts[0], summary.state.checkpoint
    span = range(history.lead + (base.cut if base else 0), cut)
    earlier, words = (base and (base.summary or base.text)) or "", _instruction(summary)
    if summary.pieces is None:
        lines = (dialogue if summary.rolling else transcript)(history, span)
        found = pieces(history, lines, _piece_room(call, summary, earlier))
        summary = replace(summary, in_pieces=True, pieces=found, done=0, so_far=earlier)
    assert summary.pieces
    text = f"{_carrying_on(summary.so_far)}{summary.pieces.texts[summary.done]}{words}"
    request = history.with_request(history.format.standalone(history.frame.request, text))
    request = _finished(summary, request, request.total_tokens)
    media = sum(m.text is None and m.path[0] in span for m in history.media)
    most = sum(history.sizes[span.start : cut]) + len(earlier)
    is_last = summary.done + 1 == len(summary.pieces.texts)
    return summary, Ask(request, cut, words, most, is_last, media)


def _instruction(summary: Summary) -> str:
    instruction = rolling.instruction if summary.rolling else compact.instruction
    return instruction(summary.state.settings, FORM + REMINDER * summary.second_try)


def _carrying_on(summary: str) -> str:
    """What opens the text to summarise when its start has been summarised already."""
    before, after = f"{notes.PREFIX} summary of what came before.]", f"{notes.PREFIX} it went on.]"
    return f"{before}\n{notes.escaped(summary)}\n\n{after}\n" if summary else ""


def _piece_room(call: Call, summary: Summary, earlier: str) -> Weight:
    state, settings = summary.state, summary.state.settings
    window = (settings.window or rolling.UNKNOWN_WINDOW) / max(summary.scale, state.overrides.scale)
    # A guess leans high, and each piece that is rejected costs one of a few sends.
    cap = Weight(settings.budget, 0.85 * window) * 0.5 ** max(0, summary.rejections - 1)
    carried = max(8 * compact.summary_words(settings), len(earlier))
    room = cap - call.history.weigh(_instruction(summary) + REMINDER + _carrying_on(" "))
    room -= Weight(2 * carried + 500, carried // 2)
    return room.at_least(cap * 0.25)


def _in_place(call: Call, summary: Summary) -> Ask | None:
    """The history before a cut as it was sent, or else without its media. None if neither fits."""
    history = call.history
    cuts = [c for c in summary.cuts if not history.format.awaits_server(history.messages[:c])]
    for cut in cuts:
        prefix = prefix_as_sent(call, summary, cut)
        if ask := _asking(call, summary, prefix, cut):
            if _is_light_enough(call, summary, prefix, ask):
                return ask
            break
    if not cuts:
        return None
    prefix = prefix_as_sent(call, summary, cuts[0], no_media=True)
    ask, state = _asking(call, summary, prefix, cuts[0]), summary.state
    if ask is None or ask.request.bytes > min(
        state.settings.limit or inf, state.rejected_bytes - 1
    ):
        return None
    unseen = len(prefix.media.plan.out) if prefix.media else 0
    return ask._replace(unseen_media=unseen, cache_lost=ask.cache_lost or unseen > 0)


def prefix_as_sent(call: Call, summary: Summary, cut: int, no_media: bool = False) -> Shaped:
    history, state, under = call.history, summary.state, summary.sent_under
    # With no record that it came through here, it went whole if it went at all.
    reserve = under.reserve if was_sent(call, state, cut) else 0
    settings = replace(state.settings, limit=under.limit, window=under.window, reserve=reserve)
    # A summary of placeholders would lose those replies for good.
    state = replace(state, settings=settings, overrides=replace(state.overrides, cleared=0))
    return shape(call, state, history.with_messages(history.messages[:cut]), no_media)


def was_sent(call: Call, state: CallState, end: int) -> bool:
    return any(trace.given == end - call.history.lead for trace in state.traces)


def _is_light_enough(call: Call, summary: Summary, prefix: Shaped, ask: Ask) -> bool:
    state = summary.state
    if not was_sent(call, state, ask.cut):
        if prefix.media and "limit" in prefix.media.plan.causes:
            return False
    elif not state.settings.limit or any(
        e.setting == "limit" and not e.stated for e in state.learned
    ):
        return ask.request.bytes < state.rejected_bytes  # a guess may be far too low
    return prefix.sent.bytes < compact.image_ceiling(state.settings)


def _asking(call: Call, summary: Summary, shaped: Shaped, cut: int) -> Ask | None:
    """`shaped` with the instruction, if the window leaves room for the answer."""
    state, settings, prefix = summary.state, summary.state.settings, shaped.sent
    format, words = prefix.format, _instruction(summary)
    tokens = _core.tokens(words) + 20
    if settings.window:
        tokens += state.anchored_tokens(prefix) or int(prefix.total_tokens * summary.scale)
    if tokens + 2 * compact.summary_words(settings) > 0.98 * (settings.window or inf):
        return None
    if summary.sees_prompt:
        prefix = carry_marker(call.history, cut, prefix)
    else:
        prefix = _without_prompt(prefix, settings)
    messages, last = prefix.messages, format.role(prefix.messages[-1])
    is_strict = last == "tool" and _TAKES_NO_USER_AFTER_TOOL.search(prefix.frame.model)
    if summary.bridged or is_strict or last == "system":
        messages = [*messages, format.model_message("Understood.")]
    request = prefix.with_messages(format.append_user(messages, words))
    if tools_off := summary.tools_off or format.is_constrained(request.request):
        if (plain := format.text_only(request.request)) is None:
            return None
        request = request.with_request(plain)
    most = sum(shaped.view.sizes[shaped.view.lead :])
    cache_lost = tools_off or not summary.sees_prompt or bool(summary.model)
    return Ask(_finished(summary, request, tokens), cut, words, most, cache_lost=cache_lost)


def _without_prompt(history: History, settings: Settings) -> History:
    format, messages = history.format, history.messages[history.lead :]
    if settings.bound_thinking:
        messages = list(filter(None, map(format.unsigned, messages)))
    return history.with_request(
        format.without_prompt({**history.request, format.history_key: messages})
    )


def _finished(summary: Summary, request: History, tokens: int) -> History:
    """`request` set to give one reply, in what the window leaves after its `tokens`."""
    format, settings, body = request.format, summary.state.settings, request.request
    cap = max(16, min(settings.summary_tokens, int(0.98 * (settings.window or 2**31)) - tokens))
    body = format.for_summary(body, cap + format.thinking_budget(body) if summary.capped else None)
    if summary.model:
        body = {**body, format.model_key: summary.model}
    return without_surrogates(request.with_request(body))


def unstreamed(request: History) -> dict[str, object]:
    return without(request.request, *request.format.stream_keys)


# What its answer leads to


def text_of(summary: Summary, ask: Ask, answer: Reply | str) -> str | Junk:
    """The summary in an answer, as it may be stored. The application's own is trusted."""
    if isinstance(answer, str):
        text = without_tags(answer)[0] or Junk("empty")
    else:
        text = summary_in(answer, ask.instruction, summary.second_try, ask.most_bytes)
    if isinstance(text, Junk):
        return text
    return redacted(text, summary.state.settings.redact).encode(errors="replace").decode()


def after_junk(summary: Summary, junk: Junk) -> Summary | Failed:
    if summary.second_try:
        return Failed(f"the reply was {junk.why}")
    return replace(summary, second_try=True, tools_off=not junk.lacks_only_tags)


def after_piece(summary: Summary, text: str) -> Summary:
    return replace(summary, done=summary.done + 1, so_far=text, second_try=False)


def after_failure(
    call: Call, summary: Summary, ask: Ask, cause: Failure | Exception, now: float
) -> Summary | Failed:
    status, sends_left = getattr(cause, "status", None), MOST_SENDS - 1 - summary.rejections
    again = replace(summary, rejections=summary.rejections + 1)
    is_about_form = isinstance(cause, TypeError | ValueError)  # an SDK's own check of the cap
    if isinstance(cause, Rejected) and status != 502 and sends_left:
        recovery = recover(call, summary.state, ask.request, cause, sends_left, now)
        if recovery.needs:
            too_large = summary.too_large if recovery.needs == "a change" else ask.request.bytes
            return replace(again, state=recovery.state, pieces=None, too_large=too_large)
        if not summary.bridged and mentions("role_order", status, cause.body):
            return replace(again, bridged=True)
        is_about_form = status in (400, 422)
    if summary.rolling and summary.model:
        return replace(summary, model=None)
    if is_about_form and summary.capped:
        return replace(summary, capped=False)
    if is_about_form and isinstance(cause, Rejected) and not summary.in_pieces:
        return replace(summary, in_pieces=True)
    is_final = (
        isinstance(cause, Rejected) and 400 <= (status or 0) < 500 and status not in (408, 409, 429)
    )
    return Failed(_described(cause), cause, is_curable=not is_final)


def _described(cause: Failure | Exception) -> str:
    error = cause if isinstance(cause, Exception) else cause.error
    if isinstance(error, ByteBudgetError):
        return str(error)
    status = None if isinstance(cause, Exception) else cause.status
    return (type(error).__name__ if error else "an error") + (
        f", status {status}" if status else ""
    )


def checkpoint_of(call: Call, summary: Summary, ask: Ask, text: str, sent: Shaped) -> Checkpoint:
    """Args: sent: The request whose offloaded media are to stay so."""
    history, base, lead = call.history, summary.state.checkpoint, call.history.lead
    pinned = set(open_steps(history, ask.cut))
    unseen_chars, unseen_media = (base.unseen_chars, base.unseen_media) if base else (0, 0)
    if summary.pieces:  # a transcript cannot show what only the provider can read
        replaced = [
            *(lead + index for index in (base.pinned if base else ())),
            *range(lead + (base.cut if base else 0), ask.cut),
        ]
        pinned.update(i for i in replaced if history.format.is_sealed(history.messages[i]))
        unseen_chars += summary.pieces.unseen_chars
    saw_prompt = (summary.sees_prompt and not summary.pieces) or bool(base and base.prompt)
    caused_at = len(compact.without_prefill(history).messages) - lead
    return Checkpoint(
        summary=rolling.trimmed(text, summary.state.settings) if summary.rolling else text,
        cut=ask.cut - lead,
        made_at=call.length + 2 * summary.rolling,  # with the answer and the next question
        caused_at=caused_at,
        cause=call.keys.cause(caused_at),
        prompt=call.keys.prompt if saw_prompt else b"",
        rolling=summary.rolling,
        pinned=tuple(index - lead for index in sorted(pinned)),
        offloaded=sent.offloaded_after(ask.cut),
        unseen_chars=unseen_chars,
        unseen_media=unseen_media + ask.unseen_media,
    )
