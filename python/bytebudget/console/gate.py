"""Who gets in. Nothing is read or changed for a request that fails here."""

from collections.abc import Sequence
from inspect import isawaitable

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bytebudget.console import Authorize, host_name

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin would be null
    "X-Content-Type-Options": "nosniff",
}


class Gate:
    def __init__(self, app: ASGIApp, authorize: Authorize, hosts: Sequence[str]) -> None:
        self.app, self.authorize = app, authorize
        self.hosts = {host_name(host) or host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = await self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if host_name(host) not in self.hosts:
            return PlainTextResponse("This Host is not among the console's hosts.", 403)
        # A proxy that ends TLS may leave the scheme as http.
        own = {f"https://{host}", f"{request.scope['scheme']}://{host}"}
        if origin not in own and (origin is not None or request.method not in ("GET", "HEAD")):
            return PlainTextResponse("The Origin must be the console's own.", 403)
        verdict = await run_in_threadpool(self.authorize, request)
        if isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        return None if verdict is True else PlainTextResponse("Not authorised.", 403)
