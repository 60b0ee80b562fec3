"""The console on its own: whoever has the token gets in."""

import secrets

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Router
from starlette.types import ASGIApp

from bytebudget.console import LOOPBACK, create_app
from bytebudget.console.gate import Gate

_COOKIE = "bytebudget_token"
_ADVICE = (
    "Open the address that `bytebudget console` printed, with its token.\n"
    "请打开 `bytebudget console` 输出的地址（含令牌）。\n"
)


def behind_token(token: str, store: str | None, config: str | None) -> ASGIApp:
    # A browser sends a cookie to every port of its host. Tied to a path that no other server on
    # this machine can know, it goes only here.
    home = f"/{secrets.token_urlsafe(9)}"

    def is_token(text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), token.encode())

    def authorize(request: Request) -> bool | Response:
        if is_token(request.query_params.get("token", "")):
            response = RedirectResponse(f"{home}/limits", 303)
            response.set_cookie(_COOKIE, token, path=home, httponly=True)
            return response
        return is_token(request.cookies.get(_COOKIE, "")) or PlainTextResponse(_ADVICE, 403)

    app = create_app(authorize=authorize, store=store, config=config)
    elsewhere = Gate(PlainTextResponse(_ADVICE, 404), authorize, LOOPBACK)
    return Router([Mount(home, app)], redirect_slashes=False, default=elsewhere)
