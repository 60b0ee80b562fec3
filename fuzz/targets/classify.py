"""`classify_error` never raises, and any figure that it gives is one a guard can store."""

import sys

import atheris

with atheris.instrument_imports(include=["bytebudget"]):
    from bytebudget.limits.refusals import classify_error, is_garbled

STATUSES = (400, 413, 422, 500, None)


def check(data):
    status, text = STATUSES[len(data) % len(STATUSES)], data.decode(errors="surrogateescape")
    is_garbled(status, data)
    for body in (data, text, {"error": {"message": text}}):
        if (refusal := classify_error(status, body)) and refusal.figure is not None:
            assert 0 < refusal.figure < 2**63
            assert refusal.limit in (None, refusal.figure)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
