"""Changes to a settings file's text that leave every other line as it was."""

import re
import tomllib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from bytebudget.errors import SettingsError

Changes = Mapping[tuple[str, ...], Any]
"""By the path of keys: a new value, {} for a table that must be there, or None to remove."""

_COMMENT = re.compile(r"""(?:[^#"']|"(?:\\.|[^"\\])*"|'[^']*')*(#.*)""")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_HOLDERS = ("providers", "models")


def edited(text: str, changes: Changes) -> str:
    """`text` with `changes` made. The result is read back, and must hold just what was meant."""
    meant = tomllib.loads(text)
    _apply(meant, changes)
    for inline in (False, True):  # among dotted keys, a new table has to be inline
        with suppress(TOMLKitError, ValueError):
            document = tomlkit.parse(text.replace("\r\n", "\n"))
            _apply(document, changes, inline)
            result = _merged(text, document.as_string())
            if _without_empty_holders(tomllib.loads(result)) == _without_empty_holders(meant):
                return result
    raise SettingsError("this row is laid out in a way that cannot be changed here; edit the file")


def _apply(top: MutableMapping[str, Any], changes: Changes, inline: bool = False) -> None:
    """The same steps for plain data and for a document."""
    for path, value in sorted(changes.items(), key=lambda change: change[1] == {}):
        table = top
        for depth, key in enumerate(path if value == {} else path[:-1]):
            if key not in table or (value == {} and _is_unwritten(table[key])):
                table.pop(key, None)
                table[key] = _new_table(table, inline, holder=depth % 2 == 0)
            table = table[key]
        if value is None:
            table.pop(path[-1], None)
        elif value != {}:
            grouped = type(value) is int and value >= 10**5 and type(table) is not dict
            table[path[-1]] = tomlkit.value(f"{value:_}") if grouped else value


def _new_table(parent: object, inline: bool, holder: bool) -> Any:
    if type(parent) is dict:
        return {}
    inline = inline or isinstance(parent, InlineTable)
    return tomlkit.inline_table() if inline else tomlkit.table(is_super_table=holder)


def _is_unwritten(table: Any) -> bool:
    """Whether a table has no header of its own, and has lost all that implied it."""
    if type(table) is dict or isinstance(table, InlineTable):
        return False
    headed = isinstance(table, Table) and not table.is_super_table()
    return not headed and table.unwrap() in ({}, {"models": {}})


def _without_empty_holders(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: {name: _without_empty_holders(row) for name, row in value.items()}
        if key in _HOLDERS
        else value
        for key, value in table.items()
        if not (key in _HOLDERS and value == {})
    }


def _merged(old: str, new: str) -> str:
    """The lines of `new`, with the comments and line endings of `old`.

    tomlkit counts a comment above a table as the end of the table before. So it removes the
    comment with that table, and adds that table's new keys below the comment.
    """
    ending = "\r\n" if "\r\n" in old else "\n"
    ended = [line if line.endswith("\n") else line + ending for line in _LINE.findall(old)]
    before = [line.rstrip("\r\n") for line in ended]
    after = [line.rstrip("\n") for line in _LINE.findall(new)]
    lines: list[str] = []
    for tag, i, j, k, m in SequenceMatcher(None, before, after).get_opcodes():
        if tag == "equal":
            lines += ended[i:j]
            continue
        at = len(lines)
        if tag == "insert" and "".join(before[i : i + 1]).lstrip().startswith("["):
            at = _above_heading(lines)
        kept = set(_comments(after[k:m]))
        lost = [comment for comment in _comments(before[i:j]) if comment not in kept]
        added = after[k:m]
        while at < len(lines) and added and not added[-1] and not lines[at].strip():
            added.pop()
        lines[at:at] = [line + ending for line in (*lost, *added)]
    return "".join(lines)


def _comments(lines: list[str]) -> Iterator[str]:
    return (found[1] for line in lines if (found := _COMMENT.match(line)))


def _above_heading(lines: list[str]) -> int:
    """Where the comments that lead up to the next table start, with the space above them."""
    at = len(lines)
    while at and lines[at - 1].lstrip().startswith("#"):
        at -= 1
    if not at:
        return len(lines)  # they head the file
    while at and not lines[at - 1].strip():
        at -= 1
    return at
