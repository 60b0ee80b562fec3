"""One visit: its language and theme, and the page that answers it."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from bytebudget._config.settings import SIZES
from bytebudget._store import Store
from bytebudget.console import display
from bytebudget.console.fields import FIELDS

_CHOICES = {"lang": ("en", "zh"), "theme": ("auto", "light", "dark")}
_YEAR = 365 * 24 * 3600


@cache
def words() -> dict[str, list[str]]:
    """Each phrase in English and in Chinese, by "section.name"."""
    sections = tomllib.loads(Path(__file__).with_name("words.toml").read_text("utf-8"))
    return {f"{s}.{name}": pair for s, table in sections.items() for name, pair in table.items()}


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("printable", "count", "share", "dollars", "size_in", "unit_for", "rounded_size"):
        templates.filters[name] = getattr(display, name)
    templates.filters["when"] = lambda time, form: _local(time).strftime(form)
    templates.globals.update(FIELDS=FIELDS, UNITS=display.UNITS)
    return templates


@dataclass(frozen=True)
class Visit:
    request: Request
    given: Mapping[str, str]
    """The query, or the form that was posted."""
    store: Store
    config: Path

    def choice(self, name: str) -> str:
        """Asked for now, or earlier, or else the browser's."""
        asked = self.request.query_params.get(name), self.request.cookies.get(f"bytebudget_{name}")
        usual = self.request.headers.get("accept-language", "")[:2].lower()
        return next(c for c in (*asked, usual, _CHOICES[name][0]) if c in _CHOICES[name])

    def page(self, template: str, status: int = 200, **context: Any) -> Response:
        lang, query = self.choice("lang"), dict(self.request.query_params)
        here = context.setdefault("here", template)
        kept = {key: value for key, value in query.items() if key not in ("done", "focus")}
        speaker = _Speaker(_CHOICES["lang"].index(lang))
        html = (
            _templates()
            .get_template(f"{template}.html")
            .render(
                {"problem": None, "done": None, "focus": query.get("focus")} | context,
                lang=lang,
                theme=self.choice("theme"),
                t=speaker.say,
                value_of=speaker.value_of,
                again=lambda **changed: link(here, **kept | changed),
                link=link,
            )
        )
        response = HTMLResponse(html.encode(errors="replace"), status)
        for name in _CHOICES.keys() & query.keys():
            response.set_cookie(f"bytebudget_{name}", self.choice(name), _YEAR, httponly=True)
        return response


def link(to: str, /, **query: object) -> str:
    """Every page is in one folder, so links are relative and hold wherever that is mounted."""
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{to}?{given}" if given else to


def go(to: str, /, **query: object) -> Response:
    return RedirectResponse(link(to, **query), 303)


@dataclass(frozen=True)
class _Speaker:
    language: int

    def say(self, phrase: str, /, otherwise: str | None = None, **values: object) -> str:
        if otherwise is not None and phrase not in words():
            return otherwise
        return words()[phrase][self.language].format_map(values)

    def value_of(self, key: str, value: Any) -> str:
        """A setting's value, with its unit."""
        field = FIELDS.get(key)
        if value is None:
            return self.say("common.unset")
        if key in SIZES:
            return " ".join(display.spell_size(value))
        if field and field.kind == "percent":
            return field.typed(value)[key] + "%"
        if isinstance(value, bool) or (field and field.kind == "choice"):
            return self.say(f"choice.{str(value).lower()}")
        if isinstance(value, int):
            return f"{value:,}"
        return display.printable(", ".join(value) if isinstance(value, tuple) else str(value))


def _local(time: float) -> datetime:
    return datetime.fromtimestamp(time).astimezone()
