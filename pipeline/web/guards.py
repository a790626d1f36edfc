"""Two pieces of ASGI middleware keep other accounts, and other sites' pages, away from a server on loopback."""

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
TOKEN_PARAMETER = "token"  # the query parameter that holds the secret in a printed link
_COOKIE_PREFIX = "craftline-"
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


class TokenAuthMiddleware:
    """Only whoever has the secret is let in: a browser trades the link for a cookie, a script sends a bearer token."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app = app
        self._secret = secret
        # A host's ports share their cookies. So one link opens both UIs, and each `craftline ui` needs its own name.
        self._cookie_name = f"{_COOKIE_PREFIX}{hashlib.sha256(secret.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the app, or answer it here with the cookie or with a refusal."""
        handler = self._choose_handler(scope)
        await handler(scope, receive, send)

    def _choose_handler(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan":
            return self._app

        request = HTTPConnection(scope)
        if self._is_secret(request.query_params.get(TOKEN_PARAMETER, "")):
            return self._redirect_with_cookie(request) if scope.get("method") == "GET" else self._app

        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_secret(bearer_token) or self._is_secret(request.cookies.get(self._cookie_name, "")):
            return self._app
        return _refusal(scope, _why_refused(request))

    def _is_secret(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), self._secret.encode())

    def _redirect_with_cookie(self, request: HTTPConnection) -> Response:
        """Set the cookie, and redirect to the same page, so that the address bar doesn't keep the secret."""
        response = RedirectResponse(request.url.remove_query_params(TOKEN_PARAMETER), 303)
        response.set_cookie(self._cookie_name, self._secret, httponly=True, samesite="lax")
        return response


class SameOriginMiddleware:
    """Requests from other sites' pages are refused, since any page in a browser can send requests to loopback."""

    def __init__(self, app: ASGIApp, closed: Collection[str] = ()) -> None:
        """Guard an app. `closed` are paths that nobody is served."""
        self._app = app
        self._closed_paths = closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the app, or refuse it."""
        if self._allows(scope):
            await self._app(scope, receive, send)
        else:
            refusal = _refusal(scope, "Only this server's own pages are served, on loopback.")
            await refusal(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        if scope["type"] == "lifespan":
            return True
        return _is_same_origin(Headers(scope=scope)) and scope["path"] not in self._closed_paths


def _why_refused(request: HTTPConnection) -> str:
    """Say what is wrong with a request that lacks the secret."""
    advice = "`craftline ui` makes a new secret each time it starts. Open the whole link that it printed last."
    if request.query_params.get(TOKEN_PARAMETER):
        return f"This link has expired, or was cut short. {advice}"
    if "authorization" in request.headers:
        return "This token has expired, or is wrong. Send the secret of the link that `craftline ui` printed last."
    if any(name.startswith(_COOKIE_PREFIX) for name in request.cookies):
        return f"Your login has expired. {advice}"
    return "Open the link that `craftline ui` printed."


def _is_same_origin(headers: Headers) -> bool:
    """Say whether a request is addressed to loopback, and was not made by another site's page."""
    host = headers.get("host", "")
    try:
        hostname = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    if hostname not in _LOOPBACK_NAMES:  # another name may be a site's, pointed here
        return False

    server_origin = f"http://{host}"
    if headers.get("origin", server_origin) != server_origin:
        return False

    # A link from another site may open one of the server's pages, but that site may not embed or fetch any.
    is_from_another_site = headers.get("sec-fetch-site", "none").endswith("-site")  # `cross-site` or `same-site`
    return not is_from_another_site or headers.get("sec-fetch-dest") == "document"


def _refusal(scope: Scope, reason: str) -> ASGIApp:
    return WebSocketClose() if scope["type"] == "websocket" else PlainTextResponse(reason, 403)
