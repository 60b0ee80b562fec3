"""The history that results when a stored summary stands for its start."""

from itertools import groupby, pairwise

from bytebudget._formats.draft import Json
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._plan.quotes import LOST_INSTRUCTIONS, Quotes, room_for_quotes
from bytebudget._plan.reencoding import expected_size
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._request import notes
from bytebudget._request.edits import Drop, Edit, Insert, Replace
from bytebudget._request.index import Index
from bytebudget._request.weight import GRAIN, Weight

_LOST_REQUESTS = "Cut or left out {} parts of the user's first or latest request"
_LOST_MESSAGES = "{} of the user's earlier messages are in the summary alone"


def apply(history: Index, inputs: Inputs) -> Rewrite | None:
    """Leave the system prompt, the summary, what is kept beside it, and all after the cut."""
    call, state = inputs.call, inputs.state
    if not (checkpoint := state.checkpoint):
        return None
    start, cut = history.system_count, call.position(checkpoint.cut)
    since = min(len(history.messages), call.position(checkpoint.made_at))
    room = room_for_quotes(state).at_most(_left_for_quotes(history, inputs, checkpoint, since))
    quotes = Quotes(history, room, state.settings if checkpoint.reencodes else None)
    first = min([*history.user_turns[:1], cut])
    kept = {at for at in range(start, first) if history.roles[at] == "system"}
    kept.update(map(call.position, checkpoint.pinned))
    replaced = [at for at in range(first, cut) if at not in kept]
    kept.update(quotes.instructions(replaced))

    edits = drop_all_but(range(start, cut), kept)
    if not checkpoint.rolling:  # a rolling summary goes inside the current question
        content = checkpoint.text or _content(checkpoint, quotes, replaced)
        summary = history.format.user_message(content)
        free = replaced or [at for at in range(start, cut) if at not in kept]
        edits.append(Replace(free[0], summary) if free else Insert(cut - 1, [summary]))
    notices = [
        Notice("checkpoint", "stored", "A summary stands for {} messages", checkpoint.cut, since),
        Notice("cut", "instruction", LOST_INSTRUCTIONS, quotes.lost_instructions, since),
        Notice("cut", "request", _LOST_REQUESTS, quotes.lost_requests, since),
        Notice("cut", "quote", _LOST_MESSAGES, quotes.lost_messages, since),
    ]
    return Rewrite(edits, [notice for notice in notices if notice.total], since)


def drop_all_but(span: range, kept: set[int]) -> list[Edit]:
    edges = [span.start - 1, *sorted(kept.intersection(span)), span.stop]
    return [Drop(range(left + 1, right)) for left, right in pairwise(edges)]


def place_instructions(history: Index, inputs: Inputs) -> Rewrite | None:
    """What is kept from later in the history may not open it, so it follows the first question."""
    given = inputs.call.index
    if history is given or not (history.user_turns and given.user_turns):
        return None
    first = history.user_turns[0]
    early = [at for at in range(given.user_turns[0], first) if history.roles[at] != "gone"]
    if not early:
        return None
    moved = Insert(history.call_of(first) - 1, [history.messages[at] for at in early])
    return Rewrite([Drop(range(early[0], first)), moved])


def _left_for_quotes(history: Index, inputs: Inputs, checkpoint: Checkpoint, end: int) -> Weight:
    """The quotes give way to the step that the first call to use the checkpoint had to carry."""
    settings, cut = inputs.state.settings, inputs.call.position(checkpoint.cut)
    needed = history.fixed_weight(history.system_count) + history.text_weight(range(cut, end))
    for media in history.media:
        if media.from_user and cut <= media.path[0] < end:
            size = expected_size(history, media, settings if checkpoint.reencodes else None)
            needed += Weight(size, history.tokens_of(media))
    window = settings.window and int(settings.window / inputs.state.overrides.scale)
    cap = Weight.cap(settings.limit, window) * (1 - 4 * GRAIN)
    return cap.left_by(needed + history.weigh(checkpoint.summary))


def _content(checkpoint: Checkpoint, quotes: Quotes, replaced: list[int]) -> str | list[Json]:
    words = quotes.users_words(replaced)
    gaps = {
        "Its writer did not see {} characters of them.": checkpoint.unseen_chars,
        "Its writer did not see {} of their images or files.": checkpoint.unseen_media,
        "{} of the system messages did not fit beside it.": quotes.lost_instructions,
        "{} of the user's messages did not fit beside it.": quotes.lost_messages,
    }
    heading = " ".join(
        [
            f"{notes.PREFIX} {checkpoint.cut} earlier messages were replaced by this summary.",
            *(gap.format(count) for gap, count in gaps.items() if count),
        ]
    )
    sections = [f"{heading}]\n{notes.escaped(checkpoint.summary)}", *quotes.ids(replaced), *words]
    parts: list[Json] = []
    for is_text, run in groupby(sections, lambda section: isinstance(section, str)):
        if is_text:
            parts.append(quotes.history.format.text_part("\n\n".join(map(str, run))))
        else:
            parts += (part for part in run if isinstance(part, dict))
    return parts if len(parts) > 1 else str(parts[0]["text"])


def open_steps(history: Index, cut: int) -> list[int]:
    """The messages before `cut` that a result after it may still need.

    A tool that runs in the background, or on the server, is answered steps later. Its step has to
    stay, and so does each step that shares a call with one that stays.
    """
    format, messages = history.format, history.messages
    steps = [step for step in history.steps() if step.start < cut]
    linked: dict[range, set[range]] = {step: set() for step in steps}
    made_in: dict[object, range] = {}
    unanswered = set()
    for step in steps:
        for at in range(step.start, min(step.stop, cut)):
            for call_id, _ in format.calls(messages[at]):
                made_in[call_id] = step
                unanswered.add(call_id)
            for call_id, last in format.answers(messages[at]):
                if call_id in made_in:
                    linked[step].add(made_in[call_id])
                    linked[made_in[call_id]].add(step)
                if last:
                    unanswered.discard(call_id)
    staying = {made_in[call_id] for call_id in unanswered if call_id is not None}
    reached = list(staying)
    for step in reached:
        reached += linked[step] - staying
        staying |= linked[step]
    return sorted(at for step in staying for at in step if at < cut)
