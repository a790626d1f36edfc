"""Checking that a published checkpoint can be trained on from."""

from pathlib import Path

from ops.settings import changed_settings
from ops.studies.clip.settings import ClipRecipe
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.lineage import start_name

FIELD = "clip.resume"
_MAY_CHANGE = ("ppo.total_steps", "ppo.snapshots", "ppo.learning_rate", "resume")


def pin_resumed(file: str, recipe: ClipRecipe) -> str:
    """Its name in fingerprints."""
    path = Path(file)
    if path.parent.name != "resume" or not path.is_file():
        raise BadInput(f"{FIELD}: {file} is not a file in a clip_policy's resume folder.", file=file, field=FIELD)
    manifest = Artifact.open(path.parents[1], "clip_policy").manifest
    changes = changed_settings(manifest.settings, recipe.identity())
    if change := next((words for key, words in changes.items() if key not in _MAY_CHANGE), None):
        raise BadInput(
            f"{FIELD} is from other settings: {change}. Use its own, with its one arm and seed.", field=FIELD
        )
    last_step = recipe.ppo.updates * recipe.ppo.steps_per_update
    if f"resume/{path.name}" not in manifest.files or int(path.stem) >= last_step:
        raise BadInput(f"{FIELD} is at step {path.stem}. Raise ppo.total_steps beyond it.", field="ppo.total_steps")
    return start_name(manifest, path.stem)
