"""These checks refuse a labeller that is not the one behind a checkpoint, or behind a dataset's other shards.

Settings are compared first. Canaries, a few stored prompts with their vectors, catch what settings can't show.

A *labeller* is the model, with its settings, that turns a prompt into a vector, its *label*. A policy that was trained
on one labeller's vectors can't read another's. A `Labelling` is a labeller that has been started, and a *peer* is
another *shard*, or piece, of the same dataset. *Drift* is how far a canary's vector has moved.
"""

import numpy as np

from ops.envs.environment import Environment
from ops.llm.labels.canaries import TOLERANCE, Canaries, Window
from ops.llm.labels.labelling import Labelling
from ops.llm.labels.moments import Moments
from ops.llm.labels.settings import STATS, LabellerSpec, vectors_file
from ops.llm.text.prompting import Past, prompt_changed_error, prompt_texts
from resources.errors import BadInput
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS, read_tensors

# Normalised labels from the right labeller have a spread near 1, and those from the next layer 5 or more.
_LEAST_PLAUSIBLE_SPREAD = 0.2
_MOST_PLAUSIBLE_SPREAD = 3


def require_same_identity(checkpoint: Artifact, trained: LabellerSpec, offered: LabellerSpec) -> None:
    """Refuse the `offered` labeller if its settings would give other labels than those a checkpoint was trained on."""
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
    """Refuse a labeller that gives a checkpoint's canaries other prompts, or other vectors.

    `hidden_stats` can stand for the checkpoint that is about to be trained on them.
    """
    canaries = Canaries.read(checkpoint)
    for number, prompt in enumerate(canaries.prompts):
        window = canaries.windows.get(number)
        if prompt.observation is not None and not labelling.spec.history:  # it was written from that alone
            window = Window(prompt.observation[None], actions=np.zeros(0, int), rewards=np.zeros(0))
        if window is not None and _prompt_text_of(window, labelling, env) != prompt.text:
            raise prompt_changed_error(checkpoint)

    require_same_vectors(checkpoint, labelling, canaries)


def _prompt_text_of(window: Window, labelling: Labelling, env: Environment) -> str:
    past = Past(window.observations[:-1], window.actions, window.rewards)
    [text] = prompt_texts(env, labelling.training_template, labelling.spec, window.observations[-1:], [past])
    return text


def require_same_vectors(checkpoint: Artifact, labelling: Labelling, canaries: Canaries | None = None) -> None:
    """Refuse a labeller that gives other vectors for the stored prompts of a checkpoint's canaries."""
    if canaries is None:
        canaries = Canaries.read(checkpoint)
    vectors = _label_again(canaries, labelling)

    if STATS in checkpoint:
        std = read_tensors(checkpoint, STATS)["std"]
    else:
        std = read_tensors(checkpoint, WEIGHTS)["label_std"]

    drift = canaries.drift(vectors, std)
    if not drift <= TOLERANCE[labelling.spec.dtype]:  # written so that NaN is refused too
        raise _drift_error(checkpoint, labelling.spec, drift)


def require_same_as_peer(peer: Artifact, labelling: Labelling) -> None:
    """Refuse a labeller that no longer gives the vectors of another shard's canaries."""
    canaries = Canaries.read(peer)
    first_block = next(StoredArray(peer, vectors_file()).blocks())
    require_reproduced(canaries, first_block, labelling, peer)


def require_reproduced(canaries: Canaries, labels: np.ndarray, labelling: Labelling, source: Artifact) -> None:
    """Refuse a labeller that steadily gives other vectors for the canaries of `source`.

    `labels` are (N, width) vectors from the same shard, and give the spread by which drift is measured.
    """
    std = Moments.of(labels).safe_std
    std = np.maximum(std, np.median(std))  # in a small shard, some dimensions agree by chance
    tolerance = TOLERANCE[labelling.spec.dtype]

    vectors = _label_again(canaries, labelling)
    drift = canaries.drift(vectors, std)
    if drift <= tolerance:
        return

    # A server that samples without a seed differs from itself too. Its labels can be studied, though not evaluated.
    drift_from_itself = Canaries(canaries.prompts, vectors).drift(_label_again(canaries, labelling), std)
    if drift_from_itself <= tolerance:
        raise _drift_error(source, labelling.spec, drift)


def require_plausible(checkpoint: Artifact, labels: np.ndarray) -> None:
    """Refuse (N, width) labels that lie far from an imported checkpoint's statistics, since it has no canaries."""
    weights = read_tensors(checkpoint, WEIGHTS)
    normalised = (labels - weights["label_mean"]) / weights["label_std"]
    spread = np.median(np.sqrt((normalised**2).mean(axis=1)))
    if not _LEAST_PLAUSIBLE_SPREAD <= spread <= _MOST_PLAUSIBLE_SPREAD:
        raise BadInput(
            f"{checkpoint.manifest.name} was not trained with this labeller: by the imported statistics, its labels "
            f"are {spread:.2g} standard deviations from the mean, and not about 1. Check its model, layer and pooling.",
            file=checkpoint.path,
            field="labeller",
        )


def _label_again(canaries: Canaries, labelling: Labelling) -> np.ndarray:
    """Return the (canaries, width) vectors that the labeller gives now, in its first saved layer."""
    return labelling.uncached_vectors(canaries.prompts)[:, 0]


def _drift_error(source: Artifact, spec: LabellerSpec, drift: float) -> BadInput:
    if source.manifest.asset.endswith("_states"):
        labels_asset = source.manifest.asset
    elif spec.random_weights is None:
        labels_asset = "hidden_states"
    else:
        labels_asset = "untrained_states"

    rebuild = f"--rebuild {labels_asset}"
    if spec.generates_separately and labels_asset == "hidden_states":
        rebuild += " --rebuild generations"

    return BadInput(
        f"The labeller no longer gives the vectors behind {source.manifest.name}: a canary is off by {drift:.2g} "
        f"standard deviations, and {TOLERANCE[spec.dtype]} is allowed. Restore the model's files, the server, or the "
        f"libraries that `craftline status` lists; or label everything again, with `craftline run {rebuild}`. "
        "With dataset.keep_labels, set labeller to exactly what made the imported hidden states.",
        file=source.path,
        field="labeller.model",
    )
