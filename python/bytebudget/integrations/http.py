"""httpx2 and httpx clients, for whatever takes an `http_client`.

`send` is replaced on one instance. It comes before the client's `auth`, hooks and redirects, so
these see the body that goes out.
"""

import re
from collections.abc import Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

import msgspec

from bytebudget.events import Event
from bytebudget.formats import route
from bytebudget.formats.draft import Json
from bytebudget.guard.api import Guard
from bytebudget.guard.context import Endpoint
from bytebudget.guard.flow import Send
from bytebudget.integrations import calls

_SEAL = re.compile("signature|hmac|digest|checksum|md5|sha256")
_WHY_UNREAD = {
    "signed": "is already signed, so wrap the SDK's client instead",
    "compressed": "is already compressed",
    "streamed": "is uploaded as a stream",
    "not_json": "is not strict JSON",
}


def wrap(original: Any, guard: Guard) -> Any:
    # Some subclasses close their connections when they are collected, so the copy holds on.
    client = calls.twin(original, _headers=original.headers.copy(), _wrapped=original)
    client.cookies, client.event_hooks = original.cookies, original.event_hooks
    # A `send` that was set on the instance is kept, unless it is ours.
    own = vars(original).get("send")
    send = getattr(own, "_unguarded", own)
    is_async = iscoroutinefunction(type(client).send)
    run, warned = calls.sender(guard, is_async), set[str]()

    def unguarded(request: Any, **how: Any) -> Any:
        return send(request, **how) if send else type(client).send(client, request, **how)

    def guarded(request: Any, **how: Any) -> Any:
        if request.method != "POST" or calls.is_guarded.get() or not route(request.url.path):
            return unguarded(request, **how)
        url, headers = request.url, dict(request.headers.items())
        query = url.params if url.query else {}
        why = _sealed(headers, query) if hasattr(request, "_content") else "streamed"
        if why or (body := calls.parsed(request.content)) is None:
            if (why := why or "not_json") not in warned:
                warned.add(why)
                message = f"Requests go out unguarded where the body {_WHY_UNREAD[why]}."
                guard._context.emit(Event("warning", "unguarded", message, source=why))
            return unguarded(request, **how)
        key, size = calls.static_key(headers.items(), query.get("key")), len(request.content)
        endpoint = calls.endpoint_of(url.netloc.decode(), url.path, body, key, given_bytes=size)
        if not endpoint:
            return unguarded(request, **how)
        return run(endpoint, body, partial(transport, request, endpoint, body, how))

    async def aguarded(request: Any, **how: Any) -> Any:
        return await guarded(request, **how)

    def transport(request: Any, endpoint: Endpoint, body: Any, how: Json, send: Send) -> Any:
        how = {**how, "stream": False} if send.summary else how
        response = unguarded(_request(request, endpoint, body, send), **how)
        return _aread_error(response) if is_async else _read_error(response)

    client.send = aguarded if is_async else guarded
    client.send._unguarded = send
    return client


def _sealed(headers: dict[str, str], query: Iterable[str]) -> str | None:
    """Why the body cannot be changed, if that is so."""
    if headers.get("content-encoding", "identity") != "identity":
        return "compressed"
    scheme = headers.get("authorization", "").rpartition(" ")[0]
    return "signed" if _SEAL.search(" ".join([scheme, *headers, *query]).lower()) else None


def _request(given: Any, endpoint: Endpoint, body: Json, send: Send) -> Any:
    if send.request is body:
        return given
    url, headers, data = given.url, given.headers.copy(), send.request
    extensions = dict(given.extensions)
    for name in ("content-length", "transfer-encoding"):
        headers.pop(name, None)
    if send.summary and endpoint.format:
        model, data = calls.summary_model(endpoint.format, body, data)
        target = calls.summary_url(url.raw_path.decode(), endpoint.format, model)
        url = url.copy_with(raw_path=target.encode())
        headers["accept"] = "application/json"
        headers.pop("idempotency-key", None)
        if send.timeout:
            extensions["timeout"] = dict.fromkeys(
                ("connect", "read", "write", "pool"), send.timeout
            )
    content = msgspec.json.encode(data)
    return type(given)("POST", url, headers=headers, content=content, extensions=extensions)


def _read_error(response: Any) -> Any:
    """An error's body says whether it is about size, even if the caller asked for a stream."""
    if response.is_error:
        response.read()
    return response


async def _aread_error(pending: Any) -> Any:
    response = await pending
    if response.is_error:
        await response.aread()
    return response
