"""The settings in force: keywords over the user's rows in bytebudget.toml over the presets."""

import os
import re
import time
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from bytebudget.errors import SettingsError
from bytebudget.limits.presets import matches, preset_for, preset_settings, presets
from bytebudget.limits.settings import Settings, check_settings, unknown

DEFAULT_FILE = "bytebudget.toml"
_MOST_RESOLVED = 1024
_CLOCK_TICK_NS = 50_000_000


@dataclass(frozen=True)
class Row:
    """One provider's table in the file."""

    hosts: list[str]
    settings: dict[str, Any]
    models: dict[str, dict[str, Any]]

    def for_model(self, model: str) -> dict[str, Any]:
        # Longer patterns say more, and an exact name says most, so those come last.
        names = sorted(self.models, key=lambda name: (name.lower() == model.lower(), len(name)))
        merged = dict(self.settings)
        for name in names:
            if matches(model, [name]):
                merged |= self.models[name]
        return merged


@dataclass(frozen=True)
class SettingsFile:
    """A bytebudget.toml that has been checked."""

    settings: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)

    def row_for(self, host: str) -> str | None:
        """The name of the row that covers `host`, which may have a port."""
        covering = [
            (pattern.lower() == place, place == host, len(pattern), name)
            for place in (host, hostname(host))
            for name, row in self.rows.items()
            for pattern in (name, *row.hosts)
            if matches(place, [pattern])
        ]
        return max(covering)[-1] if covering else None  # the pattern that says most


def parse_file(text: str, keywords: Mapping[str, Any] | None = None) -> SettingsFile:
    """Read and check a settings file's text, and that it makes sense under `keywords`."""
    try:
        top = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(str(error)) from None

    def checked(where: str, table: dict[str, Any], *above: dict[str, Any]) -> dict[str, Any]:
        try:
            if where and (inner := [key for key in table if isinstance(table[key], dict)]):
                hint = 'put a name with dots in quotes, as in [providers.a.models."gpt-4.1"]'
                raise SettingsError(f"has an unknown table {inner[0]!r}; {hint}", inner[0])
            settings = check_settings(table)
            layers = (*above, settings, keywords or {})
            Settings(**{key: value for layer in layers for key, value in layer.items()})
        except SettingsError as error:
            raise SettingsError(f"{where}{error}", error.key) from None
        return settings

    if near := get_close_matches("providers", top.keys() - {"providers"}, n=1, cutoff=0.75):
        raise SettingsError(unknown("table", near[0], {"providers": None}), near[0])
    providers = _tables(top.pop("providers", {}), "providers")
    file = SettingsFile(checked("", top))
    for name, table in providers.items():
        where = f"providers.{name}"
        hosts = table.pop("hosts", [])
        if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts)):
            raise SettingsError(f'[{where}] hosts must be a list, as in ["a.example"]', "hosts")
        models = _tables(table.pop("models", {}), f"{where}.models")
        own = checked(f"[{where}] ", table, file.settings)
        for model, settings in models.items():
            models[model] = checked(f"[{where}.models.{model}] ", settings, file.settings, own)
        if name.strip().lower() in file.rows:
            raise SettingsError(f"[{where}] is there twice, in different letter case", "providers")
        file.rows[name.strip().lower()] = Row(list(map(host_of, hosts)), own, models)
    return file


def _tables(value: object, where: str) -> dict[str, dict[str, Any]]:
    if isinstance(value, dict) and all(isinstance(table, dict) for table in value.values()):
        return value
    raise SettingsError(f"{where} must hold tables, as in [{where}.NAME]", where)


def host_of(url: str) -> str:
    """The host of a URL, or of just a host, with its port unless that is the usual one."""
    place = url.strip().lower().split("://", 1)[-1]
    place = re.split("[/#]", place, maxsplit=1)[0].rpartition("@")[2]
    return place.removesuffix(":443").removesuffix(":80")


def hostname(host: str) -> str:
    name, _, port = host.rpartition(":")
    return name if port.isdigit() else host


class Resolved(NamedTuple):
    settings: Settings
    provider: str | None
    """The name of the row or preset that applied."""


class Config:
    """Resolves settings for an endpoint, following edits to the file."""

    def __init__(
        self,
        keywords: Mapping[str, object],
        path: str | os.PathLike[str] | None = None,
        provider: str | None = None,
    ) -> None:
        self._keywords = check_settings(keywords)
        self._path = os.path.abspath(DEFAULT_FILE if path is None else path)
        self._optional = path is None
        self._provider = provider and provider.strip().lower()
        self._stamp = self._stat()
        self._problem: str | None = None
        self._state = (self._read(), dict[tuple[str, str, str], Resolved]())

    def resolve(self, host: str, model: str, format: str, warn: Callable[[str], None]) -> Resolved:
        if (stamp := self._stat()) != self._stamp:
            if stamp is None and self._optional:
                warn(f"{self._path} is gone, and its settings with it")
            self._stamp = stamp
            try:
                self._state, self._problem = (self._read(), {}), None
            except SettingsError as error:
                if str(error) != self._problem:
                    warn(f"{error}; keeping the last good settings")
                self._problem = str(error)
        file, resolved = self._state
        if (found := resolved.get((host, model, format))) is None:
            if len(resolved) >= _MOST_RESOLVED:
                resolved.clear()
            found = resolved[host, model, format] = self._merge(file, host, model, format)
        return found

    def _merge(self, file: SettingsFile, host: str, model: str, format: str) -> Resolved:
        preset = preset_for(hostname(host))
        name = self._provider or file.row_for(host) or preset
        own = file.rows[name].for_model(model) if name in file.rows else {}
        base = preset_settings(preset, model, format)
        if name in presets():  # a gateway's, say, in front of the host
            base |= preset_settings(name, model, format)
        return Resolved(Settings(**base | file.settings | own | self._keywords), name)

    def _stat(self) -> object:
        if not os.access(self._path, os.F_OK):  # several times faster than a failing stat
            return None
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        # A second edit within one tick of the file clock changes no stamp, so look again after it.
        settled = time.time_ns() - status.st_mtime_ns > _CLOCK_TICK_NS
        return status.st_mtime_ns, status.st_size, status.st_ino, settled

    def _read(self) -> SettingsFile:
        if self._stamp is None and self._optional:
            file = parse_file("", self._keywords)
        else:
            try:
                file = parse_file(Path(self._path).read_text("utf-8-sig"), self._keywords)
            except OSError as error:
                raise SettingsError(f"{self._path}: {error.strerror}", "config") from None
            except UnicodeError:
                raise SettingsError(f"{self._path}: not UTF-8; save it as that", "config") from None
            except SettingsError as error:
                raise SettingsError(f"{self._path}: {error}", error.key or "config") from None
        if self._provider and self._provider not in (known := {**presets(), **file.rows}):
            raise SettingsError(unknown("provider", self._provider, known), "provider")
        return file
