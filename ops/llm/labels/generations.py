"""The `generations` asset: what the model writes for each prompt. Any layer and pooling can reuse it."""

from dataclasses import replace

import numpy as np

from ops.job import Job
from ops.llm.labels.canaries import COUNT, Canaries
from ops.llm.labels.labelling import Labelling, load_labelling
from ops.llm.labels.settings import LabelsRecipe
from ops.llm.labels.stored_prompts import StoredPrompts, label_resumably
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.manifest import Summary


def build(job: Job[LabelsRecipe]) -> Summary:
    prompts = StoredPrompts(job, with_observations=False)
    labelling = load_labelling(job.recipe.labeller, job.locations, job.execution, job.label_cache)
    for peer in job.peers if not job.recipe.labeller.temperature else ():  # a sample may differ between devices
        _require_same_words(job, peer, labelling)
    generations = [g for _, g in label_resumably(job, prompts, labelling.generate, labelling, "generations") if g]
    prompts.write_generations(generations)
    return {
        "generations": len(prompts),
        "distinct_generations": len(generations),
        "mean_tokens": float(np.mean([len(generation.tokens) for generation in generations])),
    }


def _require_same_words(job: Job[LabelsRecipe], peer: Artifact, labelling: Labelling) -> None:
    if source := job.store.find_build(peer.manifest.inputs[0]):
        written = StoredPrompts(replace(job, inputs=[source, peer]), with_observations=False)
        if labelling.has_changed(Canaries(written.take(written.distinct[:COUNT]), np.zeros(0))):
            raise BadInput(
                f"The model no longer writes what it wrote for the canaries of {peer.manifest.name}. Restore it, or "
                "write and label everything again, with `craftline run --rebuild generations --rebuild hidden_states`.",
                file=peer.path,
                field="labeller.model",
            )
