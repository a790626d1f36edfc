"""The `hidden_states` asset: one vector for each row of a shard's prompts."""

import numpy as np
import polars as pl

from ops.job import Job
from ops.labels import canaries
from ops.labels.files import PROMPTS, VECTORS
from ops.labels.labelling import load_labelling
from ops.labels.settings import LabelsRecipe
from resources.store.arrays import ArrayWriter
from resources.store.manifest import Summary
from resources.store.tables import read_table

BATCHES_PER_PART = 4
CHUNK_ROWS = 1024


def build(job: Job[LabelsRecipe]) -> Summary:
    prompts = read_table(job.one("prompts"), PROMPTS)["prompt"]
    distinct = prompts.unique(maintain_order=True)
    distinct = distinct.gather(np.argsort(distinct.str.len_chars().to_numpy(), kind="stable"))  # less padding
    vectors = _label(job, distinct)

    rows = prompts.replace_strict(distinct, range(len(distinct)), return_dtype=pl.Int64).to_numpy()
    writer = ArrayWriter(job.output / VECTORS, vectors.shape[1:], np.float32, CHUNK_ROWS)
    for start in range(0, len(rows), CHUNK_ROWS):
        writer.append(vectors[rows[start : start + CHUNK_ROWS]])
    writer.close()
    chosen = canaries.evenly_spaced(len(distinct), canaries.COUNT)
    canaries.Canaries(distinct.gather(chosen).to_list(), vectors[chosen]).write(job.output)
    return {"labels": len(prompts), "distinct_labels": len(distinct), "width": vectors.shape[1]}


def _label(job: Job[LabelsRecipe], prompts: pl.Series) -> np.ndarray:
    """(prompts, width). Progress is saved in pieces, each named by the row where it starts."""
    vectors = np.empty((len(prompts), job.recipe.labeller.width), np.float32)
    saved = 0
    while piece := job.checkpoints.load(f"from-{saved}"):
        vectors[saved : piece.notes["stop"]] = piece.arrays["vectors"]
        saved = piece.notes["stop"]

    labelling = load_labelling(job.recipe.labeller, job.locations, job.execution)
    part = BATCHES_PER_PART * job.execution.label_batch_size
    with job.progress(len(prompts), "labels", saved) as advance:
        for start in range(saved, len(prompts), part):
            stop = min(start + part, len(prompts))
            vectors[start:stop] = labelling.vectors(prompts[start:stop].to_list())
            if job.checkpoints.due():
                job.checkpoints.save(f"from-{saved}", {"vectors": vectors[saved:stop]}, stop=stop)
                saved = stop
            advance(stop - start)
    return vectors
