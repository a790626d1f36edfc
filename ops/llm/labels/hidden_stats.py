"""The `hidden_stats` asset holds the mean and spread that normalise a dataset's labels, and canaries from its shards.

Each control's statistics are built by this op too.

A *label* is a model's hidden state for one step's prompt, and a *shard* is one piece of the dataset. *Canaries* are a
few prompts that are kept with their labels, to check later that the model is the same. A *control* makes labels in
another way, such as with random weights.
"""

import functools

import numpy as np

from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.moments import Moments
from ops.llm.labels.settings import STATS, LabelsRecipe, stored_layer_suffix, vectors_file
from resources.store.arrays import StoredArray
from resources.store.manifest import Summary
from resources.store.tensors import write_tensors


def build(job: Job[LabelsRecipe]) -> Summary:
    """Compute the statistics of the layer in use over every shard of labels, reading a chunk at a time."""
    shards = job.inputs
    suffix = stored_layer_suffix(shards[0], job.recipe.labeller.layer)

    total = None
    with job.progress(len(shards), "shards") as advance:
        for shard in shards:
            moments = _moments_of(StoredArray(shard, vectors_file(suffix)))
            total = moments if total is None else total.merge(moments)
            advance(1)
    assert total is not None

    stats = {"count": np.array(total.count), "mean": total.mean, "variance": total.variance, "std": total.safe_std}
    write_tensors(job.output / STATS, stats)
    Canaries.across(shards, suffix).write(job.output)
    return {"labels": total.count, "width": len(total.mean), "constant_dimensions": int(total.is_constant.sum())}


def _moments_of(vectors: StoredArray) -> Moments:
    moments_by_block = (Moments.of(block) for block in vectors.blocks())
    return functools.reduce(Moments.merge, moments_by_block)
