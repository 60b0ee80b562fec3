"""The flow that gets one summary and stores it, for compaction and for rolling alike."""

import time
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from bytebudget.events import Event
from bytebudget.formats.base import Reply
from bytebudget.guard import reporting
from bytebudget.guard import summary as policy
from bytebudget.guard.call import Call
from bytebudget.guard.effects import Add, Flow, Load, Send, Summarize
from bytebudget.guard.loading import decode, encode, load_checkpoints, readable
from bytebudget.guard.outcomes import Accepted, Failure
from bytebudget.guard.shaping import Shaped
from bytebudget.guard.state import CallState, Failed
from bytebudget.guard.summary import Ask, Summary
from bytebudget.history.checkpoints import Checkpoint
from bytebudget.history.compact import QUIET_STEPS
from bytebudget.history.summary_text import Junk


class Attempt(msgspec.Struct, frozen=True):
    """A conversation's try at a summary. As stored."""

    length: int
    chain: bytes
    prompt: bytes
    failed: bool


class Recent(NamedTuple):
    failed: bool
    missed: bool
    """Whether it made a checkpoint that this call does not find."""


class Made(NamedTuple):
    checkpoint: Checkpoint
    cache_lost: bool


def look_again(call: Call, state: CallState) -> Flow[tuple[CallState, Recent | None]]:
    """Every checkpoint there is by now, and this conversation's try within its last few steps."""
    keys, history = call.keys.attempts(call.history), call.history
    state, found = yield from load_checkpoints(call, state, keys)
    for attempt in filter(None, (decode(found.get(key), Attempt) for key in reversed(keys))):
        is_prefix = call.keys.chain[attempt.length : attempt.length + 1] == [attempt.chain]
        since = sum(start - history.lead >= attempt.length for start in history.starts)
        if is_prefix and since > QUIET_STEPS:  # steps that repeat look recent for ever
            continue
        used = state.checkpoint is not None and state.checkpoint.made_at >= attempt.length
        is_elsewhere = is_prefix and attempt.prompt != call.keys.prompt and not used
        if is_elsewhere and not (attempt.failed and state.prompt_changed_at):
            # Someone else's, or one that has ceased to serve since the prompt has changed.
            state = replace(state, prompt_changed_at=call.length) if since else state
            continue
        if missed := not (used or attempt.failed):
            call.emit(reporting.CHECKPOINT_MISSED)
        return state, Recent(attempt.failed, missed)
    return state, None


def summarize(
    call: Call, summary: Summary, sent: Shaped | None, deadline: float | None = None
) -> Flow[tuple[Summary, Made | Failed]]:
    """Args: sent: The request whose offloaded media are to stay so, if not the previous call's."""
    _note_attempt(call, failed=True)  # so that it counts even if the caller is cancelled
    while True:
        summary, ask = yield from call.work(partial(policy.next_ask, call, summary))
        key = call.keys.piece(ask.request)
        stored = b"" if ask.is_last else (yield Load([key])).get(key)
        answer = stored.decode() if stored else (yield from _ask(call, summary, ask, deadline))
        if isinstance(answer, Reply | str):
            text = policy.text_of(summary, ask, answer)
            if isinstance(text, Junk):
                after = policy.after_junk(summary, text)
            elif ask.is_last:
                return summary, (yield from _store(call, summary, ask, text, sent))
            else:
                call.context.store.put(key, text.encode())  # so that a retry gets further
                after = policy.after_piece(summary, text)
        elif answer is None:
            after = Failed("its reply is in a format that the guard does not know", unreadable=True)
        else:
            learn = partial(policy.after_failure, call, summary, ask, answer, time.time())
            after = yield from call.work(learn)
            if isinstance(after, Summary) and not isinstance(answer, Exception):
                reporting.summary_rejected(call, summary.state, after.state, ask.request, answer)
        if isinstance(after, Failed):
            return summary, after
        summary = after


def _ask(
    call: Call, summary: Summary, ask: Ask, deadline: float | None
) -> Flow[Reply | str | Failure | Exception | None]:
    timeout = deadline and deadline - time.monotonic()
    try:
        if timeout is not None and timeout <= 0:
            raise TimeoutError
        if call.context.summarize:
            own = yield Summarize(policy.unstreamed(ask.request))
            return own if isinstance(own, str | Failure) else None
        outcome = yield Send(ask.request.request, summary=True, timeout=timeout)
    except Exception as error:
        return error
    if not isinstance(outcome, Accepted) or outcome.response is None:
        return outcome  # type: ignore[no-any-return]
    if isinstance(outcome.reply, str):
        return Reply(outcome.reply, stop="stop")
    reporting.record_usage(call, summary.state, ask.request, outcome.response, summary=True)
    return outcome.response.reply()


def _store(call: Call, summary: Summary, ask: Ask, text: str, sent: Shaped | None) -> Flow[Made]:
    """The first to store a checkpoint wins, so that all callers send the same bytes."""

    def make() -> Checkpoint:
        before = sent or policy.prefix_as_sent(call, summary, call.history.starts[-1])
        return policy.checkpoint_of(call, summary, ask, text, before)

    made = yield from call.work(make)
    under_prompt, under_any = call.keys.checkpoints(made.cut)
    winner = None
    if not made.prompt or call.names_user:
        winner = readable(call, under_any, (yield Add(under_any, encode(made))))
    if winner is None or winner.prompt:
        value = yield Add(under_prompt, encode(winner if winner and winner.cause else made))
        winner = readable(call, under_prompt, value)
    _note_attempt(call, failed=False)
    if ask.unseen_media and not summary.rolling:
        call.emit(reporting.unseen_media(ask.unseen_media))
    if summary.pieces and (unseen := summary.pieces.unseen_chars):
        message = f"The history is too long to summarise whole: {unseen:,} characters were skipped."
        call.emit(Event("cut", "transcript", message, count=unseen))
    return Made(winner or made, ask.cache_lost or call.context.summarize is not None)


def _note_attempt(call: Call, failed: bool) -> None:
    attempt = Attempt(call.length, call.keys.chain[-1], call.keys.prompt, failed)
    call.context.store.put(call.keys.attempts(call.history)[-1], encode(attempt))
