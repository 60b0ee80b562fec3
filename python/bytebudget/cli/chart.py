"""The size of each request of a replay, drawn for a terminal and as SVG."""

from collections.abc import Iterator
from html import escape
from itertools import groupby

from bytebudget._simulate.replay import BASELINES, STRATEGIES, Run
from bytebudget.console.display import dollars, printable, rounded_size

_BLOCKS = "▁▂▃▄▅▆▇█"
_CELLS = 58

_WIDTH, _MARGIN = 920, 28
_LEFT, _RIGHT = 180, 516
"""The edges of the plots."""
_TOP, _ROW, _GAP, _PLOT = 112, 62, 30, 40
"""Where the rows start, each one's height, the room for a group's name, and the limit's height."""
_COLUMNS = {
    580: ("Calls", "refused"),
    652: ("History", "rewrites"),
    748: ("Uncached", "tokens"),
    822: ("", "Cost"),
    892: ("Images", "visible"),
}
# It brings its own background, since a page's theme need not be the one that the image is told of.
_STYLE = """
svg { --card: #fff; --line: #d8dee6; --ink: #1b2430; --dim: #5d6878;
      --plain: #8793a4; --ours: #0d8577; --bad: #cf3340 }
@media (prefers-color-scheme: dark) {
  svg { --card: #12171f; --line: #2d3643; --ink: #e7ecf2; --dim: #98a4b5;
        --plain: #7c899b; --ours: #3ccab6; --bad: #ff7a82 }
}
text { font: 14px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif;
       fill: var(--ink) }
.card { fill: var(--card); stroke: var(--line) }
.title { font-size: 18px; font-weight: 600 }
.note { font-size: 12px; fill: var(--dim) }
.figure { text-anchor: end; font-variant-numeric: tabular-nums }
.dim { fill: var(--dim) }
.strong { font-weight: 600 }
.axis { stroke: var(--line) }
.limit { stroke: var(--dim); stroke-dasharray: 3 3 }
.plain { fill: var(--plain) } .ours { fill: var(--ours) } .bad { fill: var(--bad) }
.size { fill-opacity: .8 } .size.bad { fill-opacity: .3 }
"""


def sparkline(run: Run, limit: int) -> str:
    """A character for each call, or for the last of each few."""
    calls, cells = run.calls, min(_CELLS, len(run.calls))
    line = ""
    for cell in range(cells):
        some = calls[cell * len(calls) // cells : (cell + 1) * len(calls) // cells]
        level = min(some[-1].bytes * len(_BLOCKS) // limit, len(_BLOCKS) - 1)
        line += "x" if any(sent.refused for sent in some) else _BLOCKS[level]
    return line


def as_svg(title: str, runs: list[Run], limit: int) -> str:
    """One small plot a policy, all on one scale, each beside its totals."""
    parts = [
        _text(_MARGIN, 42, title, "title"),
        _text(_MARGIN, 63, "Simulated: no model was called, and tokens are estimates.", "note"),
        _text(_LEFT, _TOP, f"Size of each request (dashed: {rounded_size(limit)})", "note"),
    ]
    for x, (above, below) in _COLUMNS.items():
        parts += [_text(x, _TOP - 15, above, "note figure"), _text(x, _TOP, below, "note figure")]
    y = _TOP
    for name, policies in (("Baselines", BASELINES), ("bytebudget", STRATEGIES)):
        parts += [_text(_MARGIN, y, name, "note strong"), _line(_MARGIN, _WIDTH - _MARGIN, y + 9)]
        for run in (run for run in runs if run.policy in policies):
            y += _ROW
            parts += _row(run, limit, y + 6)
        y += _GAP + 6
    parts += [
        _text(_LEFT, y - 12, "call 1", "note"),
        _text(_RIGHT, y - 12, f"{len(runs[0].calls):,}", "note figure"),
    ]
    height = y + 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
            f'width="{_WIDTH}" height="{height}" role="img">',
            f"<title>{escape(printable(title))}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="card" x="1" y="1" width="{_WIDTH - 2}" height="{height - 2}" rx="12"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _row(run: Run, limit: int, floor: int) -> Iterator[str]:
    figures, ours, middle = run.figures, run.policy in STRATEGIES, floor - _PLOT // 2 + 5
    step = (_RIGHT - _LEFT) / len(run.calls)
    yield _text(_MARGIN, middle, run.policy, "strong" if ours else "")
    for refused, group in groupby(run.calls, lambda sent: sent.refused):
        calls = list(group)
        left = _LEFT + (calls[0].call - 1) * step
        outline = "".join(
            f"V{floor - _PLOT * min(sent.bytes / limit, 1.15):.1f}H{_LEFT + sent.call * step:.1f}"
            for sent in calls
        )
        colour = "bad" if refused else "ours" if ours else "plain"
        yield f'<path class="size {colour}" d="M{left:.1f} {floor}{outline}V{floor}Z"/>'
        if refused and len(calls) * step > 80:
            yield _text(round(left) + 12, middle, "refused", "bad strong")
    yield _line(_LEFT, _RIGHT, floor - _PLOT, "limit")
    cells = (
        *(f"{figures[name]:,}" for name in ("refusals", "rewrites", "uncached_tokens")),
        dollars(run.cost),
        f"{figures['images_visible']:.1f}",
    )
    for index, (x, cell) in enumerate(zip(_COLUMNS, cells, strict=True)):
        # A run that was refused is cheap for want of answers.
        tone = "" if not figures["refusals"] else " dim" if index else " bad strong"
        yield _text(x, middle, cell, "figure" + tone)


def _text(x: int, y: int, text: str, classes: str) -> str:
    return f'<text x="{x}" y="{y}" class="{classes}">{escape(printable(text))}</text>'


def _line(left: int, right: int, y: int, kind: str = "axis") -> str:
    return f'<path class="{kind}" d="M{left} {y}.5H{right}"/>'
