"""Keeping a machine's other accounts away from a server on loopback. Only whoever has the printed link is let in."""

import hashlib
import hmac

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

SECRET_VARIABLE = "CRAFTLINE_UI_SECRET"  # other accounts can read a process's arguments, but not its environment
PARAMETER = "token"


class SecretRequired:
    """Middleware. The link trades its secret for a cookie, and a script sends it as a bearer token."""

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
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse("Open the link that `craftline ui` printed.", 403)(scope, receive, send)

    def _matches(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), self._secret.encode())

    def _welcome(self, request: HTTPConnection) -> Response:
        """To the same page, so that the address bar doesn't keep the secret."""
        response = RedirectResponse(request.url.remove_query_params(PARAMETER), 303)
        response.set_cookie(self._cookie, self._secret, httponly=True, samesite="lax")
        return response
