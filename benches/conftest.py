"""What every benchmark shares: `race` to time things, and `targets` to record how they did.

def test_sizing(race, targets):
    seconds = race(lambda: measure(request), orjson=lambda: orjson.dumps(request))
    targets.at_least("measure, against orjson", seconds["orjson"] / seconds["ours"], 3, "x")
"""

import math
import time

import pytest

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--strict-targets", action="store_true", help="fail if a target is missed")


SLACK = 1.6
"""A ratio that is this many times worse than what has been reached fails the run."""


class Targets:
    """The rows of the table printed at the end: what, measured, target, verdict.

    A missed target is printed. Give `reached` to have the run fail when a ratio falls back.
    """

    def __init__(self, rows):
        self.rows = rows

    def at_least(self, what, measured, target, unit="", reached=None):
        self.row(what, figure(measured, unit), f"≥ {figure(target, unit)}", measured >= target)
        assert not reached or measured >= reached / SLACK, f"{what} has fallen from {reached}"

    def at_most(self, what, measured, target, unit="", reached=None):
        self.row(what, figure(measured, unit), f"≤ {figure(target, unit)}", measured <= target)
        assert not reached or measured <= reached * SLACK, f"{what} has risen from {reached}"

    def note(self, what, measured, unit=""):
        """A figure that has no target."""
        self.rows.append((what, figure(measured, unit), "", ""))

    def row(self, what, measured, target, met):
        self.rows.append((what, measured, target, "met" if met else "MISSED"))


def figure(value, unit):
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") + unit


@pytest.fixture
def targets(request):
    return Targets(request.config.stash.setdefault(ROWS, []))


@pytest.fixture
def race(benchmark):
    """Times `ours` with pytest-benchmark, and each peer in the same rounds. Once a test.

    Returns the best seconds a call by name, ours under "ours". `setup`, if given, runs untimed
    before every timing and returns the callable's one argument. Give `calls` for work too
    short to time singly.
    """

    def race(ours, *, setup=None, rounds=5, calls=1, **peers):
        best = dict.fromkeys(["ours", *peers], math.inf)

        def run(name, function, arguments):
            start = time.perf_counter()
            for _ in range(calls):
                function(*arguments)
            best[name] = min(best[name], (time.perf_counter() - start) / calls)

        def arguments():
            return (setup(),) if setup else ()

        def next_round():
            for name, peer in peers.items():
                run(name, peer, arguments())
            return ("ours", ours, arguments()), {}

        benchmark.pedantic(run, setup=next_round, rounds=rounds)
        benchmark.extra_info.update(best)
        return best

    return race


def pytest_sessionfinish(session):
    missed = any(row[-1] == "MISSED" for row in session.config.stash.get(ROWS, []))
    if missed and session.config.getoption("--strict-targets", default=False):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, []):
        rows = [("what", "measured", "target", ""), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        terminalreporter.section("targets")
        for what, measured, target, verdict in rows:
            line = f"{what:<{widths[0]}}  {measured:>{widths[1]}}  {target:>{widths[2]}}  {verdict}"
            terminalreporter.line(line.rstrip(), red=verdict == "MISSED")
