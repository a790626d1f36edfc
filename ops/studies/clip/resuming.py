"""With `clip.resume`, a policy trains on from a state that a published checkpoint keeps, which is checked here.

This runs when the CLIP study is planned. A *recipe* holds a policy's settings, and a *published* checkpoint is one that
is finished and stored, with its own recipe in its *manifest*. The name that is returned goes into the new policy's
*fingerprint*, the hash that identifies it.
"""

from pathlib import Path

from ops.settings import changed_settings
from ops.studies.clip.settings import ClipRecipe
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.lineage import start_name

_FIELD = "clip.resume"
_MAY_CHANGE = ("ppo.total_steps", "ppo.snapshots", "ppo.learning_rate", "resume")


def pin_resumed(file: str, recipe: ClipRecipe) -> str:
    """Check that `recipe` can train on from a `resume/STEP.safetensors`, and return the file's name in fingerprints."""
    path = Path(file)
    if path.parent.name != "resume" or not path.is_file():
        raise BadInput(f"{_FIELD}: {file} is not a file in a clip_policy's resume folder.", file=file, field=_FIELD)

    manifest = Artifact.open(path.parents[1], "clip_policy").manifest
    for key, change in changed_settings(manifest.settings, recipe.identity()).items():
        if key not in _MAY_CHANGE:
            problem = f"{_FIELD} is from other settings: {change}. Use its own, with its one arm and seed."
            raise BadInput(problem, field=_FIELD)

    saved_step = path.stem
    last_step = recipe.ppo.updates * recipe.ppo.steps_per_update
    if f"resume/{path.name}" not in manifest.files or int(saved_step) >= last_step:
        raise BadInput(f"{_FIELD} is at step {saved_step}. Raise ppo.total_steps beyond it.", field="ppo.total_steps")
    return start_name(manifest, saved_step)
