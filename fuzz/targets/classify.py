"""No reader of errors raises, and any figure that one gives is one a guard can store."""

import sys

import atheris

with atheris.instrument_imports(include=["bytebudget"]):
    from bytebudget._rejections.classify import classify_error, mentions
    from bytebudget._rejections.echoes import without_echo
    from bytebudget._rejections.media_faults import media_fault

STATUSES = (400, 413, 422, 429, 500, None)


def check(data):
    status, text = STATUSES[len(data) % len(STATUSES)], data.decode(errors="surrogateescape")
    for topic in ("garbled", "surrogate", "role_order"):
        mentions(topic, status, data)
    assert without_echo(status, data, [], large=False) is data
    classify_error(status, without_echo(status, text, [text[len(text) // 3 :]], large=False))
    for body in (data, text, {"error": {"message": text}}):
        if (refusal := classify_error(status, body)) and refusal.figure is not None:
            assert 0 < refusal.figure < 2**63
            assert refusal.limit in (None, refusal.figure)
        if fault := media_fault(status, body):
            assert fault.kinds
            assert fault.figure is None or 0 < fault.figure < 2**63


atheris.Setup(sys.argv, check)
atheris.Fuzz()
