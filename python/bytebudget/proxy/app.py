"""The ASGI app: who gets in, which upstream a request is for, and the proxy's own answers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import httpx2

from bytebudget._config.settings import parse_size
from bytebudget._formats import FORMATS, counted_path, route
from bytebudget._options import Options
from bytebudget.console import host_name
from bytebudget.errors import SettingsError
from bytebudget.events import log
from bytebudget.proxy.bodies import Memory, TooLarge
from bytebudget.proxy.exchange import Exchange, Gone, Message, Receive, Send
from bytebudget.proxy.guarding import ProxyGuard, Tally
from bytebudget.proxy.upstream import Upstream, by_name

HEALTH = b"/_bytebudget/health"


class Proxy:
    def __init__(
        self,
        upstream: str | Mapping[str, str],
        hosts: Sequence[str] | None,
        in_flight: int | str,
        options: Options,
    ) -> None:
        if isinstance(hosts, str):
            raise SettingsError('hosts: give a list, as in ["llm.example.com"]', "hosts")
        try:
            self._memory = Memory(parse_size(str(in_flight)))
        except ValueError as error:
            raise SettingsError(f"in_flight = {in_flight!r}: {error}", "in_flight") from None
        self._hosts = None if hosts is None else {host_name(h) or h.lower() for h in hosts}
        self._upstreams, self._guard = by_name(upstream), ProxyGuard(**options)
        self.tally = Tally()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            with suppress(Gone):
                await self._serve(Exchange(scope, receive, send))
        elif scope["type"] == "websocket":
            await send({"type": "websocket.http.response.start", "status": 426})
            await send({"type": "websocket.http.response.body"})
        else:
            while (event := (await receive())["type"]) != "lifespan.shutdown":
                await send({"type": f"{event}.complete"})
            await self.aclose()
            await send({"type": "lifespan.shutdown.complete"})

    async def aclose(self) -> None:
        """Write what is on its way to the store, and close the upstreams' connections."""
        await self._guard.aclose()
        for upstream in self._upstreams.values():
            await upstream.aclose()

    async def _serve(self, exchange: Exchange) -> None:
        if problem := self._foreign(exchange.headers):
            return await _refuse(exchange, 403, problem)
        if exchange.path == HEALTH:
            return await exchange.answer(200, {"status": "ok"})
        if "websocket" in exchange.headers.get("upgrade", "").lower():
            return await _refuse(exchange, 426, "a WebSocket cannot be guarded, so use HTTP")
        name = b"" if b"" in self._upstreams else exchange.path[1:].partition(b"/")[0]
        if not (upstream := self._upstreams.get(name)):
            names = ", ".join(f"/{name.decode()}/" for name in self._upstreams)
            return await _refuse(exchange, 404, f"the path has to start with one of {names}")
        target = upstream.target(exchange.path[len(name) + 1 if name else 0 :], exchange.query)
        if target is None or exchange.method == "CONNECT":
            return await _refuse(exchange, 400, "this path would lead away from the upstream")
        try:
            await exchange.unless_gone(self._relay(exchange, upstream, target))
        except TooLarge:
            return await _refuse(exchange, 413, "the request is larger than 1 GiB")
        except httpx2.TransportError as error:
            # Only the words of a failure to connect are known not to quote a header.
            why = str(error) if isinstance(error, httpx2.ConnectError) else ""
            problem = f"{upstream.host} failed: {why or type(error).__name__}"
            log.warning("%s", problem)
            # With a response left unfinished, the server hangs up, as the upstream did.
            return None if exchange.has_answered else await _refuse(exchange, 502, problem)
        return await exchange.finish()

    async def _relay(self, exchange: Exchange, upstream: Upstream, target: bytes) -> None:
        with self._memory.lease() as lease:  # the body is held until its reply has been recorded
            response = await self._guard.forward(exchange, upstream, target, lease, self.tally)
            await exchange.relay(response)

    def _foreign(self, headers: dict[str, str]) -> str | None:
        """A web page must not be able to use a proxy that is only meant for this machine."""
        if self._hosts is None:
            return None
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host_name(host) not in self._hosts:
            return "this Host is not among the proxy's"
        is_own = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        return None if is_own else "requests from another Origin are refused"


async def _refuse(exchange: Exchange, status: int, problem: str) -> None:
    path = exchange.path.decode("latin-1")
    format = route(counted_path(path) or path).format or FORMATS["openai-chat"]
    await exchange.answer(status, format.error(status, f"bytebudget: {problem}."))
