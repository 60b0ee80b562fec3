"""`bytebudget explain`: where a request's bytes are."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from bytebudget import _core
from bytebudget._config.settings import Settings, show_size
from bytebudget._formats.draft import Path
from bytebudget._media.header import base64_length
from bytebudget._media.work import Batch
from bytebudget._plan import reencoding
from bytebudget._request.codec import as_text
from bytebudget._request.index import Index
from bytebudget.cli.files import NO_LIMITS, Limits, RequestFile, read_request, shown
from bytebudget.cli.fit import against, outcome, steps
from bytebudget.cli.output import AsJson, print_json, print_table
from bytebudget.console.display import plural, printable

_LARGEST = 8
_LARGE_BLOCK = 1000
_SHORTEST_LINE = 20
_SPEAKERS = {
    "system": "system prompt",
    "user": "user text",
    "model": "model output",
    "tool": "tool output",
}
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


@dataclass(frozen=True)
class Saving:
    images: int
    """How many would get smaller."""
    bytes: int


def explain(file: RequestFile, /, *, limits: Limits = NO_LIMITS, json: AsJson = False) -> None:
    """Show where a request's bytes are, and what fitting it would do.

    Example: bytebudget explain request.json --limit 16MiB
    """
    guard = limits.guard()
    history = read_request(file, limits.format)
    fitted = guard.fit(history.envelope.fields)
    settings = limits.resolve(history).settings
    enabled, saving = settings.enabled, _saving(history, settings)
    shares, largest, repeats = _shares(history), _largest(history), _repeats(history)
    if json:
        whole = {"format": history.format.name, "messages": len(history.messages)}
        sizes = {"bytes": history.bytes, "limit": fitted.limit, "tokens": history.total_tokens}
        parts = {"shares": shares, "largest": largest, "repeats": repeats, "reencoding": saving}
        print_json(whole | sizes | parts | {"fit": outcome(fitted, enabled)})
        return

    print(f"{against(history.bytes, fitted.limit)}, about {history.total_tokens:,} tokens")
    counts = f"{plural(len(history.messages), 'message')}, {plural(len(history.images), 'image')}"
    print(printable(", ".join(filter(None, (history.format.name, history.envelope.model, counts)))))
    rows = [(name, show_size(size), f"{size / history.bytes:.1%}") for name, size in shares.items()]
    print_table("Where the bytes are", rows, "<>>")
    print_table("Largest items", [(show_size(i.bytes), i.what, i.path) for i in largest], "><<")
    print_table(
        "Repeated in tool results; sent once in the system prompt, it would be cached",
        [(show_size(r.bytes), f"{r.times} times", f"first at {r.path}") for r in repeats],
        ">><",
    )
    if saving.images:
        print(
            f"\nRe-encoding {plural(saving.images, 'image')} would save {show_size(saving.bytes)}, "
            f"or {saving.bytes / history.bytes:.0%} of the request. It saves no tokens."
        )
    actions = steps(fitted, enabled)
    if fitted.request is history.envelope.fields:
        actions.append("Nothing: it goes as it is.")
    else:
        actions.append(f"It goes out at {against(fitted.bytes, fitted.limit)}.")
    print_table("What fit would do", zip(actions), "<")


def _saving(history: Index, settings: Settings) -> Saving:
    faults = reencoding.of_images(history, history.images, {}, replace(settings, images="auto"))
    batch = Batch.of([(image.data or "", fault) for image, fault in faults.items()])
    lengths = zip(batch.images, batch.lengths(batch.known_lengths(), {}), strict=True)
    saved = [base64_length(data) - length for (data, _), length in lengths]
    return Saving(len(saved) - saved.count(0), sum(saved))


def _shares(history: Index) -> dict[str, int]:
    shares = Counter[str]()
    for media in history.media:
        if media.removable:
            shares[_MEDIA[media.kind]] += media.size
    for role, size in zip(history.roles, _text_sizes(history), strict=True):
        shares[_SPEAKERS[role]] += size
    for _, name, size in _outside(history):
        shares[name] += size
    shares["other"] = history.bytes - shares.total()
    return dict((+shares).most_common())


def _outside(history: Index) -> list[tuple[str, str, int]]:
    """The key, name and size of each part of the prompt that is no message."""
    format, request = history.format, history.envelope.fields
    parts = (("system prompt", format.system_keys), ("tool definitions", format.tool_keys))
    present = ((key, name) for name, keys in parts for key in keys if key in request)
    return [(key, name, history.envelope.dialect.measure(request[key])) for key, name in present]


def _text_sizes(history: Index) -> list[int]:
    sizes = list(history.sizes)
    for media in history.media:
        sizes[media.path[0]] -= media.size if media.removable else 0
    return sizes


def _largest(history: Index) -> list[Item]:
    format, sizes = history.format, _text_sizes(history)
    found: list[tuple[int, Path, str]] = [
        *((size, (key,), name) for key, name, size in _outside(history)),
        *(
            (size, (format.history_key, i), _SPEAKERS[history.roles[i]])
            for i, size in enumerate(sizes)
        ),
    ]
    for media in (media for media in history.media if media.removable):
        header = media.header
        what = f"{header.media_type} {header.width}x{header.height}" if header else media.kind
        found.append((media.size, (format.history_key, *media.path), what))
    found.sort(key=lambda item: -item[0])
    return [Item(shown(path), what, size) for size, path, what in found[:_LARGEST]]


def _repeats(history: Index) -> list[Repeat]:
    """Lines that the same tool results all have, where they add up to a large block."""
    results: dict[Path, list[str]] = {
        (history.format.history_key, index, *path): as_text(result)
        .replace("\\n", "\n")
        .splitlines()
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
        Repeat(shown(paths[numbers[0]]), size, len(numbers))
        for numbers, size in blocks.items()
        if size >= _LARGE_BLOCK
    ]
    return sorted(found, key=lambda repeat: -repeat.bytes * repeat.times)[:3]
