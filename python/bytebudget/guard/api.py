"""`Guard`: the pipeline, for code that builds and sends its own requests."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from bytebudget import _core
from bytebudget.errors import SettingsError
from bytebudget.events import Event
from bytebudget.formats import format_named, format_of
from bytebudget.formats.base import COMPACT, Dialect
from bytebudget.guard import pipeline
from bytebudget.guard.context import Context, Endpoint, Summarize
from bytebudget.guard.drivers import AsyncDriver, Driver, Transport
from bytebudget.guard.effects import Flow, Send, off_loop
from bytebudget.guard.options import Options, Where
from bytebudget.guard.pipeline import Fitted
from bytebudget.history.model import History
from bytebudget.history.notes import content_id
from bytebudget.limits.config import Config
from bytebudget.store import open_store

T = TypeVar("T")
Request = Mapping[str, Any]


class Guard:
    """Keeps requests under their limits. One guard serves any number of threads and tasks.

    Each method that takes a request also takes `url=`, by which presets and rows are found and
    the format is known; `format=`; and `namespace=`, which keeps this call's checkpoints apart.
    """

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
            Config(settings, path, provider),
            open_store(store),
            namespace,
            format_named(format) if format else None,
            dialect,
            on_event,
            summarize,
        )

    def fit(self, request: Request, **where: Unpack[Where]) -> Fitted:
        """`request` within its limits, by every means that calls no model."""
        return Driver(self._context, _no_transport).run(self._flow(pipeline.fit, request, where))

    async def afit(self, request: Request, **where: Unpack[Where]) -> Fitted:
        """`fit`, with long work kept off the event loop."""
        flow = self._flow(pipeline.fit, request, where)
        return await AsyncDriver(self._context, _no_transport).arun(flow)

    def send(self, request: Request, call: Callable[[Any], T], **where: Unpack[Where]) -> T:
        """Fit `request`, compact it if it is time, and return `call(request)`.

        `call` is also used for summaries, and again after a refusal for size.
        """
        reply: T = self._send(Endpoint.at(**where), request, partial(_through, call))
        return reply

    async def asend(
        self, request: Request, call: Callable[[Any], Awaitable[T]], **where: Unpack[Where]
    ) -> T:
        """`send`, for an async `call`."""
        reply: T = await self._asend(Endpoint.at(**where), request, partial(_through, call))
        return reply

    def compact(
        self, request: Request, call: Callable[[Any], object], **where: Unpack[Where]
    ) -> Fitted:
        """Summarise now, whatever the size. Later calls with this history use the summary."""
        flow = self._flow(pipeline.compact, request, where)
        return Driver(self._context, partial(_through, call)).run(flow)

    async def acompact(
        self, request: Request, call: Callable[[Any], Awaitable[object]], **where: Unpack[Where]
    ) -> Fitted:
        """`compact`, for an async `call`."""
        flow = self._flow(pipeline.compact, request, where)
        return await AsyncDriver(self._context, partial(_through, call)).arun(flow)

    def recall(self, request: Request, id: str, **where: Unpack[Where]) -> dict[str, Any] | None:
        """The part of `request` that a placeholder with this id stands for, if it is there."""
        body = _core.plain(request)
        format = Endpoint.at(**where).format or self._context.format or format_of(body)
        history = History.of(body, format, COMPACT)
        wanted = id.strip().lower()
        return next((media.part for media in history.media if content_id(media) == wanted), None)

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

    def _flow(
        self, job: Callable[[Context, Endpoint, object], Flow[T]], request: Request, where: Where
    ) -> Flow[T]:
        return job(self._context, Endpoint.at(**where), request)

    # What integrations call

    def _send(self, endpoint: Endpoint, request: object, transport: Transport) -> Any:
        return Driver(self._context, transport).run(pipeline.send(self._context, endpoint, request))

    def _asend(self, endpoint: Endpoint, request: object, transport: Transport) -> Awaitable[Any]:
        flow = pipeline.send(self._context, endpoint, request)
        return AsyncDriver(self._context, transport).arun(flow)


def _through(call: Callable[[Any], Any], send: Send) -> Any:
    return call(send.request)


def _take(options: dict[str, Any], key: str, kind: Any) -> Any:
    value = options.pop(key, None)
    if value is not None and not isinstance(value, kind):
        raise SettingsError(f"{key} cannot be {type(value).__name__}", key)
    return value


def _separators(pair: Any) -> tuple[str, str]:
    if len(pair) != 2 or not all(isinstance(separator, str) for separator in pair):
        raise SettingsError('separators must be two strings, as in (", ", ": ")', "separators")
    return pair[0], pair[1]


def _no_transport(send: object) -> None:
    raise AssertionError("fitting sends nothing")
