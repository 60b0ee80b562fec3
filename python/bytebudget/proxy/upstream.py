"""A server that the proxy may reach, and the one way to reach it.

Requests go straight to a transport. A client would add headers, follow redirects, and keep one
user's cookies for the next.
"""

import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import cache
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import httpx2

from bytebudget.errors import SettingsError
from bytebudget.events import log
from bytebudget.proxy import listening

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_MORE_AUTHORITIES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
# A reply may take as long as the agent is willing to wait for it.
_TIMEOUT = {"connect": 30.0, "write": 300.0, "read": None, "pool": None}
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4)


class Upstream:
    def __init__(self, url: str) -> None:
        try:
            self.url = httpx2.URL(url.strip())
        except httpx2.InvalidURL:
            self.url = httpx2.URL()
        # None of these messages quotes the URL, which may have a key in it.
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise SettingsError(
                "upstream: expected a URL such as https://llm.example.com", "upstream"
            )
        if self.url.userinfo or self.url.query or self.url.fragment:
            raise SettingsError("upstream: its URL cannot have a login or a query", "upstream")
        self.host, self._base = self.url.netloc.decode(), self.url.raw_path.rstrip(b"/")
        proxies = {} if proxy_bypass(self.host) else getproxies()
        proxy = proxies.get(self.url.scheme) or proxies.get("all")
        self._transport = httpx2.AsyncHTTPTransport(
            verify=_tls()
            if self.url.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            limits=_POOL,
            proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
        )
        self._transport._pool._network_backend = listening.Backend()  # it has no keyword for that

    def target(self, path: bytes, query: bytes) -> bytes | None:
        """None for a path that could lead out from under the upstream's own."""
        if path[:1] not in b"/" or ".." in re.split(r"[/\\;]", unquote(path.decode("latin-1"))):
            return None
        return (self._base + path or b"/") + (b"?" + query if query else b"")

    async def send(
        self,
        method: str,
        target: bytes,
        headers: Headers,
        body: AsyncIterator[bytes] | None,
        timeout: float | None = None,
    ) -> httpx2.Response:
        own = [(b"host", self.url.netloc), *headers]
        if body and not any(name == b"content-length" for name, _ in headers):
            own.append((b"transfer-encoding", b"chunked"))
        request = httpx2.Request(
            method,
            self.url,
            headers=own,
            stream=_Stream(body),
            extensions={"target": target, "timeout": _TIMEOUT | {"read": timeout}},
        )
        return await self._transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Stream(httpx2.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes] | None) -> None:
        self._chunks = chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._chunks:
            async for chunk in self._chunks:
                yield chunk


def by_name(upstream: str | Mapping[str, str]) -> dict[bytes, Upstream]:
    """One that is served at the root has an empty name."""
    if isinstance(upstream, str):
        return {b"": Upstream(upstream)}
    if not upstream or not all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in upstream):
        raise SettingsError("upstream: each name has to be letters, digits, - or _", "upstream")
    return {name.encode(): Upstream(url) for name, url in upstream.items()}


def end_to_end(headers: Iterable[tuple[bytes, bytes]], *dropped: bytes) -> Headers:
    """Without those that concern only one connection."""
    headers = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in headers if name == b"connection")
    gone = _HOP_BY_HOP.union(dropped, map(bytes.strip, named.lower().split(b",")))
    return [header for header in headers if header[0] not in gone]


@cache
def _tls() -> ssl.SSLContext:
    context = httpx2.create_ssl_context()  # which goes by SSL_CERT_FILE and SSL_CERT_DIR
    for name in filter(os.environ.get, _MORE_AUTHORITIES):
        try:
            context.load_verify_locations(os.environ[name])
        except OSError as error:
            log.warning("%s is not used: %s", name, error.strerror or error)
    return context
