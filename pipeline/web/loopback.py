"""Keeping other sites' pages away from a server on loopback, which any page in a browser can send requests to."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

LOOPBACK = ("127.0.0.1", "localhost", "::1")


class OwnPagesOnly:
    """Middleware. `closed` are routes that nobody is served."""

    def __init__(self, app: ASGIApp, closed: Collection[str] = ()) -> None:
        self._app, self._closed = app, closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (_is_own(Headers(scope=scope)) and scope["path"] not in self._closed):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse("Only this server's own pages are served, on loopback.", 403)(scope, receive, send)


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
