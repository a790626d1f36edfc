"""A server's socket is opened before the server starts, so that a port in use is a plain error."""

import ipaddress
import os
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from resources.errors import BadInput
from resources.models.bearer_token import TOKEN_VARIABLE

LOOPBACK_HOST = "127.0.0.1"


def listen_locally(port: int, option: str = "port") -> socket.socket:
    """Listen on loopback. Port 0 takes any free one, and an error names the command's `option` for the port."""
    try:
        return _open_listener(socket.AF_INET, (LOOPBACK_HOST, port))
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        raise BadInput(
            f"Port {port} can't be used ({problem}). Choose another with --{option}.", field=option
        ) from error


def listen(host: str, port: int, loopback_only: bool) -> socket.socket:
    """Listen on a host that the user chose. With `loopback_only`, refuse one that other machines can reach."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise BadInput(
                f"--host {host} can be reached from other machines. Set {TOKEN_VARIABLE} here and for the clients, "
                "or pass --no-token to let anyone in.",
                field="host",
            )
        return _open_listener(family, address)
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"Can't listen on {host}, port {port} ({error}). Choose another --host or --port.", field="port"
        ) from error


def web_server(app: ASGIApp) -> uvicorn.Server:
    """Make a server for the app, to be run on an open socket. It keeps no access log, as a link may hold a secret."""
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=1))


def _open_listener(family: socket.AddressFamily, address: Any) -> socket.socket:
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an ACK
    return listener
