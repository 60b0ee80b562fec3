"""`bytebudget usage`: the cache report of a store."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from bytebudget.cache.usage import CallUsage, ModelUsage, usage_report
from bytebudget.cli import printable
from bytebudget.cli.output import print_json

if TYPE_CHECKING:
    from rich.table import Table

_MODEL_COLUMNS = (
    *("Model", "Calls", "Cache\ndata", "Hit\nrate"),
    *("Tokens\nread", "Tokens\nwritten", "Tokens\nuncached", "Cached\nshare", "Cost"),
)
_CALL_COLUMNS = ("Time", "Model", "Call", "Bytes", "Input\ntokens", "Read from\ncache", "Cost")


def usage(*, store: str, calls: int = 10, json: bool = False) -> None:
    """Show each model's cache hit rate, tokens and cost over 7 and 30 days.

    Example: `bytebudget usage --store bytebudget.db`

    Parameters
    ----------
    store
        The SQLite file or Redis URL that your guards were given as `store`.
    calls
        How many single calls to list.
    json
        Print JSON in place of tables.
    """
    report = usage_report(store, calls=calls)
    if json:
        print_json(report)
        return

    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    if not sys.stdout.isatty():
        console.width = 1000
    if not (report.last_30_days or report.calls):
        console.print("No calls were recorded in the last 30 days.")
    for title, columns, rows, words in (
        ("Last 7 days", _MODEL_COLUMNS, [_model_row(line) for line in report.last_7_days], 1),
        ("Last 30 days", _MODEL_COLUMNS, [_model_row(line) for line in report.last_30_days], 1),
        ("Recent calls", _CALL_COLUMNS, [_call_row(call) for call in report.calls], 3),
    ):
        if rows:
            console.print(_table(title, columns, rows, words), "")
    if summaries := sum(line.summary_calls for line in report.last_30_days):
        console.print(f"Summary calls among those of the last 30 days: {summaries:,}.")
    if any(0 < line.priced_calls < line.calls for line in report.last_30_days):
        console.print("A cost with + leaves out calls that have no token counts or no known price.")
    if report.dropped_calls:
        console.print(f"{report.dropped_calls:,} calls could not be recorded.")


def _table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], words: int
) -> "Table":
    """The first `words` columns hold words, the others figures."""
    from rich.table import Table

    table = Table(title=title, title_justify="left", box=None, padding=(0, 1, 0, 0))
    for index, name in enumerate(columns):
        table.add_column(
            name,
            justify="left" if index < words else "right",
            overflow="fold",
            no_wrap=name != "Model",
        )
    for row in rows:
        table.add_row(*row)
    return table


def _model_row(line: ModelUsage) -> tuple[str, ...]:
    tokens = (line.read_tokens, line.written_tokens, line.uncached_tokens)
    return (
        printable(line.model),
        *map(_count, (line.calls, line.calls_with_cache_data)),
        _share(line.hit_rate),
        *(_count(count if line.calls_with_cache_data else None) for count in tokens),
        _share(line.cached_share),
        _dollars(line.cost) + ("+" if 0 < line.priced_calls < line.calls else ""),
    )


def _call_row(call: CallUsage) -> tuple[str, ...]:
    return (
        f"{datetime.fromtimestamp(call.time):%m-%d %H:%M:%S}",
        printable(call.model),
        "summary" if call.summary else "reply",
        *map(_count, (call.bytes, call.input_tokens, call.read_tokens)),
        _dollars(call.cost),
    )


def _count(count: int | None) -> str:
    if count is None:
        return "-"
    for size, letter in ((10**9, "G"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.1f}{letter}"
    return f"{count:,}"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _dollars(dollars: float | None) -> str:
    if dollars is None:
        return "-"
    return f"${dollars:,.{2 if dollars >= 1 else 4}f}"
