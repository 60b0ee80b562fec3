"""An agent that takes a retina screenshot a step, behind a gateway that takes 10 MiB.

The SDK is the real one. The gateway runs on loopback, so no API key is needed.
"""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bytebudget
import openai
from screenshots import screenshot

MiB = 2**20
CAP = 10 * MiB
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 30


def run_agent(client: openai.OpenAI) -> None:
    messages = [{"role": "user", "content": "Find out why the checkout page is broken."}]
    for step in range(1, STEPS + 1):
        print(f"  {step:2}", end="", flush=True)
        try:
            reply = client.chat.completions.create(model="claude-sonnet-4-5", messages=messages)
        except openai.APIStatusError as error:
            print(f"Stuck at request {step} with a {error.status_code}. Each later one is larger.")
            return
        url = "data:image/png;base64," + base64.b64encode(screenshot(step)).decode()
        image = {"type": "image_url", "image_url": {"url": url}}
        messages += [reply.choices[0].message, {"role": "user", "content": [image]}]
    print(f"All {STEPS} steps were answered.")


class Gateway(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        size, images = len(request) / MiB, request.count(b"data:image/")
        status = 413 if len(request) > CAP else 200
        seen = f"{images:2} in view {'#' * images}" if status == 200 else "too large"
        print(f" {size:5.1f} MiB  {status}  {seen}", flush=True)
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

        print('\nbytebudget.wrap(client, limit="10MiB"):')
        run_agent(bytebudget.wrap(client, limit="10MiB"))
        gateway.shutdown()


if __name__ == "__main__":
    main()
