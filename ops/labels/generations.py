"""The `generations` asset: what the model writes for each prompt. Any layer and pooling can reuse it."""

import numpy as np

from ops.job import Job
from ops.labels.labelling import load_labelling
from ops.labels.resumable import work_through
from ops.labels.settings import LabelsRecipe
from ops.labels.stored_prompts import StoredPrompts
from resources.store.manifest import Summary


def build(job: Job[LabelsRecipe]) -> Summary:
    prompts = StoredPrompts(job, with_observations=False)
    labelling = load_labelling(job.recipe.labeller, job.locations, job.execution, job.label_cache)
    generations = [
        g for _, g in work_through(job, prompts, labelling.generate, labelling.reproduces, "generations") if g
    ]
    prompts.write_generations(generations)
    return {
        "generations": len(prompts),
        "distinct_generations": len(generations),
        "mean_tokens": float(np.mean([len(generation.tokens) for generation in generations])),
    }
