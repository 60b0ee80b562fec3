"""Counts the pages of a PDF."""

import logging
import sys
from contextvars import ContextVar
from functools import cache
from io import BytesIO
from time import thread_time

from bytebudget._config.settings import MiB
from bytebudget._core import digest
from bytebudget._formats.media import Data
from bytebudget._media.header import file_bytes
from bytebudget._media.memo import Memo

_MAX_READS = 2_000_000
"""pypdf parses by small reads, so they measure its work the same way on any machine."""
_MAX_SECONDS = 5
"""Of CPU time: a backstop for work on unpacked data, which no read shows."""
_MAX_STREAM = 4 * MiB
"""The most that an index of objects may unpack to."""

_cache: Memo[int | None] = Memo(4 * MiB)
_counting = ContextVar("counting", default=False)


def page_count(data: Data) -> int | None:
    """The pages in a PDF, or None if it is unreadable or locked. Never raises."""
    return _cache.get(digest(data), lambda _: _count(data))


class _TooMuchWork(BaseException):
    """Not an Exception, because pypdf catches those and tries another way."""


class _Metered(BytesIO):
    def __init__(self, file: bytes) -> None:
        super().__init__(file)
        self.reads, self.deadline = 0, thread_time() + _MAX_SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self.reads += 1 + len(chunk) // 1024
        if self.reads > _MAX_READS or (len(chunk) > 32 and thread_time() > self.deadline):
            raise _TooMuchWork
        return chunk


def _count(data: Data) -> int | None:
    token = _counting.set(True)
    try:
        file = file_bytes(data)
        return _read_count(file) if b"%PDF-" in file[:1024] else None
    except (Exception, _TooMuchWork):
        return None
    finally:
        _counting.reset(token)


def _read_count(file: bytes) -> int | None:
    import pypdf

    _hush_pypdf()
    with pypdf.apply_configuration(
        zlib_maximum_output_length=_MAX_STREAM,
        lzw_maximum_output_length=_MAX_STREAM,
        brotli_maximum_output_length=_MAX_STREAM,
        run_length_maximum_output_length=_MAX_STREAM,
    ):
        reader = pypdf.PdfReader(_Metered(file))
        # The root of the page tree states the total, which saves visiting every page.
        tree = reader.root_object["/Pages"]
        stated = tree["/Count"] if isinstance(tree, dict) and "/Count" in tree else None
        plausible = isinstance(stated, int) and 0 < stated <= len(file)
        return (int(stated) if stated and plausible else len(reader.pages)) or None


@cache
def _hush_pypdf() -> None:
    """Its complaints quote the file. Those from the application's own use of it still show."""
    for name in [name for name in sys.modules.copy() if name.startswith("pypdf.")]:
        logging.getLogger(name).addFilter(lambda _: not _counting.get())
