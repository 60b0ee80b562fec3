"""The settings in force: keywords over the user's rows in bytebudget.toml over the presets."""

import os
import re
import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bytebudget._config.presets import matches, preset_for, preset_settings, presets
from bytebudget._config.settings import Settings, check_settings, unknown
from bytebudget.errors import SettingsError

DEFAULT_FILE = "bytebudget.toml"
_MAX_RESOLVED = 1024
_CLOCK_TICK_NS = 50_000_000
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Row:
    """One provider's table in the file."""

    name: str
    hosts: list[str]
    """Both as the file spells them."""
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

    def rows_for(self, host: str, provider: str | None = None) -> list[str]:
        """The names that apply to `host`, which may have a port, each to be laid over the last.

        Its preset's comes first, then the rows that cover it, and `provider` on top.
        """
        covering = sorted(
            (pattern == place, place == host, len(pattern), name)
            for place in {host, hostname(host)}
            for pattern in (place, *self._wildcards)
            if matches(place, [pattern])
            for name in self._names.get(pattern, ())
        )
        names = (preset_for(hostname(host)), *(found[-1] for found in covering), provider)
        return [name for name in dict.fromkeys(reversed(names)) if name][::-1]

    def layered(self, names: Iterable[str], model: str | None) -> dict[str, Any]:
        """What the rows of these names set, for one model or without their models' rows."""
        merged: dict[str, Any] = {}
        for row in (self.rows[name] for name in names if name in self.rows):
            merged |= row.settings if model is None else row.for_model(model)
        return merged

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        """The rows by each host or pattern that they cover."""
        names: dict[str, list[str]] = {}
        for name, row in self.rows.items():
            for pattern in (name, *map(host_of, row.hosts)):
                names.setdefault(pattern, []).append(name)
        return names

    @cached_property
    def _wildcards(self) -> list[str]:
        return list(filter(_WILDCARD.search, self._names))


def from_presets(names: Iterable[str], model: str = "", format: str = "") -> dict[str, Any]:
    """What the model and the presets among `names` set: a gateway's, say, over its host's."""
    merged = preset_settings(None, model, format)
    for name in filter(presets().__contains__, names):
        merged |= preset_settings(name, model, format)
    return merged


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
        if twin := file.rows.get(row_name(name)):
            raise SettingsError(f"[{where}] is there twice, also as {twin.name!r}", "providers")
        file.rows[row_name(name)] = Row(name, hosts, own, models)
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


def is_host_like(name: str) -> bool:
    """Whether a row's name reads as a host or a pattern of hosts, and not as a mere label."""
    return bool(set(name) & set(".:*?")) or name.strip().lower() == "localhost"


def row_name(name: str) -> str:
    """One spelling for all the ways to write a row's name."""
    return host_of(name) if is_host_like(name) else name.strip().lower()


def hostname(host: str) -> str:
    name, _, port = host.rpartition(":")
    return name if port.isdigit() else host


class Resolved(NamedTuple):
    settings: Settings
    provider: str | None
    """The name of the topmost row or preset that applied."""


class Config:
    """Resolves settings for an endpoint, following edits to the file."""

    def __init__(
        self,
        keywords: Mapping[str, object],
        path: str | os.PathLike[str] | None = None,
        provider: str | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._keywords, self._defaults = check_settings(keywords), dict(defaults or {})
        self._path = os.path.abspath(DEFAULT_FILE if path is None else path)
        self._optional = path is None
        self._provider = provider and row_name(provider)
        self._stamp = self._stat()
        self._problem: str | None = None
        self._state = (self._read(), dict[tuple[str, str, str], Resolved]())
        if self._provider and self._lacks_provider():
            known = {**presets(), **self._state[0].rows}
            raise SettingsError(unknown("provider", self._provider, known), "provider")

    def resolve(self, host: str, model: str, format: str, warn: Callable[[str], None]) -> Resolved:
        if (stamp := self._stat()) != self._stamp:
            if stamp is None and self._optional:
                warn(f"{self._path} is gone, and its settings with it")
            self._stamp = stamp
            self._reload(warn)
        file, resolved = self._state
        if (found := resolved.get((host, model, format))) is None:
            if len(resolved) >= _MAX_RESOLVED:
                resolved.clear()
            found = resolved[host, model, format] = self._merge(file, host, model, format, warn)
        return found

    def _reload(self, warn: Callable[[str], None]) -> None:
        problem = None
        try:
            self._state = (self._read(), {})
            if self._lacks_provider():
                problem = (
                    f"{self._path} has lost the row {self._provider!r} that provider= names; "
                    "it counts as empty, and a new guard that names it will fail to start"
                )
        except SettingsError as error:
            problem = f"{error}; keeping the last good settings"
        if problem and problem != self._problem:
            warn(problem)
        self._problem = problem

    def _lacks_provider(self) -> bool:
        name = self._provider
        return bool(name and name not in presets() and name not in self._state[0].rows)

    def _merge(
        self, file: SettingsFile, host: str, model: str, format: str, warn: Callable[[str], None]
    ) -> Resolved:
        names = file.rows_for(host, self._provider)
        base = self._defaults | from_presets(names, model, format) | file.settings
        own = file.layered(names, model)
        try:
            settings = Settings(**base | own | self._keywords)
        except SettingsError as error:  # each row is sound, but two disagree
            warn(f"{self._path}: {error}; ignoring both in the rows {', '.join(names)}")
            own = {key: own[key] for key in own.keys() - {"image_target", "image_threshold"}}
            settings = Settings(**base | own | self._keywords)
        return Resolved(settings, names[-1] if names else None)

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
            return parse_file("", self._keywords)
        try:
            return parse_file(Path(self._path).read_text("utf-8-sig"), self._keywords)
        except OSError as error:
            raise SettingsError(f"{self._path}: {error.strerror}", "config") from None
        except UnicodeError:
            raise SettingsError(f"{self._path}: not UTF-8; save it as that", "config") from None
        except SettingsError as error:
            raise SettingsError(f"{self._path}: {error}", error.key or "config") from None
