import pytest
from bytebudget._records.limits import HOUR, HighWaterMarks, LearnedLimit, binding, guess


def rejection(value, conversation, time=0):
    return LearnedLimit(value, "body_too_large", False, time, "limit", 2 * value, conversation)


def bound(*limits, high_water=0, now=1):
    found = binding(limits, {"limit": high_water}, now)
    return found["limit"].value if found else None


THREE = rejection(10, b"a"), rejection(800, b"b"), rejection(900, b"c")


def test_no_stray_rejection_sets_the_endpoints_limit():
    assert bound(*THREE) == 900
    assert bound(*THREE[:2], rejection(700, b"b")) is None


def test_a_limit_lapses_and_a_larger_accepted_request_contradicts_it():
    assert bound(*THREE, now=HOUR + 1) is None
    assert bound(*THREE, high_water=1700) is None
    assert bound(*THREE[:2], rejection(900, b"c", time=HOUR + 1), now=HOUR + 2) is None


@pytest.mark.parametrize(("accepted", "limit"), [((), 800), ((900,), 900), ((500, 2000), 800)])
def test_a_guess_leans_high(accepted, limit):
    assert guess(1000, accepted) == limit


def test_a_high_water_mark_lasts_an_hour():
    marks = HighWaterMarks().raised({"limit": 5}, 0).raised({"limit": 3}, HOUR)
    assert [marks.highest(now)["limit"] for now in (HOUR, 1.5 * HOUR)] == [5, 3]
    assert marks.raised({"limit": 2}, HOUR) is None
