"""A boto3 `bedrock-runtime` client.

Every operation passes through `_make_api_call` before it is validated, serialised and signed. That
method is replaced on one instance.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from bytebudget._adapters import calls
from bytebudget._adapters.framing import events_in
from bytebudget._adapters.receiving import Opened, Sender
from bytebudget._adapters.responses import TappedUrllib3
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Send
from bytebudget._formats.base import SPACED
from bytebudget._formats.draft import Json

Call = Callable[[str, Json], Any]


def wrap(original: Any, context: Context) -> Any:
    service = original.meta.service_model.service_name
    if service != "bedrock-runtime":
        raise TypeError(f"cannot wrap a client for {service}: expected one for bedrock-runtime")
    if iscoroutinefunction(type(original)._make_api_call):
        raise TypeError("cannot wrap an aiobotocore client: use Guard.asend with it")
    client = calls.twin(original)
    host = urlsplit(client.meta.endpoint_url).netloc

    def unguarded(operation: str, params: Json) -> Any:
        return type(client)._make_api_call(client, operation, params)

    def guarded(operation: str, params: Json) -> Any:
        path = f"/model/{params.get('modelId')}"
        if operation in ("Converse", "ConverseStream"):
            if endpoint := calls.endpoint_of(host, f"{path}/converse", params, key(), SPACED):
                sender = Sender(lambda send: unguarded(operation, send.request), open_reply)
                return calls.send(context, endpoint, params, sender)
        elif operation in ("InvokeModel", "InvokeModelWithResponseStream"):
            content = params.get("body")
            if hasattr(content, "read"):
                params = {**params, "body": (content := params["body"].read())}
            content = content.encode() if isinstance(content, str) else content
            raw = (
                calls.read_body(context, content)
                if isinstance(content, bytes | bytearray)
                else None
            )
            if raw and (endpoint := calls.endpoint_of(host, f"{path}/invoke", raw.body, key())):
                sender = Sender(
                    partial(_invoke, unguarded, operation, params, raw.given), open_reply
                )
                return calls.send(context, endpoint, raw, sender)
        return unguarded(operation, params)

    def key() -> str | None:
        # Credentials that refresh themselves have other attributes, and are not woken.
        signer = client._request_signer
        held = getattr(signer._credentials, "__dict__", {})
        access_key = None if held.get("token") else held.get("access_key")
        return calls.static_key((), access_key, getattr(signer._auth_token, "token", None))

    client._make_api_call = guarded
    calls.rewrap_copies(client, wrap, context)
    return client


def _invoke(call: Call, operation: str, params: Json, given: bytes, send: Send) -> Any:
    if send.request is not given:
        params = {**params, "modelId": send.model or params["modelId"], "body": send.request}
    return call(operation, params)


def open_reply(reply: Any, send: Send, is_async: bool) -> Opened:
    """An operation's result, or just the stream from it."""
    stream: Any = reply.get("stream") or reply.get("body") if isinstance(reply, dict) else reply
    if not hasattr(stream, "_raw_stream"):
        return Opened(reply, [reply])
    if not hasattr(stream, "read"):
        stream._raw_stream = raw = TappedUrllib3(stream._raw_stream)
        return Opened(reply, raw.tap)
    # The whole of `invoke_model`'s reply is on its way by now.
    content = stream._raw_stream.read()
    stream._raw_stream = BytesIO(content)
    stream.set_socket_timeout = lambda timeout: None  # no socket is left to wait for
    return Opened(reply, events_in(content))
