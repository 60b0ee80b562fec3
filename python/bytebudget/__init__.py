"""Keeps an agent's requests under their byte cap, and its prompt cache warm."""

from typing import TYPE_CHECKING

from bytebudget.errors import (
    ByteBudgetError,
    CompactionError,
    ImageError,
    RequestError,
    SettingsError,
    StoreError,
)

if TYPE_CHECKING:
    from bytebudget._api import Guard, wrap
    from bytebudget._compaction_request import compaction_request
    from bytebudget._core import measure
    from bytebudget._engine.context import namespace
    from bytebudget._engine.fitting import Fitted
    from bytebudget._media.compress import CompressedImage, compress_image, tile_image
    from bytebudget._observe.usage import UsageReport, usage_report
    from bytebudget._recall import recall, recall_schema
    from bytebudget._rejections.classify import Refusal, classify_error
    from bytebudget._size import estimate
    from bytebudget.events import Event

# Loaded on first use, so that sizing a request imports next to nothing.
_LAZY = {
    "CompressedImage": "_media.compress",
    "Event": "events",
    "Fitted": "_engine.fitting",
    "Guard": "_api",
    "Refusal": "_rejections.classify",
    "UsageReport": "_observe.usage",
    "classify_error": "_rejections.classify",
    "compaction_request": "_compaction_request",
    "compress_image": "_media.compress",
    "estimate": "_size",
    "measure": "_core",
    "namespace": "_engine.context",
    "recall": "_recall",
    "recall_schema": "_recall",
    "tile_image": "_media.compress",
    "usage_report": "_observe.usage",
    "wrap": "_api",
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
    "recall",
    "recall_schema",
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
