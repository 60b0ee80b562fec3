"""What every integration needs to hand a call to a guard."""

import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from bytebudget.formats import format_of, route
from bytebudget.formats.base import COMPACT, Dialect, Format
from bytebudget.formats.draft import Json, without
from bytebudget.guard.api import Guard
from bytebudget.guard.context import Endpoint
from bytebudget.guard.flow import Send, Transport

T = TypeVar("T")

is_guarded = ContextVar("bytebudget_is_guarded", default=False)
"""Set during a send, so that a wrapped HTTP client under a wrapped SDK does not guard it again."""

_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
# JWTs, as of Entra ID; Google, AWS, Anthropic and Copilot tokens; any scheme but Bearer
_ROTATING = re.compile(r"eyJ|ya29\.|bedrock-api-key-|sk-ant-oat|tid=|\S+ ")
_SERVER_COMPACTION = "/responses/compact"
_UNSTREAMED = {
    ":streamGenerateContent": ":generateContent",
    ":streamRawPredict": ":rawPredict",
    "/converse-stream": "/converse",
    "/invoke-with-response-stream": "/invoke",
}


class _ServerCompaction(Endpoint):
    """`/responses/compact`, where the provider writes the summary. Its request is only fitted."""


def twin(original: T, /, **changes: Any) -> T:
    """A shallow copy, made without running any of the class's code."""
    copy: T = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


def sender(guard: Guard, is_async: bool) -> Callable[[Endpoint, object, Transport], Any]:
    """The guard's driver for one client. An async one returns an awaitable."""
    marked = _amarked if is_async else _marked
    send, fit = (
        (guard._asend, guard._afit_and_send) if is_async else (guard._send, guard._fit_and_send)
    )

    def run(endpoint: Endpoint, body: object, transport: Transport) -> Any:
        drive = fit if isinstance(endpoint, _ServerCompaction) else send
        return drive(endpoint, body, partial(marked, transport))

    return run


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


def route_of(path: str) -> tuple[Format, str] | None:
    """`route`, for each path that is guarded."""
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
    routed = route_of(path)
    if not (routed and isinstance(body, dict) and routed[0].history_key in body):
        return None
    format, model = routed
    if path.endswith(("/invoke", "/invoke-with-response-stream")):
        try:
            format = format_of(body)  # Bedrock takes each model's own
        except (AttributeError, LookupError, TypeError):
            return None
    kind = _ServerCompaction if _SERVER_COMPACTION in path else Endpoint
    return kind(host, format, dialect, key, model, None, given_bytes)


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
    for streamed, whole in _UNSTREAMED.items():
        if path.endswith(streamed):
            path = path.removesuffix(streamed) + whole
    query = "&".join(field for field in query.split("&") if field != "alt=sse")
    return f"{path}?{query}" if query else path
