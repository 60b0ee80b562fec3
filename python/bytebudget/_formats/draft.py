"""Edits to JSON data that leave the original as it was."""

from typing import Any

Json = dict[str, Any]
Path = tuple[Any, ...]

GONE: Json = {}
"""Stands in the place of a message that is left out, so that no other's position changes."""


class Draft:
    """A list of messages under edit. Only the containers on the way to an edit are copied.

    Inserting or removing a part moves the parts after it, so edit from the last path to the first.
    """

    def __init__(self, messages: list[Json], added: dict[int, list[Json]] | None = None) -> None:
        self.messages = list(messages)
        self.added = dict(added or {})
        """New messages, by the position that they follow."""
        self._copies: dict[int, object] = {}  # held, so that no id is used twice

    def at(self, path: Path) -> Any:
        """The container at `path`, safe to change."""
        node: Any = self.messages
        for key in path:
            child = node[key]
            if id(child) not in self._copies:
                child = node[key] = child.copy()
                self._copies[id(child)] = child
            node = child
        return node

    def set(self, path: Path, value: object) -> None:
        self.at(path[:-1])[path[-1]] = value

    def insert_after(self, path: Path, value: Json) -> None:
        if len(path) == 1:
            self.added[path[0]] = [value, *self.added.get(path[0], ())]
        else:
            self.at(path[:-1]).insert(path[-1] + 1, value)


def dig(value: Any, *path: str | int) -> Any:
    """What is at `path`, or None where the data has another shape."""
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def without(mapping: Json, *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}
