"""Finding and hiding the passwords and keys that addresses hold."""

import re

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
