"""The Limits page and its forms."""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from starlette.responses import Response

from bytebudget._config.file import host_of, hostname, row_name
from bytebudget._config.presets import preset_settings, presets
from bytebudget._observe.usage import CallUsage, usage_report
from bytebudget._store import StoreError
from bytebudget._store.backend import RECENT_ROWS
from bytebudget.console import learned
from bytebudget.console.editing import Changes
from bytebudget.console.fields import CAPS, TRIGGERS, as_form, changed_by
from bytebudget.console.page import Visit, go
from bytebudget.console.rows import DEFAULTS, Row, rows_of, unlisted
from bytebudget.console.saving import Conflict, Snapshot, read, save
from bytebudget.errors import SettingsError

Problem = tuple[str, object]
"""The name of a phrase, and the details."""

_MAX_LESSONS = 200
_MAX_NAME_CHARS = 256
_HOST = re.compile(r"[\w.*?:\[\]-]{1,256}")
_PROVIDER = re.compile(r"[^/]+")


def overview(
    visit: Visit,
    status: int = 200,
    problem: Problem | None = None,
    errors: Mapping[str, str] | None = None,
) -> Response:
    """The file and the store fail apart, and the page shows whichever it has."""
    shown: dict[str, Any] = {"snapshot": None, "learned": [], "unread": None}
    calls: tuple[CallUsage, ...] = ()
    try:
        shown["learned"] = learned.learned_limits(visit.store)
        calls = usage_report(visit.store, calls=RECENT_ROWS).calls
    except StoreError as error:
        shown["unread"] = error
    try:
        snapshot = read(visit.config)
    except SettingsError as error:
        problem = ("problem.broken", error)
    else:
        file = snapshot.file
        seen = unlisted(file, calls)
        offered = (name for name in presets() if name not in file.rows and name not in seen)
        shown |= {
            "snapshot": snapshot,
            "rows": rows_of(snapshot),
            "seen": seen,
            "hosts": set(map(hostname, {call.host for call in calls})),
            "presets": {name: preset_settings(name).get("limit") for name in offered},
            "form": as_form(file.settings) | dict(visit.given if errors else {}),
        }
    return visit.page(
        "limits",
        status,
        problem=problem,
        done=visit.request.query_params.get("done"),
        errors=errors or {},
        path=str(visit.config),
        exists=visit.config.exists(),
        most_lessons=_MAX_LESSONS,
        triggers=TRIGGERS,
        defaults=DEFAULTS,
        **shown,
    )


def _on_file(handle: Callable[[Visit, Snapshot], Response]) -> Callable[[Visit], Response]:
    """Give a handler the file, and say why if it changed nothing."""

    @wraps(handle)
    def guarded(visit: Visit) -> Response:
        try:
            snapshot = read(visit.config)
            if visit.request.method == "POST" and visit.given.get("version") != snapshot.version:
                raise Conflict
            return handle(visit, snapshot)
        except Conflict:
            if visit.request.method != "POST":
                return overview(visit, 404, ("problem.gone", ""))
            return overview(visit, 409, ("problem.conflict", ""))
        except SettingsError as error:
            return overview(visit, 422, ("problem.refused", error))
        except OSError as error:
            return overview(visit, 500, ("problem.unwritten", error.strerror))

    return guarded


def _find(visit: Visit, snapshot: Snapshot) -> Row:
    wanted = visit.given.get("provider"), visit.given.get("model")
    for row in rows_of(snapshot):
        if (row.provider, row.model) == wanted:
            return row
    raise Conflict  # it was there when the link was made


def _saved(visit: Visit, snapshot: Snapshot, changes: Changes, focus: str | None) -> Response:
    save(visit.config, snapshot, changes)
    return go("limits", done="saved", focus=focus)


@_on_file
def save_triggers(visit: Visit, snapshot: Snapshot) -> Response:
    changed, errors = changed_by(visit.given, snapshot.file.settings)
    if errors:
        return overview(visit, 422, ("problem.fields", ""), errors)
    return _saved(visit, snapshot, {(key,): value for key, value in changed.items()}, None)


@_on_file
def switch(visit: Visit, snapshot: Snapshot) -> Response:
    row = _find(visit, snapshot)
    return _saved(visit, snapshot, row.switched(visit.given.get("to") == "on"), row.name)


@_on_file
def remove(visit: Visit, snapshot: Snapshot) -> Response:
    row = _find(visit, snapshot)
    if visit.request.method == "POST":
        return _saved(visit, snapshot, row.removed(), None)
    return visit.page("remove", row=row, snapshot=snapshot)


@_on_file
def edit_row(visit: Visit, snapshot: Snapshot) -> Response:
    """The form for the row that `provider` and `model` name, or for a new one."""
    given = visit.given
    row = _find(visit, snapshot) if "provider" in given else None
    own, hosts = (row.own, row.hosts) if row else ({}, [])
    form = as_form(own) | {"name": "", "pattern": "", "hosts": ", ".join(hosts)}
    errors: dict[str, str] = {}
    if visit.request.method == "POST":
        changed, errors = changed_by(given, own)
        path = row.path if row else _new_path(given, snapshot, errors)
        changes: dict[tuple[str, ...], Any] = {path[:2]: {}, path: {}}
        if given.get("hosts", form["hosts"]) != form["hosts"]:
            typed = re.findall(r"[^\s,，、]+", given["hosts"])
            if not all(map(_HOST.fullmatch, typed)):
                errors["hosts"] = "error.hosts"
            table = snapshot.file.rows.get(row_name(path[1]))
            written = table.hosts if table else []
            # A new model's provider keeps its own.
            changes[*path[:2], "hosts"] = (
                _respelt(typed if row else written + typed, written) or None
            )
        changes |= {(*path, key): value for key, value in changed.items()}
        if not errors:
            return _saved(visit, snapshot, changes, " / ".join(path[1::2]))
        form |= given
    return visit.page(
        "row",
        422 if errors else 200,
        problem=("problem.fields", "") if errors else None,
        row=row,
        snapshot=snapshot,
        form=form,
        errors=errors,
        caps=CAPS,
        triggers=TRIGGERS,
        names=sorted({*presets(), *snapshot.file.rows}),
    )


def _respelt(hosts: list[str], written: list[str]) -> list[str]:
    """`hosts`, with those that the file has in its order and spelling, so beside their comments."""
    wanted, had = {host_of(host): host for host in hosts}, set(map(host_of, written))
    kept = [host for host in written if host_of(host) in wanted]
    return kept + [host for place, host in wanted.items() if place not in had]


def _new_path(
    given: Mapping[str, str], snapshot: Snapshot, errors: dict[str, str]
) -> tuple[str, ...]:
    name, model = given.get("name", "").strip(), given.get("pattern", "").strip()
    rows = [row for row in rows_of(snapshot) if row_name(row.provider) == row_name(name)]
    if not (_PROVIDER.fullmatch(name) and _is_name(name)):
        errors["name"] = "error.name"
    elif not _is_name(model):
        errors["pattern"] = "error.pattern"
    elif any((row.model or "").lower() == model.lower() for row in rows):
        errors["pattern" if model else "name"] = "error.taken"
    table = ("providers", rows[0].provider if rows else name)
    return (*table, "models", model) if model else table


def _is_name(text: str) -> bool:
    return text.isprintable() and len(text) <= _MAX_NAME_CHARS


@_on_file
def keep(visit: Visit, snapshot: Snapshot) -> Response:
    """Make a learned limit a setting of its host and model."""
    lines = learned.learned_limits(visit.store)
    line = next((line for line in lines if line.id == visit.given.get("id") and line.host), None)
    if line is None:
        raise Conflict
    row = snapshot.file.rows.get(row_name(line.host))
    table = ("providers", row.name if row else line.host)
    path = (*table, "models", line.model) if line.model else table
    changes = {table: {}, path: {}, (*path, line.limit.setting): line.limit.value}
    return _saved(visit, snapshot, changes, " / ".join(path[1::2]))


def forget(visit: Visit) -> Response:
    try:
        learned.forget(visit.store, visit.given.get("id", ""))
    except StoreError as error:
        return overview(visit, 503, ("problem.store", error))
    return go("limits", done="forgotten")
