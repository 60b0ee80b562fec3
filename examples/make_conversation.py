"""Print the last request of a made-up browser agent, to try the commands on.

python examples/make_conversation.py | bytebudget simulate - --limit 16MiB --chart docs/simulate.svg
"""

import base64
import io
import json
import random
import sys

from PIL import Image

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 150
WORDS = "the order page loads after a click but its total stays wrong until we reload"

rng = random.Random(0)


def text(words):
    return " ".join(rng.choices(WORDS.split(), k=words))


def screenshot():
    """A 1280x800 PNG of 300 to 700 KB: a blank page with a band of noise."""
    page, rows = Image.new("L", (1280, 800), "white"), rng.randrange(230, 550)
    page.paste(Image.frombytes("L", (1280, rows), rng.randbytes(1280 * rows)))
    file = io.BytesIO()
    page.save(file, "PNG", compress_level=1)
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def step():
    call = f"toolu_{rng.randbytes(12).hex()}"
    click = {"type": "tool_use", "id": call, "name": "click", "input": {"x": rng.randrange(1280)}}
    seen = [{"type": "text", "text": text(150)}, screenshot()]
    return [
        {"role": "assistant", "content": [{"type": "text", "text": text(60)}, click]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call, "content": seen}],
        },
    ]


messages = [{"role": "user", "content": "Find out why the checkout total is wrong, and fix it."}]
for _ in range(STEPS - 1):
    messages += step()
request = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 4096,
    "system": "You drive a browser. " + text(2000),
    "tools": [{"name": "click", "input_schema": {"type": "object"}}],
    "messages": messages,
}
json.dump(request, sys.stdout)
