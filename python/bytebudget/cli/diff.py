"""`bytebudget diff`: where two requests part, and what that costs in cache."""

from bytebudget.cache.monitor import Outline, compare
from bytebudget.cli.files import AsJson, RequestFile, read_request
from bytebudget.cli.output import print_json
from bytebudget.errors import RequestError
from bytebudget.formats import FormatName
from bytebudget.history.model import History


def diff(
    before: RequestFile,
    after: RequestFile,
    /,
    *,
    format: FormatName | None = None,
    json: AsJson = False,
) -> None:
    """Show where a request parts from the one before it, and how much cache that costs.

    Example: `bytebudget diff call-7.json call-8.json`
    """
    if before == after == "-":
        raise RequestError("only one of the two requests can come from standard input")
    first, second = read_request(before, format), read_request(after, format)
    if first.format is not second.format and first.format.history_key == second.format.history_key:
        first = History.of(
            first.frame.request, second.format, second.frame.dialect
        )  # it tells more
    change = compare(Outline.of(first), Outline.of(second))
    verdict: str = change.verdict
    text = str(change).capitalize()
    if first.frame.model != second.frame.model:
        verdict, text, kept = "model", "Diverged at the model", 0
    elif change.verdict == "tools":
        kept = 0
    elif change.verdict == "system":
        request, keys = first.frame.request, first.format.tool_keys
        tools = {key: request[key] for key in keys if key in request}
        kept = first.with_request({**tools, first.format.history_key: []}).total_tokens
    else:
        kept = first.frame.tokens + sum(first.tokens[: change.message])
    lost, uncached = first.total_tokens - kept, max(0, second.total_tokens - kept)
    if json:
        tokens = {"tokens_kept": kept, "tokens_lost": lost, "tokens_uncached": uncached}
        print_json({"verdict": verdict, "message": change.message, **tokens})
        return
    print(f"{text}.")
    share = f" ({lost / first.total_tokens:.0%})" if lost else ""
    print(f"Of about {first.total_tokens:,} cached tokens, {lost:,}{share} are lost.")
    print(f"The second request can read {kept:,} from the cache and pays in full for {uncached:,}.")
