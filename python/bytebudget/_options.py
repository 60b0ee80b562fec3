"""The keywords of `Guard` and `wrap`, for type checkers and editors."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypedDict

from bytebudget._config.settings import ImageFormat
from bytebudget._formats import FormatName
from bytebudget.events import Event

Summarize = Callable[[dict[str, Any]], str | Awaitable[str]]
Size = int | str | None


class Where(TypedDict, total=False):
    """What a single call may say about itself."""

    url: str | None
    format: FormatName | None
    namespace: str | None


class Options(TypedDict, total=False):
    """docs/settings.md explains each."""

    provider: str | None
    config: str | os.PathLike[str] | None
    store: str | os.PathLike[str] | None
    namespace: str | None
    on_event: Callable[[Event], object] | None
    summarize: Summarize | None
    format: FormatName | None
    ensure_ascii: bool | None
    separators: tuple[str, str] | None

    # The fields of `Settings`
    enabled: bool
    strategy: Literal["compact", "offload", "rolling"]
    limit: Size
    window: int | None
    max_images: int | None
    max_documents: int | None
    max_document_bytes: Size
    max_documents_bytes: Size
    max_pdf_pages: int | None
    documents_count_as_images: bool
    max_image_bytes: Size
    max_image_edge: int | None
    max_image_patches: int | None
    many_images: int | None
    many_images_edge: int | None
    image_formats: Sequence[ImageFormat] | None
    animated_images: bool
    bound_thinking: bool
    reserve: Size
    min_fill: float
    target_turns: int | None
    growth_window: int
    protected_turns: int
    placeholder_bytes: Size
    trigger_bytes: Size
    trigger_ratio: float
    mid_loop_tokens: bool
    background: bool
    summary_model: str | None
    summary_tokens: int
    images: Literal["auto", "repair", "compress", "off"]
    image_threshold: Size
    image_target: Size
    inline_urls: bool
    allow_hosts: Sequence[str]
    tail_chars: int
    message_chars: int
    summary_chars: int
    summary_timeout: float
    redact: Sequence[str | re.Pattern[str]]
    breakpoints: bool | None
