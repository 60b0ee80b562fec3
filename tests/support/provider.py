"""A model provider behind a gateway, which refuses what real ones refuse.

Call it with a request, as `Guard.send` does, or `serve` it on loopback for a real client.
"""

import json
import struct
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from typing import Any

from tests.support.wires import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    Invalid,
    b64,
    images_in,
    png,
    text_in,
    words,
)

SUMMARY = "Goal: fix the checkout. Found: the total is stale. Next: reload."
NGINX_413 = "<html><head><title>413 Request Entity Too Large</title></head></html>"
IMAGE_TOKENS = 1000


class Rejection(Exception):
    """An error response, with the attributes that SDKs give theirs."""

    def __init__(self, status_code, body):
        super().__init__(f"{status_code}: {body}")
        self.status_code = status_code
        self.body = body if body.startswith("<") else json.dumps({"error": {"message": body}})


class StreamFailure(Rejection):
    """An error that comes inside a stream, after a 200 and `delay` seconds."""

    def __init__(self, message, delay=0):
        super().__init__(400, message)
        self.message, self.delay = message, delay


@dataclass
class Received:
    request: dict
    body: bytes
    path: str = ""
    headers: dict = field(default_factory=dict)
    status: int = 200

    @property
    def is_summary(self):
        last = text_in(self.history[-1])
        return "[bytebudget: The conversation so far" in last or "[bytebudget: Summarise" in last

    @property
    def history(self):
        return next(
            self.request[key] for key in ("messages", "input", "contents") if key in self.request
        )


def tagged(summary=SUMMARY):
    return f"<summary>{summary}</summary>"


def count_tokens(request):
    return len(text_in(request)) // 4 + IMAGE_TOKENS * len(images_in(request))


@dataclass
class Provider:
    wire: Any = CHAT
    limit: int | None = None
    window: int | None = None
    max_images: int | None = None
    rule: Any = None
    """Given each `Received`. It may raise a Rejection, or return keywords for the reply."""
    received: list = field(default_factory=list)

    def __call__(self, request):
        return self.answer(self.wire, Received(request, self.wire.dumps(request)))

    async def acall(self, request):
        return self(request)

    @property
    def summaries(self):
        return [got for got in self.received if got.is_summary]

    @property
    def calls(self):
        """The caller's own requests that were accepted."""
        return [got for got in self.received if got.status == 200 and not got.is_summary]

    @property
    def refused(self):
        return [got for got in self.received if got.status != 200]

    def answer(self, wire, got):
        self.received.append(got)
        try:
            tokens = self._check(wire, got)
            reply = {"text": SUMMARY if got.is_summary else "Done.", "tokens": tokens, "cached": 0}
            reply |= (self.rule(got) if self.rule else None) or {}
            if reply.pop("tagged", got.is_summary):
                reply["text"] = tagged(reply["text"])
            return wire.reply(**reply)
        except Rejection as refusal:
            got.status = refusal.status_code
            raise

    def _check(self, wire, got):
        if self.limit and len(got.body) > self.limit:
            raise Rejection(413, NGINX_413)
        try:
            wire.check(got.request)
        except Invalid as invalid:
            raise Rejection(400, str(invalid)) from None
        if self.max_images is not None and len(images_in(got.request)) > self.max_images:
            raise Rejection(
                400, f"At most {self.max_images} image(s) may be provided in one request."
            )
        tokens = count_tokens(got.request)
        if self.window and tokens > self.window:
            raise Rejection(400, f"prompt is too long: {tokens} tokens > {self.window} maximum")
        return tokens

    @contextmanager
    def serve(self):
        """Gives the base URL."""
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.socket.listen(128)  # the default of 5 resets a burst of callers
        server.provider = self
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()

    def between_events(self):
        """Tests replace this to hold a stream open."""


_ROUTES = {
    "/chat/completions": CHAT,
    "/responses": RESPONSES,
    "/messages": ANTHROPIC,
    "enerateContent": GEMINI,
    "/converse": BEDROCK,
    "/converse-stream": BEDROCK,
    "/invoke": ANTHROPIC,
    "/invoke-with-response-stream": ANTHROPIC,
    "awPredict": ANTHROPIC,
}


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class Handler(QuietHandler):
    def handle(self):
        with suppress(ConnectionResetError):  # a client that was killed
            super().handle()

    def do_POST(self):
        provider, path = self.server.provider, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        got = Received(json.loads(body), body, self.path, headers)
        wire = next((wire for end, wire in _ROUTES.items() if path.endswith(end)), None)
        if "/invoke" in path and "anthropic_version" not in got.request:
            wire = provider.wire if "messages" in got.request else None  # each model has its own
        if wire is None or "count-tokens" in path:
            provider.received.append(got)
            self.respond(200, '{"input_tokens": 1}')
            return
        try:
            reply = provider.answer(wire, got)
        except StreamFailure as failure:
            self.stream(failing_stream(wire, failure), "text/event-stream")
            return
        except Rejection as refusal:
            if refusal.status_code:
                self.respond(refusal.status_code, refusal.body)
            self.close_connection = not refusal.status_code  # status 0 hangs up
            return
        if path.endswith("-stream"):
            frame = aws_event if "/converse" in path else aws_chunk
            self.stream(map(frame, wire.events(reply)), "application/vnd.amazon.eventstream")
        elif got.request.get("stream") or "stream" in path:
            self.stream(map(server_sent, wire.events(reply)), "text/event-stream")
        else:
            self.respond(200, json.dumps(reply))

    def respond(self, status, text):
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/html" if text.startswith("<") else "application/json"
        )
        self.send_header("Content-Length", str(len(text.encode())))
        if status >= 500:
            self.send_header("Retry-After-Ms", "1")  # or the SDKs sleep a second between tries
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, chunks, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            for chunk in chunks:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                self.server.provider.between_events()
            self.wfile.write(b"0\r\n\r\n")
        except ConnectionError:  # the client has heard enough
            self.close_connection = True


def failing_stream(wire, failure):
    error = {"code": "context_length_exceeded", "message": failure.message}
    first = next(wire.events(wire.reply("", 0, 0)))
    if wire is not GEMINI:
        yield server_sent(first)
    time.sleep(failure.delay)
    if wire is RESPONSES:
        response = first["response"] | {"status": "failed", "error": error}
        yield server_sent({"type": "response.failed", "response": response})
    elif wire is ANTHROPIC:
        yield server_sent({"type": "error", "error": error | {"type": "invalid_request_error"}})
    else:
        yield server_sent({"error": error | {"code": 400}})


def server_sent(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def aws_event(event):
    """One frame of an AWS event stream."""
    [(kind, payload)] = event.items()
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = headers + json.dumps(payload).encode()
    frame = struct.pack(">II", len(body) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_chunk(event):
    """How InvokeModel passes on a model's own event."""
    return aws_event({"chunk": {"bytes": b64(json.dumps(event).encode())}})


def grow(guard, provider, steps, step, system="You drive a browser.", messages=None):
    """Run an agent for `steps` calls. `step(n)` gives the messages that each adds."""
    wire = provider.wire
    messages = messages or [wire.user("Fix the checkout page.")]
    for n in range(steps):
        messages += step(n)
        guard.send(
            wire.request(list(messages), system(n) if callable(system) else system), provider
        )
    return messages


def rewrites(histories):
    """How many of the histories do not start with the one before."""
    return sum(after[: len(before)] != before for before, after in pairwise(histories))


def refusing(status, message, when=lambda got: True):
    """A rule that rejects the requests for which `when` holds."""

    def rule(got):
        if when(got):
            raise Rejection(status, message)

    return rule


def over(size):
    return lambda got: len(got.body) > size


def screenshots(wire, size=20_000):
    return lambda n: wire.step(n, "ok", wire.image(png(size, n)))


def reading(wire, chars=2000):
    return lambda n: wire.step(n, words(chars, n))


def talking(wire, chars=2000):
    return lambda n: [wire.answer(words(chars, n)), wire.user("Go on.")]
