"""Network addresses are handled here: their passwords are hidden, and nearby ones are kept away from a proxy.

A Unix socket's address is a path, so this module also finds a folder that is short enough for one.
"""

import ipaddress
import os
import re
import socket
import tempfile
from urllib.parse import urlsplit

from resources.errors import BadInput

HIDDEN = "***"  # in the place of a password

# People paste passwords with / # ? or @ in them, so one runs to the last @. Digits and then a path are a port.
_LOGIN = r"""(?<=://)(?P<login>[^\s/:\["'<>]*:(?!\d+[/?#])[^\s"<>]+)(?=@)"""
_TOKEN_AS_USER = r"""(?:(?<=http://)|(?<=https://))(?P<token>[^\s/:@"'<>]+)(?=@)"""
_LOGIN_WITHOUT_SCHEME = r"^(?P<bare_login>[\w.-]+:[^\s/]+)(?=@[\w.-]+(?::\d+|\.[a-z]+|\.\d+)(?:/|$))"
_QUERY = r"""[?&](?:[\w-]*(?:token|secret|password|passwd|key|signature)|pwd|sig|auth)=(?P<value>[^\s&#"'<>]+)"""
_PASSWORD = re.compile("|".join([_LOGIN, _TOKEN_AS_USER, _LOGIN_WITHOUT_SCHEME, _QUERY]), re.IGNORECASE)

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")

# A socket's path may have only 107 bytes. A private folder of Craftline's adds 19, and libraries add up to 40.
_MAX_FOLDER_BYTES = 45


def has_password(text: str) -> bool:
    """Say whether an address in the text holds a login, a token or a key."""
    return _PASSWORD.search(text) is not None


def without_passwords(text: str) -> str:
    """Replace each login and key in the text's addresses, as in `https://***@host/v1?api_key=***`."""
    return _PASSWORD.sub(_hide_password, text)


def _hide_password(match: re.Match[str]) -> str:
    if match["value"]:  # a query's parameter keeps its name
        return match[0].removesuffix(match["value"]) + HIDDEN
    return HIDDEN


def bypass_proxy(*hosts: str) -> None:
    """Add loopback and `hosts` to `no_proxy`, which every library's HTTP client and every child process reads."""
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not _has_proxy() or no_proxy.strip() == "*":
        return

    listed_hosts = [host.strip() for host in no_proxy.split(",") if host.strip()]
    distinct_hosts = dict.fromkeys([*listed_hosts, *_LOOPBACK_HOSTS, *hosts])
    for variable in ("no_proxy", "NO_PROXY"):
        os.environ[variable] = ",".join(distinct_hosts)


def bypass_proxy_if_nearby(url: str) -> None:
    """Have the server at `url` reached directly if it is on this machine, or unencrypted on a private network.

    A site's proxy is for the outside world. It can read the token and the prompts in plain HTTP, but for HTTPS it only
    makes a tunnel.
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
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # behind a proxy, often only the proxy can look up outside names
        return False

    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in records]
    if any(address.is_loopback or address.is_unspecified for address in addresses):
        return True
    return scheme == "http" and any(not address.is_global for address in addresses)


def short_temporary_folder() -> str:
    """Return the usual temporary folder, or another if its path leaves no room for a socket's name."""
    usual_folder = tempfile.gettempdir()
    for folder in (usual_folder, "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(folder)) <= _MAX_FOLDER_BYTES and os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise BadInput(
        f"{usual_folder} is too long a path for a socket. "
        f"Set TMPDIR to a folder of at most {_MAX_FOLDER_BYTES} characters.",
        field="TMPDIR",
    )
