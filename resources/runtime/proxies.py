"""Keeping requests for nearby servers away from the proxy that a site sets for the outside world."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def bypass_proxy(*hosts: str) -> None:
    """Add loopback and `hosts` to `no_proxy`, which every library's HTTP client and every child process reads."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not _has_proxy() or listed.strip() == "*":
        return
    entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(dict.fromkeys([*entries, *LOOPBACK, *hosts]))


def bypass_proxy_if_nearby(url: str) -> None:
    """Have the server at `url` reached directly if it is on this machine, or unencrypted on a private network.

    A proxy can read the token and the prompts in plain HTTP. For HTTPS it only makes a tunnel.
    """
    if not _has_proxy():
        return
    address = urlsplit(url)
    if address.scheme in ("http", "https") and address.hostname and _is_nearby(address.hostname, address.scheme):
        bypass_proxy(address.hostname)
    else:
        bypass_proxy()


def _has_proxy() -> bool:
    return any(name.lower() in _PROXY_VARIABLES and value for name, value in os.environ.items())


def _is_nearby(host: str, scheme: str) -> bool:
    if host == socket.gethostname().lower():
        return True
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # behind a proxy, often only the proxy can look up outside names
        return False
    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in found]
    if any(address.is_loopback or address.is_unspecified for address in addresses):
        return True
    return scheme == "http" and any(not address.is_global for address in addresses)
