"""Print the last request of a made-up browser agent, to try the commands on.

python examples/make_conversation.py | bytebudget simulate - --limit 10MiB --chart docs/simulate.svg
"""

import base64
import json
import random
import sys

from screenshots import screenshot

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 65
WORDS = "the order page loads after a click but its total stays wrong until we reload"

rng = random.Random(0)


def text(words):
    return " ".join(rng.choices(WORDS.split(), k=words))


def image(number):
    data = base64.b64encode(screenshot(number)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def step(number):
    call = f"toolu_{rng.randbytes(12).hex()}"
    click = {"type": "tool_use", "id": call, "name": "click", "input": {"x": rng.randrange(1280)}}
    seen = [{"type": "text", "text": text(150)}, image(number)]
    return [
        {"role": "assistant", "content": [{"type": "text", "text": text(60)}, click]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call, "content": seen}],
        },
    ]


messages = [{"role": "user", "content": "Find out why the checkout total is wrong, and fix it."}]
for number in range(STEPS - 1):
    messages += step(number)
request = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 4096,
    "system": "You drive a browser. " + text(2000),
    "tools": [{"name": "click", "input_schema": {"type": "object"}}],
    "messages": messages,
}
json.dump(request, sys.stdout)
