"""Limits that an endpoint's refusals have shown."""

import time
from collections.abc import Mapping

import msgspec

from bytebudget.limits.settings import Settings

LIFETIME = 7 * 24 * 3600


class Lesson(msgspec.Struct, frozen=True):
    """A tighter value for one setting, and where it came from."""

    value: int | bool
    refusal: str
    """The kind of error that showed it."""
    stated: bool
    """Whether the error gave the figure. If not, it is a guess below the refused size."""
    time: float = msgspec.field(default_factory=time.time)

    @property
    def expires(self) -> float:
        return self.time + LIFETIME


class Learned(msgspec.Struct, frozen=True):
    """What is stored for one namespace and model."""

    host: str
    model: str
    lessons: dict[str, Lesson]
    """By the name of the setting."""

    def current(self) -> dict[str, Lesson]:
        now = time.time()
        return {key: lesson for key, lesson in self.lessons.items() if lesson.expires > now}


def tightened(settings: Settings, values: Mapping[str, int]) -> Settings:
    """`settings` with each of `values` that is stricter than what it has."""
    stricter = {
        key: value
        for key, value in values.items()
        if value is True or (own := getattr(settings, key)) is None or value < own
    }
    return msgspec.structs.replace(settings, **stricter) if stricter else settings
