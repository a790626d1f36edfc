"""Refusing a labeller that is not the one a checkpoint was trained with."""

from ops.labels.canaries import TOLERANCE, Canaries
from ops.labels.files import STATS
from ops.labels.labelling import Labelling
from ops.labels.settings import LabellerSpec
from ops.policies.card import WEIGHTS
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors


def require_same_identity(checkpoint: Artifact, trained: LabellerSpec, offered: LabellerSpec) -> None:
    changes = trained.differences(offered)
    if changes:
        raise BadInput(
            f"{checkpoint.manifest.name} was trained with another labeller: {'; '.join(changes.values())}. "
            "Evaluate it with the labeller that it was trained with.",
            file=checkpoint.path,
            field=next(iter(changes)),
        )


def require_same_canaries(checkpoint: Artifact, labelling: Labelling) -> None:
    """`hidden_stats` can stand for the checkpoint that is about to be trained with them."""
    canaries = Canaries.read(checkpoint)
    file, name = (STATS, "std") if STATS in checkpoint else (WEIGHTS, "label_std")
    drift = canaries.drift(labelling.without_cache().vectors(canaries.prompts), read_tensors(checkpoint, file)[name])
    if not drift <= TOLERANCE:
        raise BadInput(
            f"The labeller no longer gives the vectors that {checkpoint.manifest.name} was trained on: a canary "
            f"is off by {drift:.2g} standard deviations, and {TOLERANCE} is allowed. "
            "Restore the model's files, the server, or the libraries listed in the checkpoint's manifest. "
            "With dataset.keep_labels, set labeller to exactly what made the imported hidden states.",
            file=checkpoint.path,
            field="labeller.model",
        )
