"""The console's routes."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from bytebudget._config.file import DEFAULT_FILE
from bytebudget._store import StoreError, open_store
from bytebudget.console import Authorize, limits, traffic
from bytebudget.console.gate import Gate
from bytebudget.console.page import Visit, go
from bytebudget.errors import SettingsError

Handler = Callable[[Visit], Response]

_MAX_FORM_BYTES = 2**16
_FOLDER = Path(__file__).parent

# Each has one level, which relative links rely on.
_ROUTES: list[tuple[str, tuple[str, ...], Handler]] = [
    ("/", ("GET",), lambda visit: go("limits")),
    ("/limits", ("GET",), limits.overview),
    ("/limits", ("POST",), limits.save_triggers),
    ("/row", ("GET", "POST"), limits.edit_row),
    ("/remove", ("GET", "POST"), limits.remove),
    ("/switch", ("POST",), limits.switch),
    ("/keep", ("POST",), limits.keep),
    ("/forget", ("POST",), limits.forget),
    ("/requests", ("GET",), traffic.requests),
    ("/cache", ("GET",), traffic.cache),
    ("/console.css", ("GET",), lambda visit: FileResponse(_FOLDER / "console.css")),
    ("/icon.svg", ("GET",), lambda visit: FileResponse(_FOLDER / "icon.svg")),
]


def build(
    authorize: Authorize,
    hosts: Sequence[str],
    store: str | os.PathLike[str] | None,
    config: str | os.PathLike[str] | None,
) -> Starlette:
    path = Path(os.path.abspath(DEFAULT_FILE if config is None else config))
    if not path.parent.is_dir():
        raise SettingsError(f"config: the folder {path.parent} does not exist", "config")
    opened = open_store(store)

    def route(address: str, methods: tuple[str, ...], handle: Handler) -> Route:
        def answer(visit: Visit) -> Response:
            try:
                return handle(visit)
            except StoreError as error:
                return visit.page("base", 503, here=address[1:], problem=("problem.store", error))

        async def endpoint(request: Request) -> Response:
            given = await _form(request) if request.method == "POST" else request.query_params
            return await run_in_threadpool(answer, Visit(request, given, opened, path))

        return Route(address, endpoint, methods=list(methods))

    return Starlette(
        routes=[route(*row) for row in _ROUTES],
        middleware=[Middleware(Gate, authorize=authorize, hosts=hosts)],
    )


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM_BYTES:
            raise HTTPException(413, "A form holds at most 64 KiB.")
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
