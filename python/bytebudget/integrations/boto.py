"""A boto3 `bedrock-runtime` client.

Every operation passes through `_make_api_call` before it is validated, serialised and signed. That
method is replaced on one instance.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from urllib.parse import urlsplit

from bytebudget.formats.base import SPACED
from bytebudget.formats.draft import Json
from bytebudget.guard.api import Guard
from bytebudget.guard.effects import Send
from bytebudget.integrations import calls
from bytebudget.integrations.bodies import Body, Reader

Call = Callable[[str, Json], Any]


def wrap(original: Any, guard: Guard) -> Any:
    service = original.meta.service_model.service_name
    if service != "bedrock-runtime":
        raise TypeError(f"cannot wrap a client for {service}: expected one for bedrock-runtime")
    if iscoroutinefunction(type(original)._make_api_call):
        raise TypeError("cannot wrap an aiobotocore client: use Guard.asend with it")
    client = calls.twin(original)
    host, run = urlsplit(client.meta.endpoint_url).netloc, calls.sender(guard, is_async=False)
    reader = Reader(guard)

    def unguarded(operation: str, params: Json) -> Any:
        return type(client)._make_api_call(client, operation, params)

    def guarded(operation: str, params: Json) -> Any:
        path = f"/model/{params.get('modelId')}"
        if operation in ("Converse", "ConverseStream"):
            if endpoint := calls.endpoint_of(host, f"{path}/converse", params, key(), SPACED):
                return run(endpoint, params, partial(_converse, unguarded, operation))
        elif operation in ("InvokeModel", "InvokeModelWithResponseStream"):
            content = params.get("body")
            if hasattr(content, "read"):
                params = {**params, "body": (content := params["body"].read())}
            content = content.encode() if isinstance(content, str) else content
            if isinstance(content, bytes | bytearray) and (
                body := reader.read(host, f"{path}/invoke", key(), content)
            ):
                transport = partial(_invoke, unguarded, operation, params, body)
                return run(body.endpoint, body.data, transport)
        return unguarded(operation, params)

    def key() -> str | None:
        # Credentials that refresh themselves have other attributes, and are not woken.
        signer = client._request_signer
        held = getattr(signer._credentials, "__dict__", {})
        access_key = None if held.get("token") else held.get("access_key")
        return calls.static_key((), access_key, getattr(signer._auth_token, "token", None))

    client._make_api_call = guarded
    calls.rewrap_copies(client, wrap, guard)
    return client


def _converse(call: Call, operation: str, send: Send) -> Any:
    return call(operation, send.request)


def _invoke(call: Call, operation: str, params: Json, body: Body, send: Send) -> Any:
    if send.request is body.data:
        return call(operation, params)
    model, content = body.rewritten(send)
    params = {**params, "modelId": model or params["modelId"], "body": content}
    return call(operation, params)
