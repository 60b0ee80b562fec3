"""An agent that takes a 1 MiB screenshot a step, behind a gateway that takes 16 MiB.

The SDK is the real one. The gateway runs on loopback, so no API key is needed.
"""

import base64
import io
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bytebudget
import openai
from PIL import Image

MiB = 2**20
CAP = 16 * MiB
STEPS = 30


def run_agent(client: openai.OpenAI) -> None:
    messages = [{"role": "user", "content": "Find out why the checkout page is broken."}]
    for step in range(1, STEPS + 1):
        print(f"  {step:2}", end="", flush=True)
        try:
            reply = client.chat.completions.create(model="demo", messages=messages)
        except openai.APIStatusError as error:
            print(f"Stuck at request {step} with a {error.status_code}. Each later one is larger.")
            return
        image = {"type": "image_url", "image_url": {"url": screenshot(step)}}
        messages += [reply.choices[0].message, {"role": "user", "content": [image]}]
    print(f"All {STEPS} steps were answered.")


def screenshot(seed: int) -> str:
    """Noise does not compress, so this PNG is just over 1 MiB."""
    file = io.BytesIO()
    Image.frombytes("L", (1024, 1024), random.Random(seed).randbytes(MiB)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Gateway(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        status = 413 if size > CAP else 200
        print(f" {size / MiB:5.1f} MiB  {status}  {'#' * round(2 * size / MiB)}", flush=True)
        message = {"role": "assistant", "content": "Let me look at the next page."}
        body = json.dumps({"choices": [{"index": 0, "message": message}]} if status == 200 else {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{gateway.server_port}/v1", api_key="-")

        print("The bare client:")
        run_agent(client)

        print('\nbytebudget.wrap(client, limit="16MiB", strategy="offload"):')
        run_agent(bytebudget.wrap(client, limit="16MiB", strategy="offload"))
        gateway.shutdown()


if __name__ == "__main__":
    main()
