"""`bytebudget console`: the web page, on loopback and behind a token."""

import logging
import os
import secrets
import socket
from typing import Annotated

from cyclopts import Parameter, validators

from bytebudget._store import open_store
from bytebudget.cli.output import AsJson, print_json
from bytebudget.console import needs_extra
from bytebudget.errors import SettingsError

Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535), show_default=False)]


def console(
    *, store: str | None = None, config: str | None = None, port: Port = 0, json: AsJson = False
) -> None:
    """Serve a page on which to see requests and change limits.

    It is reached only from this machine, and only with the address that it prints.

    Example: bytebudget console --store bytebudget.db --config bytebudget.toml

    Args:
        store: The SQLite file or Redis URL that your guards have as store=.
        config: The settings file, if not ./bytebudget.toml. The first save creates it.
        port: By default, any that is free.
    """
    with needs_extra():
        import uvicorn

        from bytebudget.console.standalone import behind_token

    open_store(store, create=False)  # a slip in its name would show as an empty store
    token = secrets.token_urlsafe(24)
    app = behind_token(token, store, config)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise SettingsError(f"port {port}: {os.strerror(error.errno or 0)}", "port") from None
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
    if json:
        print_json({"url": url, "token": token})
    else:
        print(f"The console is at {url}\nCtrl+C stops it.", flush=True)
    # An access log would hold the token.
    options = uvicorn.Config(
        app, log_level=logging.WARNING, access_log=False, proxy_headers=False, ws="none"
    )
    uvicorn.Server(options).run([listener])
