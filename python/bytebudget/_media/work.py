"""One call's work on pictures: several at once, each once in a process, and each URL once."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from bytebudget._config.settings import MiB, Settings
from bytebudget._core import digest
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import base64_length, read_header
from bytebudget._media.memo import Memo
from bytebudget._media.pool import pool
from bytebudget._media.repair import repair_image, whole

T = TypeVar("T")

_DOWNLOADS_AT_ONCE = 4
_HUGE_PIXELS = 16_000_000

_repaired: Memo[Repaired | None] = Memo(256 * MiB, lambda result: len(result.data) if result else 0)
# Outlives the images themselves, which a long history has too many of. A failure is not kept.
_lengths: Memo[int] = Memo(32 * MiB, usable=bool)


class Batch(NamedTuple):
    """Images, each with what is to be done to it."""

    images: list[tuple[Data, Fault]]
    keys: list[tuple[bytes, Fault]]

    @classmethod
    def of(cls, images: list[tuple[Data, Fault]]) -> "Batch":
        return cls(images, [(digest(data), fault) for data, fault in images])

    def repaired(self) -> list[Repaired | None]:
        """None for an image that a placeholder must replace."""
        found = _repaired.peek(self.keys)
        results = self._completed(found, self._repair)
        return [
            replace(result, data=whole(data))
            if result and result.changed and not result.data
            else result
            for result, (data, _) in zip(results, self.images, strict=True)
        ]

    def start(self) -> None:
        """Begin on the results, for a later call."""
        found = _repaired.peek(self.keys)
        todo = (n for n in range(len(self.keys)) if n not in found and not self._is_huge(n))
        pool.run_ahead({self.keys[n]: partial(_repair, self.keys[n], self.images[n]) for n in todo})

    def known_lengths(self) -> dict[int, int]:
        """By each image's number in the batch."""
        return _lengths.peek(self.keys)

    def lengths(self, known: dict[int, int], told: dict[int, int]) -> list[int]:
        """Each result's base64 length. Another process may have `told` some."""

        def length(number: int) -> int:
            result, (data, _) = self._repair(number), self.images[number]
            return base64_length(result.data or data) if result else 0

        if len(known) == len(self.keys):
            return list(known.values())
        at_hand = {n: length(n) for n in _repaired.peek(self.keys) if n not in known}
        lengths = self._completed(told | at_hand | known, length)
        _lengths.keep({self.keys[n]: value for n, value in enumerate(lengths) if n not in known})
        return lengths

    def _repair(self, number: int) -> Repaired | None:
        return _repair(self.keys[number], self.images[number])

    def _is_huge(self, number: int) -> bool:
        header = read_header(self.images[number][0])
        return header is not None and header.width * header.height > _HUGE_PIXELS

    def _completed(self, found: dict[int, T], make: Callable[[int], T]) -> list[T]:
        numbers = range(len(self.keys))
        if missing := [number for number in numbers if number not in found]:
            made = pool.run((partial(make, n), self._is_huge(n)) for n in missing)
            found = found | dict(zip(missing, made, strict=True))
        return [found[number] for number in numbers]


def _repair(key: Hashable, image: tuple[Data, Fault]) -> Repaired | None:
    return _repaired.get(key, lambda _: repair_image(*image))


def download_all(
    urls: list[str], settings: Settings, scope: bytes, done: dict[str, str | None]
) -> list[str | None]:
    """`done` is what the call has downloaded so far, even if its server forbids keeping it."""
    from bytebudget._media.remote import download, fresh

    new = [url for url in dict.fromkeys(urls) if url not in done]
    uris = _each(
        new, lambda url: download(url, settings, scope), lambda url: fresh(url, settings, scope)
    )
    done.update(zip(new, uris, strict=True))
    return [done[url] for url in urls]


def downloaded_lengths(
    urls: list[str], settings: Settings, scope: bytes, done: dict[str, str | None]
) -> list[int]:
    rules = scope, settings.allow_hosts, settings.image_target, settings.image_formats

    def measure(url: str, _: int | None) -> int:
        return base64_length(download_all([url], settings, scope, done)[0] or "")

    return _each(
        urls,
        lambda url: _lengths.get((url, rules), partial(measure, url)),
        lambda url: (url, rules) in _lengths,
    )


def _each(urls: list[str], run: Callable[[str], T], is_quick: Callable[[str], bool]) -> list[T]:
    slow = [url for url in urls if not is_quick(url)]
    results: dict[str, T] = {}
    if len(slow) > 1:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            results = dict(zip(slow, threads.map(run, slow), strict=True))
    return [results[url] if url in results else run(url) for url in urls]
