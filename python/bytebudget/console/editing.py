"""Changes to a settings file's text that leave every other line as it was."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable, Table

from bytebudget.errors import SettingsError

Changes = Mapping[tuple[str, ...], Any]
"""By the path of keys: a new value, {} for a table that must be there, or None to remove."""

_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"''' r"""|'''.*?'{3,5}|'[^']*'|(#[^\n]*)""",
    re.DOTALL,
)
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
        elif isinstance(value, list) and isinstance(table.get(path[-1]), Array):
            _refill(table[path[-1]], value)
        elif value != {}:
            grouped = type(value) is int and value >= 10**5 and type(table) is not dict
            table[path[-1]] = tomlkit.value(f"{value:_}") if grouped else value


def _refill(array: Array, items: list[Any]) -> None:
    """Item by item, so that those that stay keep their lines and comments."""
    wanted = set(items)
    for index in reversed(range(len(array))):
        if array[index] not in wanted:
            del array[index]
    for index, item in enumerate(items):
        if index == len(array) or array[index] != item:
            array.insert(index, item)
    while len(array) > len(items):
        del array[len(array) - 1]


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
    had, has = _comments(before), _comments(after)
    missing = Counter(had) - Counter(has)
    lines: list[str] = []
    for tag, i, j, k, m in SequenceMatcher(None, before, after).get_opcodes():
        if tag == "equal":
            lines += ended[i:j]
            continue
        kept, lost = Counter(has[k:m]), []
        for line, comment in zip(before[i:j], had[i:j], strict=True):
            if kept[comment]:
                kept[comment] -= 1
            elif comment and missing[comment]:
                missing[comment] -= 1
                lost.append(line.removesuffix(line.lstrip()) + comment)
        at, added = len(lines), after[k:m]
        if tag == "insert" and "".join(before[i : i + 1]).lstrip().startswith("["):
            at = _above_heading(lines)
        elif tag == "insert" and before[i : i + 1] == [""] and lines and not _above_heading(lines):
            added = ["", *added]  # the comments that head the file are not this key's
        while at < len(lines) and added and not added[-1] and not lines[at].strip():
            added.pop()
        lines[at:at] = [line + ending for line in (*lost, *added)]
    return "".join(lines)


def _comments(lines: list[str]) -> list[str]:
    """Each line's comment, or "". A string may span lines, so this takes a whole file's."""
    text = "\n".join(lines)
    comments, line, at = [""] * len(lines), 0, 0
    for found in _STRING_OR_COMMENT.finditer(text):
        if found[1]:
            line, at = line + text.count("\n", at, found.start()), found.start()
            comments[line] = found[1]
    return comments


def _above_heading(lines: list[str]) -> int:
    """Where the comments that lead up to the next table start, with the space above them."""
    at = len(lines)
    while at and lines[at - 1].lstrip().startswith("#"):
        at -= 1
    if all(line.lstrip()[:1] in ("", "#") for line in lines):
        return at  # comments that head the file keep the space below them
    while at and not lines[at - 1].strip():
        at -= 1
    return at
