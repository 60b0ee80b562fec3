"""Printing. Whatever came from a file or from traffic stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Annotated, TypeVar

import msgspec
from cyclopts import Parameter

from bytebudget.console.display import printable

T = TypeVar("T")

_NEVER_WRAPPED = 10_000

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
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=bool(heads), header_style="", pad_edge=False)
    for side, head in zip_longest(align, heads, fillvalue=""):
        name = "\n".join(head.rsplit(" ", 1))
        table.add_column(name, justify="left" if side == "<" else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.rows:
        console = Console(width=_NEVER_WRAPPED, color_system=None)
        with console.capture() as captured:
            console.print(Padding.indent(table, 2))
        print(f"\n{title}", *map(str.rstrip, captured.get().splitlines()), sep="\n")


def report(line: str) -> None:
    print(printable(line), file=sys.stderr)


def with_progress(items: Sequence[T], doing: str) -> Iterable[T]:
    """`items`, with a bar on standard error if someone is watching."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, doing, console=Console(stderr=True), transient=True)
