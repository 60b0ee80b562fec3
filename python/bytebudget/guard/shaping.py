"""From the caller's history to the one that is sent. The same inputs give the same bytes."""

from dataclasses import dataclass, field
from typing import Any

from bytebudget.cache.breakpoints import with_breakpoints
from bytebudget.events import Event, EventKind
from bytebudget.formats.draft import Path
from bytebudget.formats.media import Media
from bytebudget.guard.call import Call
from bytebudget.guard.mending import MediaEdits, Unwanted, edit_media
from bytebudget.guard.state import CallState
from bytebudget.history import cuts, notes, rolling
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.compact import quote_room
from bytebudget.history.model import History
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import show_size

_LOST_INSTRUCTIONS = "Left out {} system messages for which there is no room"


@dataclass(slots=True)
class Shaped:
    given: History
    sent: History
    view: History
    """The history after its checkpoint and cuts, with all of its media."""
    media: MediaEdits | None = None
    events: list[Event] = field(default_factory=list)
    chars: int = 0
    """Under "rolling", the characters since the checkpoint."""
    since_edit: int | None = None
    """How many messages at the end came after the last edit of what had been sent."""

    def report(
        self, before: History, kind: EventKind, reason: str, what: str, count: int, age: int
    ) -> None:
        """Note the edit that made `sent` out of `before`, first made `age` messages ago."""
        sizes = f"{show_size(before.bytes)} to {show_size(self.sent.bytes)}"
        self.events.append(
            Event(
                kind,
                reason,
                f"{what.format(count)} ({sizes}).",
                count=count,
                bytes_before=before.bytes,
                bytes_after=self.sent.bytes,
                cache_lost=age == 0 and (kind in ("offload", "drop") or reason == "many_images"),
                repeated=age > 0,
            )
        )

    def edited(self, age: int) -> None:
        self.since_edit = age if self.since_edit is None else min(age, self.since_edit)

    def index_of(self, position: int) -> int:
        """Where a position of the caller's history is in `sent`. Edits keep the end in place."""
        return max(
            0, len(self.sent.messages) - len(self.given.messages) + self.given.lead + position
        )

    def offloaded_after(self, cut: int) -> tuple[tuple[int, str], ...]:
        """The media left out of the messages from `cut` on, as a checkpoint remembers them."""
        shift = len(self.given.messages) - len(self.view.messages)
        return tuple(
            (media.path[0] + shift - self.given.lead, notes.content_id(media))
            for media in (self.media.plan.out if self.media else ())
            if media.path[0] + shift >= cut
        )


def shape(
    call: Call, state: CallState, prefix: History | None = None, no_media: bool = False
) -> Shaped:
    """The request as it would go now, or the `prefix` of it that a summary is asked for.

    It is edited for the window only if that is passed: an edit can go by estimates alone.
    """
    history, settings = prefix or call.history, state.settings
    shaped = _shape(call, state, history, None, no_media)
    if not settings.window:
        return shaped
    window = max(1, int(settings.window / state.overrides.scale))
    # Other caps make the request shrink and grow, and what went for the window must stay gone.
    offloaded = shaped.media and shaped.media.plan.causes
    if state.tokens(shaped.sent) > settings.window or (
        offloaded and shaped.view.total_tokens > window
    ):
        return _shape(call, state, history, window, no_media)
    return shaped


def _shape(
    call: Call, state: CallState, history: History, window: int | None, no_media: bool
) -> Shaped:
    shaped, settings, overrides = Shaped(history, history, history), state.settings, state.overrides
    rolls = settings.strategy == "rolling"
    if state.checkpoint:
        _apply(shaped, state, state.checkpoint)
    if rolls and not history.is_partial:
        _roll(shaped, state)
    if overrides.cleared:
        what = "Replaced {} characters of the model's oldest replies, for want of a summary"
        cleared = cuts.clear_replies(shaped.sent, shaped.index_of(overrides.cleared))
        _cut(shaped, cleared, "drop", "no_summary", what)
    rejected = [shaped.index_of(position) for position in overrides.rejected_at]
    is_answered = history is not call.history
    if window or shaped.sent.bytes > settings.budget:
        _cut_oversized(shaped, state, window, rejected, is_answered)
    shaped.view = view = shaped.sent
    if view.media:
        moved_on = (
            (len(view.messages),) if is_answered else view.moved_on(rejected, state.old_parts)
        )
        _edit_media(call, shaped, state, window, no_media, moved_on)
    if overrides.edited_at:
        shaped.edited(max(0, len(history.messages) - history.lead - overrides.edited_at))
    if settings.bound_thinking and shaped.since_edit is not None:
        _unsign(shaped, shaped.since_edit)
    # An escape carries a lone surrogate, and UTF-8 does not.
    is_escaped = history.frame.dialect.ensure_ascii or call.endpoint.given_bytes
    if shaped.sent.has_surrogate and (overrides.rejects_surrogates or not is_escaped):
        _replace_surrogates(shaped)
    if rolls if settings.breakpoints is None else settings.breakpoints:
        sent = shaped.sent
        end = sent.questions[-1] if rolls and sent.questions else len(sent.messages)
        marked = with_breakpoints(sent, end)
        # Marking adds a few bytes, which must not be what takes a request over.
        most = settings.budget if sent.media else settings.limit
        shaped.sent = sent if most and marked.bytes > most else marked
    return shaped


def _apply(shaped: Shaped, state: CallState, checkpoint: Checkpoint) -> None:
    history, settings, scale = shaped.sent, state.settings, state.overrides.scale
    age = max(0, len(history.messages) - history.lead - checkpoint.made_at)
    cap = Weight.cap(settings.limit, settings.window and int(settings.window / scale))
    shaped.sent, quotes = checkpoint.apply(history, quote_room(settings, scale), cap)
    shaped.edited(age)
    shaped.report(
        history, "checkpoint", "stored", "A summary stands for {} messages", checkpoint.cut, age
    )
    for reason, what, count in (
        ("instruction", _LOST_INSTRUCTIONS, quotes.lost_instructions),
        (
            "request",
            "Cut or left out {} parts of the user's first or latest request",
            quotes.lost_requests,
        ),
        (
            "quote",
            "{} of the user's earlier messages are in the summary alone",
            quotes.lost_messages,
        ),
    ):
        if count:
            shaped.report(history, "cut", reason, what, count, age)


def _age(history: History, index: int) -> int:
    return len(history.messages) - history.call_of(index)


def _roll(shaped: Shaped, state: CallState) -> None:
    before, checkpoint = shaped.sent, state.checkpoint
    summary = checkpoint.summary or checkpoint.text if checkpoint and checkpoint.rolling else None
    room = quote_room(state.settings, state.overrides.scale)
    tail = rolling.bounded(before, summary, state.settings, state.least_tail, room)
    shaped.sent, shaped.chars = tail.history, tail.chars
    if tail.history is before:
        return
    age = _age(before, before.questions[-1])
    shaped.edited(age)
    if tail.cut:
        what = "Cut {} characters from long messages"
        shaped.report(before, "cut", "message_chars", what, tail.cut, age)
    if tail.dropped:
        what = "Dropped {} messages that no summary covers yet"
        shaped.report(before, "drop", "history_budget", what, tail.dropped, age)
    if tail.lost_instructions:
        shaped.report(before, "cut", "instruction", _LOST_INSTRUCTIONS, tail.lost_instructions, age)


def _cut_oversized(
    shaped: Shaped, state: CallState, window: int | None, rejected: list[int], is_answered: bool
) -> None:
    settings, history = state.settings, shaped.sent
    cap, compacts = Weight.cap(settings.limit, window), settings.strategy == "compact"
    moved_on = (
        (len(history.messages) - 1,) if is_answered else history.moved_on(rejected, state.old_parts)
    )
    pastes = cuts.cut_pastes(history, cap, settings.min_fill, moved_on, rejected, compacts)
    _cut(shaped, pastes, "cut", "paste", "Cut {} characters from a user's message that cannot fit")
    if compacts:
        results = cuts.cut_results(shaped.sent, cap, settings.min_fill)
        what = "Cut {} characters from tool results that could not fit"
        _cut(shaped, results, "cut", "oversized_step", what)


def _cut(shaped: Shaped, cut: cuts.Cut, kind: EventKind, reason: str, what: str) -> None:
    before, (shaped.sent, lost) = shaped.sent, cut
    if lost:
        age = _age(before, max(lost))
        shaped.report(before, kind, reason, what, sum(lost.values()), age)
        if any(before.roles[index] == "model" for index in lost):  # its thinking saw it whole
            shaped.edited(age)


def _edit_media(
    call: Call, shaped: Shaped, state: CallState, window: int | None, no_media: bool, moved_on: Path
) -> None:
    view, given, checkpoint, overrides = (
        shaped.view,
        shaped.given,
        state.checkpoint,
        state.overrides,
    )
    gone: list[Media] = []
    if no_media:
        gone = [media for media in view.media if media.removable and media.text is None]
        shaped.edited(0)
    elif checkpoint and checkpoint.offloaded:
        shift = len(given.messages) - len(view.messages) - given.lead
        earlier = set(checkpoint.offloaded)
        gone = [m for m in view.media if (m.path[0] + shift, notes.content_id(m)) in earlier]
    unwanted = Unwanted(
        gone, overrides.rejected_media, overrides.unsupported, moved_on, bool(state.learned)
    )
    edits = shaped.media = edit_media(view, state.settings, window, unwanted, call.keys.seed)
    if edits.history is view:
        return
    shaped.sent = edits.history
    age = len(view.messages) - edits.edited_at
    if edits.edited_at:
        shaped.edited(age)
    if count := len(edits.plan.out.keys() - edits.refused):
        cause = max(edits.plan.causes, key=edits.plan.causes.__getitem__, default="earlier")
        shaped.report(view, "offload", cause, "Left out {} images or files", count, age)

    def report(kind: EventKind, reason: str, what: str, media: list[Media]) -> None:
        if media:
            newest = max(item.path[0] for item in media)
            shaped.report(view, kind, reason, what, len(media), _age(view, newest))

    report("repair", "refused", "Left out {} images or files that would be refused", edits.refused)
    report("cut", "paste", "Left out {} attachments that cannot fit", edits.plan.unseen)
    report("inline", "remote", "Inlined {} remote images", edits.inlined)
    for reason in dict.fromkeys(edits.repaired.values()):
        mended = [media for media, why in edits.repaired.items() if why == reason]
        report("repair", reason, f"Mended {{}} images: {reason}", mended)
    if edits.rescaled_at:
        what = "With {} images, earlier ones were scaled to a lower pixel cap"
        age = len(view.messages) - edits.rescaled_at
        shaped.report(view, "repair", "many_images", what, len(shaped.sent.images), age)


def _unsign(shaped: Shaped, age: int) -> None:
    """Thinking that is bound to the history before it does not outlive an edit of that.

    All of it up to the edit goes, never some from the middle, and it stays gone: the model's later
    thinking is bound to a history without it.
    """
    sent = shaped.sent
    end = max(0, len(sent.messages) - age)
    earlier = list(map(sent.format.unsigned, sent.messages[:end]))
    if count := sum(new is not old for new, old in zip(earlier, sent.messages, strict=False)):
        shaped.sent = sent.with_messages([*filter(None, earlier), *sent.messages[end:]])
        what = "Left out the thinking of {} messages, which an edit had invalidated"
        shaped.report(sent, "unsign", "bound_thinking", what, count, age)


def without_surrogates(history: History) -> History:
    return history.with_request(_cleaned(history.request)) if history.has_surrogate else history


def _replace_surrogates(shaped: Shaped) -> None:
    before = shaped.sent
    shaped.sent = after = without_surrogates(before)
    changed = [i for i, digest in enumerate(before.digests) if digest != after.digests[i]]
    what = "Replaced halves of characters, which cannot be sent, in {} messages"
    shaped.report(
        before, "repair", "surrogate", what, len(changed), _age(before, max(changed, default=0))
    )


def _cleaned(value: Any) -> Any:
    """With U+FFFD for each lone surrogate. Two that make a pair become their character."""
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
