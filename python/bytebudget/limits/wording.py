"""A server's own words, taken from an error body of any shape and size."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from bytebudget.limits.patterns import named

Body = str | bytes | Mapping[str, Any] | list[Any]

# A server says what is wrong briefly, and first. Past these bounds a body is not read.
_PARSED_BYTES = 2**22
_CHARS = 4096
_NODES = 256
_DEPTH = 12

_QUOTED = r"""(?xs) (?: (?<!\w)["']?(?P<key>\w{1,40})["']?\s{0,3}[:=]\s{0,3} )?
    (?<!\w)(?P<mark>["']) (?P<text>(?: \\. | (?!(?P=mark)(?!\w)). )*+) (?P=mark)?"""
_PATH = r"\b(?:messages|input|contents)(?:\.?\[\d{1,9}\]|\.\d{1,9})(?:\.?\[\d{1,9}\]|\.\w{1,40})*"


def words(body: object) -> tuple[str, tuple[int, ...]]:
    """The server's own words in the form that the patterns expect, and the block they name."""
    text = ""
    with suppress(Exception):  # a caller's mapping may do anything
        for part in islice(_spoken(body, 0), _NODES):
            if part and part not in text:
                text += part + " | "
            if len(text) > _CHARS:
                break
    text = text[:_CHARS]
    path = re.search(_PATH, text)
    where = tuple(map(int, re.findall(r"(?<=[.\[])\d{1,9}", path[0]))) if path else ()
    text = re.sub(_PATH, lambda path: re.sub(r"[.\[\]]+", " ", path[0]), text)
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", text).lower()
    text = named("noise").sub(" ", text)
    return " ".join(re.sub(r"[_`\"]|(?<![a-z])'|'(?![a-z])", " ", text).split()), where


def _spoken(node: object, depth: int) -> Iterator[str]:
    """Yields once for every node, so that the caller can bound the walk."""
    yield ""
    if depth > _DEPTH:
        return
    if isinstance(node, Mapping):
        for key, value in islice(node.items(), _NODES):
            if key == "n_ctx" and isinstance(value, int):
                yield f"n_ctx: {value}"
            elif key == "loc" and isinstance(value, list | tuple):
                yield ".".join(str(step)[:40] for step in value[:_DEPTH])
            elif _is_spoken(key):
                yield from _spoken(value, depth + 1)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _spoken(item, depth + 1)
    elif isinstance(node, str | bytes | bytearray):
        parsed = None
        if len(node) <= _PARSED_BYTES:
            with suppress(ValueError, RecursionError):
                parsed = msgspec.json.decode(node)
        if parsed is not None:
            yield from _spoken(parsed, depth + 1)
        else:
            yield _prose(_head(node), depth)


def _head(body: str | bytes | bytearray) -> str:
    """The start of a text, without data URLs. The verdict on a long one comes after it."""
    head, tail = (
        part if isinstance(part, str) else part.decode(errors="replace")
        for part in (body[:_CHARS], body[-_CHARS // 8 :])
    )
    head = re.sub(r"data:[\w/+.-]{1,60};base64,[\w+/=.-]*", "dataurl", head)
    if len(body) > _CHARS and head.endswith("dataurl"):
        head += re.sub(r"^[\w+/=.-]*", "", tail)
    return head


def _is_spoken(key: object) -> bool:
    return isinstance(key, str) and bool(named("spoken").fullmatch(key[:40].lower()))


def _prose(text: str, depth: int) -> str:
    """Text without the request's own words. It may hold JSON that is cut short, or a repr."""

    def unquote(match: re.Match[str]) -> str:
        key, quoted = match["key"] or "", match["text"]
        if _is_spoken(key) and depth < _DEPTH:
            unescaped = re.sub(r"\\(.)", lambda m: " " if m[1] in "nrt" else m[1], quoted)
            return f" | {_prose(unescaped, depth + 3)} | "
        return f"{key} {'' if ' ' in quoted else quoted} "

    text = named("echo").split(text, maxsplit=1)[0]
    text = re.sub(r"(?s)<(style|script)\b.*?(</\1>|$)|</?[a-zA-Z][^<>]{0,200}>", " ", text)
    return re.sub(_QUOTED, unquote, text)
