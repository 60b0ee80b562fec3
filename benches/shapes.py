"""Requests to size: OpenAI Chat bodies, each the same on every run and made of new objects."""

import base64
import functools
import inspect
import io
import json
import random
import struct
import zlib
from pydoc_data.topics import topics

from PIL import Image

REFERENCE_BYTES = 50_390_000
SIZE = 50_000_000


def dumps(request):
    """The body as the OpenAI and Anthropic SDKs send it."""
    return json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode()


@functools.cache
def prose():
    return "".join(topics.values()).encode("ascii", "ignore").decode()


@functools.cache
def source_code():
    return "".join(map(inspect.getsource, (inspect, functools, random, json.decoder)))


def excerpt(text, rng, length):
    """`length` characters of `text` from a random place, going round as often as needed."""
    start = rng.randrange(len(text))
    return (text * ((start + length) // len(text) + 1))[start : start + length]


def png(size, seed=0, dimensions=(1280, 800)):
    """A valid PNG of exactly `size` bytes: a flat picture, padded with a private chunk."""
    rng = random.Random(seed)
    picture = Image.new("P", dimensions)
    picture.putpalette(rng.randbytes(3))
    file = io.BytesIO()
    picture.save(file, "PNG")
    body, end = file.getvalue()[:-12], file.getvalue()[-12:]
    chunk = b"paDd" + rng.randbytes(size - len(body) - 24)
    length, checksum = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    return body + length + chunk + checksum + end


def screenshot(size, seed=0):
    """An image part whose PNG is `size` bytes."""
    url = "data:image/png;base64," + base64.b64encode(png(size, seed)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def reference_workload():
    """229 messages with 54 screenshots, 50.39 MB in all."""
    rng = random.Random(0)
    messages = [
        {"role": "system", "content": excerpt(prose(), rng, 6000)},
        {"role": "user", "content": "Find out why the checkout page is broken, and fix it."},
    ]
    for step in range(86):
        takes_screenshot = step * 54 // 86 != (step + 1) * 54 // 86
        call = {
            "id": f"call_{rng.randbytes(12).hex()}",
            "type": "function",
            "function": {"name": "browser", "arguments": json.dumps({"click": [step, 2 * step]})},
        }
        result = excerpt(source_code() if step % 2 else prose(), rng, 4000)
        messages += [
            {"role": "assistant", "content": excerpt(prose(), rng, 600), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        if takes_screenshot:
            caption = {"type": "text", "text": f"The screen after step {step}."}
            messages.append({"role": "user", "content": [caption, screenshot(693_000, step)]})
    last = {"role": "user", "content": ""}
    parameters = {"type": "object", "properties": {"click": {"type": "array"}}}
    tool = {"type": "function", "function": {"name": "browser", "parameters": parameters}}
    request = {"model": "gpt-5", "messages": [*messages, last], "tools": [tool]}
    missing = REFERENCE_BYTES - len(dumps(request))
    last["content"] = ("Please go on. " * missing)[:missing]
    return request


def conversation(contents):
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": content}
        for index, content in enumerate(contents)
    ]
    return {"model": "gpt-5", "messages": messages}


def excerpts(text, size, count):
    """A conversation of `count` excerpts, about `size` bytes in all."""
    rng = random.Random(0)
    length = size * len(text) // len(dumps(text)) // count
    return conversation(excerpt(text, rng, length) for _ in range(count))


def bare_base64(size=SIZE, count=50):
    rng = random.Random(0)
    length = size * 3 // 4 // count
    return conversation(base64.b64encode(rng.randbytes(length)).decode() for _ in range(count))


def english(size=SIZE, count=2000):
    return excerpts(prose(), size, count)


def code(size=SIZE, count=500):
    return excerpts(source_code(), size, count)


def chinese(size=SIZE, count=2000):
    """Random Han characters, with the punctuation, line breaks and Latin words of real text."""
    rng = random.Random(0)

    def clause():
        characters = "".join(chr(rng.randrange(0x4E00, 0x9FA6)) for _ in range(rng.randint(4, 20)))
        return characters + rng.choice(["，", "，", "、", "。", "。\n", " API ", "2024"])

    return excerpts("".join(clause() for _ in range(10_000)), size, count)


def emoji(size=SIZE, count=2000):
    rng = random.Random(0)
    words = prose().split()[:30_000]
    faces = [chr(rng.randrange(0x1F600, 0x1F650)) if rng.random() < 0.2 else w for w in words]
    return excerpts(" ".join(faces), size, count)


def json_in_strings(size=SIZE, count=2000):
    rng = random.Random(0)
    rows = [
        {"id": index, "ok": True, "tags": ["a", "b"], "note": excerpt(prose(), rng, 30)}
        for index in range(3000)
    ]
    return excerpts(json.dumps(rows), size, count)


def clustered_escapes(size=SIZE, count=500):
    """Clean text with one dense run of escapes in each string, away from its ends and middle."""
    rng = random.Random(0)
    clean = " ".join(prose().replace('"', "").replace("\\", "").split())
    length = size // count * 10 // 12

    def content():
        text, start = excerpt(clean, rng, length), int(length * rng.uniform(0.15, 0.3))
        run = '"\\\n\x1b' * (length // 40)
        return text[:start] + run + text[start + len(run) :]

    return conversation(content() for _ in range(count))


def many_messages(size=SIZE, count=20_000):
    return english(size, count)


def small():
    """About 4 KB: a short conversation with one tool."""
    request = excerpts(prose(), 3400, 8)
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    function = {"name": "search", "description": "Search the manual.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    return request | {"tools": tools, "temperature": 0.7, "max_tokens": 1024, "stream": True}


def reloaded(value):
    """Equal, but made of new strings, as if from a database."""
    if isinstance(value, dict):
        return {key: reloaded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(reloaded, value))
    return value[:1] + value[1:] if isinstance(value, str | bytes) else value
