"""The `hidden_states` asset holds a vector for each of a shard's prompts, in each saved layer.

Each control's labels, such as `untrained_states`, are built by this op too.

A *shard* is one piece of the dataset. A prompt's vector, or *label*, is a model's hidden state after reading it. A
*control* makes labels in another way, such as with random weights, to test what a gain is due to. *Canaries* are a few
prompts that are kept with their labels. Those of a *peer*, another shard, are labelled again to check that the model is
still the same.
"""

from collections.abc import Sequence

import numpy as np

from ops.job import Job
from ops.llm.labels.canaries import CANARY_COUNT, Canaries
from ops.llm.labels.identity import require_reproduced, require_same_as_peer
from ops.llm.labels.labelling import Label, load_labelling, with_generations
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
    """Label each distinct prompt of one shard, or copy its imported labels, and store them with their canaries."""
    spec = job.recipe.labeller
    prompts = StoredPrompts(job, with_observations=spec.sends_observations)
    if job.recipe.kept:
        return _copy_from_import(job, prompts)

    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
    for peer in job.peers:
        require_same_as_peer(peer, labelling)
    labels = label_resumably(job, prompts, labelling.label, labelling, unit="labels")

    _write_canaries(job, prompts, labels)
    _write_vectors(job, prompts, labels)
    generations = [label.generation for label in labels if label.generation is not None]
    if any(generation.text or generation.tokens for generation in generations):
        prompts.write_generations(generations)
    return {"labels": len(prompts), "distinct_labels": len(labels), "width": spec.width}


def _write_canaries(job: Job[LabelsRecipe], prompts: StoredPrompts, labels: Sequence[Label]) -> None:
    """Write a few of the distinct prompts' labels as the canaries of each saved layer."""
    spec = job.recipe.labeller
    positions = evenly_spaced(len(labels), CANARY_COUNT)
    rows = prompts.distinct_rows[positions]
    canary_labels = [labels[position] for position in positions]

    # They keep their observations and generations, so that any back end can be tested on them.
    canary_prompts = with_generations(prompts.take(rows, with_observations=spec.reads_present_prompts), canary_labels)
    windows = prompts.windows(rows, spec)
    for layer_index, layer in enumerate(spec.saved_layers):
        vectors = np.stack([label.vectors[layer_index] for label in canary_labels])
        Canaries(canary_prompts, vectors, windows).write(job.output, layer_suffix(spec.layer, layer))


def _write_vectors(job: Job[LabelsRecipe], prompts: StoredPrompts, labels: Sequence[Label]) -> None:
    """Write a (prompts, width) array for each saved layer, from the labels of the distinct prompts."""
    spec = job.recipe.labeller
    for layer_index, layer in enumerate(spec.saved_layers):
        path = job.output / vectors_file(layer_suffix(spec.layer, layer))
        writer = ArrayWriter(path, (spec.width,), np.float32, LABEL_ROWS)
        for start in range(0, len(prompts), LABEL_ROWS):
            positions = prompts.position_of_row[start : start + LABEL_ROWS]
            writer.append(np.stack([labels[position].vectors[layer_index] for position in positions]))
        writer.close()


def _copy_from_import(job: Job[LabelsRecipe], prompts: StoredPrompts) -> Summary:
    """Copy the hidden states that were imported with a shard, for its labelled steps.

    The canaries pair today's prompts with the imported vectors, so evaluation refuses a labeller that differs.
    """
    spec = job.recipe.labeller
    imported = StoredLabels(prompts.trajectories)
    shard = Trajectories(prompts.trajectories)
    episodes, steps = labelled_steps(shard.lengths, spec.every)
    import_rows = shard.rows_at(episodes, steps)  # for each prompt
    prompts_with_labels = np.flatnonzero(imported.is_present[import_rows])
    if len(prompts_with_labels) == 0:
        raise CraftlineError(
            "Every hidden state that this shard needs is missing from the import. Turn dataset.keep_labels off.",
            field="dataset.keep_labels",
        )

    writer = LabelWriter(job.output, spec.width)
    for start in range(0, len(import_rows), LABEL_ROWS):
        rows = import_rows[start : start + LABEL_ROWS]
        is_present = imported.is_present[rows]
        writer.append(is_present, imported.at(rows[is_present]))
    writer.close()

    canary_rows = prompts_with_labels[evenly_spaced(len(prompts_with_labels), CANARY_COUNT)]
    canaries = Canaries(
        prompts=prompts.take(canary_rows, with_observations=spec.reads_present_prompts),
        vectors=imported.at(import_rows[canary_rows]),
        windows=prompts.windows(canary_rows, spec),
    )
    joins_computed_labels = any("kept" not in peer.manifest.settings for peer in job.peers)
    if joins_computed_labels:
        labelling = load_labelling(spec, job.locations, job.execution)
        first_vectors = imported.at(import_rows[prompts_with_labels[:LABEL_ROWS]])
        require_reproduced(canaries, first_vectors, labelling, prompts.trajectories)
    canaries.write(job.output)

    label_count = len(prompts_with_labels)
    return {"labels": label_count, "missing_labels": len(import_rows) - label_count, "width": spec.width}
