"""What every adapter needs to hand a call to the engine."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

from bytebudget import _core
from bytebudget._adapters.receiving import Sender
from bytebudget._engine import flow
from bytebudget._engine.context import Context
from bytebudget._engine.drivers import AsyncDriver, Driver
from bytebudget._formats import format_of, route
from bytebudget._formats.base import COMPACT, Dialect, Format
from bytebudget._plan.outcomes import as_it_came
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.kinds import RawRequest
from bytebudget.errors import RequestError
from bytebudget.events import Event

T = TypeVar("T")

_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
# JWTs, as of Entra ID; Google, AWS, Anthropic and Copilot tokens; any scheme but Bearer
_ROTATING = re.compile(r"eyJ|ya29\.|bedrock-api-key-|sk-ant-oat|tid=|\S+ ")
_SERVER_COMPACTION = "/responses/compact"
_WHY_UNREAD = {
    "signed": "is already signed, so wrap the SDK's client instead",
    "compressed": "is already compressed",
    "streamed": "is uploaded as a stream",
    "not_json": "is not strict JSON, is nested too deeply or has a key twice",
}
_CORES = os.cpu_count() or 1
"""With only two, an event loop would wait milliseconds for one while both are hashing."""
LIGHT_BYTES = 200_000
_LIGHT_MESSAGES = 200
"""Within these two, reading a request is quicker than a trip to a thread."""


def send(context: Context, endpoint: Endpoint, request: object, sender: Sender) -> Any:
    """Returns or raises what the bare client would."""
    driver = Driver(context, sender)
    return as_it_came(driver.run(flow.send(context, endpoint, request, driver.observer)))


async def asend(context: Context, endpoint: Endpoint, request: object, sender: Sender) -> Any:
    driver = AsyncDriver(context, sender)
    sending = flow.send(context, endpoint, request, driver.observer)
    return as_it_came(await driver.arun(sending, is_heavy(request)))


def is_heavy(request: object) -> bool:
    """Whether reading `request` has to leave an event loop."""
    if isinstance(request, RawRequest):
        return len(request.given) > LIGHT_BYTES
    if not isinstance(request, dict):
        return True
    if any(isinstance(v, list) and len(v) > _LIGHT_MESSAGES for v in request.values()):
        return True
    try:
        return _core.estimate(request) > LIGHT_BYTES
    except RequestError:  # the flow will come to the same fault, and report it
        return False


def twin(original: T, /, **changes: Any) -> T:
    """A shallow copy, made without running any of the class's code."""
    copy: T = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


def rewrap_copies(client: Any, wrap: Callable[[Any, Context], Any], context: Context) -> None:
    """Have `copy.copy` wrap afresh. A plain copy's replaced methods would still be `client`'s."""
    client.__reduce_ex__ = lambda _: (lambda: wrap(client, context), ())


def is_model_call(path: str) -> bool:
    return route(path.replace(_SERVER_COMPACTION, "/responses")).format is not None


def endpoint_of(
    host: str, path: str, body: object, key: str | None, dialect: Dialect = COMPACT
) -> Endpoint | None:
    """None unless this is a model call with a history. Other APIs have paths like a model's."""
    found = route(path.replace(_SERVER_COMPACTION, "/responses"))
    if not ((format := found.format) and isinstance(body, dict) and format.history_key in body):
        return None
    if path.endswith(("/invoke", "/invoke-with-response-stream")):
        try:
            format = format_of(body)  # Bedrock takes each model's own
        except (AttributeError, LookupError, TypeError, RequestError):
            return None
    return Endpoint(
        host=host,
        base_path=found.base,
        route=found.name,
        model=found.model,
        format=format,
        dialect=dialect,
        api_key=key,
        fits_only=_SERVER_COMPACTION in path,
    )


def read_body(
    context: Context, content: bytes | bytearray, beside_a_loop: bool = False
) -> RawRequest | None:
    try:
        return RawRequest(bytes(content), two_threads=_CORES > 2 or not beside_a_loop)
    except RequestError:
        warn_unguarded(context, "not_json")
        return None


def warn_unguarded(context: Context, why: str) -> None:
    message = f"Requests go out unguarded where the body {_WHY_UNREAD[why]}."
    if context.listener.is_new(event := Event("warning", "unguarded", message, source=why)):
        context.listener(event)


def static_key(headers: Iterable[tuple[str, object]], *others: object) -> str | None:
    """Every key in `headers` or given after them, as one string, without tokens that rotate.

    Any of them may tell two callers apart: a gateway can take one and its provider another.
    """
    given = (*(value for name, value in headers if name.lower() in _KEY_HEADERS), *others)
    keys = {key.removeprefix("Bearer ") for key in given if key and isinstance(key, str)}
    return "\n".join(sorted(key for key in keys if not _ROTATING.match(key))) or None


def summary_url(url: str, format: Format, model: str | None) -> str:
    """Where a summary goes in place of `url`, which may be just a path and a query."""
    path, _, query = url.partition("?")
    if model and (match := format.route.search(path)) and match.groupdict().get("model"):
        name = quote(model.removeprefix("models/"), safe=":@")
        path = path[: match.start("model")] + name + path[match.end("model") :]
    return f"{path}?{query}" if query else path
