"""Printing. Whatever came from a file or from traffic stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar
from unicodedata import east_asian_width

import msgspec
from cyclopts import Parameter

from bytebudget.console.display import printable

T = TypeVar("T")

AsJson = Annotated[
    bool,
    Parameter(name="--json", negative=(), show_default=False, help="Print JSON for a program."),
]


def print_json(report: object) -> None:
    # Every control character is escaped.
    print(json.dumps(msgspec.to_builtins(report), indent=2), flush=True)


def print_table(
    title: str, rows: Iterable[Sequence[str]], align: str, heads: Sequence[str] = ()
) -> None:
    """Nothing is printed for no rows.

    Args:
        align: < or > for each column.
        heads: Each column's name, whose last word goes on a line of its own.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return
    above, below = ([head.rpartition(" ")[part] for head in heads] for part in (0, 2))
    cells = [line for line in (above, below) if any(line)] + cells
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for row in cells:
        columns = zip(row, align, widths, strict=True)
        padded = (f"{c:{side}{width - _width(c) + len(c)}}" for c, side, width in columns)
        print("  " + "  ".join(padded).rstrip())


def _width(text: str) -> int:
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text)


def report(line: str) -> None:
    print(printable(line), file=sys.stderr)


def with_progress(items: Sequence[T], doing: str) -> Iterable[T]:
    """`items`, with a bar on standard error if someone is watching."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, doing, console=Console(stderr=True), transient=True)
