"""The patterns of rules.toml, compiled when first used."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any


@cache
def table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("rules.toml").read_text("utf-8"))


@cache
def pattern(source: str) -> re.Pattern[str]:
    return re.compile(_expanded(source))


def named(name: str) -> re.Pattern[str]:
    return pattern(table()[name])


def first_rule(name: str, status: int | None, text: str) -> Mapping[str, Any] | None:
    """The first of the named rules that applies."""
    return next((rule for rule in table()[name] if applies(rule, status, text)), None)


def applies(rule: Mapping[str, Any], status: int | None, text: str) -> bool:
    return (
        status in rule.get("status", [status])
        and status not in rule.get("not_status", ())
        and all(pattern(source).search(text) for source in rule.get("all", ()))
        and not any(pattern(source).search(text) for source in rule.get("none", ()))
    )


def _expanded(source: str) -> str:
    terms = table()["terms"]  # they keep their spaces inside a verbose pattern
    return re.sub(r"\{([a-z_]+)\}", lambda term: f"(?-x:{_expanded(terms[term[1]])})", source)
