"""A local page has one route on loopback: GET returns the page, and POST takes a JSON request and returns JSON.

`craftline record` and `craftline prefer` serve their pages with it.
"""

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
from pipeline.web.listening import LOOPBACK_HOST, web_server
from resources.errors import BadInput, CraftlineError

_MAX_BODY_BYTES = 1 << 16


def serve_page(
    listener: socket.socket, html: str, handle_request: Callable[[Any], Any], on_ready: Callable[[str], None]
) -> None:
    """Serve the page until interrupted, after giving its address to `on_ready`.

    `handle_request` turns a POST's JSON into the reply's. It blocks the server, so requests can't interleave.
    """
    # Any page or user on this machine can reach loopback. Only whoever has the address is served.
    token = secrets.token_urlsafe(12)

    async def endpoint(request: Request) -> Response:
        if not hmac.compare_digest(request.path_params["token"].encode(), token.encode()):
            return Response("Open the address that the command printed.", 403)
        if request.method == "POST":
            return await _answer_post(request, handle_request)
        return HTMLResponse(html)

    app = Starlette(routes=[Route("/{token}/", endpoint, methods=["GET", "POST"])])
    server = web_server(SameOriginMiddleware(app))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` ends it as cleanly as Ctrl-C
    with suppress(KeyboardInterrupt):
        port = listener.getsockname()[1]
        on_ready(f"http://{LOOPBACK_HOST}:{port}/{token}/")
        server.run([listener])


async def _answer_post(request: Request, handle_request: Callable[[Any], Any]) -> Response:
    stated_length = request.headers.get("content-length")
    if stated_length is None or int(stated_length) > _MAX_BODY_BYTES or "transfer-encoding" in request.headers:
        return JSONResponse({"error": f"A request must state its length, of at most {_MAX_BODY_BYTES} bytes."}, 413)

    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return JSONResponse({"error": "The request is not JSON."}, 400)

    try:
        return JSONResponse(handle_request(body))
    except BadInput as error:
        return JSONResponse({"error": str(error)}, 400)
    except (CraftlineError, OSError) as error:
        return JSONResponse({"error": str(error)}, 500)
