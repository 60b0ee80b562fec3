"""httpx2 and httpx clients, for whatever takes an `http_client`.

`send` is replaced on one instance. It comes before the client's `auth`, hooks and redirects, so
these see the body that goes out.
"""

import re
from collections.abc import Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from bytebudget.formats.draft import Json
from bytebudget.guard.api import Guard
from bytebudget.guard.effects import Send
from bytebudget.integrations import calls
from bytebudget.integrations.bodies import Body, Reader

_SEAL = re.compile("signature|hmac|digest|checksum|md5|sha256")


def wrap(original: Any, guard: Guard) -> Any:
    # Some subclasses close their connections when they are collected, so the copy holds on.
    client = calls.twin(original, _headers=original.headers.copy(), _wrapped=original)
    client.cookies, client.event_hooks = original.cookies, original.event_hooks
    # A `send` that was set on the instance is kept, unless it is ours.
    own = vars(original).get("send")
    send = getattr(own, "_unguarded", own)
    is_async = iscoroutinefunction(type(client).send)
    run, reader = calls.sender(guard, is_async), Reader(guard)

    def unguarded(request: Any, **how: Any) -> Any:
        return send(request, **how) if send else type(client).send(client, request, **how)

    def read(request: Any) -> Body | None:
        url = request.url
        if request.method != "POST" or calls.is_guarded.get() or not calls.is_model_call(url.path):
            return None
        headers, query = dict(request.headers.items()), url.params if url.query else {}
        if why := _sealed(headers, query) if hasattr(request, "_content") else "streamed":
            reader.warn(why)
            return None
        key = calls.static_key(headers.items(), query.get("key"))
        return reader.read(url.netloc.decode(), url.path, key, request.content)

    def guarded(request: Any, **how: Any) -> Any:
        if not (body := read(request)):
            return unguarded(request, **how)
        return run(body.endpoint, body.data, partial(transport, request, body, how))

    async def aguarded(request: Any, **how: Any) -> Any:
        # Parsing holds the GIL throughout, so a thread would not free the event loop.
        return await guarded(request, **how)

    def transport(request: Any, body: Body, how: Json, send: Send) -> Any:
        return unguarded(_request(request, body, send), **how)

    client.send = aguarded if is_async else guarded
    client.send._unguarded = send
    calls.rewrap_copies(client, wrap, guard)
    return client


def _sealed(headers: dict[str, str], query: Iterable[str]) -> str | None:
    """Why the body cannot be changed, if that is so."""
    if headers.get("content-encoding", "identity") != "identity":
        return "compressed"
    scheme = headers.get("authorization", "").rpartition(" ")[0]
    return "signed" if _SEAL.search(" ".join([scheme, *headers, *query]).lower()) else None


def _request(given: Any, body: Body, send: Send) -> Any:
    if send.request is body.data:
        return given
    url, headers, format = given.url, given.headers.copy(), body.endpoint.format
    model, content = body.rewritten(send)
    extensions = dict(given.extensions)
    for name in ("content-length", "transfer-encoding"):
        headers.pop(name, None)
    if send.summary and format:
        target = calls.summary_url(url.raw_path.decode(), format, model)
        url = url.copy_with(raw_path=target.encode())
        headers.pop("idempotency-key", None)
        if send.timeout:
            extensions["timeout"] = dict.fromkeys(
                ("connect", "read", "write", "pool"), send.timeout
            )
    return type(given)("POST", url, headers=headers, content=content, extensions=extensions)
