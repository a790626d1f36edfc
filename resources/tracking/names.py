"""Users name metrics, settings and achievements freely, and MLflow refuses a whole batch for one bad name."""

import re

from resources.files import sha256_of_json

_MAX_LENGTH = 250
_HASH_LENGTH = 6
_REFUSED_CHARACTER = re.compile(r"[^\w.\- :]")


def accepted_name(name: str) -> str:
    """Return a name that MLflow takes for a metric, a parameter or a tag. One that it takes already is unchanged.

    Any other ends in a hash of the original, so that `accuracy@1` and `accuracy#1` stay two curves.
    """
    parts = [_REFUSED_CHARACTER.sub("_", part) for part in name.split("/")]
    # MLflow may use a name as a path.
    accepted = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    if accepted.startswith(".."):
        accepted = f"_{accepted}"

    if accepted == name and len(name) <= _MAX_LENGTH:
        return name
    return f"{accepted[: _MAX_LENGTH - _HASH_LENGTH - 1]}-{sha256_of_json(name)[:_HASH_LENGTH]}"
