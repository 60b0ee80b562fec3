"""What an image costs in tokens. That follows its pixels, never its file size.

The formulas are those of each provider's vision guide, as of January 2027.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, floor, sqrt

from bytebudget._config.presets import matches

Size = tuple[int, int]


def _scaled(width: int, height: int, scale: float) -> Size:
    if scale >= 1:
        return width, height
    return max(1, round(width * scale)), max(1, round(height * scale))


@dataclass(frozen=True)
class _Patches:
    """A token for each square patch, after scaling to the largest size within both caps."""

    side: int
    edge: int = 2**31
    most: int = 2**31
    factor: float = 1

    def count(self, width: int, height: int) -> int:
        return ceil(width / self.side) * ceil(height / self.side)

    def seen(self, width: int, height: int) -> Size:
        long = max(width, height)
        edges = range(1, min(long, self.edge) + 1)
        fits = bisect_right(
            edges, self.most, key=lambda edge: self.count(*_scaled(width, height, edge / long))
        )
        return _scaled(width, height, fits / long)

    def tokens(self, width: int, height: int) -> int:
        return ceil(self.factor * self.count(width, height))


class _WholePatches(_Patches):
    """OpenAI's variant, which shrinks a little further so that one side ends on a patch."""

    def seen(self, width: int, height: int) -> Size:
        width, height = _scaled(width, height, self.edge / max(width, height))
        if self.count(width, height) <= self.most:
            return width, height
        scale = sqrt(self.side**2 * self.most / (width * height))
        spans = (width * scale / self.side, height * scale / self.side)
        return _scaled(width, height, scale * min(max(1, floor(span)) / span for span in spans))


@dataclass(frozen=True)
class _Tiles:
    base: int
    per_tile: int

    def seen(self, width: int, height: int) -> Size:
        return _scaled(width, height, min(2048 / max(width, height), 768 / min(width, height)))

    def tokens(self, width: int, height: int) -> int:
        return self.base + self.per_tile * ceil(width / 512) * ceil(height / 512)


@dataclass(frozen=True)
class _Unscaled:
    """For providers that do not say to what size they scale."""

    tokens: Callable[[int, int], int]

    def seen(self, width: int, height: int) -> Size:
        return width, height


def _gemini_2(width: int, height: int) -> int:
    if max(width, height) <= 384:
        return 258
    unit = max(256, floor(min(width, height) / 1.5))
    return 258 * ceil(width / unit) * ceil(height / unit)


_Rule = _Patches | _Tiles | _Unscaled
_HIGH = _WholePatches(32, 2048, 2500, 1.2)
_ORIGINAL = _WholePatches(32, 6000, 10_000, 1.2)

# The first match wins. A name is matched anywhere in the model's, which clouds put prefixes on.
_RULES: list[tuple[list[str], _Rule]] = [
    (["claude-3", "claude-*-4-[0156]", "claude-*-4.[0156]"], _Patches(28, 1568, 1568)),
    (["claude-*-4-2025"], _Patches(28, 1568, 1568)),
    (["claude"], _Patches(28, 2576, 4784)),
    (["gpt-5.4"], _HIGH),
    (["gpt-5.5"], _ORIGINAL),
    (["gpt-5.[6-9]", "gpt-6"], _WholePatches(32, factor=1.2)),
    (["gpt-5-mini", "gpt-4.1-mini"], _WholePatches(32, 2048, 1536, 1.62)),
    (["gpt-5-nano", "gpt-4.1-nano"], _WholePatches(32, 2048, 1536, 2.46)),
    (["o4-mini"], _WholePatches(32, 2048, 1536, 1.72)),
    (["gpt-4o-mini"], _Tiles(2833, 5667)),
    (["gpt-4"], _Tiles(85, 170)),
    (["gpt-5"], _Tiles(70, 140)),
    (["/o[13]"], _Tiles(75, 150)),
    (["computer-use-preview"], _Tiles(65, 129)),
    (["gemini-[12]"], _Unscaled(_gemini_2)),
    (["gemini"], _Unscaled(lambda width, height: 1120)),
    (["deepseek"], _Patches(41, most=1024)),
    (["pixtral"], _Patches(16, 1024)),
    (["mistral", "ministral"], _Patches(28, 1540)),
]
_UNKNOWN = _Patches(32, 2048, 2500)

# A guess will do for counting tokens, but not for giving up pixels. Open models are left out,
# since each host scales for them in its own way.
_DOCUMENTED = ["*claude*", "*gpt-4o*", "*gpt-4.1*", "*gpt-5", "*gpt-5-20*", "*gpt-5-mini*"]
_DOCUMENTED += ["*gpt-5-nano*", "*gpt-5.[45]*", "*/o[13]*", "*o4-mini*", "*computer-use-preview*"]


@lru_cache(256)
def _rule(model: str) -> _Rule:
    found = (rule for names, rule in _RULES if matches(f"/{model}", (f"*{n}*" for n in names)))
    return next(found, _UNKNOWN)


def is_size_known(model: str) -> bool:
    """Whether the provider documents how it scales images for this very model."""
    return matches(f"/{model}", _DOCUMENTED)


def seen_size(model: str, width: int, height: int) -> Size:
    """The size to which the provider scales an image before `model` sees it."""
    rule = _rule(model)
    return (width, height) if rule is _UNKNOWN else rule.seen(width, height)


@lru_cache(4096)
def image_tokens(model: str, width: int, height: int, detail: str | None = None) -> int:
    """The input tokens of one image. `detail` is OpenAI's setting of that name."""
    rule = _rule(model)
    if detail == "low" and isinstance(rule, _Tiles):
        return rule.base
    if isinstance(rule, _WholePatches) and rule.factor == _HIGH.factor:
        if detail == "low" and rule is not _HIGH:
            rule = _WholePatches(32, 512, factor=rule.factor)
        elif detail == "high":
            rule = _HIGH
        elif detail == "original" and rule is _HIGH:
            rule = _ORIGINAL
    return rule.tokens(*rule.seen(max(1, width), max(1, height)))


def page_tokens(model: str) -> int:
    """The input tokens of a typical PDF page: its text, and a picture of it."""
    return 560 if "gemini" in model else 1500 + image_tokens(model, 850, 1100)
