"""`bytebudget fit`: a saved request, fitted."""

import sys
from json import dumps

import msgspec

from bytebudget._config.settings import show_size
from bytebudget._engine.fitting import Fitted
from bytebudget.cli.files import NO_LIMITS, Limits, RequestFile, read_request
from bytebudget.cli.output import AsJson, report


def fit(file: RequestFile, /, *, limits: Limits = NO_LIMITS, json: AsJson = False) -> None:
    """Print a request fitted to a limit, and a report on standard error.

    The exit status is 1 if it is still over a limit: of bytes, tokens or media.

    Example: bytebudget fit request.json --limit 16MiB > fitted.json
    """
    guard = limits.guard()
    history = read_request(file, limits.format)
    fitted = guard.fit(history.envelope.fields)
    enabled = limits.resolve(history).settings.enabled
    ensure_ascii, separators = history.envelope.dialect
    text = dumps(fitted.request, ensure_ascii=ensure_ascii, separators=separators, default=str)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))  # as JSON spells a surrogate
    print(end="\n" if sys.stdout.isatty() else "", flush=True)  # a file is the size reported
    if json:
        figures = {"bytes_before": history.bytes, **outcome(fitted, enabled)}
        report(dumps(msgspec.to_builtins(figures)))
    else:
        for line in steps(fitted, enabled):
            report(line)
        report(f"{show_size(history.bytes)} in, {against(fitted.bytes, fitted.limit)} out.")
    warned = any(event.reason == "over_limit" for event in fitted.actions)
    if warned or (fitted.limit and fitted.bytes > fitted.limit):  # a guard that is off never warns
        sys.exit(1)


def steps(fitted: Fitted, enabled: bool) -> list[str]:
    off = [] if enabled else ["The settings file has enabled = false for this request."]
    return off + [event.message for event in fitted.actions]


def outcome(fitted: Fitted, enabled: bool) -> dict[str, object]:
    figures = {name: getattr(fitted, name) for name in ("bytes", "limit", "tokens", "actions")}
    return figures | {"enabled": enabled}


def against(size: int, limit: int | None) -> str:
    if limit is None:
        return f"{show_size(size)} (no limit known)"
    return f"{show_size(size)} ({size / limit:.0%} of the {show_size(limit)} limit)"
