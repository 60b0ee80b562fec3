"""The rows of a settings file as the page lists them, and the changes that its buttons make."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import asdict

from bytebudget._config.file import (
    SettingsFile,
    from_presets,
    host_of,
    hostname,
    is_host_like,
    row_name,
)
from bytebudget._config.presets import preset_for, presets
from bytebudget._config.settings import Settings
from bytebudget._observe.usage import CallUsage
from bytebudget.console.editing import Changes
from bytebudget.console.saving import Snapshot

DEFAULTS = asdict(Settings())

_MAX_OFFERS = 24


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
        """Whether no traffic finds it by itself: a mere label, or a kind of gateway's preset."""
        hosts = self.hosts or presets().get(row_name(self.provider), {}).get("hosts")
        return self.model is None and not (hosts or is_host_like(self.provider))

    @property
    def must_exist(self) -> bool:
        """Whether a guard that names it with provider= has no preset to go back to."""
        return self.model is None and row_name(self.provider) not in presets()

    def switched(self, on: bool) -> Changes:
        """Off and on again leaves the file as it was."""
        return {(*self.path, "enabled"): None if on and self.inherited["enabled"] else on}

    def removed(self) -> Changes:
        # A provider that only its last model's table named stays: a guard may ask for it.
        return {self.path: None} | ({} if self.model is None else {self.path[:2]: {}})


def rows_of(snapshot: Snapshot) -> list[Row]:
    file, rows = snapshot.file, []
    for key, table in file.rows.items():
        hosts = list(map(host_of, table.hosts))
        # Each of its hosts may have other rows beneath it; the first stands for all.
        names = file.rows_for(hosts[0] if hosts and not is_host_like(key) else key)
        beneath = names[: names.index(key)] if key in names else names
        above = _inherited(file, beneath, key, None)
        rows.append(Row(table.name, None, hosts, table.settings, above, len(table.models)))
        for model, own in table.models.items():
            others = replace(table, models=table.models | {model: {}}).for_model(model)
            above = _inherited(file, beneath, key, model) | others
            rows.append(Row(table.name, model, [], own, above))
    return rows


def _inherited(
    file: SettingsFile, beneath: list[str], name: str, model: str | None
) -> dict[str, Any]:
    preset = from_presets([*beneath, name], model or "")
    return DEFAULTS | preset | file.settings | file.layered(beneath, model)


def unlisted(file: SettingsFile, calls: Iterable[CallUsage]) -> dict[str, int]:
    """A name for each row that traffic lacks, with its number of calls, busiest first."""
    names = Counter[str]()
    for (host, provider), count in Counter((call.host, call.provider) for call in calls).items():
        name = provider if provider in presets() else preset_for(hostname(host)) or host
        # As a row's name, a wildcard would cover other hosts too.
        if name and name.isprintable() and not set(name) & set("*?"):
            covering = {provider, row_name(name), *file.rows_for(host_of(host))}
            names[name] += 0 if covering & file.rows.keys() else count
    return dict((+names).most_common(_MAX_OFFERS))
