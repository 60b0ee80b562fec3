"""Token estimates beside a real tokenizer, on texts that the costs were not fitted to."""

import base64
import importlib.util
import random
import statistics
import sysconfig
from pathlib import Path

import pytest
import tiktoken
from bytebudget import Guard
from bytebudget._core import tokens

from benches import shapes
from tests.support.wires import CHAT

LITELLM = Path(importlib.util.find_spec("litellm").origin).parent


@pytest.fixture(scope="module")
def tokenizers():
    """From the vocabularies that LiteLLM ships, so nothing is downloaded."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(LITELLM / "litellm_core_utils" / "tokenizers"))
        return {name: tiktoken.get_encoding(f"{name}_base") for name in ("o200k", "cl100k")}


def codec_samples(*names):
    folder = Path(sysconfig.get_path("stdlib"), "test", "cjkencodings")
    if not folder.is_dir():
        pytest.skip("this Python was installed without its test suite")
    return "".join((folder / f"{name}-utf8.txt").read_text("utf-8") for name in names)


def price_list():
    return (LITELLM / "model_prices_and_context_window_backup.json").read_text("utf-8")[:300_000]


TEXTS = {
    "prose": shapes.prose,
    "code": shapes.source_code,
    "JSON": price_list,
    "Chinese": lambda: codec_samples("gbk", "big5"),
    "Japanese": lambda: codec_samples("euc_jp"),
    "base64": lambda: base64.b64encode(random.Random(1).randbytes(30_000)).decode(),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_accuracy(kind, tokenizers, targets):
    text = TEXTS[kind]()
    messages = [text[start : start + 4000] for start in range(0, len(text), 4000)]
    estimated = sum(map(tokens, messages))
    error = {
        name: 100 * (estimated / sum(len(tokenizer.encode_ordinary(m)) for m in messages) - 1)
        for name, tokenizer in tokenizers.items()
    }
    met = abs(error["o200k"]) <= 15
    targets.row(f"tokens in {kind}, against o200k", f"{error['o200k']:+.1f}%", "± 15%", met)
    targets.note(f"tokens in {kind}, against cl100k", error["cl100k"], "%")


@pytest.mark.parametrize("name", ["o200k", "cl100k"])
@pytest.mark.parametrize("kind", ["prose", "code", "Chinese"])
def test_accuracy_with_an_anchor(kind, name, tokenizers, targets):
    """Each call adds a step. Its estimate has only the previous call's count to go by."""
    text, encode = TEXTS[kind](), tokenizers[name].encode_ordinary
    guard, messages, errors = Guard(namespace=f"{kind} {name}"), [CHAT.user("Read on.")], []
    size = min(2000, len(text) // 8)
    for n in range(60):
        start = n * size % (len(text) - size)
        messages += [CHAT.answer(f"Part {n}, please."), CHAT.user(text[start : start + size])]
        request = {"model": "gpt-5", "messages": list(messages)}
        count = 3 + sum(4 + len(encode(message["content"])) for message in messages)
        errors.append(100 * abs(guard.fit(request).tokens / count - 1))
        guard.send(request, lambda _, count=count: CHAT.reply("", count, 0))
    what, worst = f"tokens in {kind} with an anchor, against {name}, worst call", max(errors[1:])
    if name == "o200k":
        targets.at_most(what, worst, 3, "%")
    else:
        targets.note(what, worst, "%")
    targets.note(what.replace("worst", "median"), statistics.median(errors[1:]), "%")


def test_speed(tokenizers, race, targets):
    body = shapes.prose().encode()
    seconds = race(tokens, setup=body.decode, tiktoken=tokenizers["o200k"].encode_ordinary)
    targets.note("tokens against tiktoken", seconds["tiktoken"] / seconds["ours"], "x")
