"""A place for Unix sockets, whose paths may have only 107 bytes."""

import ipaddress
import os
import re
import socket
import tempfile
from urllib.parse import urlsplit

from resources.errors import BadInput

# Finding and hiding the passwords and keys that addresses hold.


HIDDEN = "***"

# People paste passwords with / # ? or @ in them, so one runs to the last @. Digits and then a path are a port.
_LOGIN = r"""(?<=://)(?P<login>[^\s/:\["'<>]*:(?!\d+[/?#])[^\s"<>]+)(?=@)"""
_TOKEN_AS_USER = r"""(?:(?<=http://)|(?<=https://))(?P<token>[^\s/:@"'<>]+)(?=@)"""
_LOGIN_WITHOUT_SCHEME = r"^(?P<bare_login>[\w.-]+:[^\s/]+)(?=@[\w.-]+(?::\d+|\.[a-z]+|\.\d+)(?:/|$))"
_QUERY = r"""[?&](?:[\w-]*(?:token|secret|password|passwd|key|signature)|pwd|sig|auth)=(?P<value>[^\s&#"'<>]+)"""
_PASSWORD = re.compile("|".join([_LOGIN, _TOKEN_AS_USER, _LOGIN_WITHOUT_SCHEME, _QUERY]), re.IGNORECASE)


def has_password(text: str) -> bool:
    return _PASSWORD.search(text) is not None


def without_passwords(text: str) -> str:
    """Replace each login and key in the text's addresses, as in `https://***@host/v1?api_key=***`."""
    return _PASSWORD.sub(_hidden, text)


def _hidden(match: re.Match[str]) -> str:
    if match["value"]:
        return match[0].removesuffix(match["value"]) + HIDDEN
    return HIDDEN


# Keeping requests for nearby servers away from the proxy that a site sets for the outside world.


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


MOST_FOLDER_BYTES = 45  # a private folder of ours adds 19, and libraries up to 40


def short_temporary_folder() -> str:
    """Return the usual temporary folder, or another if its path leaves no room for a socket's name."""
    usual = tempfile.gettempdir()
    for folder in (usual, "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(folder)) <= MOST_FOLDER_BYTES and os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise BadInput(
        f"{usual} is too long a path for a socket. Set TMPDIR to a folder of at most {MOST_FOLDER_BYTES} characters.",
        field="TMPDIR",
    )
