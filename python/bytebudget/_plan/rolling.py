"""A chat as a short summary, a bounded tail, and the current question."""

from bytebudget._formats.draft import GONE
from bytebudget._plan.cuts import Cut, cut_to, results_in, texts_in
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._plan.quotes import LOST_INSTRUCTIONS, Quotes, room_for_quotes
from bytebudget._plan.triggers import history_budget
from bytebudget._request import notes
from bytebudget._request.codec import as_text
from bytebudget._request.edits import Drop, Edit, Replace
from bytebudget._request.index import Index

_HEADING = f"{notes.PREFIX} summary of the earlier conversation.]"
_DROPPED = "Dropped {} messages that no summary covers yet"


def bound_tail(history: Index, inputs: Inputs) -> Rewrite | None:
    """Hold the messages before the current question to the budget, and give it the summary."""
    state, settings, roles = inputs.state, inputs.state.settings, history.roles
    if history.is_partial or not history.user_turns:
        return None
    current, chars, cuts = history.user_turns[-1], [0] * len(roles), list[Cut]()
    for at in range(history.system_count, len(roles)):
        if roles[at] not in ("system", "gone"):
            chars[at], own = _capped(history, at, settings.message_chars, may_cut=at < current)
            cuts += own

    budget = -1 if state.least_tail else history_budget(settings.window)
    dropped, total = set[int](), sum(chars[:current])
    for span in _droppable(history) if total > budget else ():
        if total > budget:
            dropped.update(at for at in span if history.messages[at] is not GONE)
            total -= sum(chars[span.start : span.stop])
    cuts = [cut for cut in cuts if cut.after.path[0] not in dropped]
    quotes = Quotes(history, room_for_quotes(state))
    gone = dropped.difference(quotes.instructions(sorted(dropped)))
    edits: list[Edit] = [*(cut.after for cut in cuts), *(Drop(range(at, at + 1)) for at in gone)]

    checkpoint = state.checkpoint
    summary = checkpoint and checkpoint.rolling and (checkpoint.summary or checkpoint.text)
    preface = [f"{_HEADING}\n{notes.escaped(summary)}"] if summary else []
    preface += [notes.messages_left_out(len(dropped))] if dropped else []
    if preface:
        text = "\n\n".join([*preface, f"{notes.PREFIX} the user's message follows.]\n"])
        edits.append(Replace(current, history.format.prepend_text(history.messages[current], text)))
    since, lost = history.call_of(current), sum(cut.lost for cut in cuts)
    notices = [
        Notice("cut", "message_chars", "Cut {} characters from long messages", lost, since),
        Notice("drop", "history_budget", _DROPPED, len(dropped), since),
        Notice("cut", "instruction", LOST_INSTRUCTIONS, quotes.lost_instructions, since),
    ]
    return Rewrite(edits, [n for n in notices if n.total], since if edits else 0, sum(chars))


def _capped(history: Index, at: int, max_chars: int, may_cut: bool) -> tuple[int, list[Cut]]:
    """The characters that a message counts for, and its cuts."""
    format, message = history.format, history.messages[at]
    written, results = texts_in(history, [at]), results_in(history, [at])
    lengths = [len(each.text) for each in written + results if not notes.is_placeholder(each.text)]
    calls = sum(len(as_text(call)) for _, call in format.calls(message))
    if sum(lengths) <= max_chars or not may_cut:
        return min(max_chars, sum(lengths)) + calls, []
    if format.is_signed(message) or any(notes.is_ours(each.text) for each in written):
        return sum(lengths) + calls, []
    cuts = cut_to(written + results, max(100, notes.fair_share(lengths, max_chars)))
    return sum(lengths) - sum(cut.lost for cut in cuts) + calls, cuts


def _droppable(history: Index) -> list[range]:
    """What may go, in order: whole turns, then the tool steps of the last finished turn."""
    *earlier, current = history.user_turns
    if not earlier:
        return []
    steps = [step for step in history.steps() if earlier[-1] < step.start < current][:-1]
    edges = [history.system_count, *earlier[1:]]
    if "system" in history.roles[history.system_count : earlier[0]]:  # the prompt, after a greeting
        edges[0] = earlier[0]
    spans = [*map(range, edges, edges[1:]), *steps]
    return [span for span in spans if _is_closed(history, span)]


def _is_closed(history: Index, span: range) -> bool:
    """Whether each call in `span` ends in it, and each result in it has its call there."""
    format, messages = history.format, history.messages[span.start : span.stop]
    calls = {call_id for message in messages for call_id, _ in format.calls(message)}
    answers = dict(answer for message in messages for answer in format.answers(message))
    return calls == answers.keys() and all(answers.values())
