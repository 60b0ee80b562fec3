"""What a provider's error says about a request's size and form, by the rules of rules.toml."""

import re
from dataclasses import dataclass
from typing import Literal

from bytebudget._rejections.numbers import minute_limit, stated_limit, without
from bytebudget._rejections.patterns import applies, first_rule, named, table
from bytebudget._rejections.wording import Body, complaint, words

RefusalKind = Literal[
    "body_too_large",
    "image_too_large",
    "image_dimensions",
    "too_many_images",
    "bad_image",
    "document_too_large",
    "context_overflow",
    "thinking_mismatch",
]
Unit = Literal["bytes", "tokens", "pixels", "patches", "images", "pages", "documents"]
Topic = Literal["garbled", "surrogate", "role_order"]

_LONGEST_EDGE = 2**16
_PATCH = 32 * 32


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a provider refused a request that an edit could make acceptable."""

    kind: RefusalKind
    limit: int | None = None
    """The limit, if the error states it exactly. For "image_dimensions", the longest edge."""
    unit: Unit | None = None
    """What the limit counts, where the error shows that."""
    figure: int | None = None
    """The limit in `unit`, even if stated loosely: "20MB" is 20,000,000. An area is in patches."""
    many: bool = False
    """Whether the pixel cap is the one for requests with many images."""
    where: tuple[int, ...] = ()
    """The index of the message that the error names, then those of the blocks within it."""
    local: bool = False
    """Whether the cap is on something other than the whole, such as one string."""


def classify_error(status: int | None, body: Body) -> Refusal | None:
    """What an error response means, or None if no edit of the request would help.

    `status` is None for an error inside a stream. `body` may be raw or parsed. Never raises.
    """
    text, where = words(body)
    if applies(table()["per_minute"], status, text) and (stated := minute_limit(text)):
        tokens, exact = stated
        return Refusal("context_overflow", tokens if exact else None, "tokens", tokens)
    rule = first_rule("rules", status, text)
    if rule is None or "kind" not in rule:
        return None
    if rule["kind"] == "bad_image" and named("other_media").search(complaint(text)):
        return None
    unit = rule.get("unit")
    many = unit == "pixels" and bool(re.search(r"(many|multi\w*)[ -]image|than \d+ images", text))
    allowance = 0
    if unit == "tokens":
        text, allowance = without("allowances", text)
    figure, exact = (stated_limit(text, unit) if unit else None) or (None, False)
    if figure and allowance >= figure:
        return None  # the output alone fills the window
    if figure and unit == "pixels" and figure > _LONGEST_EDGE:
        unit, figure = "patches", figure // _PATCH
    limit = figure if exact and unit != "patches" else None
    return Refusal(rule["kind"], limit, unit, figure, many, where, rule.get("local", False))


def mentions(topic: Topic, status: int | None, body: Body) -> bool:
    """Whether an error is about the topic. rules.toml says what each one covers."""
    return first_rule(topic, status, words(body)[0]) is not None
