"""The Requests and Cache pages."""

from dataclasses import dataclass

from starlette.responses import Response

from bytebudget._observe.usage import CallUsage, ModelUsage, usage_report
from bytebudget._store.backend import RECENT_ROWS
from bytebudget.console.display import size_ticks, unit_for
from bytebudget.console.page import Visit
from bytebudget.events import Event

_PAGE = 100
_NEAR = 0.8


@dataclass(frozen=True)
class Line:
    """One call, for the table and the chart."""

    call: CallUsage

    @property
    def fill(self) -> float | None:
        return self.call.bytes / self.call.limit if self.call.limit else None

    @property
    def level(self) -> str:
        fill = self.fill or 0
        return "over" if fill > 1 else "near" if fill > _NEAR else "fine"

    @property
    def unit(self) -> str:
        return unit_for(self.call.limit) if self.call.limit else "GB"

    @property
    def news(self) -> list[Event]:
        """What happened on this call, and not only again."""
        return [e for e in self.call.events if not e.repeated and e.reason != "tail_rewritten"]

    @property
    def mark(self) -> str | None:
        kinds = {event.kind for event in self.news}
        return (
            "compact"
            if kinds & {"compact", "checkpoint"}
            else next(iter(kinds & {"offload"}), None)
        )


def requests(visit: Visit) -> Response:
    report = usage_report(visit.store, calls=RECENT_ROWS)
    model, only = visit.given.get("model", ""), visit.given.get("only", "")
    lines = [Line(call) for call in report.calls if model in ("", call.model)]
    if only == "events":
        lines = [line for line in lines if line.news]
    elif only == "near":
        lines = [line for line in lines if line.level != "fine"]
    pages = max(1, -(-len(lines) // _PAGE))
    asked = visit.given.get("page", "")[:9]
    number = min(max(1, int(asked)), pages) if asked.isdecimal() else 1
    shown = lines[(number - 1) * _PAGE : number * _PAGE]

    # A limit far above the traffic would flatten every bar, so it stays off the chart.
    largest = max((line.call.bytes for line in shown), default=1)
    limits = {line.call.limit for line in shown if line.call.limit}
    top = round(1.12 * max([largest, 10, *(limit for limit in limits if limit < 3 * largest)]))
    return visit.page(
        "requests",
        lines=shown,
        total=len(lines),
        first=(number - 1) * _PAGE + 1,
        number=number,
        pages=pages,
        models=sorted({call.model for call in report.calls} - {""}),
        recorded=bool(report.calls),
        model=model,
        only=only,
        top=top,
        ticks=size_ticks(top, unit_for(max(limits)) if limits else "GB"),
    )


def cache(visit: Visit) -> Response:
    report = usage_report(visit.store, calls=0)
    windows = {7: report.last_7_days, 30: report.last_30_days}
    return visit.page(
        "cache",
        windows=[(days, lines, _totals(lines)) for days, lines in windows.items()],
        recorded=bool(report.last_30_days),
        dropped=report.dropped_calls,
    )


def _totals(lines: tuple[ModelUsage, ...]) -> dict[str, float | None]:
    def total(*names: str) -> float:
        return sum(getattr(line, name) or 0 for line in lines for name in names)

    known, priced = total("calls_with_cache_data"), total("priced_calls")
    tokens = total("read_tokens", "written_tokens", "uncached_tokens")
    return {
        "hit_rate": total("hits") / known if known else None,
        "cached_share": total("read_tokens") / tokens if tokens else None,
        "cost": total("cost") if priced else None,
        "partly_priced": 0 < priced < total("calls"),
        "saved": total("saved") if priced else None,
    }
