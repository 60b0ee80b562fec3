"""The OpenAI and Anthropic SDKs, which one generator made, with their clients for each cloud.

Every call of theirs passes through the client's `request` method before it is serialised, signed
and retried. That method is replaced on one instance; the HTTP client under it is not touched.
"""

from collections.abc import Callable
from functools import cached_property, partial
from inspect import iscoroutinefunction, isfunction, ismethod
from types import MethodType
from typing import Any
from urllib.parse import urlsplit

from bytebudget import _core
from bytebudget._adapters import calls
from bytebudget._adapters.receiving import Opened, Sender
from bytebudget._adapters.responses import body_of
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Send
from bytebudget._formats.draft import Json
from bytebudget.errors import RequestError

_NOT_SENT = ("Omit", "NotGiven")
_FOR_THE_CALLERS_REPLY = (
    "x-stainless-raw-response",
    "____stainless_override_cast_to",
    "idempotency-key",
)


def wrap(original: Any, context: Context) -> Any:
    # Not by the SDK's `copy`, which calls the constructor and passes on only what it knows of.
    client = calls.twin(original)
    for name, value in vars(original).items():
        inherited = getattr(type(original), name, None)
        is_made = isinstance(inherited, cached_property)
        if isfunction(inherited) or (is_made and getattr(value, "_client", None) is original):
            delattr(client, name)  # a resource that is made on demand, or a replaced method
        else:
            vars(client)[name] = _rebound(value, original, client)
    if vars(client).get("_middleware_chain"):
        client._middleware_chain = client._build_middleware_chain()
    return _guarded(client, context)


def _rebound(value: Any, original: Any, client: Any) -> Any:
    """One of `original`'s attributes, as `client` should have it."""
    if value is original:
        return client
    if type(value) is dict:  # such as the default headers
        return dict(value)
    if ismethod(value):
        owner = _rebound(value.__self__, original, client)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if type(value).__name__.endswith(("WithRawResponse", "WithStreamedResponse")):
        return type(value)(client)  # older SDKs make these in the constructor
    is_resource = any(kind.__name__.endswith("APIResource") for kind in type(value).__mro__)
    return type(value)(client) if is_resource and value._client is original else value


def _copy(original: Any, context: Context, /, **changes: Any) -> Any:
    return _guarded(type(original).copy(original, **changes), context)


def _guarded(client: Any, context: Context) -> Any:
    def request(*args: Any, **how: Any) -> Any:
        return type(client).request(client, *args, **how)  # as tracing may have patched it since

    is_async = iscoroutinefunction(client.request)
    run = calls.asend if is_async else calls.send
    # Anthropic's SDK drains iterators and reads files only inside `request`, and each only once.
    prepare = getattr(client, "_copy_and_prepare", None)

    def call(cast_to: Any, options: Any, body: Json | None, how: Json) -> Any:
        url, base = urlsplit(options.url), client.base_url
        host = url.netloc or base.netloc.decode()
        path = url.path if url.netloc else base.path.rstrip("/") + url.path
        endpoint = body and calls.endpoint_of(host, path, body, _key(client, options))
        if not endpoint:
            return request(cast_to, options, **how)
        sender = Sender(partial(_send, request, cast_to, options, how, body), open_reply)
        return run(context, endpoint, body, sender)

    def guarded(cast_to: Any, options: Any, **how: Any) -> Any:
        body = _body(options)
        if prepare and body and (body := _plain(body)) is None:
            options = prepare(options)
            body = options.json_data
        return call(cast_to, options, body, how)

    async def aguarded(cast_to: Any, options: Any, **how: Any) -> Any:
        body = _body(options)
        if prepare and body and (body := _plain(body)) is None:
            options = await prepare(options)
            body = options.json_data
        return await call(cast_to, options, body, how)

    client.request = aguarded if is_async else guarded
    client.copy = client.with_options = partial(_copy, client, context)
    calls.rewrap_copies(client, wrap, context)
    return client


def _body(options: Any) -> Json | None:
    """What the SDK would send, if this is a model call."""
    if options.method != "post" or not calls.is_model_call(options.url):
        return None
    if not isinstance(options.json_data, dict):
        return None
    merged = options.json_data | dict(options.extra_json or {})
    return {key: value for key, value in merged.items() if type(value).__name__ not in _NOT_SENT}


def _plain(body: Json) -> Json | None:
    try:
        plain: Json = _core.plain(body)
    except RequestError:
        return None
    return plain


def _key(client: Any, options: Any) -> str | None:
    own = vars(client)
    headers = (*client._custom_headers.items(), *(options.headers or {}).items())
    api_key = None if own.get("_api_key_provider") else own.get("api_key")
    aws = getattr(own.get("_bedrock_state"), "__dict__", own)  # where OpenAI's SDK has them
    aws_key = aws.get("aws_access_key") or aws.get("aws_access_key_id")
    return calls.static_key(headers, api_key, None if aws.get("aws_session_token") else aws_key)


def _send(
    request: Callable[..., Any], cast_to: Any, options: Any, how: Json, body: object, send: Send
) -> Any:
    # Always on a copy of the options: OpenAI's SDK changes those that it is given.
    changes = {} if send.request is body else {"json_data": send.request, "extra_json": None}
    if not send.summary:
        return request(cast_to, options.model_copy(update=changes), **how)
    changes["headers"] = {
        name: value
        for name, value in (options.headers or {}).items()
        if name.lower() not in _FOR_THE_CALLERS_REPLY
    }
    changes |= {"post_parser": lambda reply: reply, "idempotency_key": None}
    if send.timeout:
        changes |= {"timeout": send.timeout, "max_retries": 0}
    return request(object, options.model_copy(update=changes), **how)


def open_reply(reply: Any, send: Send, is_async: bool) -> Opened:
    """A parsed reply, or a stream or a raw response with the HTTP response under it."""
    if isinstance(reply, dict) or hasattr(type(reply), "model_dump"):
        return Opened(reply, [reply])
    found = (getattr(reply, name, None) for name in ("http_response", "response", "_response"))
    return Opened(
        reply, body_of(next((each for each in found if each is not None), None), is_async)
    )
