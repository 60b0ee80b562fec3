"""Cache markers, for providers that cache only what is marked."""

from bytebudget._formats.draft import Json, dig
from bytebudget._plan.passes import Inputs, Rewrite
from bytebudget._request.edits import Edit, Replace, SetFields
from bytebudget._request.index import Index

_MAX_MARKERS = 4
_MAX_GROWTH = 256


def add_markers(history: Index, inputs: Inputs) -> Rewrite | None:
    """Mark the system prompt and the last stable message, unless the caller marks a message."""
    settings, format, fields = inputs.state.settings, history.format, history.envelope.fields
    rolls = settings.strategy == "rolling"
    if not (rolls if settings.breakpoints is None else settings.breakpoints):
        return None
    marker = format.own_marker({format.model_key: history.envelope.model, **fields})
    if not marker or any(history.marker_sizes):
        return None
    system_key, tools = format.system_keys[0], fields.get(format.tool_keys[0])
    system = format.parts({format.content_key: fields.get(system_key)})
    tools = dig(tools, "tools") or tools or []
    free = _MAX_MARKERS - sum(bool(format.marker(part)) for part in (*tools, *system))

    end = history.user_turns[-1] if rolls and history.user_turns else len(history.messages)
    earlier = reversed(range(history.system_count, end))
    last = next((at for at in earlier if history.roles[at] != "gone"), None)
    edits: list[Edit] = []
    if free > 0 and last is not None:
        edits += _marked(history, last, marker)
        free -= 1
    if free > 0 and system and not any(map(format.marker, system)):
        edits.append(SetFields({**fields, system_key: format.marked(system, marker)}))
    # Marking adds a few bytes, which must not be what takes a request over.
    cap = settings.budget if history.media else settings.limit
    if cap and history.bytes + _MAX_GROWTH > cap and history.after(edits).bytes > cap:
        return None
    return Rewrite(edits)


def carried_marker(whole: Index, cut: int, prefix: Index) -> list[Edit]:
    """Move the caller's last marker back to the end of `prefix`, where the previous call had it.

    Without it, a request for the messages before `cut` would read nothing that was cached.
    """
    format = whole.format
    if not any(whole.marker_sizes[cut:]) or prefix.marker_sizes[-1]:
        return []
    parts = (part for message in whole.messages[cut:] for part in format.parts(message))
    markers = list(filter(None, map(format.marker, parts))) or [format.own_marker(whole.body)]
    return _marked(prefix, len(prefix.messages) - 1, markers[-1])


def _marked(history: Index, position: int, marker: Json) -> list[Edit]:
    format, message = history.format, history.messages[position]
    if not (parts := format.parts(message)):
        return []
    return [Replace(position, {**message, format.content_key: format.marked(parts, marker)})]
