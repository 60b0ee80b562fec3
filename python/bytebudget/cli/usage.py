"""`bytebudget usage`: the cache report of a store."""

from datetime import datetime

from bytebudget._config.settings import show_size
from bytebudget._observe.usage import CallUsage, ModelUsage, usage_report
from bytebudget.cli.output import AsJson, print_json, print_table
from bytebudget.console.display import count, dollars, plural, share

_MODEL_COLUMNS = (
    *("Model", "Calls", "Cache data", "Hit rate"),
    *("Tokens read", "Tokens written", "Tokens uncached", "Cached share", "Cost"),
)
_CALL_COLUMNS = ("Time", "Model", "Call", "Size", "Input tokens", "Read from cache", "Cost")


def usage(*, store: str, calls: int = 10, json: AsJson = False) -> None:
    """Show each model's cache hit rate, tokens and cost over 7 and 30 days.

    Example: bytebudget usage --store bytebudget.db

    Args:
        store: The SQLite file or Redis URL that your guards have as store=.
        calls: How many single calls to list.
    """
    report = usage_report(store, calls=calls)
    if json:
        print_json(report)
        return
    month = report.last_30_days
    total, summaries = sum(m.calls for m in month), sum(m.summary_calls for m in month)
    if total:
        print(f"{plural(total, 'call')} in the last 30 days, {summaries:,} of them for summaries.")
    else:
        print("No calls were recorded in the last 30 days.")
    for title, lines in (("Last 7 days", report.last_7_days), ("Last 30 days", month)):
        print_table(title, map(_model_row, lines), "<>>>>>>>>", _MODEL_COLUMNS)
    print_table("Recent calls", map(_call_row, report.calls), "<<<>>>>", _CALL_COLUMNS)
    if any(0 < line.priced_calls < line.calls for line in month):
        print("\nA cost with + leaves out calls that have no token counts or no known price.")
    if report.dropped_calls:
        print(f"\n{plural(report.dropped_calls, 'call')} could not be recorded.")


def _model_row(line: ModelUsage) -> tuple[str, ...]:
    tokens = (line.read_tokens, line.written_tokens, line.uncached_tokens)
    return (
        line.model,
        *map(count, (line.calls, line.calls_with_cache_data)),
        share(line.hit_rate),
        *(count(figure if line.calls_with_cache_data else None) for figure in tokens),
        share(line.cached_share),
        dollars(line.cost) + ("+" if 0 < line.priced_calls < line.calls else ""),
    )


def _call_row(call: CallUsage) -> tuple[str, ...]:
    return (
        f"{datetime.fromtimestamp(call.time):%m-%d %H:%M:%S}",
        call.model,
        "summary" if call.summary else "reply",
        show_size(call.bytes),
        *map(count, (call.input_tokens, call.read_tokens)),
        dollars(call.cost),
    )
