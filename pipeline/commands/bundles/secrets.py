"""Finding a secret in what is about to be shared."""

import os
import re
from pathlib import Path

from resources.errors import BadInput

_NAME = r"(?i:token|secret|passw(?:or)?d|(?:api|access|private)_?key)"
_SHORTEST = 8
_KNOWN_FORMS = (
    r"\b(?:hf_|gh[opsu]_|github_pat_|sk-|xox[abp]-|AKIA|AIza)(?=[\w-]*[A-Z0-9])[\w-]{16,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY",
    r"://[^\s/:@{]*:[^\s/@{]+@",  # a password in an address
    rf"""{_NAME}["']?\s*[:=]\s*["'][\w./+=-]{{12,}}["']""",
    r"Bearer [\w./+=-]{12,}",
)


def require_no_secret(text: str, source: Path | str) -> None:
    """It knows the usual forms of keys, and the values of this process's variables that are named like one."""
    own = [
        re.escape(value)
        for name, value in os.environ.items()
        if re.search(f"{_NAME}$", name) and len(value) >= _SHORTEST
    ]
    if found := re.search("|".join([*_KNOWN_FORMS, *own]), text):
        line = text.count("\n", 0, found.start()) + 1
        raise BadInput(
            f"{source}, line {line}, seems to hold a key or a password, so nothing was packed. "
            "Read it from an environment variable instead, and run the experiment again.",
            file=source,
        )
