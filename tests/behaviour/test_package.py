import subprocess
import sys

import bytebudget
import pytest


def test_the_public_names():
    assert set(dir(bytebudget)) == {
        *("wrap", "Guard", "Fitted", "Event", "namespace", "compaction_request"),
        *("estimate", "measure", "classify_error", "Refusal", "usage_report", "UsageReport"),
        *("compress_image", "tile_image", "CompressedImage", "recall", "recall_schema"),
        *("ByteBudgetError", "CompactionError", "ImageError", "RequestError"),
        *("SettingsError", "StoreError"),
    }
    assert all(getattr(bytebudget, name).__doc__ for name in bytebudget.__all__)


@pytest.mark.parametrize(
    ("use", "allowed"),
    [("estimate({})", set()), ("Guard().fit({'messages': []})", {"msgspec"})],
)
def test_heavy_libraries_load_only_when_needed(use, allowed):
    code = f"import sys, bytebudget; bytebudget.{use}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"PIL", "numpy", "pypdf", "httpx2", "msgspec", "genai_prices", "pydantic", "rich"}
    assert (heavy | {"asyncio", "sqlite3", "redis"}).intersection(loaded) == allowed


@pytest.mark.heavy
def test_the_readmes_demo():
    output = subprocess.check_output([sys.executable, "examples/screenshot_agent.py"], text=True)
    assert "Stuck at request 5 with a 413" in output
    assert "200  29 in view" in output
    assert output.endswith("All 30 steps were answered.\n")
