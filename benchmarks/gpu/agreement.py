"""How far each stage's result is from what the CPU makes of the same inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from assets.build import ensure
from assets.planner.plan import AssetPartition
from benchmarks.speed.workload import Workload
from ops.evaluation.settings import EPISODES
from ops.llm.labels.canaries import ROUNDING, Canaries
from ops.llm.labels.labelling import load_labelling
from pipeline import load_policy
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore
from resources.store.tables import read_table
from resources.store.trajectories import Episode, Trajectories

ON_CPU, SHORT = "execution.device=cpu", "awr.steps=20"


class Check(NamedTuple):
    what: str
    limit: float
    measure: Callable[[Workload], float]


def _first_episode(workload: Workload) -> Episode:
    return next(Trajectories(workload.artifact("trajectories", "0")).episodes())


def _again_on_the_cpu(workload: Workload, asset: str, partition: str, *overrides: str) -> list[Artifact]:
    """The device's artifact, and the CPU's from the very same inputs."""
    made, plan = workload.artifact(asset, partition, *overrides), workload.plan(*overrides, ON_CPU)
    inputs = [ArtifactStore.holding(made).find_build(ref) for ref in made.manifest.inputs]
    step, elsewhere = plan.steps[AssetPartition(asset, partition)], ArtifactStore(workload.folder / "on the cpu")
    return [made, ensure(step, elsewhere, plan.experiment.execution, inputs=inputs).artifact]


def _collected(workload: Workload) -> float:
    episode = _first_episode(workload)
    logits = load_policy(workload.artifact("ppo_policy").path, device="cpu").logits(episode.observations[:-1])
    return float(
        np.abs(log_softmax(logits, axis=1)[np.arange(len(episode)), episode.actions] - episode.log_probs).max()
    )


def _canaries(workload: Workload) -> float:
    plan = workload.plan(ON_CPU)
    step, canaries = (
        plan.steps[AssetPartition("hidden_states", "0")],
        Canaries.read(workload.artifact("hidden_states", "0")),
    )
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)
    first = replace(canaries, prompts=canaries.prompts[:1], vectors=canaries.vectors[:1])  # one takes a CPU long enough
    again = labelling.uncached_vectors(first.prompts)[:, 0]
    return float(np.linalg.norm(again - first.vectors) / np.linalg.norm(first.vectors))


def _learned(workload: Workload) -> float:
    seen = _first_episode(workload).observations
    trained = _again_on_the_cpu(workload, "awr_policy", "baseline/0", SHORT)
    ours, theirs = (load_policy(own.path, device="cpu").logits(seen) for own in trained)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _evaluated(workload: Workload) -> float:
    """Rounding can change an action, and all that follows it. Then the returns must differ only by chance."""
    ours, theirs = (
        read_table(own, EPISODES)["return"] for own in _again_on_the_cpu(workload, "evaluation", "baseline/0")
    )
    differences = (ours - theirs).to_numpy()
    return float(abs(differences.sum()) / np.linalg.norm(differences)) if differences.any() else 0.0


CHECKS = {
    "ppo, collecting": Check("largest error in a stored log-probability", 0.02, _collected),
    "labels, canaries": Check("relative error of a label", 2 * ROUNDING["bfloat16"], _canaries),
    "awr": Check("relative error of the logits after 20 steps", 0.05, _learned),
    "evaluation": Check("difference in return, in standard errors", 3.5, _evaluated),
}
