"""Compaction: the requests that get a summary, and the checkpoint that it becomes."""

from copy import copy
from math import inf

from msgspec.structs import replace

from bytebudget import _core
from bytebudget.cache.breakpoints import carry_marker
from bytebudget.events import Event
from bytebudget.guard.call import Call
from bytebudget.guard.flow import Flow
from bytebudget.guard.records import STEPS_BACK
from bytebudget.guard.recovery import MOST_SENDS, Recovery
from bytebudget.guard.shaping import Extremes, Shaped
from bytebudget.guard.summaries import (
    ask,
    ask_in_pieces,
    describe,
    for_model,
    is_about_form,
    recent_attempt,
    with_output_cap,
)
from bytebudget.guard.triggers import MANUAL, Cause
from bytebudget.history import compact
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.model import History
from bytebudget.history.transcript import transcript
from bytebudget.history.weight import Weight
from bytebudget.limits.settings import Settings, show_size


class Compaction:
    """One try at a checkpoint. Each request that fails gives way to a costlier, surer one."""

    def __init__(self, call: Call, recovery: Recovery, cause: Cause, sent_under: Settings) -> None:
        self.main, self.main_recovery, self.cause = call, recovery, cause
        self.sent_under = sent_under
        """The settings that the previous call had."""
        self.other_model = call.settings.summary_model not in (None, call.history.frame.model)
        self.cache_lost = self.other_model or call.context.summarize is not None
        # What another summariser refuses says nothing of the conversation's model.
        self.call = copy(call) if self.cache_lost else call
        self.recovery = Recovery(self.call) if self.cache_lost else recovery
        self.was_tried = False
        self.second_try = False
        self.capped = True

    def if_due(self, shaped: Shaped) -> Flow[Shaped]:
        """Summarise, unless offload serves, it would not help, or it was done a moment ago."""
        call, view, settings = self.main, shaped.view, self.main.settings
        cap = Weight.cap(
            settings.limit, settings.window and int(settings.window / self.cause.scale)
        )
        whole = range(len(view.messages))
        # Text that crowds out the newest image is not offload serving.
        crowded = shaped.media and shaped.media.plan.newest_harmed
        crowded = crowded and view.text_weight(whole).share_of(cap) > settings.min_fill
        serves = call.fits(shaped.sent) and not crowded
        least = view.fixed_weight(view.lead) + view.text_weight(whole[view.starts[-1] :])
        if (serves and self.cause.futile) or least.share_of(cap) >= 1:
            return shaped
        had = call.records.checkpoint
        recent = yield from recent_attempt(call)
        if call.records.checkpoint != had:  # another caller was first
            return (yield from call.work(call.shape))
        no_room = least.share_of(cap) >= settings.trigger_ratio
        if recent and (serves or recent.failed or recent.missed or no_room):
            return shaped
        return (yield from self.run(shaped))

    def run(self, before: Shaped) -> Flow[Shaped]:
        """The request after the summary, or as it was if there is none."""
        call, history = self.main, self.main.history
        cuts = self._cuts()
        if not cuts:
            return before
        self.was_tried = True
        if self.other_model:
            call.warn("summary_model", "summary_model is another model: it will miss the cache.")
        cut, summary = yield from self._summarise(cuts)
        if summary is None:
            self.main_recovery.summary_failed = True
            return (yield from call.work(call.shape))  # its refusals may have changed the limits
        made = yield from call.work(lambda: self._checkpoint(before, cut, summary))
        call.records.checkpoint = yield from call.on_store(lambda: call.records.add(made))
        call.records.note_attempt(failed=False)
        after = yield from call.work(call.shape)
        after.events = [event for event in after.events if event.kind != "checkpoint"]
        call.emit(self._event(before, after, cut - history.lead))
        return after

    def _checkpoint(self, before: Shaped, cut: int, summary: str) -> Checkpoint:
        history = self.main.history
        made = compact.checkpoint(history, cut, summary, self.main.settings)
        sent = before if self.cause is MANUAL else self._prefix(history.starts[-1])
        return replace(made, offloaded=sent.offloaded_after(cut))

    def _cuts(self) -> list[int]:
        """Where the new history may resume: at the newest step, or a little before it."""
        call, history = self.call, self.call.history
        starts, done = history.starts, call.records.checkpoint
        if self.cause is not MANUAL and history.roles[-1] == "model":
            starts = starts[:-1]  # a prefill is no step
        earliest = history.lead + (done.cut if done else 0)
        cuts = [start for start in starts[::-1][:STEPS_BACK] if start > earliest]
        window = call.settings.window
        return cuts[:1] + [c for c in cuts[1:] if window and sum(history.tokens[c:]) < window / 2]

    def _summarise(self, cuts: list[int]) -> Flow[tuple[int, str | None]]:
        call, problem = self.call, "refused each time"
        for _ in range(MOST_SENDS):
            cut, prefix, request = yield from call.work(lambda: self._choose(cuts))
            settings = call.settings
            try:
                if request is None:
                    self.cache_lost = True
                    text = yield from call.work(lambda: transcript(prefix.view))  # noqa: B023
                    words = compact.instruction(settings)
                    model = settings.summary_model
                    reply = yield from ask_in_pieces(call, text, words, model, self.capped)
                else:
                    reply = yield from ask(call, request)
            except Exception as error:
                if (yield from call.work(lambda: self.recovery.learn(error))):  # noqa: F821
                    continue
                problem = describe(error)
                if self.second_try or not is_about_form(error):
                    if self.cause is MANUAL:
                        raise
                    break
                self.capped = False
            else:
                flaw = compact.flaw(reply, sum(prefix.view.sizes[prefix.view.lead :]))
                if reply and not flaw:
                    return cut, reply.text
                problem = f"the reply was {flaw}"
                if self.second_try:
                    break
            self.second_try = True
        call.warn("summary_failed", f"No summary could be had ({problem}).")
        return cuts[0], None

    def _prefix(self, cut: int, extremes: Extremes | None = None) -> Shaped:
        """The history before `cut`, as it was sent."""
        call, history, under = self.call, self.call.history, self.sent_under
        # With no record that it came through here, it went whole if it went at all.
        reserve = under.reserve if self._was_sent(cut) else 0
        settings = replace(call.settings, limit=under.limit, window=under.window, reserve=reserve)
        return call.shape(history.with_messages(history.messages[:cut]), settings, extremes)

    def _was_sent(self, cut: int) -> bool:
        given = cut - self.call.history.lead
        return any(trace.given == given for trace in self.call.records.traces)

    def _choose(self, cuts: list[int]) -> tuple[int, Shaped, History | None]:
        """The cut, the history before it, and its request; None if only pieces will do."""
        call = self.call
        for cut in cuts:
            prefix = self._prefix(cut)
            if request := self._request(prefix.sent, cut):
                if self._is_light_enough(prefix, request, cut):
                    return cut, prefix, request
                break
        prefix = self._prefix(cuts[0], Extremes(no_media=True))
        request = self._request(prefix.sent, cuts[0])
        most = min(call.settings.limit or inf, self.recovery.refused_bytes - 1)
        if request is None or request.bytes > most:
            return cuts[0], prefix, None
        if prefix.media and prefix.media.plan.out:
            self.cache_lost = True
            message = compact.WITHOUT_IMAGES.format(show_size(prefix.view.bytes))
            call.warn("summary_without_images", message)
        return cuts[0], prefix, request

    def _is_light_enough(self, prefix: Shaped, request: History, cut: int) -> bool:
        if not self._was_sent(cut):
            if prefix.media and "limit" in prefix.media.plan.causes:
                return False
        elif (lesson := self.recovery.lessons.get("limit")) and not lesson.stated:
            return request.bytes < self.recovery.refused_bytes  # the guess may be far too low
        return prefix.sent.bytes < compact.image_ceiling(self.call.settings)

    def _request(self, prefix: History, cut: int) -> History | None:
        """`prefix` with the instruction, if the window leaves room for the answer."""
        call, settings, format = self.call, self.call.settings, prefix.format
        words = compact.instruction(settings)
        tokens = _core.tokens(words) + 10
        if settings.window:
            anchored = call.records.anchored_tokens(prefix)
            tokens += anchored or int(prefix.total_tokens * self.cause.scale)
        if tokens + 2 * compact.summary_words(settings) > 0.98 * (settings.window or inf):
            return None
        prefix = carry_marker(call.history, cut, prefix)
        request = prefix.with_messages(format.append_user(prefix.messages, words))
        if self.second_try or format.is_constrained(request.frame.request):
            self.cache_lost = True
            if (plain := format.text_only(request.request)) is None:
                return None
            request = request.with_request(plain)
        request = for_model(request, settings.summary_model)
        return with_output_cap(call, request, tokens, self.capped)

    def _event(self, before: Shaped, after: Shaped, count: int) -> Event:
        call, trigger = self.main, self.cause.trigger
        source = trigger.source if trigger else None
        if source and getattr(call.settings, source) != getattr(call.configured, source):
            source = f"learned {source}"
        sizes = f"{show_size(before.view.bytes)} to {show_size(after.sent.bytes)}"
        return Event(
            "compact",
            self.cause.reason,
            f"Summarised {count} messages ({self.cause.reason}; {sizes}).",
            count=count,
            bytes_before=before.view.bytes,
            bytes_after=after.sent.bytes,
            tokens_before=call.tokens(before.view),
            tokens_after=call.tokens(after.sent),
            trigger=trigger.figure if trigger else None,
            source=source,
            cache_lost=self.cache_lost,
        )
