"""The benchmark `canaries` measures how far rounding moves a real model's labels, and how far a wrong labeller does.

A canary is a stored label that is made again, to tell whether the labeller is still the same. Its drift is measured in
standard deviations of the labels.
"""

from pathlib import Path

import numpy as np

from assets.pinning import Pinned
from ops.display.text import table
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.labelling import load_labelling
from ops.llm.text.template import TemplateInput
from ops.randomness import key_for
from pipeline import load_experiment
from resources.home.layout import Home
from resources.models.labeller import Prompt
from resources.models.revisions import ModelResolver

ROUNDINGS = {
    "bfloat16, one at a time": ["labeller.dtype=bfloat16", "execution.label_batch_size=1"],
    "float32": ["labeller.dtype=float32"],
}
"""These overrides change only how the labels are rounded."""

_WORLDS = 8
_STEPS = 80
_STEPS_BETWEEN_SCENES = 20
_ACTIONS = 6  # the first ones: waiting, the four moves, and `do`


def _scenes_from_random_play() -> list[object]:
    env = load_environment(load_experiment("demo").env, {})
    worlds = JaxVectorEnv(env, [key_for("canaries", world) for world in range(_WORLDS)])
    generator = np.random.default_rng(0)

    scenes = []
    for step in range(_STEPS):
        if step % _STEPS_BETWEEN_SCENES == 0:
            scenes += env.describe(worlds.observations)
        worlds.step(generator.integers(_ACTIONS, size=_WORLDS))
    return scenes


def drifts(folder: Path, layer: int, pooling: str, count: int = 4) -> dict[str, float]:
    """Return the drift under each change, of `count` canaries that were labelled in bfloat16 in one batch."""

    def label(scenes: list[object], *overrides: str, prefix: str = "") -> np.ndarray:
        experiment = load_experiment("demo", [f"labeller={{layer: {layer}, pooling: {pooling}}}", *overrides])
        pinned = Pinned(experiment, ModelResolver(Home(folder).models, online=True))
        labelling = load_labelling(pinned.labeller, pinned.locations, experiment.execution)
        texts = labelling.template.render([TemplateInput(scene) for scene in scenes])
        return labelling.vectors([Prompt(prefix + text) for text in texts])

    all_scenes = _scenes_from_random_play()
    std = label(all_scenes).std(axis=0)
    canary_scenes = all_scenes[:: len(all_scenes) // count]

    mistakes = {"the layer before": [f"labeller.layer={layer - 1}"], "other weights": ["labeller.random_weights=0"]}
    labels_by_change = {"a line before the prompt": label(canary_scenes, prefix="Look at this scene and think.\n")}
    for change, overrides in (ROUNDINGS | mistakes).items():
        labels_by_change[change] = label(canary_scenes, *overrides)

    stored = Canaries([], label(canary_scenes, "labeller.dtype=bfloat16"))
    return {change: stored.drift(labels, std) for change, labels in labels_by_change.items()}


def canaries(folder: Path) -> None:
    """Print the drifts, with a row for each change, and a column for each of three layers and poolings."""
    columns = {}
    for layer, pooling in ((12, "last"), (20, "last"), (20, "mean")):
        columns[f"layer {layer}, {pooling}"] = drifts(folder, layer, pooling)

    rows = []
    for change in next(iter(columns.values())):
        cells = [f"{column[change]:.2f}" for column in columns.values()]
        rows.append((change, *cells))
    print(table(("change", *columns), rows))
