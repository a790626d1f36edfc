"""Middleware that keeps other accounts, and other sites' pages, away from a server on loopback."""

import hashlib
import hmac
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

SECRET_VARIABLE = "CRAFTLINE_UI_SECRET"  # other accounts can read a process's arguments, but not its environment
PARAMETER = "token"
LOOPBACK = ("127.0.0.1", "localhost", "::1")


class TokenAuthMiddleware:
    """Lets in whoever has the printed link. It trades its secret for a cookie, and a script sends a bearer token."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, secret
        # A host's ports share their cookies. So one link opens both UIs, and each `craftline ui` needs its own name.
        self._cookie = f"craftline-{hashlib.sha256(secret.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        is_link = self._matches(request.query_params.get(PARAMETER, ""))
        if is_link and scope.get("method") == "GET":
            await self._welcome(request)(scope, receive, send)
        elif is_link or self._matches(bearer) or self._matches(request.cookies.get(self._cookie, "")):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope, "Open the link that `craftline ui` printed.")(scope, receive, send)

    def _matches(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), self._secret.encode())

    def _welcome(self, request: HTTPConnection) -> Response:
        """To the same page, so that the address bar doesn't keep the secret."""
        response = RedirectResponse(request.url.remove_query_params(PARAMETER), 303)
        response.set_cookie(self._cookie, self._secret, httponly=True, samesite="lax")
        return response


class SameOriginMiddleware:
    """Any page in a browser can send requests to loopback. `closed` are routes that nobody is served."""

    def __init__(self, app: ASGIApp, closed: Collection[str] = ()) -> None:
        self._app, self._closed = app, closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (_is_own(Headers(scope=scope)) and scope["path"] not in self._closed):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope, "Only this server's own pages are served, on loopback.")(scope, receive, send)


def _is_own(headers: Headers) -> bool:
    host = headers.get("host", "")
    try:
        is_loopback = urlsplit(f"//{host}").hostname in LOOPBACK  # another name may be a site's, pointed here
    except ValueError:
        return False
    is_embedded = (
        headers.get("sec-fetch-site", "none").endswith("-site") and headers.get("sec-fetch-dest") != "document"
    )
    return is_loopback and headers.get("origin", f"http://{host}") == f"http://{host}" and not is_embedded


def _refusal(scope: Scope, reason: str) -> ASGIApp:
    return WebSocketClose() if scope["type"] == "websocket" else PlainTextResponse(reason, 403)
