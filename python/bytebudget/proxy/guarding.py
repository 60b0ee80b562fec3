"""The proxy's adapter: it hands a model call to the engine, and sends what that asks for."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from urllib.parse import parse_qsl, unquote

import httpx2
from msgspec.structs import replace

from bytebudget._adapters import calls, http
from bytebudget._adapters.receiving import Sender
from bytebudget._api import Guard
from bytebudget._engine.drivers import off_loop
from bytebudget._engine.effects import Send
from bytebudget._formats import counted_path
from bytebudget.proxy.bodies import CODINGS, Lease, in_chunks
from bytebudget.proxy.exchange import Exchange
from bytebudget.proxy.upstream import Upstream, end_to_end

_CREDENTIAL = re.compile(
    r"(?<!idempotency-)key$|auth|jwt|token$|secret|password|credential|account-id$|^cookie$"
)
_ROUTING_COOKIE = re.compile(r"\b(_*cf\w+|AWSALB\w*|ARRAffinity\w*|INGRESSCOOKIE)=[^;]*;? ?")
"""These come from load balancers and bot filters. They change often, and name no one."""


@dataclass
class Tally:
    """What the proxy has done so far."""

    calls: int = 0
    edited: int = 0
    largest: int = 0
    largest_accepted: int = 0


class ProxyGuard(Guard):
    """Agents make their own summaries, and some logins allow no one else's calls."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {"strategy": "offload"}

    async def forward(
        self, exchange: Exchange, upstream: Upstream, target: bytes, lease: Lease, tally: Tally
    ) -> httpx2.Response:
        context, headers = self._context, end_to_end(exchange.raw_headers, b"host", b"expect")
        path, _, query = target.decode("latin-1").partition("?")
        counted, parameters = counted_path(path), parse_qsl(query)
        name = exchange.headers.get("content-encoding", "identity").strip().lower()
        is_call = exchange.method == "POST" and calls.is_model_call(counted or path)
        is_signed = http.is_signed(exchange.headers, [*exchange.headers, *dict(parameters)])
        if is_call and (is_signed or name not in ("identity", *CODINGS)):
            calls.warn_unguarded(context, "signed" if is_signed else "compressed")
            is_call = False
        if not is_call:
            body = exchange.body() if exchange.has_body else None
            return await upstream.send(exchange.method, target, headers, body)

        given, coding = await lease.read(exchange.body(), exchange.length), CODINGS.get(name)
        plain = await lease.decompressed(given, coding) if coding else given
        read = partial(calls.read_body, context, plain or b"", beside_a_loop=True)
        raw = await off_loop(read) if len(plain or b"") > calls.LIGHT_BYTES else read()
        key = _credentials([*exchange.all_headers, *parameters])
        endpoint = raw and calls.endpoint_of(upstream.host, unquote(counted or path), raw.body, key)

        async def send(each: Send) -> httpx2.Response:
            body, url, is_edited = each.request, target, each.request is not plain
            if each.summary and endpoint and endpoint.format:
                url = calls.summary_url(url.decode("latin-1"), endpoint.format, each.model).encode()
            if not is_edited:
                body = given
            elif coding:
                body = await off_loop(partial(coding.compress, body))
            dropped = (b"content-length", b"idempotency-key" * each.summary)
            own = [header for header in headers if header[0] not in dropped]
            own.append((b"content-length", b"%d" % len(body)))
            response = await upstream.send("POST", url, own, in_chunks(body), each.timeout)
            if response.is_success and not (each.summary or counted):
                tally.edited += is_edited
                tally.largest_accepted = max(tally.largest_accepted, len(each.request or b""))
            return response

        tally.calls, tally.largest = (
            tally.calls + (not counted),
            max(tally.largest, len(plain or b"")),
        )
        if not endpoint:
            return await send(Send(plain))
        endpoint = replace(endpoint, has_own_window=True)
        if counted:
            endpoint = replace(endpoint, fits_only=True, counts_only=True)
        response: httpx2.Response = await calls.asend(
            context, endpoint, raw, Sender(send, http.open_reply)
        )
        return response


def _credentials(named: list[tuple[str, str]]) -> str:
    """Tokens that rotate count too: a conversation may lose its records, but never shares them."""
    found = ((name, value) for name, value in named if _CREDENTIAL.search(name.lower()))
    values = (_ROUTING_COOKIE.sub("", v) if name == "cookie" else v for name, v in found)
    return "\n".join(sorted(filter(None, values)))
