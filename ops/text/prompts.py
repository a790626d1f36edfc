"""The `prompts` asset: the prompt of each labelled step."""

import numpy as np
import polars as pl

from ops.envs.loading import load_environment
from ops.job import Job
from ops.labels.files import PROMPTS
from ops.labels.schedule import labelled_steps
from ops.text.settings import PromptsRecipe
from ops.text.template import load_template
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.trajectories import Trajectories


def build(job: Job[PromptsRecipe]) -> Summary:
    shard = Trajectories(job.one("trajectories"))
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    template = load_template(job.recipe.labeller.template, job.locations)
    parts = []
    with job.progress(len(shard), "episodes") as advance:
        for block in shard.blocks():
            lengths = shard.lengths[block.start : block.stop]
            episodes, steps = labelled_steps(lengths, job.recipe.labeller.every)
            first_rows = np.cumsum(lengths + 1) - (lengths + 1)
            observations = shard.codec.unpack(shard.packed(block).take(first_rows[episodes] + steps))
            prompts = template.render(env.describe(observations))
            parts.append(pl.DataFrame({"episode": episodes + block.start, "step": steps, "prompt": prompts}))
            advance(len(block))
    table = pl.concat(parts)
    write_table(job.output / PROMPTS, table)
    return {"prompts": len(table), "distinct_prompts": table["prompt"].n_unique()}
