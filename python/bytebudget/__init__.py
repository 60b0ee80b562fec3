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
    from bytebudget.cache.usage import UsageReport, usage_report
    from bytebudget.events import Event
    from bytebudget.guard.api import Guard
    from bytebudget.guard.compaction_request import compaction_request
    from bytebudget.guard.context import namespace
    from bytebudget.guard.pipeline import Fitted
    from bytebudget.images.compress import CompressedImage, compress_image, tile_image
    from bytebudget.integrations import wrap
    from bytebudget.limits.refusals import Refusal, classify_error
    from bytebudget.size import estimate
    from bytebudget.store import StoreError

# Loaded on first use, so that sizing a request imports next to nothing.
_LAZY = {
    "CompressedImage": "images.compress",
    "Event": "events",
    "Fitted": "guard.pipeline",
    "Guard": "guard.api",
    "Refusal": "limits.refusals",
    "StoreError": "store",
    "UsageReport": "cache.usage",
    "classify_error": "limits.refusals",
    "compaction_request": "guard.compaction_request",
    "compress_image": "images.compress",
    "estimate": "size",
    "measure": "_core",
    "namespace": "guard.context",
    "tile_image": "images.compress",
    "usage_report": "cache.usage",
    "wrap": "integrations",
}

__all__ = [
    "ByteBudgetError",
    "CompactionError",
    "CompressedImage",
    "Event",
    "Fitted",
    "Guard",
    "ImageError",
    "Refusal",
    "RequestError",
    "SettingsError",
    "StoreError",
    "UsageReport",
    "classify_error",
    "compaction_request",
    "compress_image",
    "estimate",
    "measure",
    "namespace",
    "tile_image",
    "usage_report",
    "wrap",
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
