"""Tells a rejection from an error that merely quotes one out of the request.

Shared words prove nothing, since agents often have real errors in their history, and a rejection
that is taken for an echo fails every later call. So an error is doubted only if it shows that it
is quoting, or if it is about size and the request is too small for that.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from bytebudget._rejections.classify import classify_error, mentions
from bytebudget._rejections.media_faults import media_fault
from bytebudget._rejections.patterns import named
from bytebudget._rejections.wording import Body, fields, normalised

_Trigram = tuple[bytes, bytes, bytes]
_Span = tuple[int, int]

# Lowers the case of UTF-8 and turns all that parts words into spaces, without moving a byte. The
# first byte of a wide character is one of those, so that Chinese has a word for each character.
_FOLD = bytes(
    byte if bytes([byte]).isalnum() or 0x80 <= byte < 0xC0 else ord(" ") for byte in range(256)
).lower()
_CHUNK = 2**16


def without_echo(status: int | None, body: Body, texts: Iterable[str], large: bool) -> Body:
    """The body to classify: `body` itself, or its words without those that echo the request.

    `texts` are the request's strings, read once at most. `large` says whether the request is big
    enough for a rejection of its size to be plausible. Never raises.
    """
    said = fields(body)
    plausible = large or status == 429 or _is_about_media(status, body)
    if plausible and not named("may_quote").search(normalised(" | ".join(said))):
        return body  # the usual case, which does not read the request

    encoded = [field.encode(errors="replace") for field in said]
    trigrams = [list(_trigrams(field)) for field in encoded]
    counts = _count({trigram for field in trigrams for trigram, _ in field}, texts)
    pieces = []
    for field, its_trigrams in zip(encoded, trigrams, strict=True):
        copies = _copies(field, its_trigrams, counts) if plausible else 0
        shared = [(counts[trigram] > copies, span) for trigram, span in its_trigrams]
        echoes = [run for run in _runs(shared) if _is_rejection(_part(field, *run))]
        pieces.append(_around(field, echoes))

    if all(len(field) == 1 for field in pieces):
        return body
    marked = normalised(" | ".join(" echoed ".join(field) for field in pieces))
    if plausible and not named("quotes").search(marked):
        return body
    rest = " | ".join(piece for field in pieces for piece in field)
    return "" if status == 413 and classify_error(status, rest) is None else rest


def _is_about_media(status: int | None, body: Body) -> bool:
    """One item can be at fault in a request of any size."""
    refusal = classify_error(status, body)
    if refusal and refusal.kind in ("body_too_large", "context_overflow"):
        return False
    return bool(refusal or media_fault(status, body))


def _is_rejection(text: str) -> bool:
    # Under the error's own status, a 413 would make a rejection of any words.
    return bool(
        classify_error(400, text) or media_fault(400, text) or mentions("garbled", 400, text)
    )


def _trigrams(field: bytes) -> Iterator[tuple[_Trigram, _Span]]:
    """Every three words in a row. A span opens on the byte before, which may start a character."""
    words = list(re.finditer(rb"[^ ]+", field.translate(_FOLD)))
    for a, b, c in zip(words, words[1:], words[2:], strict=False):
        yield (a[0], b[0], c[0]), (max(0, a.start() - 1), c.end())


def _count(wanted: set[_Trigram], texts: Iterable[str]) -> Counter[_Trigram]:
    """How often the texts hold each trigram, in one pass however many are wanted."""
    counts: Counter[_Trigram] = Counter()
    for text in texts:
        folded = text.encode(errors="replace").translate(_FOLD)
        words: list[bytes] = []
        start = 0
        while start < len(folded):  # in chunks, since a list of words is ten times their size
            end = folded.find(b" ", start + _CHUNK) + 1 or len(folded)
            words = words[-2:] + folded[start:end].split()
            counts.update(
                filter(wanted.__contains__, zip(words, words[1:], words[2:], strict=False))
            )
            start = end
    return counts


def _copies(field: bytes, trigrams: list[tuple[_Trigram, _Span]], counts: Counter[_Trigram]) -> int:
    """How often the request holds a filter's own words, as it does once the app has logged them.

    Such a copy of the error is not what the error quotes.
    """
    own = (t for t, span in trigrams if named("filter_word").search(_part(field, *span).lower()))
    return min((counts[trigram] for trigram in own), default=0)


def _runs(trigrams: list[tuple[bool, _Span]]) -> Iterator[_Span]:
    for is_shared, group in groupby(trigrams, key=lambda trigram: trigram[0]):
        if is_shared:
            spans = [span for _, span in group]
            yield spans[0][0], spans[-1][1]


def _around(field: bytes, cuts: list[_Span]) -> list[str]:
    """The pieces before, between and after the cuts."""
    edges = [0, *(edge for cut in cuts for edge in cut), len(field)]
    return [_part(field, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _part(field: bytes, start: int, end: int) -> str:
    return field[start:end].decode(errors="ignore")
