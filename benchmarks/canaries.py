"""How far rounding moves a real model's labels, beside how far a wrong labeller does, in their standard deviations."""

from pathlib import Path

import numpy as np

from assets.pinning import Pinned
from ops.display.text import table
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.labelling import load_labelling
from ops.randomness import key_for
from pipeline import load_experiment
from resources.home.layout import Home
from resources.models.labeller import Prompt
from resources.models.revisions import ModelResolver

WORLDS, STEPS = 8, 80
ROUNDINGS = {
    "bfloat16, one at a time": ["labeller.dtype=bfloat16", "execution.label_batch_size=1"],
    "float32": ["labeller.dtype=float32"],
}


def drifts(folder: Path, layer: int, pooling: str, count: int = 4) -> dict[str, float]:
    """Of `count` canaries from bfloat16 in one batch, under each change."""
    env = load_environment(load_experiment("demo").env, {})
    worlds, generator, scenes = (
        JaxVectorEnv(env, [key_for("canaries", n) for n in range(WORLDS)]),
        np.random.default_rng(0),
        [],
    )
    for step in range(STEPS):
        scenes += env.describe(worlds.observations) if step % 20 == 0 else []
        worlds.step(generator.integers(6, size=WORLDS))

    def labels(scenes: list[object], *overrides: str, before: str = "") -> np.ndarray:
        experiment = load_experiment("demo", [f"labeller={{layer: {layer}, pooling: {pooling}}}", *overrides])
        pinned = Pinned(experiment, ModelResolver(Home(folder).models, online=True))
        labelling = load_labelling(pinned.labeller, pinned.locations, experiment.execution)
        return labelling.vectors([Prompt(before + text) for text in labelling.template.render(scenes)])

    std, chosen = labels(scenes).std(axis=0), scenes[:: len(scenes) // count]
    changed = {"a line before the prompt": labels(chosen, before="Look at this scene and think.\n")}
    mistakes = {"the layer before": [f"labeller.layer={layer - 1}"], "other weights": ["labeller.random_weights=0"]}
    changed |= {name: labels(chosen, *overrides) for name, overrides in (ROUNDINGS | mistakes).items()}
    trained = Canaries([], labels(chosen, "labeller.dtype=bfloat16"))
    return {name: trained.drift(vectors, std) for name, vectors in changed.items()}


def canaries(folder: Path) -> None:
    cases = {
        f"layer {layer}, {pooling}": (layer, pooling) for layer, pooling in ((12, "last"), (20, "last"), (20, "mean"))
    }
    found = [drifts(folder, *case) for case in cases.values()]
    print(table(("change", *cases), [(name, *(f"{own[name]:.2f}" for own in found)) for name in found[0]]))
