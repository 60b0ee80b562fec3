import gc
import logging

import pytest
from bytebudget._observe import monitor
from bytebudget._store import Store, opening
from hypothesis import HealthCheck, settings

from tests.support.clients import gateway  # noqa: F401
from tests.support.redis_server import redis_server  # noqa: F401
from tests.support.stores import any_store, shared_spec  # noqa: F401
from tests.support.wires import WIRES

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    gc.disable()  # the SDKs' imports make a million objects, and none of them is garbage


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(params=WIRES, ids=repr)
def wire(request):
    return request.param


@pytest.fixture
def events():
    """A list to give as `on_event=events.append`."""
    return Events()


class Events(list):
    def of(self, kind, reason=None):
        return [event for event in self if event.kind == kind and reason in (None, event.reason)]


@pytest.fixture(autouse=True)
def _own_store(monkeypatch):
    """The default store is the process's, so each test gets an empty one."""
    monkeypatch.setitem(opening._stores, None, Store())
    monitor._monitor._start_afresh()


@pytest.fixture(autouse=True)
def _no_hidden_defects(request, caplog):
    """The guard outlives its own bugs with a warning. In a test, that is a failure."""
    yield
    if "degrades" not in request.keywords:
        warnings = [
            r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING
        ]
        assert not [w for w in warnings if "goes out as it is" in w or "the call goes on" in w]
