"""A page on loopback with one route: GET gives it, and POST takes a JSON request and gives its new state."""

import hmac
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from pipeline.web.guards import SameOriginMiddleware
from pipeline.web.listening import HOST, web_server
from resources.errors import BadInput, CraftlineError

MAX_BODY_BYTES = 1 << 16


def serve_page(
    listener: socket.socket, page: str, act_on: Callable[[Any], Any], on_ready: Callable[[str], None]
) -> None:
    """Until interrupted. The handler never waits while it acts, so requests can't interleave."""
    # Any page or user on this machine can reach loopback. Only whoever has the address is served.
    token = secrets.token_urlsafe(12)

    async def handle(request: Request) -> Response:
        if not hmac.compare_digest(request.path_params["token"].encode(), token.encode()):
            return Response("Open the address that the command printed.", 403)
        if request.method != "POST":
            return HTMLResponse(page)
        if (
            int(request.headers.get("content-length", MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES
            or "transfer-encoding" in request.headers
        ):
            return JSONResponse({"error": f"A request must state its length, of at most {MAX_BODY_BYTES} bytes."}, 413)
        try:
            body = await request.json()
        except (ValueError, RecursionError):
            return JSONResponse({"error": "The request is not JSON."}, 400)
        try:
            return JSONResponse(act_on(body))
        except (CraftlineError, OSError) as error:
            return JSONResponse({"error": str(error)}, 400 if isinstance(error, BadInput) else 500)

    app = Starlette(routes=[Route("/{token}/", handle, methods=["GET", "POST"])])
    server = web_server(SameOriginMiddleware(app))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        on_ready(f"http://{HOST}:{listener.getsockname()[1]}/{token}/")
        server.run([listener])
