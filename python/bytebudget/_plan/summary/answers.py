"""What a summariser's answer leads to: another request, a failure or a checkpoint."""

from msgspec.structs import replace

from bytebudget._formats.base import Reply
from bytebudget._plan.call import Call
from bytebudget._plan.checkpoints import open_steps
from bytebudget._plan.needs import Planning
from bytebudget._plan.outcomes import Failure, Rejected
from bytebudget._plan.planner import Plan
from bytebudget._plan.recovery import MAX_SENDS, recover
from bytebudget._plan.state import Failed
from bytebudget._plan.summary.redaction import redacted
from bytebudget._plan.summary.replies import Junk, summary_in, without_tags
from bytebudget._plan.summary.requests import Ask, Summary, without_prefill
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._rejections.classify import mentions
from bytebudget._request import notes
from bytebudget.errors import ByteBudgetError


def text_of(summary: Summary, ask: Ask, answer: Reply | str) -> str | Junk:
    """The summary in an answer, as it may be stored. The application's own is trusted."""
    if isinstance(answer, str):
        text = without_tags(answer)[0] or Junk("empty")
    else:
        text = summary_in(answer, ask.instruction, summary.second_try, ask.max_bytes)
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
) -> Planning[Summary | Failed]:
    status, sends_left = getattr(cause, "status", None), MAX_SENDS - 1 - summary.rejections
    again = replace(summary, rejections=summary.rejections + 1)
    is_about_form = isinstance(cause, TypeError | ValueError)  # an SDK's own check of the cap
    if isinstance(cause, Rejected) and status != 502 and sends_left:
        originals = ask.prefix.originals if ask.prefix else {}
        recovery = yield from recover(
            call, summary.state, ask.request, originals, cause, sends_left, now
        )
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


def checkpoint_of(call: Call, summary: Summary, ask: Ask, text: str, sent: Plan) -> Checkpoint:
    """What `sent` has evicted after the cut stays so."""
    history, base = call.index, summary.state.checkpoint or Checkpoint(cut=0, made_at=0)
    pinned, unseen_chars = set(open_steps(history, ask.cut)), base.unseen_chars
    if summary.pieces:  # a transcript cannot show what only the provider can read
        replaced = [*map(call.position, base.pinned), *range(call.position(base.cut), ask.cut)]
        pinned.update(at for at in replaced if history.format.is_sealed(history.messages[at]))
        unseen_chars += summary.pieces.unseen_chars
    saw_prompt = (summary.sees_prompt and not summary.pieces) or bool(base.prompt)
    caused_at, max_chars = (
        call.stored(without_prefill(history)),
        summary.state.settings.summary_chars,
    )
    if summary.rolling and len(text) > max_chars:
        text = text[: max_chars - 1] + "…"
    evicted = [m for m in sent.media.eviction.out if m.path[0] >= ask.cut] if sent.media else []
    made_at = call.length + 2 * summary.rolling  # with the answer and the next question
    return Checkpoint(
        summary=text,
        cut=call.stored(ask.cut),
        made_at=0 if summary.in_background else made_at,
        caused_at=caused_at,
        cause=call.keys.cause(caused_at),
        prompt=call.keys.prompt if saw_prompt else b"",
        rolling=summary.rolling,
        pinned=tuple(map(call.stored, sorted(pinned))),
        offloaded=tuple((call.stored(m.path[0]), notes.content_id(m)) for m in evicted),
        reencodes=base.reencodes or bool(sent.media and sent.media.reencoded_at),
        unseen_chars=unseen_chars,
        unseen_media=base.unseen_media + ask.unseen_media,
    )
