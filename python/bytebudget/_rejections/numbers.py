"""The numbers that an error states: its limit, told apart from the others."""

import re
from decimal import Decimal

from bytebudget._rejections.patterns import pattern, table

Figure = tuple[int, bool]
"""A number, and whether it is exact."""

_SCALES = {"k": 1, "m": 2, "g": 3}
_PLAUSIBLE = {"bytes": 1000, "tokens": 100, "pixels": 16}
"""Anything less is some other number."""


def stated_limit(text: str, unit: str) -> Figure | None:
    """The limit that the text states. An exact figure wins over a rounded one."""
    text, _ = without("request_sizes", text)
    stated = [figure for source in table()["figures"] for figure in _figures(source, text, unit)]
    if not stated:
        return None
    first = stated[0][0]
    return next(((n, True) for n, exact in stated if exact and first <= n < first * 1.1), stated[0])


def minute_limit(text: str) -> Figure | None:
    """The limit on tokens per minute, if the text shows that this request alone is over it."""
    text, _ = without("used", text)
    text, requested = without("request_sizes", text)
    for source in table()["minute_limits"]:
        if stated := _figures(source, text, "tokens"):
            limit = max(stated)  # a smaller one may count requests
            return limit if requested > limit[0] else None
    return None


def without(name: str, text: str) -> tuple[str, int]:
    """Takes out the numbers that the named patterns find, and gives the first, or 0."""
    first = 0
    for source in table()[name]:
        matches = list(pattern(source).finditer(text))
        first = first or (_number(matches[0])[0] if matches else 0)
        for match in reversed(matches):
            text = f"{text[: match.start('n')]}0{text[match.end('n') :]}"
    return text, first


def _figures(source: str, text: str, unit: str) -> list[Figure]:
    found = (
        _number(match)
        for match in pattern(source).finditer(text)
        if unit == "bytes" or "b" not in (match["scale"] or "")
    )
    return [figure for figure in found if figure[0] >= _PLAUSIBLE.get(unit, 1)]


def _number(match: re.Match[str]) -> Figure:
    number, scale = Decimal(match["n"].replace(",", "")), match["scale"]
    if match["by"]:
        number = min(number, Decimal(match["by"]))
    if not scale:
        return int(number), True
    binary = scale.endswith("ib")
    return int(number * (1024 if binary else 1000) ** _SCALES[scale[0]]), binary
