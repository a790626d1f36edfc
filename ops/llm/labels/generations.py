"""The `generations` asset holds what the model writes for a shard's prompts. Every layer and pooling reuses it.

A *shard* is one piece of the dataset, and the model's hidden states later become its *labels*. A *peer* is another
shard's generations, which are stored already. A few of its prompts, the *canaries*, are asked again, so that one
dataset doesn't mix the words of two models.
"""

from dataclasses import replace

import numpy as np

from ops.job import Job
from ops.llm.labels.canaries import CANARY_COUNT, Canaries
from ops.llm.labels.labelling import Labelling, load_labelling
from ops.llm.labels.settings import LabelsRecipe
from ops.llm.labels.stored_prompts import StoredPrompts, label_resumably
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.manifest import Summary


def build(job: Job[LabelsRecipe]) -> Summary:
    """Have the model write a reply to each distinct prompt of one shard, and store one for every prompt."""
    spec = job.recipe.labeller
    prompts = StoredPrompts(job, with_observations=False)
    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
    if spec.temperature == 0:  # a sample may differ between devices
        for peer in job.peers:
            _require_same_words(job, peer, labelling)

    labels = label_resumably(job, prompts, labelling.generate, labelling, unit="generations")
    generations = [label.generation for label in labels if label.generation is not None]
    prompts.write_generations(generations)
    summary: Summary = {"generations": len(prompts), "distinct_generations": len(generations)}
    token_counts = [len(generation.tokens) for generation in generations]
    if all(token_counts):  # a user's back end need not say its tokens
        summary["mean_tokens"] = float(np.mean(token_counts))
    return summary


def _require_same_words(job: Job[LabelsRecipe], peer: Artifact, labelling: Labelling) -> None:
    """Generate for a few of another shard's prompts again, and refuse a model that no longer writes what it stores."""
    peer_prompts = job.store.find_build(peer.manifest.inputs[0])
    if peer_prompts is None:
        return

    stored = StoredPrompts(replace(job, inputs=[peer_prompts, peer]), with_observations=False)
    canaries = Canaries(stored.take(stored.distinct_rows[:CANARY_COUNT]), vectors=np.zeros(0))
    if labelling.has_changed(canaries):
        raise BadInput(
            f"The model no longer writes what it wrote for the canaries of {peer.manifest.name}. Restore it, or "
            "write and label everything again, with `craftline run --rebuild generations --rebuild hidden_states`.",
            file=peer.path,
            field="labeller.model",
        )
