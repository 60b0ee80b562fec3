"""Providers' own limits, read from presets.toml."""

import tomllib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from bytebudget._config.settings import check_settings, unknown
from bytebudget.errors import SettingsError

_NOT_SETTINGS = ("hosts", "source", "when", "models", "formats")


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8"))


def presets() -> Mapping[str, Mapping[str, Any]]:
    """Each preset by name, as the data file has it."""
    providers: dict[str, Any] = _table()["providers"]
    return providers


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a host or model name fits any of some shell-style patterns, in any letter case."""
    name = name.lower()  # brackets, as in "[::1]:8000", also stand for themselves
    return any(name == p or fnmatchcase(name, p) for p in map(str.lower, patterns))


def preset_for(host: str) -> str | None:
    """The name of the preset that covers `host`."""
    return next((n for n, row in presets().items() if matches(host, row.get("hosts", ()))), None)


def preset_settings(name: str | None, model: str = "", format: str = "") -> dict[str, Any]:
    """What a preset, and the model itself, set for one model and wire format."""
    name = name and name.strip().lower()
    if name is not None and name not in presets():
        raise SettingsError(unknown("provider", name, presets()), "provider")
    preset = presets()[name] if name else {}
    merged: dict[str, Any] = {}
    for row in (preset, *preset.get("when", ()), *_table()["when"]):
        if matches(model, row.get("models", "*")) and format in row.get("formats", [format]):
            merged |= row
    return check_settings({k: v for k, v in merged.items() if k not in _NOT_SETTINGS})
