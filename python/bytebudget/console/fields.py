"""The settings that have a field in a form: from a value to what is typed, and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal
from unicodedata import normalize

from bytebudget._config.settings import check_settings
from bytebudget.console.display import UNITS, spell_size
from bytebudget.errors import SettingsError

_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_PERCENT = re.compile(r"(\d{1,3}(?:\.\d{1,40})?) ?%?")


@dataclass(frozen=True)
class Field:
    key: str
    kind: Literal["size", "count", "percent", "choice"]
    unit: str = ""
    """Of a count: the name of its word."""
    choices: tuple[str, ...] = ()

    def typed(self, value: Any) -> dict[str, str]:
        """The form's entries for `value`."""
        if self.kind == "size":
            number, unit = ("", "") if value is None else spell_size(value)
            return {self.key: number, f"{self.key}.unit": unit}
        if value is not None and self.kind == "percent":
            value = f"{(Decimal(str(value)) * 100).normalize():f}"
        return {self.key: "" if value is None else str(value).lower()}

    def read(self, form: Mapping[str, str]) -> Any:
        """The value in `form`, as the library's own check reads it. None if it is empty."""
        text = normalize("NFKC", form[self.key]).strip()  # an input method types wide digits
        if not text:
            return None
        value: object = text
        if self.kind == "size" and not text[-1].isalpha():
            if (unit := form.get(f"{self.key}.unit")) not in UNITS:
                raise SettingsError("no unit", self.key)
            value = text + unit
        elif self.kind == "count" and _THOUSANDS.fullmatch(text):
            value = text.replace(",", "")
        elif self.kind == "percent":
            if not (found := _PERCENT.fullmatch(text)):
                raise SettingsError("not a percentage", self.key)
            value = float(Decimal(found[1]) / 100)
        return check_settings({self.key: value})[self.key]


FIELDS = {
    field.key: field
    for field in (
        Field("limit", "size"),
        Field("window", "count", "tokens"),
        Field("max_images", "count", "images"),
        Field("max_image_bytes", "size"),
        Field("max_image_edge", "count", "pixels"),
        Field("images", "choice", choices=("auto", "repair", "compress", "off")),
        Field("strategy", "choice", choices=("compact", "offload", "rolling")),
        Field("trigger_bytes", "size"),
        Field("trigger_ratio", "percent"),
        Field("mid_loop_tokens", "choice", choices=("true", "false")),
        Field("min_fill", "percent"),
        Field("target_turns", "count", "calls"),
    )
}
CAPS, TRIGGERS = list(FIELDS)[:6], list(FIELDS)[6:]


def as_form(settings: Mapping[str, Any]) -> dict[str, str]:
    entries = (field.typed(settings.get(key)) for key, field in FIELDS.items())
    return {name: text for entry in entries for name, text in entry.items()}


def changed_by(
    form: Mapping[str, str], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings to which `form` gives another value, and the complaint at each bad one."""
    changed, errors = {}, {}
    for key in (key for key in FIELDS if key in form):
        try:
            if (value := FIELDS[key].read(form)) != settings.get(key):
                changed[key] = value
        except SettingsError:
            errors[key] = f"error.{FIELDS[key].kind}"
    return changed, errors
