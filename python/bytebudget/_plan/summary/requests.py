"""One try at a summary: which request to make next.

Each request that fails gives way to a costlier, surer one: first the previous call's request with
an instruction added, then that with tools off, then a transcript in pieces.
"""

from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from bytebudget import _core
from bytebudget._config.settings import DEFAULT_BUDGET, Settings
from bytebudget._formats.draft import GONE
from bytebudget._plan.cache_markers import carried_marker
from bytebudget._plan.call import Call
from bytebudget._plan.needs import Planning
from bytebudget._plan.passes import Inputs
from bytebudget._plan.planner import Plan, plan_edits
from bytebudget._plan.repairs import thinking_edits
from bytebudget._plan.state import CallState
from bytebudget._plan.summary.instructions import FORM, REMINDER, instruction, summary_words
from bytebudget._plan.summary.transcript import Pieces, dialogue, pieces, transcript
from bytebudget._plan.triggers import UNKNOWN_WINDOW
from bytebudget._request import notes
from bytebudget._request.edits import Drop, SetFields, encodable
from bytebudget._request.index import Index
from bytebudget._request.weight import Weight

_MARGIN = 64_000


class Summary(Struct, frozen=True, kw_only=True):
    """How far a try has come."""

    state: CallState
    """For its own requests. Its checkpoint is the one that the summary carries on from."""
    sent_under: Settings
    """The settings that the previous call had."""
    cuts: tuple[int, ...]
    """The positions at which the new history may resume, best first."""
    sees_prompt: bool = True
    rolling: bool = False
    in_background: bool = False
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

    request: Index
    cut: int
    instruction: str
    max_bytes: float
    """What a summary has to be smaller than."""
    is_last: bool = True
    unseen_media: int = 0
    cache_lost: bool = True
    prefix: Plan | None = None
    """The history before the cut as it was sent, if that is what it asks about."""


def next_ask(call: Call, summary: Summary) -> Planning[tuple[Summary, Ask]]:
    ask = None if summary.in_pieces else (yield from _in_place(call, summary))
    if ask and ask.request.bytes < summary.too_large:
        return summary, ask
    history, cut, base = call.index, summary.cuts[0], summary.state.checkpoint
    span = range(call.position(base.cut if base else 0), cut)
    earlier, words = (base and (base.summary or base.text)) or "", _instruction(summary)
    if summary.pieces is None:
        lines = (dialogue if summary.rolling else transcript)(history, span)
        found = pieces(history, lines, _piece_room(call, summary, earlier))
        summary = replace(summary, in_pieces=True, pieces=found, done=0, so_far=earlier)
    assert summary.pieces
    text = f"{_carrying_on(summary.so_far)}{summary.pieces.texts[summary.done]}{words}"
    request = history.with_body(history.format.standalone(history.envelope.fields, text))
    request = _finished(summary, request, request.total_tokens)
    media = sum(m.text is None and m.path[0] in span for m in history.media)
    max_bytes = sum(history.sizes[span.start : cut]) + len(earlier)
    is_last = summary.done + 1 == len(summary.pieces.texts)
    return summary, Ask(request, cut, words, max_bytes, is_last, media)


def image_ceiling(settings: Settings) -> int:
    """The size from which a request for a summary goes without its images."""
    limit = settings.limit
    return limit - min(_MARGIN, limit // 10) if limit else DEFAULT_BUDGET


def without_prefill(history: Index) -> int:
    """Where `history` ends without a reply that the caller has begun, or that awaits results."""
    format, last = history.format, history.messages[-1:]
    if last and history.roles[-1] == "model" and (format.is_prefill(*last) or format.calls(*last)):
        return max(history.starts, default=0)
    return len(history.messages)


def _instruction(summary: Summary) -> str:
    form = FORM + REMINDER * summary.second_try
    return instruction(summary.state.settings, form, summary.rolling)


def _carrying_on(summary: str) -> str:
    """What opens the text to summarise when its start has been summarised already."""
    before, after = f"{notes.PREFIX} summary of what came before.]", f"{notes.PREFIX} it went on.]"
    return f"{before}\n{notes.escaped(summary)}\n\n{after}\n" if summary else ""


def _piece_room(call: Call, summary: Summary, earlier: str) -> Weight:
    state, settings = summary.state, summary.state.settings
    window = (settings.window or UNKNOWN_WINDOW) / max(summary.scale, state.overrides.scale)
    # A guess leans high, and each piece that is rejected costs one of a few sends.
    cap = Weight(settings.budget, 0.85 * window) * 0.5 ** max(0, summary.rejections - 1)
    carried = max(8 * summary_words(settings), len(earlier))
    room = cap - call.index.weigh(_instruction(summary) + REMINDER + _carrying_on(" "))
    room -= Weight(2 * carried + 500, carried // 2)
    return room.at_least(cap * 0.25)


def _in_place(call: Call, summary: Summary) -> Planning[Ask | None]:
    """The history before a cut as it was sent, or else without its media. None if neither fits."""
    history, state = call.index, summary.state
    cuts = [c for c in summary.cuts if not history.format.awaits_server(history.messages[:c])]
    for cut in cuts:
        prefix = yield from prefix_as_sent(call, summary, cut)
        if ask := _asking(call, summary, prefix, cut):
            if _is_light_enough(call, state, prefix, ask):
                return ask._replace(prefix=prefix)
            break
    if not cuts:
        return None
    prefix = yield from prefix_as_sent(call, summary, cuts[0], no_media=True)
    ask = _asking(call, summary, prefix, cuts[0])
    if not ask or ask.request.bytes > min(state.settings.limit or inf, state.rejected_bytes - 1):
        return None
    unseen = len(prefix.media.eviction.out) if prefix.media else 0
    return ask._replace(unseen_media=unseen, cache_lost=ask.cache_lost or unseen > 0)


def prefix_as_sent(
    call: Call, summary: Summary, cut: int, no_media: bool = False
) -> Planning[Plan]:
    state, under = summary.state, summary.sent_under
    # With no record that it came through here, it went whole if it went at all.
    reserve = under.reserve if state.was_sent(call.stored(cut)) else 0
    settings = replace(state.settings, limit=under.limit, window=under.window, reserve=reserve)
    # A summary of placeholders would lose those replies for good.
    state = replace(state, settings=settings, overrides=replace(state.overrides, cleared=0))
    inputs = Inputs(call, state, is_prefix=True, no_media=no_media)
    return (yield from plan_edits(call.index.before(cut), inputs))


def _is_light_enough(call: Call, state: CallState, prefix: Plan, ask: Ask) -> bool:
    is_guessed = any(limit.setting == "limit" and not limit.stated for limit in state.learned)
    if not state.was_sent(call.stored(ask.cut)):
        if prefix.media and "limit" in prefix.media.eviction.causes:
            return False
    elif is_guessed or not state.settings.limit:
        return ask.request.bytes < state.rejected_bytes  # a guess may be far too low
    return prefix.sent.bytes < image_ceiling(state.settings)


def _asking(call: Call, summary: Summary, plan: Plan, cut: int) -> Ask | None:
    """The planned prefix with the instruction, if the window leaves room for the answer."""
    state, settings, prefix = summary.state, summary.state.settings, plan.sent
    format, words = prefix.format, _instruction(summary)
    tokens = _core.tokens(words) + 20
    if settings.window:
        tokens += state.anchored_tokens(prefix) or int(prefix.total_tokens * summary.scale)
    if tokens + 2 * summary_words(settings) > 0.98 * (settings.window or inf):
        return None
    if summary.sees_prompt:
        edits = carried_marker(call.index, cut, prefix)
    else:
        edits = thinking_edits(prefix, len(prefix.messages)) if settings.bound_thinking else []
        edits += Drop(range(prefix.system_count)), SetFields(format.without_prompt(prefix.body))
    request = with_instruction(prefix.after(edits), words, summary.bridged)
    if tools_off := summary.tools_off or format.is_constrained(request.body):
        if (plain := format.text_only(request.body)) is None:
            return None
        request = request.after([SetFields(plain)])
    max_bytes = sum(plan.view.sizes[plan.view.system_count :])
    cache_lost = tools_off or not summary.sees_prompt or bool(summary.model)
    return Ask(_finished(summary, request, tokens), cut, words, max_bytes, cache_lost=cache_lost)


def with_instruction(history: Index, words: str, bridged: bool = False) -> Index:
    """A reply comes before it where the provider takes no user message at that point."""
    format, messages = history.format, [m for m in history.messages if m is not GONE]
    last = format.role(messages[-1]) if messages else "user"
    is_strict = last == "tool" and format.needs_reply_after_results(history.envelope.model)
    if bridged or is_strict or last == "system":
        messages.append(format.model_message("Understood."))
    return history.with_messages(format.append_user(messages, words))


def _finished(summary: Summary, request: Index, tokens: int) -> Index:
    """`request` set to give one reply, in what the window leaves after its `tokens`."""
    format, settings, body = request.format, summary.state.settings, request.body
    cap = max(16, min(settings.summary_tokens, int(0.98 * (settings.window or 2**31)) - tokens))
    body = format.for_summary(body, cap + format.thinking_budget(body) if summary.capped else None)
    if summary.model:
        body = {**body, format.model_key: summary.model}
    if request.has_surrogate:
        return request.with_body(encodable(body))
    return request.after([SetFields(body)])
