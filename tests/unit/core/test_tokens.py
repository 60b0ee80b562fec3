"""Token estimates. Their accuracy on long, real texts is measured in benches/."""

import base64
import json
import random

import pytest
from bytebudget._core import tokens
from hypothesis import given

from tests.unit.core.test_size import seeded, strings

NOISE = random.Random(0).randbytes(600)

# Each text, and its count under o200k_base.
SAMPLES = {
    "prose": (
        "The checkout page fails when the basket is empty, because the total is divided by the "
        "number of items. I have added a check for that case and will now run the tests again.",
        37,
    ),
    "code": (
        "def mean_price(items):\n    if not items:\n        return None\n"
        "    return sum(item.price for item in items) / len(items)\n",
        28,
    ),
    "json": (json.dumps([{"id": n, "name": "basket", "open": True} for n in range(9)]), 154),
    "chinese": ("购物车为空时，结账页面会出错。我已经加上了检查，现在重新运行测试。", 22),
    "japanese": ("カートが空のとき、購入ページでエラーが起きます。もう一度テストします。", 25),
    "russian": ("Страница оплаты не работает, когда корзина пуста. Я добавил проверку.", 18),
    "emoji": ("🎉🚀😀🙈🐍🔥📦🧪", 15),
    "digits": (str(int.from_bytes(NOISE)), 482),
    "hex": (NOISE.hex(), 684),
    "base64": (base64.b64encode(NOISE).decode(), 545),
    "blanks": ("a" + " " * 900 + "b" + "\n" * 90, 16),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_short_samples_are_near_a_real_count(kind):
    text, real = SAMPLES[kind]
    assert tokens(text) == pytest.approx(real, rel=0.3)


@pytest.mark.parametrize("length", [1024, 1025, 1089, 5000, 262_144, 262_145, 1_000_000])
def test_sampling_agrees_with_reading_it_all(length):
    paragraph = "".join(SAMPLES[kind][0] for kind in ("prose", "code", "chinese"))
    text = (paragraph * (length // len(paragraph) + 1))[:length]
    whole = sum(tokens(text[start : start + 1000]) for start in range(0, length, 1000))
    assert tokens(text) == pytest.approx(whole, rel=0.15)


def test_sampling_sees_past_the_start():
    prose, noise = SAMPLES["prose"][0] * 500, SAMPLES["base64"][0] * 100
    assert tokens(prose + noise) == pytest.approx(tokens(prose) + tokens(noise), rel=0.1)


@seeded
@given(strings)
def test_only_an_empty_text_is_free(text):
    assert bool(text) <= tokens(text) <= 4 * len(text)
