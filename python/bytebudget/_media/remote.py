"""Remote images as data URIs: downloaded, compressed and cached."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from bytebudget._config.settings import Settings
from bytebudget._media.compress import Rules, compress_under
from bytebudget._media.memo import Memo
from bytebudget._media.source import open_source
from bytebudget.events import log

if TYPE_CHECKING:
    from bytebudget._media.fetch import Fetched

_FRESH_SECONDS = 3600
_RETRY_SECONDS = 60
_LONGEST_URL = 16_384


@dataclass(frozen=True, slots=True)
class _Entry:
    url: str
    expires: float = 0
    uri: str | None = None
    fetched: "Fetched | None" = None
    """Without its file."""

    def weight(self) -> int:
        conditions = self.fetched.conditions.values() if self.fetched else ()
        return len(self.url) + len(self.uri or "") + sum(map(len, conditions))

    def usable(self) -> bool:
        return monotonic() < self.expires

    def storable(self) -> bool:
        return self.fetched is None or self.fetched.caching.storable


_cache = Memo(64_000_000, _Entry.weight, _Entry.usable, _Entry.storable)


def download(url: str, settings: Settings, scope: bytes = b"") -> str | None:
    """The data URI of the compressed image, or None if the URL must stay. Blocks; never raises.

    Only callers with the same `scope` share a download.
    """
    if len(url) > _LONGEST_URL:
        return None
    key = _key(url, settings, scope)
    return _cache.get(key, lambda old: _renew(old or _Entry(url), settings)).uri


def fresh(url: str, settings: Settings, scope: bytes = b"") -> bool:
    """Whether `download` has its answer at hand."""
    return len(url) > _LONGEST_URL or _key(url, settings, scope) in _cache


def _key(url: str, settings: Settings, scope: bytes) -> Hashable:
    """With `allow_hosts` in it, no guard is served what only another was allowed to fetch."""
    return (
        scope,
        url,
        settings.allow_hosts,
        settings.image_target,
        settings.image_formats,
        settings.animated_images,
        settings.max_image_bytes,
        settings.max_image_edge,
        settings.max_image_patches,
        settings.many_images_edge,
    )


def _renew(old: _Entry, settings: Settings) -> _Entry:
    from bytebudget._media.fetch import Refused, fetch

    try:
        fetched = fetch(old.url, settings.allow_hosts, old.fetched)
        uri = old.uri if fetched.file is None else _inline(fetched.file, settings)
        if uri is None:
            raise Refused("it is not an image that can be decoded")
    except Exception as error:
        # Other errors' messages can quote the URL, whose query is often a secret.
        cause = str(error) if isinstance(error, Refused) else type(error).__name__
        log.warning("An image from %r was not downloaded: %s", _host(old.url), cause)
        kept = old if old.fetched and old.fetched.caching.stale else _Entry(old.url)
        return replace(kept, expires=monotonic() + _RETRY_SECONDS)
    uri = old.uri if uri == old.uri else uri
    expires = monotonic() + min(fetched.caching.seconds, _FRESH_SECONDS)
    return _Entry(old.url, expires, uri, replace(fetched, file=None))


def _inline(file: bytes, settings: Settings) -> str | None:
    image = compress_under(open_source(file), Rules(settings, most=settings.image_target))
    return None if image.warning else image.data_uri


def _host(url: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(url).hostname
    return None
