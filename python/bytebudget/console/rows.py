"""The rows of a settings file as the page lists them, and the changes that its buttons make."""

import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import asdict

from bytebudget.cache.usage import CallUsage
from bytebudget.console.editing import Changes
from bytebudget.console.saving import Snapshot
from bytebudget.limits.config import SettingsFile, hostname
from bytebudget.limits.presets import preset_for, preset_settings, presets
from bytebudget.limits.settings import Settings

DEFAULTS = asdict(Settings())

_MOST_OFFERS = 24


@dataclass(frozen=True)
class Row:
    """A provider's table, or one of its models'."""

    provider: str
    """As the file spells it."""
    model: str | None
    hosts: list[str]
    own: dict[str, Any]
    inherited: dict[str, Any]
    """What holds where the row says nothing."""
    models: int = 0

    @property
    def path(self) -> tuple[str, ...]:
        table = ("providers", self.provider)
        return table if self.model is None else (*table, "models", self.model)

    @property
    def name(self) -> str:
        return self.provider if self.model is None else f"{self.provider} / {self.model}"

    @property
    def settings(self) -> dict[str, Any]:
        return self.inherited | self.own

    @property
    def is_hostless(self) -> bool:
        """Whether it is a preset for a kind of gateway, which no traffic finds by itself."""
        preset = presets().get(self.provider.strip().lower())
        return bool(preset and not (preset.get("hosts") or self.hosts) and self.model is None)

    def switched(self, on: bool) -> Changes:
        """Off and on again leaves the file as it was."""
        return {(*self.path, "enabled"): None if on and self.inherited["enabled"] else on}

    def removed(self) -> Changes:
        # A provider that only its last model's table named stays: a guard may ask for it.
        return {self.path: None} | ({} if self.model is None else {self.path[:2]: {}})


def rows_of(snapshot: Snapshot) -> list[Row]:
    file, rows = snapshot.file, []
    names = tomllib.loads(snapshot.text.removeprefix("\ufeff")).get("providers", {})
    for name, (key, table) in zip(names, file.rows.items(), strict=True):
        places = (preset_for(hostname(host)) for host in (key, *table.hosts))
        preset = key if key in presets() else next(filter(None, places), None)
        above = DEFAULTS | preset_settings(preset) | file.settings
        rows.append(Row(name, None, table.hosts, table.settings, above, len(table.models)))
        for model, own in table.models.items():
            others = replace(table, models=table.models | {model: {}}).for_model(model)
            above = DEFAULTS | preset_settings(preset, model) | file.settings | others
            rows.append(Row(name, model, [], own, above))
    return rows


def unlisted(file: SettingsFile, calls: Iterable[CallUsage]) -> dict[str, int]:
    """A name for each row that traffic lacks, with its number of calls, busiest first."""
    names = Counter[str]()
    for (host, provider), count in Counter((call.host, call.provider) for call in calls).items():
        name = provider if provider in presets() else preset_for(hostname(host)) or host
        # As a row's name, a wildcard would cover other hosts too.
        if name and name.isprintable() and not set(name) & set("*?"):
            listed = provider in file.rows or name.strip().lower() in file.rows
            names[name] += 0 if listed or file.row_for(host) else count
    return dict((+names).most_common(_MOST_OFFERS))
