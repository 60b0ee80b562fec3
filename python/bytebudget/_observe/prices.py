"""A provider's usage object as token counts and dollars. Importing this is slow."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from genai_prices import Usage
from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, Provider

_FORMATS = {
    # Whose extractor reads the format, its flavour, and the output count that it insists on.
    "openai-chat": ("openai", "chat", "completion_tokens"),
    "openai-responses": ("openai", "responses", "output_tokens"),
    "anthropic": ("anthropic", "default", "output_tokens"),
    "gemini": ("google", "default", "candidatesTokenCount"),
    "bedrock": ("aws", "default", "outputTokens"),
}
_CHAT_DIALECTS = {
    # DeepSeek, Moonshot, Mistral and LiteLLM put these beside OpenAI's fields.
    "prompt_cache_hit_tokens": "cache_read_tokens",
    "cached_tokens": "cache_read_tokens",
    "num_cached_tokens": "cache_read_tokens",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}
_UNLISTED = ("dashscope", "llama-cpp")
"""Presets that run other makers' models, at prices that genai-prices does not have."""
_ROUTES = re.compile(r"^((litellm_proxy|vercel_ai_gateway|models)/)+")
"""Prefixes of a model's name that say nothing of who sells it."""
_MAX_TOKENS = 10**9


class Iteration(NamedTuple):
    """One run of a model within a call."""

    tokens: dict[str, int]
    model: str | None = None
    """None for the model that was asked for."""


@lru_cache(maxsize=256)
def _seller(host: str, provider: str | None) -> Provider | None:
    providers = get_snapshot().providers
    by_host = (p for p in providers if re.match(p.api_pattern, f"https://{host}/"))
    if provider == "cloudflare":  # our preset is for its proxy, not for the models that it sells
        provider = None
    return next(by_host, None) or (find_provider_by_id(providers, provider) if provider else None)


def read_tokens(
    usage: Mapping[str, Any], format: str, host: str, provider: str | None
) -> dict[str, int]:
    """The counts that were reported, under genai-prices's names. Input includes the cache's."""
    total: Counter[str] = Counter()
    for iteration in read_iterations(usage, format, host, provider):
        total.update(iteration.tokens)
    return dict(total)


def read_iterations(
    usage: Mapping[str, Any], format: str, host: str, provider: str | None
) -> list[Iteration]:
    """The same counts, split into the parts that are billed apart.

    Anthropic's top level leaves out compaction, advisors and attempts before a fallback. It also
    adds up a tool loop's rounds, which would price short prompts as one long one.
    """
    if format not in _FORMATS or not (top := _counts(usage, format, host, provider)):
        return []
    entries = usage.get("iterations") if format == "anthropic" else None
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        return [Iteration(top)]
    kinds = [entry.get("type") for entry in entries]
    fell_back = "fallback_message" in kinds
    iterations = []
    for kind, entry in zip(kinds, entries, strict=True):
        if not (tokens := _counts(entry, format, host, provider)):
            return [Iteration(top)]
        # The name that was asked for says more, such as the seller and the region.
        model = entry.get("model") if fell_back or kind != "message" else None
        iterations.append(Iteration(tokens, model if isinstance(model, str) else None))
    if not (fell_back or "message" in kinds):
        return [*iterations, Iteration(top)]
    if "web_searches" in top:  # only the top level has them
        iterations[-1].tokens["web_searches"] = top["web_searches"]
    return iterations


def _counts(
    usage: Mapping[str, Any], format: str, host: str, provider: str | None
) -> dict[str, int]:
    maker, flavour, output = _FORMATS[format]
    # A stream that ends early has no output count.
    given = {output: 0} | {key: value for key, value in usage.items() if value is not None}
    if "prompt_token_details" in given:  # Mistral spells it both ways
        given.setdefault("prompt_tokens_details", given["prompt_token_details"])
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
    if "input_tokens" not in counts or not all(0 <= n <= _MAX_TOKENS for n in counts.values()):
        return {}
    return {name: int(count) for name, count in counts.items()}


def price(
    tokens: Mapping[str, int], model: str, host: str, provider: str | None, time: float
) -> tuple[float, float] | None:
    """Dollars at list prices, and the same without a cache. None if the price is not known."""
    if not (listing := _listing(model, host, provider)):
        return None
    seller, info = listing
    when = datetime.fromtimestamp(time, UTC)
    uncached = {key: count for key, count in tokens.items() if not key.startswith("cache_")}
    try:
        paid, plain = (
            float(
                info.calc_price(Usage(**counts), seller, genai_request_timestamp=when).total_price
            )
            for counts in (tokens, uncached)
        )
    except (LookupError, ValueError):
        return None
    return paid, plain


@lru_cache(maxsize=1024)
def _listing(model: str, host: str, provider: str | None) -> tuple[Provider, ModelInfo] | None:
    """The seller is the host, or else the name's prefix, as in "bedrock/us.anthropic.claude".

    With neither, the host is taken for a gateway to the model's maker.
    """
    providers = get_snapshot().providers
    parts = _ROUTES.sub("", model.lower()).split("/")
    # A seller's own names may have slashes, so prefixes go one at a time.
    names = ["/".join(parts[start:]) for start in range(len(parts))]

    def sold_by(seller: Provider, names: list[str]) -> tuple[Provider, ModelInfo] | None:
        found = (seller.find_model(name, all_providers=providers) for name in names)
        return next(((seller, info) for info in found if info), None)

    if seller := _seller(host, provider):
        return sold_by(seller, names)
    if provider in _UNLISTED:
        return None
    prefix = parts[0].removesuffix("_ai")  # LiteLLM has "azure_ai/" and the like
    if len(parts) > 1 and (seller := find_provider_by_id(providers, prefix)):
        listing = sold_by(seller, names)
        # To LiteLLM, "openai/" also stands for any gateway that has OpenAI's API.
        return listing or (_listing(names[1], host, provider) if prefix == "openai" else None)
    makers = (p for p in providers if p.model_match and p.model_match.is_match(names[0]))
    maker = next(makers, None)
    return sold_by(maker, names[:1]) if maker else None
