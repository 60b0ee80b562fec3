"""A provider's usage object as token counts and dollars. Importing this is slow."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from genai_prices import Usage
from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import Provider

_FORMATS = {
    # Whose extractor reads the format, its flavour, and the output count that it insists on.
    "openai-chat": ("openai", "chat", "completion_tokens"),
    "openai-responses": ("openai", "responses", "output_tokens"),
    "anthropic": ("anthropic", "default", "output_tokens"),
    "gemini": ("google", "default", "candidatesTokenCount"),
    "bedrock": ("aws", "default", "outputTokens"),
}
_CHAT_DIALECTS = {
    # DeepSeek, Moonshot and LiteLLM put these beside OpenAI's fields.
    "prompt_cache_hit_tokens": "cache_read_tokens",
    "cached_tokens": "cache_read_tokens",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}
_UNLISTED = ("dashscope", "llama-cpp")
"""Presets that run other makers' models, at prices that genai-prices does not have."""
_MOST_TOKENS = 10**9


@lru_cache(maxsize=256)
def _seller(host: str, provider: str | None) -> Provider | None:
    providers = get_snapshot().providers
    by_host = (p for p in providers if re.match(p.api_pattern, f"https://{host}/"))
    return next(by_host, None) or (find_provider_by_id(providers, provider) if provider else None)


def read_tokens(
    usage: Mapping[str, Any], format: str, host: str, provider: str | None
) -> dict[str, int]:
    """The counts that were reported, under genai-prices's names. Input includes the cache's."""
    maker, flavour, output = _FORMATS[format]
    # A stream that ends early has no output count.
    given = {output: 0} | {key: value for key, value in usage.items() if value is not None}
    reply = {"usage": given, "usageMetadata": given}
    readers = [get_snapshot().find_provider(None, maker, None)]
    if maker == "openai" and (seller := _seller(host, provider)):
        readers.append(seller)  # knows its own dialect, such as reasoning counted apart
    counts: dict[str, Any] = {}
    for reader in readers:
        with suppress(ValueError):
            counts |= vars(reader.extract_usage(reply, api_flavor=flavour)[1])
    if format == "openai-chat":
        for field, name in _CHAT_DIALECTS.items():
            if isinstance(given.get(field), int) and not counts.get(name):
                counts[name] = given[field]
    if format == "gemini" or "cache_write_tokens" in counts:
        counts.setdefault("cache_read_tokens", 0)  # Gemini leaves every zero out
    if "input_tokens" not in counts or not all(0 <= n <= _MOST_TOKENS for n in counts.values()):
        return {}
    return {name: int(count) for name, count in counts.items()}


def price(
    tokens: Mapping[str, int], model: str, host: str, provider: str | None, time: float
) -> tuple[float, float] | None:
    """Dollars at list prices, and the same without a cache. None if the price is not known.

    A host that sells no models is taken for a gateway to the model's maker.
    """
    seller = _seller(host, provider)
    if seller is None and provider in _UNLISTED:
        return None
    name = model.removeprefix("models/")
    when = datetime.fromtimestamp(time, UTC)
    uncached = {key: count for key, count in tokens.items() if not key.startswith("cache_")}
    try:
        seller, info = get_snapshot().find_provider_model(name, seller, None, None)
        paid, plain = (
            float(
                info.calc_price(Usage(**counts), seller, genai_request_timestamp=when).total_price
            )
            for counts in (tokens, uncached)
        )
    except (LookupError, ValueError):
        return None
    return paid, plain
