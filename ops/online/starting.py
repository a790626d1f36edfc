"""An offline policy from outside the experiment, as the start of fine-tuning."""

import re
from collections.abc import Iterable
from pathlib import Path

from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact

FIELD = "online.start"


def open_start(folder: str) -> Artifact:
    try:
        return Artifact.open(Path(folder), "awr_policy")
    except BadInput as error:
        raise BadInput(f"{FIELD} is not scratch or awr. {error.message}", file=error.file, field=FIELD) from None


def pinned_name(checkpoint: Artifact) -> str:
    return f"awr_policy/{checkpoint.manifest.fingerprint}@{checkpoint.manifest.digest[:16]}"


def starts_among(names: Iterable[str]) -> list[tuple[str, str]]:
    """The asset and fingerprint of each `pinned_name`, so that `gc` can leave them alone."""
    return [(found[1], found[2]) for name in names if (found := re.fullmatch(r"(\w+_policy)/(\w+)@\w+", name))]


def open_pinned_start(pinned: str, locations: Locations) -> Artifact:
    if pinned_name(checkpoint := open_start(locations[pinned])) != pinned:
        raise BadInput(f"{FIELD}: {checkpoint.path} has changed since the run began. Run again.", field=FIELD)
    return checkpoint
