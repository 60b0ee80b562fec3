"""The patterns of refusals.toml, compiled when first used."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any


@cache
def table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("refusals.toml").read_text("utf-8"))


@cache
def pattern(source: str) -> re.Pattern[str]:
    terms = table()["terms"]  # they keep their spaces inside a verbose pattern
    return re.compile(re.sub(r"\{([a-z_]+)\}", lambda term: f"(?-x:{terms[term[1]]})", source))


def named(name: str) -> re.Pattern[str]:
    return pattern(table()[name])


def applies(rule: Mapping[str, Any], status: int | None, text: str) -> bool:
    return (
        rule.get("status", status) == status
        and all(pattern(source).search(text) for source in rule.get("all", ()))
        and not any(pattern(source).search(text) for source in rule.get("none", ()))
    )
