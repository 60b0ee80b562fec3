"""The events that any format's stream has before its answer, or in place of one."""

import re
from typing import Any

from bytebudget._formats.draft import Json, dig

MAY_BE_ERROR = re.compile(rb'"error" ?: ?[{"]|"(error|response\.failed)" ?[,}]|:exception-type')
"""Finds the few pieces of a stream that are worth parsing as they pass."""

_PINGS = ("ping", "keepalive")
_LIFECYCLE = ("response.created", "response.queued", "response.in_progress", "message_start")


def error_in(event: Json) -> Any:
    """The error that one event, or a whole body, reports in place of an answer."""
    if event.get("type") == "error":
        return event.get("error") or event
    if event.get("type") == "response.failed":
        return dig(event, "response", "error") or event
    if len(event) == 1 and next(iter(event)).endswith("Exception"):  # Bedrock's
        return next(iter(event.values()))
    error = event.get("error") or dig(event, "choices", 0, "error")
    has_answer = event.get("output") or dig(event, "choices", 0, "message", "content")
    return None if has_answer else error


def is_ping(event: Json) -> bool:
    return event.get("type") in _PINGS


def is_lifecycle(event: Json) -> bool:
    """Whether `event` only says that a reply is on its way."""
    if (choices := event.get("choices")) is not None and not error_in(event):
        said = {**(dig(choices, 0, "delta") or {}), "role": dig(choices, 0, "finish_reason")}
        return not any(said.values())
    return event.get("type") in _LIFECYCLE or "messageStart" in event or is_ping(event)
