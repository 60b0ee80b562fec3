"""The numbers that an error states: its limit, told apart from the others."""

import re
from decimal import Decimal

from bytebudget.limits.patterns import pattern, table

_SCALES = {"k": 1, "m": 2, "g": 3}
_PLAUSIBLE = {"bytes": 1000, "tokens": 100, "pixels": 16}
"""Anything less is some other number."""


def without_allowance(text: str) -> tuple[str, int]:
    """Takes out the output allowance, which is easily mistaken for the limit."""
    allowance = 0
    for source in table()["allowances"]:
        if match := pattern(source).search(text):
            allowance = allowance or _number(match)[0]
            text = f"{text[: match.start('n')]}0{text[match.end('n') :]}"
    return text, allowance


def stated_limit(text: str, unit: str) -> tuple[int | None, bool]:
    """The stated limit, and whether it is exact. An exact figure wins over a rounded one."""
    stated = [
        _number(match)
        for source in table()["figures"]
        for match in pattern(source).finditer(text)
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
