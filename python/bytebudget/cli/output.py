"""Printing. Whatever came from a file or from traffic stays text."""

import json
import sys
from collections.abc import Iterable, Sequence

import msgspec

from bytebudget.cli import printable


def print_json(report: object) -> None:
    print(json.dumps(msgspec.to_builtins(report), indent=2))  # escapes every control character


def print_table(title: str, rows: Iterable[Sequence[str]], align: str) -> None:
    """`align` has < or > for each column. Nothing is printed for no rows."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if cells:
        print(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, align, widths, strict=True)
        print("  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip())


def report(line: str) -> None:
    print(printable(line), file=sys.stderr)
