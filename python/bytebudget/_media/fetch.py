"""One capped download, which reaches only public addresses unless the host is allowed by name."""

import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from math import inf
from ssl import SSLContext
from threading import Thread, Timer
from time import monotonic, time
from typing import Any

import httpx2

from bytebudget._config.presets import matches
from bytebudget._config.settings import MiB

MAX_BYTES = 32 * MiB
MAX_SECONDS = 15.0
MAX_REDIRECTS = 5

_CONNECT_SECONDS = 5.0
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/*;q=0.8",
    "Accept-Encoding": "identity",
    "User-Agent": "bytebudget",
}
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_NAT64 = ip_network("64:ff9b::/96")
_IPV6_UNICAST = ip_network("2000::/3")
_NEVER_PUBLIC = (
    ip_network("192.0.0.0/24"),  # Older Pythons call most of this global.
    ip_network("168.63.129.16/32"),  # Azure's platform services, reached from inside a machine.
)


class Refused(Exception):
    """A download broke a rule. The message holds nothing from the URL."""


@dataclass(frozen=True, slots=True)
class Caching:
    """What a server allows a shared cache (RFC 9111), as ours is: a scope may hold many people."""

    storable: bool = True
    seconds: float = inf
    """For how long the file serves without asking again."""
    stale: bool = True
    """Whether it may serve after that, while the server fails."""

    def __and__(self, other: "Caching") -> "Caching":
        seconds = min(self.seconds, other.seconds)
        return Caching(self.storable and other.storable, seconds, self.stale and other.stale)


@dataclass(frozen=True, slots=True)
class Fetched:
    file: bytes | None
    """None if it has not changed."""
    conditions: Mapping[str, str]
    """The headers that ask whether it has changed since."""
    caching: Caching


def is_public(address: str) -> bool:
    """Whether an IP address is on the open internet, even if it wraps an IPv4 address."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inner is None and ip not in _IPV6_UNICAST:
            return False
        ip = inner or ip
    return ip.is_global and not ip.is_multicast and not any(ip in net for net in _NEVER_PUBLIC)


def fetch(url: str, allow_hosts: tuple[str, ...], last: Fetched | None) -> Fetched:
    """Raises Refused, or one of the errors of httpx2 or of the resolver."""
    deadline, hop = monotonic() + MAX_SECONDS, httpx2.URL(url)
    conditions = last.conditions if last else {}
    caching = Caching()
    for _ in range(MAX_REDIRECTS + 1):
        with _get(hop, allow_hosts, conditions, deadline) as response:
            stated = _caching(response.headers)
            caching &= stated or Caching()  # the strictest hop decides
            if response.has_redirect_location:
                hop = hop.join(response.headers["Location"])
                continue
            if response.status_code == 304 and last and conditions:
                return Fetched(None, conditions, caching if stated else caching & last.caching)
            if response.status_code != 200:
                raise Refused(f"the server answered {response.status_code}")
            file = bytearray()
            for chunk in response.iter_bytes():
                file += chunk
                if len(file) > MAX_BYTES:
                    raise Refused(f"it is over {MAX_BYTES:,} bytes")
            _left(deadline)  # A body that was cut off for time can look complete.
            headers = response.headers
            asks = {ask: headers[name] for name, ask in _VALIDATORS.items() if name in headers}
            return Fetched(bytes(file), asks, caching)
    raise Refused(f"it redirects more than {MAX_REDIRECTS} times")


def _caching(headers: httpx2.Headers) -> Caching | None:
    """None if the response says nothing about it. A lifetime that cannot be read is none."""
    if "Cache-Control" not in headers and "Expires" not in headers:
        return None
    items = (item.lower().partition("=") for item in headers.get_list("Cache-Control", True))
    said = {name.strip(): value.strip(' "') for name, _, value in items}
    seconds = inf
    if "no-cache" in said:
        seconds = 0
    elif (lifetime := said.get("s-maxage", said.get("max-age"))) is not None:
        seconds = _number(lifetime)
    elif "Expires" in headers:
        seconds = _date(headers["Expires"]) - (_date(headers.get("Date", "")) or time())
    return Caching(
        storable=said.keys().isdisjoint({"no-store", "private"}),
        seconds=seconds - _number(headers.get("Age", "")),
        stale=said.keys().isdisjoint({"no-cache", "must-revalidate", "proxy-revalidate"}),
    )


def _number(text: str) -> float:
    return min(float(text), 2**31) if text.isdecimal() else 0


def _date(text: str) -> float:
    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else 0
    return 0


@contextmanager
def _get(
    url: httpx2.URL, allow_hosts: tuple[str, ...], conditions: Mapping[str, str], deadline: float
) -> Iterator[httpx2.Response]:
    """Connects to an address that was checked, so a second lookup cannot answer differently.

    A bare transport, unlike a client, takes no proxy or credentials from the environment and does
    not log the URL.
    """
    if url.scheme not in ("http", "https") or not url.host:
        raise Refused("it is not an http or https URL")
    name = url.raw_host.decode()
    addresses = _resolve(name, deadline)
    if not matches(url.host, allow_hosts) and not all(map(is_public, addresses)):
        raise Refused("its address is not public, and allow_hosts does not name its host")

    with ExitStack() as stack:

        def watch(event: str, details: dict[str, Any]) -> None:
            # Timeouts apply to each read, so alone they would let a slow drip go on for ever.
            if event == "connection.connect_tcp.complete":
                twin = stack.enter_context(details["return_value"].get_extra_info("socket").dup())
                timer = Timer(deadline - monotonic(), _hang_up, [twin])
                timer.daemon = True
                stack.callback(timer.cancel)
                timer.start()

        verify = _trust() if url.scheme == "https" else False
        transport = stack.enter_context(httpx2.HTTPTransport(verify=verify))
        for address in addresses:
            left = _left(deadline)
            timeout = httpx2.Timeout(left, connect=min(left, _CONNECT_SECONDS)).as_dict()
            request = httpx2.Request(
                "GET",
                url.copy_with(host=address),
                headers={**_HEADERS, **conditions, "Host": url.netloc.decode()},
                extensions={"timeout": timeout, "sni_hostname": name, "trace": watch},
            )
            if url.userinfo:
                request = next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
            try:
                response = transport.handle_request(request)
                break
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if address == addresses[-1]:
                    raise
        yield stack.enter_context(closing(response))


def _resolve(name: str, deadline: float) -> list[str]:
    """In a thread of its own, because the system's resolver takes no timeout."""
    answer: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            answer.set_result(list(dict.fromkeys(str(entry[4][0]) for entry in found)))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=look_up, daemon=True).start()
    return answer.result(_left(deadline))


def _left(deadline: float) -> float:
    if (left := deadline - monotonic()) <= 0:
        raise Refused(f"it takes more than {MAX_SECONDS:g} s")
    return left


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@cache
def _trust() -> SSLContext:
    return httpx2.create_ssl_context()
