"""`bytebudget explain`: where a request's bytes are."""

from collections import Counter
from dataclasses import dataclass

from bytebudget import _core
from bytebudget.cli import printable
from bytebudget.cli.files import NO_LIMITS, AsJson, Limits, RequestFile, read_request
from bytebudget.cli.fit import against, outcome
from bytebudget.cli.output import print_json, print_table
from bytebudget.formats.draft import Path
from bytebudget.history.cuts import as_text
from bytebudget.history.model import History
from bytebudget.limits.settings import show_size

_LARGEST = 8
_LARGE_BLOCK = 1000
_SHORTEST_LINE = 20
_SPEAKERS = {"system": "system prompt", "user": "user text", "model": "model replies"}
_MEDIA = {"image": "images", "document": "documents", "audio": "audio", "video": "video"}


@dataclass(frozen=True)
class Item:
    path: str
    what: str
    bytes: int


@dataclass(frozen=True)
class Repeat:
    path: str
    """Where it first stands."""
    bytes: int
    times: int


def explain(file: RequestFile, /, *, limits: Limits = NO_LIMITS, json: AsJson = False) -> None:
    """Show where a request's bytes are, and what fitting it would do.

    Example: `bytebudget explain request.json --limit 16MiB`
    """
    guard = limits.guard()
    history = read_request(file, limits.format)
    fitted = guard.fit(history.frame.request)
    shares, largest, repeats = _shares(history), _largest(history), _repeats(history)
    if json:
        whole = {"format": history.format.name, "messages": len(history.messages)}
        sizes = {"bytes": history.bytes, "limit": fitted.limit, "tokens": history.total_tokens}
        parts = {"shares": shares, "largest": largest, "repeats": repeats, "fit": outcome(fitted)}
        print_json(whole | sizes | parts)
        return

    print(f"{against(history.bytes, fitted.limit)}, about {history.total_tokens:,} tokens")
    counts = f"{len(history.messages):,} messages, {len(history.images):,} images"
    print(printable(", ".join(filter(None, (history.format.name, history.frame.model, counts)))))
    rows = [(name, show_size(size), f"{size / history.bytes:.1%}") for name, size in shares.items()]
    print_table("Where the bytes are", rows, "<>>")
    print_table("Largest items", [(show_size(i.bytes), i.what, i.path) for i in largest], "><<")
    print_table(
        "Repeated in tool results; sent once in the system prompt, it would be cached",
        [(show_size(r.bytes), f"{r.times} times", f"first at {r.path}") for r in repeats],
        ">><",
    )
    actions = [(event.message,) for event in fitted.actions] or [("Nothing: it goes as it is.",)]
    print_table("What fit would do", actions, "<")


def _shares(history: History) -> dict[str, int]:
    format, request, shares = history.format, history.frame.request, Counter[str]()
    for media, size in ((m, m.size) for m in history.media if m.removable):
        shares[_MEDIA[media.kind]] += size
    for role, size in zip(history.roles, _text_sizes(history), strict=True):
        shares[_SPEAKERS.get(role, "tool results")] += size
    for name, keys in (("system prompt", format.system_keys), ("tools", format.tool_keys)):
        shares[name] += sum(history.measure(request[key]) for key in keys if key in request)
    shares["other"] = history.bytes - shares.total()
    return dict((+shares).most_common())


def _text_sizes(history: History) -> list[int]:
    sizes = list(history.sizes)
    for media in history.media:
        sizes[media.path[0]] -= media.size if media.removable else 0
    return sizes


def _largest(history: History) -> list[Item]:
    found = [
        (size, (i,), f"{history.roles[i]} text") for i, size in enumerate(_text_sizes(history))
    ]
    for media in history.media:
        header = history.header(media)
        what = f"{header.media_type} {header.width}x{header.height}" if header else media.kind
        found.append((media.size, media.path, what))
    found.sort(key=lambda item: -item[0])
    return [Item(_shown(history, path), what, size) for size, path, what in found[:_LARGEST]]


def _repeats(history: History) -> list[Repeat]:
    """Lines that the same tool results all have, where they add up to a large block."""
    results: dict[Path, list[str]] = {
        (index, *path): as_text(result).replace("\\n", "\n").splitlines()
        for index, message in enumerate(history.messages)
        for path, result in history.format.results(message)
    }
    holders: dict[str, list[int]] = {}
    for number, lines in enumerate(results.values()):
        for line in dict.fromkeys(lines):
            if len(line) >= _SHORTEST_LINE:
                holders.setdefault(line, []).append(number)
    blocks = Counter[tuple[int, ...]]()
    for line, numbers in holders.items():
        if len(numbers) > 1:
            blocks[tuple(numbers)] += _core.measure(line)
    paths = list(results)
    found = [
        Repeat(_shown(history, paths[numbers[0]]), size, len(numbers))
        for numbers, size in blocks.items()
        if size >= _LARGE_BLOCK
    ]
    return sorted(found, key=lambda repeat: -repeat.bytes * repeat.times)[:3]


def _shown(history: History, path: Path) -> str:
    steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return history.format.history_key + "".join(steps)
