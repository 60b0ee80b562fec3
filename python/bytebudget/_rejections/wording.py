"""A server's own words, taken from an error body of any shape and size."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from bytebudget._rejections.patterns import named

Body = str | bytes | Mapping[str, Any] | list[Any]

# A server says what is wrong briefly, and first. Past these bounds a body is not read.
_PARSED_BYTES = 2**22
_CHARS = 4096
_NODES = 256
_DEPTH = 12

_FIELD_END = "\x1e"

_QUOTED = r"""(?xs) (?: (?<!\w)["']?(?P<key>\w{1,40})["']?\s{0,3}[:=]\s{0,3} )?
    (?<![\w\])])(?P<mark>["']) (?P<text>(?: \\. | (?!(?P=mark)(?!\w)). )*+) (?P=mark)?"""
_DATA_URL = r"data:(?:image/[\w+.-]{0,60}|(?P<type>[\w/+.-]{1,99}));base64,[\w+/=.-]*"
_CAMEL_CASE = r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z](?!s\b)[a-z])"  # "PDFs" is a word
_PATH = r"\b(?:messages|input|contents)(?:\.?\[\d{1,9}\]|\.\d{1,9})(?:\.?\[\d{1,9}\]|\.\w{1,40})*"


def words(body: object) -> tuple[str, tuple[int, ...]]:
    """The server's own words in the form that the patterns expect, and the block they name."""
    text = " | ".join(fields(body))
    path = re.search(_PATH, text)
    where = tuple(map(int, re.findall(r"(?<=[.\[])\d{1,9}", path[0]))) if path else ()
    return normalised(text), where


def fields(body: object) -> list[str]:
    """What the server says in each of its fields, as it spells it."""
    text = ""
    with suppress(Exception):  # a caller's mapping may do anything
        for part in islice(_spoken(body, 0), _NODES):
            if part and part not in text:
                text += part + _FIELD_END
            if len(text) > _CHARS:
                break
    return [field for field in text[:_CHARS].split(_FIELD_END) if field.strip()]


def normalised(text: str) -> str:
    """Text in the form that the patterns expect."""
    text = named("link").sub(_link_word, text)
    text = re.sub(_PATH, lambda path: re.sub(r"[.\[\]]+", " ", path[0]), text)
    text = re.sub(_CAMEL_CASE, " ", text).lower()
    text = named("noise").sub(" ", text.replace("\u2019", "'"))
    return " ".join(re.sub(r"[_`\"]|(?<![a-z])'|'(?![a-z])", " ", text).split())


def complaint(text: str) -> str:
    """Normalised text without the model's name and without what the server would accept."""
    return named("accepted").sub(" ", named("model_name").sub(" ", text))


def _link_word(link: re.Match[str]) -> str:
    extension = named("extension").search(link[0])
    return f" weblink {extension[1] if extension else ''} "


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
    head = re.sub(_DATA_URL, r"\g<type>,dataurl", head)
    if len(body) > _CHARS and head.endswith("dataurl"):
        head += re.sub(r"^[\w+/=.-]*", "", tail)
    return head


def _is_spoken(key: object) -> bool:
    return isinstance(key, str) and bool(named("spoken").fullmatch(key[:40].lower()))


def _prose(text: str, depth: int) -> str:
    """Text without the request's own words. It may hold JSON that is cut short, or a repr."""

    def unquote(match: re.Match[str]) -> str:
        key, quoted = match["key"] or "", match["text"]
        in_a_sentence = match[0].startswith(f"{key}: ") and " " not in quoted  # MIME type: 'a/b'
        if _is_spoken(key) and depth < _DEPTH and not in_a_sentence:
            unescaped = re.sub(r"\\(.)", lambda m: " " if m[1] in "nrt" else m[1], quoted)
            return _FIELD_END + _prose(unescaped, depth + 3) + _FIELD_END
        return f"{key and key + ':'} {'' if ' ' in quoted else quoted} "

    text = named("template_source").sub(" ", text)
    text = re.sub(r"; (?=(charset|codecs|rate)=)", ";", text)  # a quoted MIME type is one word
    text = named("echo").split(text, maxsplit=1)[0]
    text = re.sub(r"(?s)<(style|script)\b.*?(</\1>|$)|</?[a-zA-Z][^<>]{0,200}>", " ", text)
    return re.sub(_QUOTED, unquote, text)
