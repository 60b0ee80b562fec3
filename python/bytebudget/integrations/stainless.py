"""The OpenAI and Anthropic SDKs, which one generator made.

Every call of theirs passes through the client's `request` method before it is serialised, signed
and retried. That method is replaced on one instance; the HTTP client under it is not touched.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from bytebudget import _core
from bytebudget.errors import RequestError
from bytebudget.formats import route
from bytebudget.formats.base import COMPACT
from bytebudget.guard.api import Guard
from bytebudget.guard.context import Endpoint
from bytebudget.guard.flow import Send

_NOT_SENT = ("Omit", "NotGiven")
_FOR_THE_CALLERS_REPLY = ("x-stainless-raw-response", "____stainless_override_cast_to")


def wrap(client: Any, guard: Guard) -> Any:
    if not hasattr(client, "with_options"):
        raise TypeError(f"cannot wrap {type(client).__name__}: wrap the client that it belongs to")
    return _guarded(type(client).copy(client), guard)


def _guarded(client: Any, guard: Guard) -> Any:
    request = client.request
    is_async = iscoroutinefunction(request)
    run = guard._asend if is_async else guard._send

    def guarded_request(cast_to: Any, options: Any, **how: Any) -> Any:
        routed = options.method == "post" and route(options.url)
        if not routed or not isinstance(options.json_data, dict):
            return request(cast_to, options, **how)
        options, body = _body(client, options)
        endpoint = Endpoint(client.base_url.netloc.decode(), routed[0], COMPACT, _key(client))
        return run(endpoint, body, partial(_send, request, cast_to, options, how, body))

    async def guarded_async_request(cast_to: Any, options: Any, **how: Any) -> Any:
        return await guarded_request(cast_to, options, **how)

    def copy(*args: Any, **kwargs: Any) -> Any:
        return _guarded(type(client).copy(client, *args, **kwargs), guard)

    client.request = guarded_async_request if is_async else guarded_request
    client.copy = client.with_options = copy
    return client


def _body(client: Any, options: Any) -> tuple[Any, Any]:
    """The body as the SDK would send it, and options that can be sent more than once."""
    merged = options.json_data | dict(options.extra_json or {})
    body = {key: value for key, value in merged.items() if type(value).__name__ not in _NOT_SENT}
    if prepare := getattr(client, "_copy_and_prepare", None):
        try:
            body = _core.plain(body)
        except RequestError:  # Anthropic's SDK drains iterators and reads files only now
            options = prepare(options)
            body = options.json_data
    return options, body


def _key(client: Any) -> str | None:
    return None if getattr(client, "_api_key_provider", None) else getattr(client, "api_key", None)


def _send(
    request: Callable[..., Any],
    cast_to: Any,
    options: Any,
    how: dict[str, Any],
    body: object,
    send: Send,
) -> Any:
    if send.request is body:
        return request(cast_to, options, **how)
    changes = {"json_data": send.request, "extra_json": None}
    if not send.summary:
        return request(cast_to, options.model_copy(update=changes), **how)
    changes["headers"] = {
        name: value
        for name, value in (options.headers or {}).items()
        if name.lower() not in (*_FOR_THE_CALLERS_REPLY, "idempotency-key")
    }
    changes |= {"post_parser": lambda reply: reply, "idempotency_key": None}
    if send.timeout:
        changes |= {"timeout": send.timeout, "max_retries": 0}
    return request(object, options.model_copy(update=changes))
