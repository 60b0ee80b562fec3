"""`bytebudget fit`: a saved request, fitted."""

import sys
from json import dumps

import msgspec

from bytebudget.cli.files import NO_LIMITS, Limits, RequestFile, read_request
from bytebudget.cli.output import AsJson, report
from bytebudget.console.display import rounded_size
from bytebudget.guard.pipeline import Fitted
from bytebudget.limits.settings import show_size


def fit(file: RequestFile, /, *, limits: Limits = NO_LIMITS, json: AsJson = False) -> None:
    """Print a request fitted to a limit, and a report on standard error.

    The exit status is 1 if it is still over the limit.

    Example: bytebudget fit request.json --limit 16MiB > fitted.json
    """
    guard = limits.guard()
    history = read_request(file, limits.format)
    fitted = guard.fit(history.frame.request)
    ensure_ascii, separators = history.frame.dialect
    text = dumps(fitted.request, ensure_ascii=ensure_ascii, separators=separators)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))  # as JSON spells a surrogate
    print(end="\n" if sys.stdout.isatty() else "", flush=True)  # a file is the size reported
    if json:
        figures = {"bytes_before": history.bytes, **outcome(fitted)}
        report(dumps(msgspec.to_builtins(figures)))
    else:
        for event in fitted.actions:
            report(event.message)
        report(f"{show_size(history.bytes)} in, {against(fitted.bytes, fitted.limit)} out.")
    if fitted.limit and fitted.bytes > fitted.limit:
        sys.exit(1)


def outcome(fitted: Fitted) -> dict[str, object]:
    return {name: getattr(fitted, name) for name in ("bytes", "limit", "tokens", "actions")}


def against(size: int, limit: int | None) -> str:
    if limit is None:
        return f"{show_size(size)} (no limit known)"
    return f"{show_size(size)} ({size / limit:.0%} of the {rounded_size(limit)} limit)"
