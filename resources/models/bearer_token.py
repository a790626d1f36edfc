"""A server's token or key is read from the environment, so that no file records it."""

import os

from resources.errors import BadInput

TOKEN_VARIABLE = "CRAFTLINE_TOKEN"


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    """Return the bearer token that an environment variable holds, or None if it is unset or empty."""
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{variable} must be one line of ASCII text.", field=variable)
    return token or None
