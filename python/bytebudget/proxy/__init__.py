"""A guard for agents in any language, as an HTTP proxy. It needs the `proxy` extra."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from bytebudget._options import Options
from bytebudget.console import LOOPBACK, needs_extra

if TYPE_CHECKING:
    from bytebudget.proxy.app import Proxy

__all__ = ["create_app"]


def create_app(
    upstream: str | Mapping[str, str],
    *,
    hosts: Sequence[str] | None = LOOPBACK,
    in_flight: int | str = "2GiB",
    **options: Unpack[Options],
) -> "Proxy":
    """The proxy as an ASGI app. It takes `Guard`'s keywords too.

    Args:
        upstream: The URL to which each request's path is appended. Or several, by the name under
            which each is served.
        hosts: The host names under which the proxy is reached. None allows any, and any `Origin`.
        in_flight: The bytes of request bodies that it may hold at once. Further requests wait.
    """
    with needs_extra("proxy"):
        from bytebudget.proxy.app import Proxy

    return Proxy(upstream, hosts, in_flight, options)
