"""What every integration needs to hand a call to a guard."""

import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from bytebudget.formats import Route, format_of, route
from bytebudget.formats.base import COMPACT, Dialect, Format
from bytebudget.formats.draft import Json, without
from bytebudget.guard.api import Guard
from bytebudget.guard.context import Endpoint
from bytebudget.guard.drivers import Transport
from bytebudget.guard.effects import Send

T = TypeVar("T")

is_guarded = ContextVar("bytebudget_is_guarded", default=False)
"""Set during a send, so that a wrapped HTTP client under a wrapped SDK does not guard it again."""

_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
# JWTs, as of Entra ID; Google, AWS, Anthropic and Copilot tokens; any scheme but Bearer
_ROTATING = re.compile(r"eyJ|ya29\.|bedrock-api-key-|sk-ant-oat|tid=|\S+ ")
_SERVER_COMPACTION = "/responses/compact"


def twin(original: T, /, **changes: Any) -> T:
    """A shallow copy, made without running any of the class's code."""
    copy: T = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


def rewrap_copies(client: Any, wrap: Callable[[Any, Guard], Any], guard: Guard) -> None:
    """Have `copy.copy` wrap afresh. A plain copy's replaced methods would still be `client`'s."""
    client.__reduce_ex__ = lambda _: (lambda: wrap(client, guard), ())


def sender(guard: Guard, is_async: bool) -> Callable[[Endpoint, object, Transport], Any]:
    """The guard's driver for one client. An async one returns an awaitable."""
    marked = _amarked if is_async else _marked
    send = guard._asend if is_async else guard._send
    return lambda endpoint, body, transport: send(endpoint, body, partial(marked, transport))


def _marked(transport: Transport, send: Send) -> Any:
    token = is_guarded.set(True)
    try:
        return transport(send)
    finally:
        is_guarded.reset(token)


async def _amarked(transport: Transport, send: Send) -> Any:
    token = is_guarded.set(True)
    try:
        return await transport(send)
    finally:
        is_guarded.reset(token)


def is_model_call(path: str) -> bool:
    return _route(path).format is not None


def _route(path: str) -> Route:
    return route(path.replace(_SERVER_COMPACTION, "/responses"))


def endpoint_of(
    host: str,
    path: str,
    body: object,
    key: str | None,
    dialect: Dialect = COMPACT,
    given_bytes: int | None = None,
) -> Endpoint | None:
    """None unless this is a model call with a history. Other APIs have paths like a model's."""
    found = _route(path)
    if not ((format := found.format) and isinstance(body, dict) and format.history_key in body):
        return None
    if path.endswith(("/invoke", "/invoke-with-response-stream")):
        try:
            format = format_of(body)  # Bedrock takes each model's own
        except (AttributeError, LookupError, TypeError):
            return None
    place = found.base, found.name, _SERVER_COMPACTION in path
    return Endpoint(host, format, dialect, key, found.model, None, given_bytes, *place)


def static_key(headers: Iterable[tuple[str, object]], *others: object) -> str | None:
    """Every key in `headers` or given after them, as one string, without tokens that rotate.

    Any of them may tell two callers apart: a gateway can take one and its provider another.
    """
    given = (*(value for name, value in headers if name.lower() in _KEY_HEADERS), *others)
    keys = {key.removeprefix("Bearer ") for key in given if key and isinstance(key, str)}
    return "\n".join(sorted(key for key in keys if not _ROTATING.match(key))) or None


def summary_model(format: Format, body: Json, summary: Json) -> tuple[str | None, Json]:
    """The other model that a summary asks for, if any, and its body where the URL names that."""
    key = format.model_key
    model = summary.get(key) if summary.get(key) != body.get(key) else None
    return model, summary if key in body else without(summary, key)


def summary_url(url: str, format: Format, model: str | None) -> str:
    """Where a summary goes in place of `url`, which may be just a path and a query."""
    path, _, query = url.partition("?")
    if model and (match := format.route.search(path)) and match.groupdict().get("model"):
        name = quote(model.removeprefix("models/"), safe=":@")
        path = path[: match.start("model")] + name + path[match.end("model") :]
    return f"{path}?{query}" if query else path
