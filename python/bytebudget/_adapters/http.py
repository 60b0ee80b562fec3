"""httpx2 and httpx clients, for whatever takes an `http_client`.

`send` is replaced on one instance. It comes before the client's `auth`, hooks and redirects, so
these see the body that goes out.
"""

import re
from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from bytebudget._adapters import calls
from bytebudget._adapters.receiving import Opened, Sender, is_guarded
from bytebudget._adapters.responses import body_of
from bytebudget._engine.context import Context
from bytebudget._engine.drivers import off_loop
from bytebudget._engine.effects import Send
from bytebudget._formats.draft import Json
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.kinds import RawRequest

_SEAL = re.compile("signature|hmac|digest|checksum|md5|sha256")


def wrap(original: Any, context: Context) -> Any:
    # Some subclasses close their connections when they are collected, so the copy holds on.
    client = calls.twin(original, _headers=original.headers.copy(), _wrapped=original)
    client.cookies, client.event_hooks = original.cookies, original.event_hooks
    # A `send` that was set on the instance is kept, unless it is ours.
    own = vars(original).get("send")
    send = getattr(own, "_unguarded", own)
    is_async = iscoroutinefunction(type(client).send)

    def unguarded(request: Any, **how: Any) -> Any:
        return send(request, **how) if send else type(client).send(client, request, **how)

    def is_readable(request: Any) -> bool:
        url = request.url
        if request.method != "POST" or is_guarded.get() or not calls.is_model_call(url.path):
            return False
        names = [*request.headers, *(url.params if url.query else ())]
        if why := _sealed(request.headers, names) if hasattr(request, "_content") else "streamed":
            calls.warn_unguarded(context, why)
        return not why

    def run(send: Callable[..., Any], request: Any, raw: RawRequest | None, how: Json) -> Any:
        url = request.url
        key = calls.static_key(request.headers.items(), url.params.get("key") if url.query else "")
        if not raw or not (to := calls.endpoint_of(url.netloc.decode(), url.path, raw.body, key)):
            return unguarded(request, **how)
        sender = Sender(lambda each: unguarded(_request(request, to, each), **how), open_reply)
        return send(context, to, raw, sender)

    def guarded(request: Any, **how: Any) -> Any:
        if not is_readable(request):
            return unguarded(request, **how)
        return run(calls.send, request, calls.read_body(context, request.content), how)

    async def aguarded(request: Any, **how: Any) -> Any:
        if not is_readable(request):
            return await unguarded(request, **how)
        read = partial(calls.read_body, context, request.content, beside_a_loop=True)
        raw = await off_loop(read) if len(request.content) > calls.LIGHT_BYTES else read()
        return await run(calls.asend, request, raw, how)

    client.send = aguarded if is_async else guarded
    client.send._unguarded = send
    calls.rewrap_copies(client, wrap, context)
    return client


def open_reply(reply: Any, send: Send, is_async: bool) -> Opened:
    return Opened(reply, body_of(reply, is_async), reply)


def _sealed(headers: Any, names: list[str]) -> str | None:
    """Why the body cannot be changed, if that is so."""
    if headers.get("content-encoding", "identity") != "identity":
        return "compressed"
    return "signed" if is_signed(headers, names) else None


def is_signed(headers: Any, names: list[str]) -> bool:
    """`names` are those of the headers and of the query's parameters."""
    scheme = headers.get("authorization", "").rpartition(" ")[0]
    return bool(_SEAL.search(" ".join([scheme, *names]).lower()))


def _request(given: Any, endpoint: Endpoint, send: Send) -> Any:
    if send.request is given.content:
        return given
    url, headers, format = given.url, given.headers.copy(), endpoint.format
    extensions = dict(given.extensions)
    for name in ("content-length", "transfer-encoding"):
        headers.pop(name, None)
    if send.summary and format:
        target = calls.summary_url(url.raw_path.decode(), format, send.model)
        url = url.copy_with(raw_path=target.encode())
        headers.pop("idempotency-key", None)
        if send.timeout:
            extensions["timeout"] = dict.fromkeys(
                ("connect", "read", "write", "pool"), send.timeout
            )
    return type(given)("POST", url, headers=headers, content=send.request, extensions=extensions)
