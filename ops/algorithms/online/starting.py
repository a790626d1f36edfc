"""An offline policy from outside the experiment, as the start of fine-tuning."""

from pathlib import Path

from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.starts import start_name

FIELD = "online.start"


def open_start(folder: str) -> Artifact:
    try:
        return Artifact.open(Path(folder), "awr_policy")
    except BadInput as error:
        raise BadInput(f"{FIELD} is not scratch or awr. {error.message}", file=error.file, field=FIELD) from None


def open_pinned_start(pinned: str, locations: Locations) -> Artifact:
    checkpoint = open_start(locations[pinned])
    if start_name(checkpoint.manifest) != pinned:
        raise BadInput(f"{FIELD}: {checkpoint.path} has changed since the run began. Run again.", field=FIELD)
    return checkpoint
