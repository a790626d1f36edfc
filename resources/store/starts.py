"""A start is a checkpoint that training carries on from. It is not an input, since it may lie in any home.

A recipe names it by its content, and the step's locations say where it was.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from resources.store.manifest import Manifest

_NAME = re.compile(r"(\w+_policy)/(\w+)@([0-9a-f]+)(_\d+)?")


class Start(NamedTuple):
    asset: str
    fingerprint: str
    short_digest: str
    name: str


def start_name(checkpoint: Manifest, step: str | None = None) -> str:
    return f"{checkpoint.asset}/{checkpoint.fingerprint}@{checkpoint.digest[:16]}" + (f"_{step}" if step else "")


def starts_of(settings: Mapping[str, Any], locations: Iterable[str]) -> list[Start]:
    """All of an experiment's steps share its locations, so only those that the settings name count."""
    matches = filter(None, map(_NAME.fullmatch, locations))
    return [Start(found[1], found[2], found[3], found[0]) for found in matches if found[0] in json.dumps(settings)]
