"""Cache markers, for providers that cache only what is marked."""

from bytebudget.formats.draft import Json, dig
from bytebudget.history.model import History

_MOST = 4


def with_breakpoints(history: History, end: int) -> History:
    """Mark the system prompt and the message before `end`, unless the caller marks a message."""
    format, request = history.format, history.frame.request
    marker = format.own_marker({format.model_key: history.frame.model, **request})
    if not marker or history.marker_bytes:
        return history
    system_key, tools = format.system_keys[0], request.get(format.tool_keys[0])
    system = format.parts({format.content_key: request.get(system_key)})
    tools = dig(tools, "tools") or tools or []
    free = _MOST - sum(bool(format.marker(part)) for part in (*tools, *system))
    marked = history
    if free > 0 and end > history.lead:
        marked = history.with_messages(marked_at(history, end - 1, marker))
        free -= 1
    if free > 0 and system and not any(map(format.marker, system)):
        marked = marked.with_request({**marked.request, system_key: format.marked(system, marker)})
    return marked


def carry_marker(whole: History, cut: int, prefix: History) -> History:
    """Move the caller's last marker back to the end of `prefix`, where the previous call had it.

    Without it, a request for the messages before `cut` would read nothing that was cached.
    """
    format = whole.format
    later = whole.with_messages(whole.messages[cut:])
    if not later.marker_bytes or prefix.with_messages(prefix.messages[-1:]).marker_bytes:
        return prefix
    markers = [format.marker(part) for message in later.messages for part in format.parts(message)]
    marker = next(filter(None, reversed(markers)), None) or format.own_marker(whole.request)
    return prefix.with_messages(marked_at(prefix, len(prefix.messages) - 1, marker))


def marked_at(history: History, index: int, marker: Json) -> list[Json]:
    format, messages = history.format, list(history.messages)
    if parts := format.parts(messages[index]):
        messages[index] = {**messages[index], format.content_key: format.marked(parts, marker)}
    return messages
