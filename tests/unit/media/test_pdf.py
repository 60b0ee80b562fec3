import logging
import random
import zlib
from io import BytesIO

import pypdf
import pytest
from bytebudget._media.pdf import page_count

from tests.support.pictures import b64, pdf, uri


def test_pages_are_counted_in_every_form():
    file = pdf(101)
    assert [page_count(data) for data in (file, b64(file), uri(file, "application/pdf"))] == [
        101
    ] * 3


def test_a_missing_total_or_a_broken_index_is_worked_round():
    assert page_count(pdf(3).replace(b"/Count", b"/Cuont")) == 3
    assert page_count(pdf(4).replace(b"startxref\n", b"startxref\n1")) == 4


def test_a_pdf_locked_only_against_editing_is_counted():
    assert page_count(pdf(2, password="")) == 2


def oversized_index():
    packed = zlib.compress(b"\0" * 50_000_000)
    return (
        b"%%PDF-1.5\n1 0 obj\n<</Type/XRef/W[1 1 1]/Size 16000000/Filter/FlateDecode/Length %d>>\n"
        b"stream\n%s\nendstream\nendobj\nstartxref\n9\n%%%%EOF" % (len(packed), packed)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"",
        lambda: "not base64!",
        lambda: b"plain text",
        lambda: pdf(2)[:200],
        lambda: pdf(2, password="secret"),
        lambda: b"%PDF-1.4\n" + b"\0" * 20_000_000,
        oversized_index,
    ],
    ids=["empty", "not base64", "text", "cut short", "locked", "zeros", "oversized index"],
)
def test_an_unreadable_pdf_has_no_count(make):
    assert page_count(make()) is None


def test_counting_stops_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr("bytebudget._media.pdf._MAX_SECONDS", 0)
    assert page_count(pdf(17)) is None


def test_damage_is_quiet_but_the_applications_own_pypdf_is_not(caplog):
    caplog.set_level(logging.DEBUG)
    rng, whole, counts = random.Random(0), pdf(3), set()
    for _ in range(200):
        file = bytearray(whole)
        file[rng.randrange(len(file))] = rng.randrange(256)
        counts.add(page_count(bytes(file)))
    assert counts >= {3, None}
    assert not caplog.records
    pypdf.PdfReader(BytesIO(whole.replace(b"startxref\n", b"startxref\n1")))
    assert caplog.records
