"""`bytebudget diff`: where two requests part, and what that costs in cache."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from bytebudget._core import Blob
from bytebudget._formats import FormatName
from bytebudget._formats.draft import Json, Path, without
from bytebudget._observe.monitor import Change, Outline, compare
from bytebudget._request.index import Index
from bytebudget.cli.files import RequestFile, read_request, shown
from bytebudget.cli.output import AsJson, print_json
from bytebudget.console.display import printable
from bytebudget.errors import RequestError

_CONTEXT = 30


@dataclass(frozen=True)
class Parting:
    """The first value that differs."""

    path: Path
    before: Any
    after: Any

    @property
    def character(self) -> int | None:
        if not (isinstance(self.before, str) and isinstance(self.after, str)):
            return None
        return next(i for i, (a, b) in enumerate(zip_longest(self.before, self.after)) if a != b)


def diff(
    before: RequestFile,
    after: RequestFile,
    /,
    *,
    format: FormatName | None = None,
    json: AsJson = False,
) -> None:
    """Show where a request parts from the one before it, and what that costs.

    Example: bytebudget diff call-7.json call-8.json

    Args:
        format: The wire format, if its shape does not tell.
    """
    if before == after == "-":
        raise RequestError("only one of the two requests can come from standard input")
    first, second = read_request(before, format), read_request(after, format)
    if first.format.history_key != second.format.history_key:
        raise RequestError(f"the formats differ: {first.format.name} and {second.format.name}")
    if first.format is not second.format:  # the later request has more to tell its format by
        first = second.with_body(first.body)

    change = compare(Outline.of(first), Outline.of(second))
    verdict, headline, kept = str(change.verdict), str(change).capitalize(), _kept(first, change)
    if first.envelope.model != second.envelope.model:
        verdict, headline, kept = "model", "Diverged at the model", 0
    parting = _parting(_prompt(first, verdict, change), _prompt(second, verdict, change), first)
    lost, uncached = first.total_tokens - kept, max(0, second.total_tokens - kept)
    if json:
        place = {"message": change.message, "path": parting and shown(parting.path)}
        tokens = {"tokens_kept": kept, "tokens_lost": lost, "tokens_uncached": uncached}
        print_json(
            {"verdict": verdict, **place, "character": parting and parting.character, **tokens}
        )
        return
    print(f"{headline}.")
    if parting:
        _print_parting(parting)
    share = f" ({lost / first.total_tokens:.0%})" if lost else ""
    print(f"Of about {first.total_tokens:,} cached tokens, {lost:,}{share} are lost.")
    print(f"The second request can read {kept:,} from the cache and pays in full for {uncached:,}.")


def _kept(first: Index, change: Change) -> int:
    """The tokens before the change, in the order of the cache: tools, system, messages."""
    if change.verdict == "tools":
        return 0
    if change.verdict == "system":
        tools = _only(first.envelope.fields, first.format.tool_keys)
        return first.with_body({**tools, first.format.history_key: []}).total_tokens
    return first.envelope.tokens + sum(first.tokens[: change.message])


def _only(request: Json, keys: tuple[str, ...]) -> Json:
    return {key: request[key] for key in keys if key in request}


def _prompt(history: Index, verdict: str, change: Change) -> Json:
    """The part of the request that `verdict` is about. Messages are kept by their index."""
    format, request = history.format, history.envelope.fields
    if verdict in ("model", "tools"):
        return _only(request, format.tool_keys if verdict == "tools" else (format.model_key,))
    system = verdict == "system"
    wanted = range(history.system_count) if system else [change.message]
    messages = {index: message for index, message in enumerate(history.messages) if index in wanted}
    return _only(request, format.system_keys if system else ()) | {format.history_key: messages}


def _parting(before: Any, after: Any, history: Index, path: Path = ()) -> Parting | None:
    pairs: list[tuple[Any, tuple[Any, Any]]]
    if isinstance(before, dict) and isinstance(after, dict):
        keys = without(before | after, *history.format.marker_keys)
        pairs = [(key, (before.get(key), after.get(key))) for key in keys]
    elif isinstance(before, list) and isinstance(after, list):
        pairs = list(enumerate(zip_longest(before, after)))
    else:
        if before == after:
            return None
        return Parting(path, *(str(v) if isinstance(v, Blob) else v for v in (before, after)))
    inner = (_parting(old, new, history, (*path, key)) for key, (old, new) in pairs)
    return next(filter(None, inner), None)


def _print_parting(parting: Parting) -> None:
    at = parting.character
    print(printable(f"  at {shown(parting.path)}" + (f", character {at:,}" if at else "")))
    if at is not None:
        start, end = max(0, at - _CONTEXT), at + _CONTEXT
        for sign, text in (("-", parting.before), ("+", parting.after)):
            excerpt = "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
            print(printable(f"  {sign} {excerpt}"))
