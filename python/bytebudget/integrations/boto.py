"""A boto3 `bedrock-runtime` client.

Every operation passes through `_make_api_call` before it is validated, serialised and signed. That
method is replaced on one instance.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from urllib.parse import urlsplit

import msgspec

from bytebudget.formats.base import SPACED
from bytebudget.formats.draft import Json
from bytebudget.guard.api import Guard
from bytebudget.guard.context import Endpoint
from bytebudget.guard.flow import Send
from bytebudget.integrations import calls

Call = Callable[[str, Json], Any]


def wrap(original: Any, guard: Guard) -> Any:
    service = original.meta.service_model.service_name
    if service != "bedrock-runtime":
        raise TypeError(f"cannot wrap a client for {service}: expected one for bedrock-runtime")
    if iscoroutinefunction(type(original)._make_api_call):
        raise TypeError("cannot wrap an aiobotocore client: use Guard.asend with it")
    client = calls.twin(original)
    host, run = urlsplit(client.meta.endpoint_url).netloc, calls.sender(guard, is_async=False)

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
            if isinstance(content, bytes | bytearray):
                body, size = calls.parsed(content), len(content)
                if endpoint := calls.endpoint_of(
                    host, f"{path}/invoke", body, key(), given_bytes=size
                ):
                    transport = partial(_invoke, unguarded, operation, params, endpoint, body)
                    return run(endpoint, body, transport)
        return unguarded(operation, params)

    def key() -> str | None:
        # Credentials that refresh themselves have other attributes, and are not woken.
        held = getattr(client._request_signer._credentials, "__dict__", {})
        return None if held.get("token") else held.get("access_key")

    client._make_api_call = guarded
    return client


def _converse(call: Call, operation: str, send: Send) -> Any:
    return call("Converse" if send.summary else operation, send.request)


def _invoke(
    call: Call, operation: str, params: Json, endpoint: Endpoint, body: Any, send: Send
) -> Any:
    if send.request is body:
        return call(operation, params)
    if not (send.summary and endpoint.format):
        return call(operation, {**params, "body": msgspec.json.encode(send.request)})
    model, data = calls.summary_model(endpoint.format, body, send.request)
    changes = {"modelId": model or params["modelId"], "body": msgspec.json.encode(data)}
    return calls.parsed(call("InvokeModel", params | changes)["body"].read())
