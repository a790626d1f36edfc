"""An offline policy from outside the experiment, as the start of fine-tuning."""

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


def open_pinned_start(pinned: str, locations: Locations) -> Artifact:
    if pinned_name(checkpoint := open_start(locations[pinned])) != pinned:
        raise BadInput(f"{FIELD}: {checkpoint.path} has changed since the run began. Run again.", field=FIELD)
    return checkpoint
