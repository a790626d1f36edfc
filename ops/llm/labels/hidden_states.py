"""`hidden_states`, and the same for each control: a vector for each of a shard's prompts, in each saved layer."""

from dataclasses import replace

import numpy as np

from ops.job import Job
from ops.llm.labels import canaries
from ops.llm.labels.identity import require_reproduced, require_same_as_peer
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabelsRecipe, layer_suffix, vectors_file
from ops.llm.labels.stored_labels import LabelWriter, StoredLabels
from ops.llm.labels.stored_prompts import StoredPrompts, label_resumably
from ops.llm.text.schedule import labelled_steps
from ops.randomness import evenly_spaced
from resources.errors import CraftlineError
from resources.store.arrays import ArrayWriter
from resources.store.chunks import LABEL_ROWS
from resources.store.manifest import Summary
from resources.store.trajectories import Trajectories


def build(job: Job[LabelsRecipe]) -> Summary:
    spec = job.recipe.labeller
    prompts = StoredPrompts(job, spec.sends_observations)
    if job.recipe.kept:
        return _copy_from_import(job, prompts)
    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
    for peer in job.peers:
        require_same_as_peer(peer, labelling)
    labels = label_resumably(job, prompts, labelling.label, labelling, "labels")

    chosen = evenly_spaced(len(labels), canaries.COUNT)
    # With their observations and generations, so that any back end can be tested on them.
    seen = prompts.take(prompts.distinct[chosen], with_observations=True)
    seen = [replace(prompt, generation=labels[row].generation) for prompt, row in zip(seen, chosen, strict=True)]
    windows = prompts.windows(prompts.distinct[chosen], spec)
    for number, layer in enumerate(spec.saved_layers):
        suffix = layer_suffix(spec.layer, layer)
        writer = ArrayWriter(job.output / vectors_file(suffix), (spec.width,), np.float32, LABEL_ROWS)
        for start in range(0, len(prompts), LABEL_ROWS):
            writer.append(
                np.stack([labels[row].vectors[number] for row in prompts.position[start : start + LABEL_ROWS]])
            )
        writer.close()
        vectors = np.stack([labels[row].vectors[number] for row in chosen])
        canaries.Canaries(seen, vectors, windows).write(job.output, suffix)
    generations = [generation for _, generation in labels if generation]
    if any(generation.text or generation.tokens for generation in generations):
        prompts.write_generations(generations)
    return {"labels": len(prompts), "distinct_labels": len(labels), "width": spec.width}


def _copy_from_import(job: Job[LabelsRecipe], prompts: StoredPrompts) -> Summary:
    """Its canaries pair today's prompts with the old vectors, so evaluation refuses a labeller that differs."""
    spec = job.recipe.labeller
    source = StoredLabels(prompts.source)
    shard = Trajectories(prompts.source)
    episodes, steps = labelled_steps(shard.lengths, spec.every)
    rows = shard.rows_at(episodes, steps)
    if not len(present := np.flatnonzero(source.is_present[rows])):
        raise CraftlineError(
            "Every hidden state that this shard needs is missing from the import. Turn dataset.keep_labels off.",
            field="dataset.keep_labels",
        )
    writer = LabelWriter(job.output, spec.width)
    for start in range(0, len(rows), LABEL_ROWS):
        part = rows[start : start + LABEL_ROWS]
        writer.append(source.is_present[part], source.at(part[source.is_present[part]]))
    writer.close()
    chosen = present[evenly_spaced(len(present), canaries.COUNT)]
    seen = prompts.take(chosen, with_observations=True)
    kept = canaries.Canaries(seen, source.at(rows[chosen]), prompts.windows(chosen, spec))
    if any("kept" not in peer.manifest.settings for peer in job.peers):  # they would join labels that were made here
        labelling = load_labelling(spec, job.locations, job.execution)
        require_reproduced(kept, source.at(rows[present[:LABEL_ROWS]]), labelling, prompts.source)
    kept.write(job.output)
    return {"labels": len(present), "missing_labels": len(rows) - len(present), "width": spec.width}
