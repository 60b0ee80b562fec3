"""What a provider's error says about a request's size. The patterns are in refusals.toml."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

RefusalKind = Literal[
    "body_too_large",
    "image_too_large",
    "image_dimensions",
    "too_many_images",
    "bad_image",
    "document_too_large",
    "context_overflow",
    "thinking_mismatch",
]
Unit = Literal["bytes", "tokens", "pixels", "patches", "images", "pages", "documents"]
Body = str | bytes | Mapping[str, Any] | list[Any]

# A server says what is wrong briefly, and first. Past these bounds a body is not read.
_PARSED_BYTES = 2**22
_CHARS = 4096
_NODES = 256
_DEPTH = 12

_SCALES = {"k": 1, "m": 2, "g": 3}
_PLAUSIBLE = {"bytes": 1000, "tokens": 100, "pixels": 16}
"""Anything less is some other number."""
_LONGEST_EDGE = 2**16
_PATCH = 32 * 32

_QUOTED = r"""(?xs) (?: (?<!\w)["']?(?P<key>\w{1,40})["']?\s{0,3}[:=]\s{0,3} )?
    (?<!\w)(?P<mark>["']) (?P<text>(?: \\. | (?!(?P=mark)(?!\w)). )*+) (?P=mark)?"""
_PATH = r"\b(?:messages|input|contents)(?:\.?\[\d{1,9}\]|\.\d{1,9})(?:\.?\[\d{1,9}\]|\.\w{1,40})*"


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a provider refused a request that an edit could make acceptable."""

    kind: RefusalKind
    limit: int | None = None
    """The limit, if the error states it exactly. For "image_dimensions", the longest edge."""
    unit: Unit | None = None
    """What the limit counts, where the error shows that."""
    figure: int | None = None
    """The limit in `unit`, even if stated loosely: "20MB" is 20,000,000. An area is in patches."""
    many: bool = False
    """Whether the pixel cap is the one for requests with many images."""
    where: tuple[int, ...] = ()
    """The index of the message that the error names, then those of the blocks within it."""
    local: bool = False
    """Whether the cap is on something other than the whole, such as one string."""


def classify_error(status: int | None, body: Body) -> Refusal | None:
    """What an error response means, or None if no edit of the request would help.

    `status` is None for an error inside a stream. `body` may be raw or parsed. Never raises.
    """
    table = _table()
    if status in table["never"]:
        return None
    text, where = _words(body)
    rule = next((rule for rule in table["rules"] if _applies(rule, status, text)), None)
    if rule is None or "kind" not in rule:
        return None
    unit = rule.get("unit")
    many = unit == "pixels" and bool(re.search(r"(many|multi\w*)[ -]image|than \d+ images", text))
    allowance = 0
    if unit == "tokens":
        text, allowance = _without_allowance(text)
    figure, exact = _figure(text, unit) if unit else (None, False)
    if figure and allowance >= figure:
        return None  # the output alone fills the window
    if figure and unit == "pixels" and figure > _LONGEST_EDGE:
        unit, figure = "patches", figure // _PATCH
    limit = figure if exact and unit != "patches" else None
    return Refusal(rule["kind"], limit, unit, figure, many, where, rule.get("local", False))


def is_garbled(status: int | None, body: Body) -> bool:
    """Whether the server calls the body broken JSON, as it does when a gateway has cut it short."""
    return _applies(_table()["garbled"], status, _words(body)[0])


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("refusals.toml").read_text("utf-8"))


@cache
def _pattern(source: str) -> re.Pattern[str]:
    terms = _table()["terms"]  # they keep their spaces inside a verbose pattern
    return re.compile(re.sub(r"\{([a-z_]+)\}", lambda term: f"(?-x:{terms[term[1]]})", source))


def _applies(rule: Mapping[str, Any], status: int | None, text: str) -> bool:
    return (
        rule.get("status", status) == status
        and all(_pattern(source).search(text) for source in rule.get("all", ()))
        and not any(_pattern(source).search(text) for source in rule.get("none", ()))
    )


def _words(body: object) -> tuple[str, tuple[int, ...]]:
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
    text = _pattern(_table()["noise"]).sub(" ", text)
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
    return isinstance(key, str) and bool(_pattern(_table()["spoken"]).fullmatch(key[:40].lower()))


def _prose(text: str, depth: int) -> str:
    """Text without the request's own words. It may hold JSON that is cut short, or a repr."""

    def unquote(match: re.Match[str]) -> str:
        key, quoted = match["key"] or "", match["text"]
        if _is_spoken(key) and depth < _DEPTH:
            unescaped = re.sub(r"\\(.)", lambda m: " " if m[1] in "nrt" else m[1], quoted)
            return f" | {_prose(unescaped, depth + 3)} | "
        return f"{key} {'' if ' ' in quoted else quoted} "

    text = _pattern(_table()["echo"]).split(text, maxsplit=1)[0]
    text = re.sub(r"(?s)<(style|script)\b.*?(</\1>|$)|</?[a-zA-Z][^<>]{0,200}>", " ", text)
    return re.sub(_QUOTED, unquote, text)


def _without_allowance(text: str) -> tuple[str, int]:
    """Takes out the output allowance, which is easily mistaken for the limit."""
    allowance = 0
    for source in _table()["allowances"]:
        if match := _pattern(source).search(text):
            allowance = allowance or _number(match)[0]
            text = f"{text[: match.start('n')]}0{text[match.end('n') :]}"
    return text, allowance


def _figure(text: str, unit: Unit) -> tuple[int | None, bool]:
    """The stated limit, and whether it is exact. An exact figure wins over a rounded one."""
    stated = [
        _number(match)
        for source in _table()["figures"]
        for match in _pattern(source).finditer(text)
        if unit == "bytes" or "b" not in (match["scale"] or "")
    ]
    stated = [(figure, exact) for figure, exact in stated if figure >= _PLAUSIBLE.get(unit, 1)]
    if not stated:
        return None, False
    first = stated[0][0]
    return next(((n, True) for n, exact in stated if exact and first <= n < first * 1.1), stated[0])


def _number(match: re.Match[str]) -> tuple[int, bool]:
    number, scale = Decimal(match["n"].replace(",", "")), match["scale"]
    if match["by"]:
        number = min(number, Decimal(match["by"]))
    if not scale:
        return int(number), True
    binary = scale.endswith("ib")
    return int(number * (1024 if binary else 1000) ** _SCALES[scale[0]]), binary
