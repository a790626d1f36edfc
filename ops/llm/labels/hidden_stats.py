"""`hidden_stats`, and the same for each control: what normalises labels, streamed a chunk at a time."""

import functools

import numpy as np

from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.moments import Moments
from ops.llm.labels.settings import STATS, LabelsRecipe, suffix_in, vectors_file
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import write_tensors


def build(job: Job[LabelsRecipe]) -> Summary:
    shards = job.inputs
    suffix = suffix_in(shards[0], job.recipe.labeller.layer)
    with job.progress(len(shards), "shards") as advance:

        def moments_of(shard: Artifact) -> Moments:
            moments = functools.reduce(
                Moments.merge, map(Moments.of, StoredArray(shard, vectors_file(suffix)).blocks())
            )
            advance(1)
            return moments

        total = functools.reduce(Moments.merge, map(moments_of, shards))
    stats = {"count": np.array(total.count), "mean": total.mean, "variance": total.variance, "std": total.safe_std}
    write_tensors(job.output / STATS, stats)
    Canaries.across(shards, suffix).write(job.output)
    return {"labels": total.count, "width": len(total.mean), "constant_dimensions": int(total.is_constant.sum())}
