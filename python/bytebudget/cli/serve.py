"""`bytebudget serve`: the proxy, for any client that takes a base URL."""

import re
from ipaddress import ip_address
from typing import Annotated, Any

from cyclopts import Parameter, validators

from bytebudget.cli.proxying import DEFAULTS, Guarding
from bytebudget.console import LOOPBACK, needs_extra
from bytebudget.errors import SettingsError
from bytebudget.proxy import create_app


def serve(
    *,
    upstream: Annotated[list[str], Parameter(negative=())],
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8787,
    host: str = "127.0.0.1",
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 1,
    in_flight: str = "2GiB",
    guarding: Guarding = DEFAULTS,
) -> None:
    """Run a proxy that guards each model call on its way to the upstream.

    Example: bytebudget serve --upstream https://llm.example.com --limit 16MiB

    Args:
        upstream: The URL to which each path is appended. NAME=URL, repeated, serves several under
            /NAME/.
        port: 0 takes any that is free.
        host: The address to listen on. The proxy has no login of its own.
        workers: Processes. More than one need --store.
        in_flight: The bytes of requests that each may hold at once. Further requests wait.
    """
    with needs_extra("proxy"):
        from bytebudget.proxy import server

    if workers > 1 and not guarding.store:
        raise SettingsError("--workers needs --store, so that they share what they learn", "store")
    with server.listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        hosts = [*LOOPBACK, address] if ip_address(address).is_loopback else None
        options: dict[str, Any] = {"hosts": hosts, "in_flight": in_flight, **guarding.options()}
        options["upstream"] = _upstreams(upstream)
        create_app(**options)  # so that a bad setting is reported once, and plainly
        shown = f"[{address}]" if ":" in address else address
        print(f"The proxy is at http://{shown}:{port}\nCtrl+C stops it.", flush=True)
        server.serve(listener, options, workers)


def _upstreams(given: list[str]) -> str | dict[str, str]:
    named = dict(text.split("=", 1) for text in given if re.match("[^:/]*=", text))
    if len(given) == 1 and not named:
        return given[0]
    if len(named) < len(given):
        raise SettingsError("several upstreams need a name each: --upstream NAME=URL", "upstream")
    return named
