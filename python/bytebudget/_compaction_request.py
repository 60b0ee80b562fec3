"""The request for a summary, for code that runs its own compaction."""

from collections.abc import Mapping
from typing import Any

from bytebudget._config.settings import Settings, check_settings, show_size
from bytebudget._formats import FormatName, format_named, format_of
from bytebudget._formats.draft import without
from bytebudget._media.pdf import page_count
from bytebudget._plan.summary import requests
from bytebudget._plan.summary.instructions import instruction
from bytebudget._request import notes
from bytebudget._request.edits import RemoveMedia
from bytebudget._request.kinds import ObjectRequest
from bytebudget.errors import CompactionError
from bytebudget.events import log


def compaction_request(
    request: Mapping[str, Any], *, limit: int | str | None = None, format: FormatName | None = None
) -> dict[str, Any]:
    """`request` with one instruction appended, and nothing changed that the cache depends on.

    Near `limit` it goes without its images, with a warning.

    Raises:
        CompactionError: It is over `limit` even so.
    """
    settings, given = Settings(**check_settings({"limit": limit})), ObjectRequest(request)
    wire = format_named(format) if format else format_of(given.body)
    history = given.index(wire, wire.dialect, "", page_count)
    history = history.before(requests.without_prefill(history))
    gone = [media for media in reversed(history.media) if media.removable]
    if gone and history.bytes >= requests.image_ceiling(settings):
        size, longest = show_size(history.bytes), settings.placeholder_bytes
        log.warning("The history (%s) is too large to summarise with its images.", size)
        edits = [RemoveMedia(m, notes.placeholder(m, notes.TO_SAVE_ROOM, longest)) for m in gone]
        history = history.after(edits).rendered()
    body = requests.with_instruction(history, instruction(settings)).body
    body = (wire.text_only(body) if wire.is_constrained(body) else None) or body
    cap = settings.summary_tokens + wire.thinking_budget(body)
    result = without(wire.for_summary(body, cap), *wire.stream_keys)
    if settings.limit and (whole := wire.dialect.measure(result)) > settings.limit:
        raise CompactionError(
            f"Even without images the request is {show_size(whole)}, over the limit of "
            f"{show_size(settings.limit)}. Guard.compact summarises such a history in pieces."
        )
    return result
