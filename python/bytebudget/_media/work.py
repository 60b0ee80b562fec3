"""One call's work on pictures: several at once, and each URL once."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bytebudget._config.settings import Settings
from bytebudget._core import digest
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import base64_length
from bytebudget._media.memo import Memo
from bytebudget._media.repair import is_repaired, repair_image

Job = TypeVar("Job")
T = TypeVar("T")

_AT_ONCE = 4

# Outlives the images themselves, which a long history has too many of. A failure is not kept.
_known_lengths: Memo[int] = Memo(32 * 2**20, usable=bool)


def repair_all(images: list[tuple[Data, Fault]]) -> list[Repaired | None]:
    return _each(images, lambda job: repair_image(*job), lambda job: is_repaired(*job))


def repaired_lengths(images: list[tuple[Data, Fault]]) -> list[int]:
    def make(job: tuple[Data, Fault]) -> str | bytes | None:
        return result.data if (result := repair_image(*job)) else None

    return _lengths(images, lambda job: (digest(job[0]), job[1]), make)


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
    return _lengths(
        urls, lambda url: (url, rules), lambda url: download_all([url], settings, scope, done)[0]
    )


def _lengths(
    jobs: list[Job], key: Callable[[Job], Hashable], make: Callable[[Job], str | bytes | None]
) -> list[int]:
    def length(job: Job) -> int:
        return _known_lengths.get(key(job), lambda _: base64_length(make(job) or ""))

    return _each(jobs, length, lambda job: key(job) in _known_lengths)


def _each(jobs: list[Job], run: Callable[[Job], T], is_quick: Callable[[Job], bool]) -> list[T]:
    slow = [number for number, job in enumerate(jobs) if not is_quick(job)]
    results: dict[int, T] = {}
    if len(slow) > 1:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            results = dict(zip(slow, pool.map(run, (jobs[n] for n in slow)), strict=True))
    return [results[n] if n in results else run(job) for n, job in enumerate(jobs)]
