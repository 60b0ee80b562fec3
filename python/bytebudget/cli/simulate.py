"""`bytebudget simulate`: what each policy would do with a saved conversation."""

from pathlib import Path
from textwrap import fill
from typing import Annotated

from cyclopts import Parameter, validators

from bytebudget._config.settings import show_size
from bytebudget._simulate.replay import BASELINES, STRATEGIES, Replay, Run
from bytebudget.cli.chart import as_svg, sparkline
from bytebudget.cli.files import NO_LIMITS, Limits, RequestFile, read_request
from bytebudget.cli.output import AsJson, print_json, print_table, with_progress
from bytebudget.console.display import dollars, plural, printable, rounded_size
from bytebudget.errors import RequestError, SettingsError

MAX_CALLS = 1000
"""Each call holds all the calls before it, so the work grows with the square of their number."""

_COLUMNS = (
    *("Policy", "Refused", "Rewrites", "Bytes sent"),
    *("Cached tokens", "Uncached tokens", "Cost", "Images visible", "Results visible"),
)

Calls = Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=MAX_CALLS))]
Words = Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=100_000))]


def simulate(
    file: RequestFile,
    /,
    *,
    limits: Limits = NO_LIMITS,
    model: str | None = None,
    calls: Calls = None,
    summary_words: Words = None,
    chart: Path | None = None,
    json: AsJson = False,
) -> None:
    """Replay a conversation under each policy, and compare what they cost.

    FILE is the conversation's last request. No model is called.

    Example: bytebudget simulate request.json --limit 16MiB --chart sizes.svg

    Args:
        model: Count tokens and prices for this model, not the request's.
        calls: Replay only this many, from the first.
        summary_words: The length to assume for a compaction's summary.
        chart: Write the chart to this SVG file too.
    """
    if chart and chart.suffix.lower() != ".svg":
        raise SettingsError(f"--chart {chart}: the name must end in .svg", "chart")
    history = read_request(file, limits.format)
    if model:
        history = history.with_body({**history.body, history.format.model_key: model})
    settings, provider = limits.resolve(history)
    if not (limit := settings.limit):
        raise SettingsError("no limit is known: give one, as in --limit 16MiB", "limit")
    replay = Replay(history, settings, provider, summary_words)
    replay.ends = replay.ends[:calls]
    if not replay.ends:
        raise RequestError(f"{file}: it has no call to replay")
    if len(replay.ends) > MAX_CALLS:
        raise RequestError(
            f"{file}: {len(replay.ends):,} calls are too many; add --calls {MAX_CALLS}"
        )

    runs = [replay.run(policy) for policy in with_progress(BASELINES + STRATEGIES, "Replaying")]
    title, assumptions = _title(replay, limit), _assumptions(replay, runs)
    if json:
        policies = [{"policy": run.policy, **run.figures, "sends": run.sends} for run in runs]
        whole = {"model": history.envelope.model, "calls": len(replay.ends), "limit": limit}
        print_json(whole | {"policies": policies, "assumptions": assumptions})
    else:
        print(printable(title))
        print_table("Totals", map(_row, runs), "<>>>>>>>>", _COLUMNS)
        lines = [(run.policy, sparkline(run, limit)) for run in runs]
        print_table(
            "Request size, call by call (a full bar is the limit, x is refused)", lines, "<<"
        )
        print("\nAssumed")
        for assumption in assumptions:
            print(fill(assumption, 80, initial_indent="  - ", subsequent_indent="    "))
    if chart:
        try:
            chart.write_text(as_svg(title, runs, limit), "utf-8")
        except OSError as error:
            raise SettingsError(f"--chart {chart}: {error.strerror}", "chart") from None


def _title(replay: Replay, limit: int) -> str:
    history = replay.history
    images = sum(image.path[0] < replay.ends[-1] for image in history.images)
    model = f" to {history.envelope.model[:40]}" if history.envelope.model else ""
    calls = plural(len(replay.ends), "call")
    return f"{calls}{model} with {plural(images, 'image')}, under a limit of {rounded_size(limit)}"


def _row(run: Run) -> tuple[str, ...]:
    figures = run.figures
    return (
        run.policy,
        *(f"{figures[name]:,}" for name in ("refusals", "rewrites")),
        show_size(figures["bytes_sent"]),
        *(f"{figures[name]:,}" for name in ("cached_tokens", "uncached_tokens")),
        dollars(run.cost),
        *(f"{figures[name]:.1f}" for name in ("images_visible", "results_visible")),
    )


def _assumptions(replay: Replay, runs: list[Run]) -> list[str]:
    made = {run.policy: run.figures["summaries"] for run in runs}
    priced = all(run.cost is not None for run in runs)
    return [
        f"No model was called. Every summary succeeds, at {replay.words:,} words under compact "
        f"({made['compact']:,} made) and {replay.settings.summary_chars:,} characters under "
        f"rolling ({made['rolling']:,} made; it waits for a new question). Their calls are in the "
        "totals.",
        "Compress at source is compress_image with no guard. No re-encoding is compact with "
        'images="repair".',
        "The conversation goes on as it was saved, whatever was left out or refused. A refused "
        "call costs nothing and sees no image. Images and results visible are means over all "
        "calls. A guard answers the recalls that the conversation has, and no others are made.",
        "Tokens are estimates. The cache holds every prefix of whole messages and never expires.",
        "Cost is at list prices, output included."
        if priced
        else "No price is known for this model; --model names another.",
    ]
