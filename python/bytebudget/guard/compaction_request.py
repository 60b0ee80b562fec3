"""The request for a summary, for code that runs its own compaction."""

from collections.abc import Mapping
from typing import Any

from bytebudget import _core
from bytebudget.errors import CompactionError
from bytebudget.events import log
from bytebudget.formats import FormatName, format_named, format_of
from bytebudget.formats.draft import without
from bytebudget.guard.mending import Unwanted, edit_media
from bytebudget.history import compact
from bytebudget.history.model import History
from bytebudget.limits.settings import Settings, check_settings, show_size


def compaction_request(
    request: Mapping[str, Any], *, limit: int | str | None = None, format: FormatName | None = None
) -> dict[str, Any]:
    """`request` with one instruction appended, and nothing changed that the cache depends on.

    Near `limit` it goes without its images, with a warning.

    Raises:
        CompactionError: It is over `limit` even so.
    """
    settings = Settings(**check_settings({"limit": limit}), images="off")
    body = _core.plain(request)
    wire = format_named(format) if format else format_of(body)
    history = compact.without_prefill(History.of(body, wire, wire.dialect))
    gone = [media for media in history.media if media.removable]
    if gone and history.bytes >= compact.image_ceiling(settings):
        size = show_size(history.bytes)
        log.warning("The history (%s) is too large to summarise with its images.", size)
        history = edit_media(history, settings, None, Unwanted(gone)).history
    asking = history.with_messages(
        wire.append_user(history.messages, compact.instruction(settings))
    )
    plain = wire.text_only(asking.request) if wire.is_constrained(body) else None
    cap = settings.summary_tokens + wire.thinking_budget(body)
    result = without(wire.for_summary(plain or asking.request, cap), *wire.stream_keys)
    if settings.limit and (whole := asking.measure(result)) > settings.limit:
        raise CompactionError(
            f"Even without images the request is {show_size(whole)}, over the limit of "
            f"{show_size(settings.limit)}. Guard.compact summarises such a history in pieces."
        )
    return result
