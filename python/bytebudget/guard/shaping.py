"""From the caller's history to the one that is sent. The same inputs give the same bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bytebudget.cache.breakpoints import with_breakpoints
from bytebudget.events import Event, EventKind
from bytebudget.formats.media import Media
from bytebudget.guard.mending import MediaEdits, edit_media
from bytebudget.guard.records import Quirks
from bytebudget.history import notes, rolling
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.compact import without_summary
from bytebudget.history.cuts import cut_results
from bytebudget.history.model import History
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import Settings, show_size


@dataclass(frozen=True, slots=True)
class Extremes:
    """Edits that are made only when asked for."""

    no_media: bool = False
    drop_steps: bool = False
    least_tail: bool = False


USUAL = Extremes()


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

    def offloaded_after(self, cut: int) -> tuple[tuple[int, str], ...]:
        """The media left out of the messages from `cut` on, as a checkpoint remembers them."""
        shift = len(self.given.messages) - len(self.view.messages)
        return tuple(
            (media.path[0] + shift - self.given.lead, notes.content_id(media))
            for media in (self.media.plan.out if self.media else ())
            if media.path[0] + shift >= cut
        )


def shape(
    history: History,
    settings: Settings,
    checkpoint: Checkpoint | None,
    quirks: Quirks,
    count_tokens: Callable[[History], int],
    extremes: Extremes = USUAL,
) -> Shaped:
    """Edit for the window only if it is passed: an edit can go by estimates alone."""
    shaped = _shape(history, settings, checkpoint, quirks, None, extremes)
    if not settings.window:
        return shaped
    window = max(1, int(settings.window / quirks.scale))
    # Other caps make the request shrink and grow, and what went for the window must stay gone.
    offloaded = shaped.media and shaped.media.plan.causes
    if count_tokens(shaped.sent) > settings.window or (
        offloaded and shaped.view.total_tokens > window
    ):
        return _shape(history, settings, checkpoint, quirks, window, extremes)
    return shaped


def _shape(
    history: History,
    settings: Settings,
    checkpoint: Checkpoint | None,
    quirks: Quirks,
    window: int | None,
    extremes: Extremes,
) -> Shaped:
    shaped = Shaped(history, history, history)
    length = len(history.messages) - history.lead
    if checkpoint:
        _apply(shaped, checkpoint, "checkpoint", "stored", "A summary stands for {} messages")
    if settings.strategy == "rolling" and not history.is_partial:
        _roll(shaped, checkpoint, settings, extremes.least_tail)
    elif settings.strategy == "compact" and (window or shaped.sent.bytes > settings.budget):
        _cut(shaped, settings, window, extremes.drop_steps)
    shaped.view = shaped.sent
    if shaped.view.media:
        _edit_media(shaped, checkpoint, settings, quirks, window, extremes.no_media)
    if quirks.unsigned:
        shaped.edited(max(0, length - quirks.unsigned))
    if settings.bound_thinking and shaped.since_edit is not None:
        _unsign(shaped, shaped.since_edit)
    rolls = settings.strategy == "rolling"
    if rolls if settings.breakpoints is None else settings.breakpoints:
        sent = shaped.sent
        end = sent.questions[-1] if rolls and sent.questions else len(sent.messages)
        marked = with_breakpoints(sent, end)
        # Marking adds a few bytes, which must not be what takes a request over.
        most = settings.budget if sent.media else settings.limit
        shaped.sent = sent if most and marked.bytes > most else marked
    return shaped


def _apply(shaped: Shaped, checkpoint: Checkpoint, kind: EventKind, reason: str, what: str) -> None:
    history = shaped.sent
    age = max(0, len(history.messages) - history.lead - checkpoint.made_at)
    shaped.sent = checkpoint.apply(history)
    shaped.report(history, kind, reason, what, checkpoint.cut, age)
    shaped.edited(age)


def _age(history: History, index: int) -> int:
    return len(history.messages) - history.call_of(index)


def _roll(shaped: Shaped, checkpoint: Checkpoint | None, settings: Settings, least: bool) -> None:
    before = shaped.sent
    summary = checkpoint.text if checkpoint and checkpoint.rolling else None
    tail = rolling.bounded(before, summary, settings, least)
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


def _cut(shaped: Shaped, settings: Settings, window: int | None, drop_steps: bool) -> None:
    before, cap = shaped.sent, Weight.cap(settings.limit, window)
    after, lost = cut_results(before, cap, settings.min_fill)
    if lost:
        what = "Cut {} characters from tool results that could not fit"
        shaped.sent, age = after, _age(before, max(lost))
        shaped.report(before, "cut", "oversized_step", what, sum(lost.values()), age)
    if drop_steps and (dropped := without_summary(after, cap, settings)):
        _apply(shaped, dropped, "drop", "no_summary", "Dropped {} messages for want of a summary")


def _edit_media(
    shaped: Shaped,
    checkpoint: Checkpoint | None,
    settings: Settings,
    quirks: Quirks,
    window: int | None,
    no_media: bool,
) -> None:
    view, given = shaped.view, shaped.given
    gone: list[Media] = []
    if no_media:
        gone = [media for media in view.media if media.removable]
        shaped.edited(0)
    elif checkpoint and checkpoint.offloaded:
        shift = len(given.messages) - len(view.messages) - given.lead
        earlier = set(checkpoint.offloaded)
        gone = [m for m in view.media if (m.path[0] + shift, notes.content_id(m)) in earlier]
    edits = shaped.media = edit_media(view, settings, window, gone, quirks.refused)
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
