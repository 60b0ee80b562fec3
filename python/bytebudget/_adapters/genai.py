"""A `google.genai.Client`, for the Gemini API and for Vertex AI.

All its parts send through one API client, whose `_request` gets each call after it is converted to
wire form, and before it is serialised, authorised and retried. The copy gets a view of that API
client: the same state and connections, under a subclass.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from bytebudget._adapters import calls
from bytebudget._adapters.framing import events_in
from bytebudget._adapters.receiving import Opened, Sender
from bytebudget._adapters.responses import reads_async
from bytebudget._adapters.tap import Tap
from bytebudget._engine.context import Context
from bytebudget._engine.effects import Send
from bytebudget._formats.base import SPACED
from bytebudget._formats.draft import without
from bytebudget._request.endpoint import Endpoint


def wrap(client: Any, context: Context) -> Any:
    version = sys.modules["google.genai"].__version__
    if tuple(map(int, version.split(".")[:2])) < (1, 20):
        raise TypeError(f"cannot wrap google-genai {version}: it takes 1.20 or later")
    api = client._api_client
    base: Any = getattr(api, "_unguarded", type(api))
    # A client closes its connections when it is collected. So the copy keeps the original alive,
    # and to close the copy is to let go: that closes them unless the original is still in use.
    held = [client]

    def guarded(name: str, is_async: bool) -> Callable[..., Any]:
        run = calls.asend if is_async else calls.send

        def method(self: Any, http_request: Any, *args: Any, **how: Any) -> Any:
            def unguarded(request: Any) -> Any:
                return getattr(base, name)(self, request, *args, **how)

            url, body = urlsplit(http_request.url), http_request.data
            key = calls.static_key(http_request.headers.items(), self.api_key)
            if endpoint := calls.endpoint_of(url.netloc, url.path, body, key, SPACED):
                sender = Sender(partial(_send, unguarded, http_request, endpoint), open_reply)
                return run(context, endpoint, body, sender)
            return unguarded(http_request)

        return method

    methods = {
        "_unguarded": base,
        "_request": guarded("_request", is_async=False),
        "_async_request": guarded("_async_request", is_async=True),
        "close": lambda self: held.clear(),
        "__del__": lambda self: None,
    }
    view: Any = object.__new__(type(base.__name__, (base,), methods))
    view.__dict__ = api.__dict__
    return _rebound(client, api, view)


def _rebound(part: Any, api: Any, view: Any) -> Any:
    """A client, or one of its parts such as `models` or `aio`, that sends through `view`."""
    if part is api:
        return view
    if getattr(part, "__dict__", {}).get("_api_client") is not api:
        return part
    return calls.twin(part, **{name: _rebound(v, api, view) for name, v in vars(part).items()})


def _send(request: Callable[[Any], Any], given: Any, endpoint: Endpoint, send: Send) -> Any:
    if not (send.summary and endpoint.format):
        return request(replace(given, data=send.request))
    data = without(send.request, endpoint.format.model_key)  # the URL names it
    url, timeout = calls.summary_url(given.url, endpoint.format, send.model), send.timeout
    headers = dict(given.headers)
    changed = replace(given, url=url, headers=headers, data=data, timeout=timeout or given.timeout)
    return request(changed)


def open_reply(reply: Any, send: Send, is_async: bool) -> Opened:
    """What google-genai passes between its API client and its models."""
    if isinstance(source := reply.response_stream, list):
        return Opened(reply, events_in("".join(source).encode()))
    if hasattr(source, "stream"):  # httpx, and not requests or aiohttp
        is_async = reads_async(source.stream, is_async)
    else:
        is_async = not hasattr(source, "iter_content")
    if is_async:
        tap = Tap(reply.async_segments, getattr(source, "aclose", source.close), is_async)
        reply.async_segments = tap.aiterate
    else:
        tap = Tap(reply.segments, source.close, is_async)
        reply.segments = tap.iterate
    return Opened(reply, tap)
