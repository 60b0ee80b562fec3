"""The web page on which to see requests and change limits. It needs the `console` extra."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from bytebudget.errors import SettingsError

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response

__all__ = ["create_app"]

Authorize = Callable[["Request"], "bool | Response | Awaitable[bool | Response]"]

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def create_app(
    *,
    authorize: Authorize,
    hosts: Sequence[str] = LOOPBACK,
    store: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> "Starlette":
    """The console as an ASGI app, to mount in your own backend.

    Args:
        authorize: Given each request. Only `True` lets it in. A `Response`, such as a redirect to
            your login page, is sent in the page's place.
        hosts: The host names under which your backend is reached. Any other is refused.
        store: As your guards have it.
        config: As your guards have it. The first save creates the file.
    """
    if not callable(authorize):
        raise SettingsError("authorize: give a function of the request", "authorize")
    if isinstance(hosts, str) or not hosts:
        raise SettingsError('hosts: give a list, as in ["admin.example.com"]', "hosts")
    with needs_extra():
        from bytebudget.console.app import build

    return build(authorize, hosts, store, config)


@contextmanager
def needs_extra(extra: str = "console") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"in a clone, run pip install '.[{extra}]'"
        message = f"the {extra} needs bytebudget[{extra}] for {error.name}: {remedy}"
        raise SettingsError(message) from error


def host_name(host: str) -> str | None:
    """A host without its port, or None if it is not just that."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return None
    return parts.hostname if parts.netloc == host and "@" not in host else None
