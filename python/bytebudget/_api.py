"""`Guard` and `wrap`."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypeVar, Unpack

from bytebudget._adapters import boto, calls, genai, generic, http, stainless
from bytebudget._adapters.receiving import Sender
from bytebudget._config.file import Config
from bytebudget._engine import fitting
from bytebudget._engine.context import Context
from bytebudget._engine.drivers import AsyncDriver, Driver, off_loop
from bytebudget._engine.effects import Flow
from bytebudget._engine.fitting import Fitted
from bytebudget._formats import format_named, format_of
from bytebudget._formats.base import COMPACT, Dialect
from bytebudget._formats.media import Media
from bytebudget._media.pdf import page_count
from bytebudget._observe.observer import Listener, Observer
from bytebudget._options import Options, Summarize, Where
from bytebudget._plan.recall import Contents, to_show
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.kinds import ObjectRequest
from bytebudget._store import open_store
from bytebudget.errors import RequestError, SettingsError
from bytebudget.events import Event

T = TypeVar("T")
Request = Mapping[str, Any]
_Fitting = Callable[[Context, Endpoint, object, Observer], Flow[Fitted]]

# A class that a client derives from, and how to wrap it
_ADAPTERS: dict[str, Callable[[Any, Context], Any]] = {
    "openai._base_client.BaseClient": stainless.wrap,
    "anthropic._base_client.BaseClient": stainless.wrap,
    "google.genai.client.Client": genai.wrap,
    "google.genai.client.AsyncClient": genai.wrap,
    "botocore.client.BaseClient": boto.wrap,
    "httpx2.Client": http.wrap,
    "httpx2.AsyncClient": http.wrap,
    "httpx.Client": http.wrap,
    "httpx.AsyncClient": http.wrap,
}


def _through(call: Callable[[Any], Any]) -> Sender:
    return Sender(lambda send: call(send.request), generic.open_reply, shields=False)


_NO_SENDER = _through(lambda request: None)
"""Fitting sends nothing."""


class Guard:
    """Keeps requests under their limits. One guard serves any number of threads and tasks.

    Each method that takes a request also takes `url=`, by which presets and rows are found and
    the format is known; `format=`; and `namespace=`, which keeps this call's checkpoints apart.
    """

    _DEFAULTS: ClassVar[dict[str, Any]] = {}
    """Settings that lie under the file's and the keywords."""

    def __init__(self, **options: Unpack[Options]) -> None:
        settings: dict[str, Any] = dict(options)
        take = partial(_take, settings)
        ensure_ascii, separators = take("ensure_ascii", bool), take("separators", tuple | list)
        dialect = None
        if ensure_ascii is not None or separators is not None:
            dialect = Dialect(bool(ensure_ascii), _separators(separators or COMPACT.separators))
        format, store = take("format", str), take("store", str | os.PathLike)
        namespace = take("namespace", str)
        on_event: Callable[[Event], object] | None = take("on_event", Callable)
        summarize: Summarize | None = take("summarize", Callable)
        path, provider = take("config", str | os.PathLike), take("provider", str)
        self._context = Context(
            Config(settings, path, provider, self._DEFAULTS),
            open_store(store),
            namespace,
            format_named(format) if format else None,
            dialect,
            Listener(on_event),
            summarize,
        )

    def fit(self, request: Request, **where: Unpack[Where]) -> Fitted:
        """`request` within its limits, by every means that calls no model."""
        return self._run(fitting.fit, request, where)

    async def afit(self, request: Request, **where: Unpack[Where]) -> Fitted:
        """`fit`, with long work kept off the event loop."""
        return await self._arun(fitting.fit, request, where)

    def send(self, request: Request, call: Callable[[Any], T], **where: Unpack[Where]) -> T:
        """Fit `request`, compact it if it is time, and return `call(request)`.

        `call` is also used for summaries, and again after a rejection for size.
        """
        reply: T = calls.send(self._context, Endpoint.at(**where), request, _through(call))
        return reply

    async def asend(
        self, request: Request, call: Callable[[Any], Awaitable[T]], **where: Unpack[Where]
    ) -> T:
        """`send`, for an async `call`."""
        reply: T = await calls.asend(self._context, Endpoint.at(**where), request, _through(call))
        return reply

    def compact(
        self, request: Request, call: Callable[[Any], object], **where: Unpack[Where]
    ) -> Fitted:
        """Summarise now, whatever the size. Later calls with this history use the summary."""
        return self._run(fitting.compact, request, where, _through(call))

    async def acompact(
        self, request: Request, call: Callable[[Any], Awaitable[object]], **where: Unpack[Where]
    ) -> Fitted:
        """`compact`, for an async `call`."""
        return await self._arun(fitting.compact, request, where, _through(call))

    def recall(self, request: Request, id: str, **where: Unpack[Where]) -> dict[str, Any] | None:
        """The part of `request` that a placeholder with this id stands for, if it is there.

        Raises:
            RequestError: `request` is not a whole request, such as one with only its messages.
        """
        if not isinstance(request, Mapping):
            raise RequestError(
                f"recall needs the whole request, as a dict, and got a {type(request).__name__}"
            )
        given = ObjectRequest(request)
        format = Endpoint.at(**where).format or self._context.format or format_of(given.body)
        history = given.index(format, COMPACT, "", page_count)
        content = Contents(history).find(id.strip().lower(), len(history.messages))
        if isinstance(content, Media):
            return content.part
        shown = None if content is None else to_show(history, content)
        return format.text_part(shown) if isinstance(shown, str) else shown

    def flush(self) -> None:
        """Wait for background summaries, and for what is on its way to the store."""
        self._context.background.wait()
        self._context.store.flush()

    async def aflush(self) -> None:
        await off_loop(self.flush)

    def close(self) -> None:
        """`flush`, and start no more background summaries."""
        self._context.background.closed = True
        self.flush()

    async def aclose(self) -> None:
        await off_loop(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _run(
        self, flow: _Fitting, request: Request, where: Where, sender: Sender = _NO_SENDER
    ) -> Fitted:
        driver = Driver(self._context, sender)
        return driver.run(flow(self._context, Endpoint.at(**where), request, driver.observer))

    async def _arun(
        self, flow: _Fitting, request: Request, where: Where, sender: Sender = _NO_SENDER
    ) -> Fitted:
        driver = AsyncDriver(self._context, sender)
        running = flow(self._context, Endpoint.at(**where), request, driver.observer)
        return await driver.arun(running, calls.is_heavy(request))


def wrap(client: T, /, *, guard: Guard | None = None, **options: Unpack[Options]) -> T:
    """A copy of `client`, of the same type, whose model calls all go through a guard.

    Takes `Guard`'s keywords, or a `guard` to share. `client` itself stays as it was. If it is
    already wrapped, the copy has the new guard in place of the old.
    """
    if not isinstance(guard, Guard | None):
        raise SettingsError(f"guard must be a Guard, not {type(guard).__name__}", "guard")
    if guard is not None and options:
        raise SettingsError(f"give {next(iter(options))} to the Guard, not beside it", "guard")
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(client).__mro__)
    adapter = next((_ADAPTERS[name] for name in names if name in _ADAPTERS), None)
    if adapter is None:
        raise TypeError(
            f"cannot wrap {type(client).__name__}: expected a client from openai, anthropic, "
            "google-genai, boto3, httpx2 or httpx. Guard.send works with any other."
        )
    wrapped: T = adapter(client, (guard or Guard(**options))._context)
    return wrapped


def _take(options: dict[str, Any], key: str, kind: Any) -> Any:
    value = options.pop(key, None)
    if value is not None and not isinstance(value, kind):
        raise SettingsError(f"{key} cannot be {type(value).__name__}", key)
    return value


def _separators(pair: Any) -> tuple[str, str]:
    if len(pair) != 2 or not all(isinstance(separator, str) for separator in pair):
        raise SettingsError('separators must be two strings, as in (", ", ": ")', "separators")
    return pair[0], pair[1]
