"""These checks measure how far each op's result on the GPU is from what the CPU makes of the same inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from assets.build import ensure
from assets.planner.plan import AssetPartition
from benchmarks.speed.workload import Workload
from ops.evaluation.settings import EPISODES
from ops.llm.labels.canaries import RELATIVE_TOLERANCE, Canaries
from ops.llm.labels.labelling import load_labelling
from pipeline import load_policy
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore
from resources.store.tables import read_table
from resources.store.trajectories import Episode, Trajectories

_ON_CPU = "execution.device=cpu"


class Check(NamedTuple):
    """A `Check` measures one error, and says how large it may be."""

    description: str
    limit: float
    measure: Callable[[Workload], float]


def _first_episode(workload: Workload) -> Episode:
    return next(Trajectories(workload.artifact("trajectories", "0")).episodes())


def _build_on_both(workload: Workload, asset: str, partition: str, *overrides: str) -> tuple[Artifact, Artifact]:
    """Return an artifact as the workload's device builds it, and as the CPU does from the very same inputs."""
    on_device = workload.artifact(asset, partition, *overrides)
    store = ArtifactStore.holding(on_device)
    inputs = [store.find_build(ref) for ref in on_device.manifest.inputs]

    # The device is not part of a fingerprint, so the CPU needs a store of its own.
    plan = workload.plan(*overrides, _ON_CPU)
    step = plan.steps[AssetPartition(asset, partition)]
    cpu_store = ArtifactStore(workload.folder / "on the cpu")
    on_cpu = ensure(step, cpu_store, plan.experiment.execution, inputs=inputs).artifact
    return on_device, on_cpu


def _log_probability_error(workload: Workload) -> float:
    episode = _first_episode(workload)
    policy = load_policy(workload.artifact("ppo_policy").path, device="cpu")
    log_probs = log_softmax(policy.logits(episode.observations[:-1]), axis=1)
    action_log_probs = log_probs[np.arange(len(episode)), episode.actions]
    return float(np.abs(action_log_probs - episode.log_probs).max())


def _label_error(workload: Workload) -> float:
    plan = workload.plan(_ON_CPU)
    step = plan.steps[AssetPartition("hidden_states", "0")]
    canaries = Canaries.read(workload.artifact("hidden_states", "0"))
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)

    # One label takes a CPU long enough.
    on_device = canaries.vectors[:1]
    on_cpu = labelling.uncached_vectors(canaries.prompts[:1])[:, 0]
    return float(np.linalg.norm(on_cpu - on_device) / np.linalg.norm(on_device))


def _logit_error(workload: Workload) -> float:
    observations = _first_episode(workload).observations
    on_device, on_cpu = _build_on_both(workload, "awr_policy", "baseline/0", "awr.steps=20")
    device_logits = load_policy(on_device.path, device="cpu").logits(observations)
    cpu_logits = load_policy(on_cpu.path, device="cpu").logits(observations)
    return float(np.linalg.norm(device_logits - cpu_logits) / np.linalg.norm(cpu_logits))


def _return_difference(workload: Workload) -> float:
    """Return the mean difference in return, in standard errors.

    Rounding can change an action, and all that follows it. The returns must then differ only by chance.
    """
    on_device, on_cpu = _build_on_both(workload, "evaluation", "baseline/0")
    differences = (read_table(on_device, EPISODES)["return"] - read_table(on_cpu, EPISODES)["return"]).to_numpy()
    if not differences.any():
        return 0.0
    return float(abs(differences.sum()) / np.linalg.norm(differences))


CHECKS = {
    "ppo, collecting": Check("largest error in a stored log-probability", 0.02, _log_probability_error),
    "labels, canaries": Check("relative error of a label", 2 * RELATIVE_TOLERANCE["bfloat16"], _label_error),
    "awr": Check("relative error of the logits after 20 steps", 0.05, _logit_error),
    "evaluation": Check("difference in return, in standard errors", 3.5, _return_difference),
}
