"""Refusing a labeller that is not the one behind a checkpoint, or behind the shards that a new one would join."""

import numpy as np

from ops.envs.environment import Environment
from ops.llm.labels.canaries import TOLERANCE, Canaries, Window
from ops.llm.labels.labelling import Labelling
from ops.llm.labels.moments import Moments
from ops.llm.labels.settings import STATS, LabellerSpec, vectors_file
from ops.llm.text.prompting import Past, prompt_texts, reworded
from resources.errors import BadInput
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS, read_tensors

PLAUSIBLE_SPREAD = (0.2, 3)
"""Of normalised labels. The right labeller's is near 1, and the next layer's is 5 or more."""


def require_same_identity(checkpoint: Artifact, trained: LabellerSpec, offered: LabellerSpec) -> None:
    changes = trained.differences(offered)
    if changes:
        raise BadInput(
            f"{checkpoint.manifest.name} was trained with another labeller: {'; '.join(changes.values())}. "
            "Evaluate it with the labeller that it was trained with. To change its template or rate on purpose, name "
            "the change in evaluation.conditions.",
            file=checkpoint.path,
            field=next(iter(changes)),
        )


def require_same_canaries(checkpoint: Artifact, labelling: Labelling, env: Environment) -> None:
    """From observations to vectors. `hidden_stats` can stand for the checkpoint that is about to be trained on them."""
    canaries, spec = Canaries.read(checkpoint), labelling.spec
    for number, prompt in enumerate(canaries.prompts):
        window = canaries.windows.get(number)
        if prompt.observation is not None and not spec.history:
            window = Window(prompt.observation[None], np.zeros(0, int), np.zeros(0))
        if window is not None:
            past = Past(window.observations[:-1], window.actions, window.rewards)
            if prompt_texts(env, labelling.template, spec, window.observations[-1:], [past]) != [prompt.text]:
                raise reworded(checkpoint)
    require_same_vectors(checkpoint, labelling, canaries)


def require_same_vectors(checkpoint: Artifact, labelling: Labelling, canaries: Canaries | None = None) -> None:
    canaries = canaries or Canaries.read(checkpoint)
    file, name = (STATS, "std") if STATS in checkpoint else (WEIGHTS, "label_std")
    drift = canaries.drift(labelling.uncached_vectors(canaries.prompts)[:, 0], read_tensors(checkpoint, file)[name])
    if not drift <= TOLERANCE[labelling.spec.dtype]:
        raise _drifted(checkpoint, labelling.spec, drift)


def require_same_as_peer(peer: Artifact, labelling: Labelling) -> None:
    require_reproduced(Canaries.read(peer), next(StoredArray(peer, vectors_file()).blocks()), labelling, peer)


def require_reproduced(canaries: Canaries, labels: np.ndarray, labelling: Labelling, source: Artifact) -> None:
    """`labels` are from the canaries' shard, and give the spread."""
    std, limit = Moments.of(labels).safe_std, TOLERANCE[labelling.spec.dtype]
    std = np.maximum(std, np.median(std))  # in a small shard, some dimensions agree by chance
    vectors = labelling.uncached_vectors(canaries.prompts)[:, 0]
    if (drift := canaries.drift(vectors, std)) <= limit:
        return
    # A server that samples without a seed differs from itself too. Its labels can be studied, though not evaluated.
    if Canaries(canaries.prompts, vectors).drift(labelling.uncached_vectors(canaries.prompts)[:, 0], std) <= limit:
        raise _drifted(source, labelling.spec, drift)


def require_plausible(checkpoint: Artifact, labels: np.ndarray) -> None:
    """An imported checkpoint has no canaries, but its statistics say where its labels lay."""
    weights = read_tensors(checkpoint, WEIGHTS)
    spread = np.median(np.sqrt((((labels - weights["label_mean"]) / weights["label_std"]) ** 2).mean(axis=1)))
    if not PLAUSIBLE_SPREAD[0] <= spread <= PLAUSIBLE_SPREAD[1]:
        raise BadInput(
            f"{checkpoint.manifest.name} was not trained with this labeller: by the imported statistics, its labels "
            f"are {spread:.2g} standard deviations from the mean, and not about 1. Check its model, layer and pooling.",
            file=checkpoint.path,
            field="labeller",
        )


def _drifted(source: Artifact, spec: LabellerSpec, drift: float) -> BadInput:
    asset = source.manifest.asset
    if not asset.endswith("_states"):
        asset = "hidden_states" if spec.random_weights is None else "untrained_states"
    rebuild = f"--rebuild {asset}" + " --rebuild generations" * (spec.generates_apart and asset == "hidden_states")
    return BadInput(
        f"The labeller no longer gives the vectors behind {source.manifest.name}: a canary is off by {drift:.2g} "
        f"standard deviations, and {TOLERANCE[spec.dtype]} is allowed. Restore the model's files, the server, or the "
        f"libraries that `craftline status` lists; or label everything again, with `craftline run {rebuild}`. "
        "With dataset.keep_labels, set labeller to exactly what made the imported hidden states.",
        file=source.path,
        field="labeller.model",
    )
