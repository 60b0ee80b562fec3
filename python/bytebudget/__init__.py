"""Keeps an agent's requests under their byte cap, and its prompt cache warm."""

from typing import TYPE_CHECKING

from bytebudget.errors import (
    ByteBudgetError,
    CompactionError,
    ImageError,
    RequestError,
    SettingsError,
)

if TYPE_CHECKING:
    from bytebudget._core import measure
    from bytebudget.events import Event
    from bytebudget.size import estimate

# Loaded on first use, so that sizing a request imports next to nothing.
_LAZY = {
    "Event": "events",
    "estimate": "size",
    "measure": "_core",
}

__all__ = [
    "ByteBudgetError",
    "CompactionError",
    "Event",
    "ImageError",
    "RequestError",
    "SettingsError",
    "estimate",
    "measure",
]

if not TYPE_CHECKING:  # type checkers would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'bytebudget' has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"bytebudget.{_LAZY[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
