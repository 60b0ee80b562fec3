"""Names and figures for people, on a page or in a terminal. This needs no extra."""

from decimal import Decimal
from math import floor, log10

from bytebudget._config.settings import parse_size

UNITS = {unit: parse_size(f"1{unit}") for unit in ("GB", "GiB", "MB", "MiB", "KB", "KiB", "B")}


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey or that reorders text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spell_size(size: int) -> tuple[str, str]:
    """The shortest number and unit that read back as exactly `size`."""
    spellings = [
        (f"{round(Decimal(size) / scale, places):f}", unit)
        for unit, scale in UNITS.items()
        for places in range(4)
        if scale > 1 and size >= scale
    ]
    exact = [pair for pair in spellings if parse_size("".join(pair)) == size]
    return min([*exact, (str(size), "B")], key=lambda pair: len(pair[0])) if size else ("0", "MB")


def unit_for(limit: int) -> str:
    """The unit in which `limit` was most likely written, for showing sizes beside it."""
    unit = spell_size(limit)[1]
    return next((u for u in ("GB", "MB", "KB") if limit >= UNITS[u]), "B") if unit == "B" else unit


def _family(unit: str) -> tuple[str, ...]:
    return ("GiB", "MiB", "KiB") if "i" in unit else ("GB", "MB", "KB")


def size_in(size: float, unit: str) -> str:
    """`size` to about three figures: in `unit`, or in a smaller one of the same family."""
    unit = next((u for u in _family(unit) if UNITS[unit] >= UNITS[u] <= size), "B")
    number = size / UNITS[unit]
    return f"{number:,.{2 if number < 10 else 1}f}".rstrip("0").rstrip(".") + f" {unit}"


def rounded_size(size: int) -> str:
    return size_in(size, unit_for(size))


def size_ticks(top: int, unit: str) -> list[tuple[float, str]]:
    """At most five round sizes from zero to `top`, each with its label."""
    scale = next((UNITS[u] for u in _family(unit) if top >= UNITS[u]), 1)
    power = 10 ** floor(log10(max(top / scale / 4, 1 / scale)))
    step = next(s for n in (1, 2, 5, 10) if (s := n * power * scale) * 4 >= top)
    return [(n * step, size_in(n * step, unit) if n else "0") for n in range(int(top / step) + 1)]


def count(number: int | None) -> str:
    if number is None:
        return "-"
    for size, letter in ((10**9, "G"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{letter}"
    return f"{number:,}"


def share(part: float | None) -> str:
    return "-" if part is None else f"{part:.0%}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"{'-' * (amount < 0)}${abs(amount):,.{4 if 0 < abs(amount) < 0.1 else 2}f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
