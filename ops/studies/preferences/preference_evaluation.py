"""The `preference_evaluation` asset: one policy's true returns on the fixed worlds. `random/0` gives the scale."""

import numpy as np
import polars as pl

from ops.envs.make import open_pool
from ops.envs.vector import Pool
from ops.evaluation.playing import play_pool
from ops.evaluation.results import EPISODES
from ops.job import Job
from ops.policies.policy import policy_of
from ops.studies.preferences.settings import TrueReturnRecipe
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[TrueReturnRecipe]) -> Summary:
    recipe, device = job.recipe, job.execution.device
    policy = next((policy_of(checkpoint, device) for checkpoint in job.inputs), None)

    def open_worlds(seeds: list[int]) -> Pool:
        return open_pool(recipe.env, job.locations, seeds, device=device)

    actions = open_worlds([0]).actions

    def choose(observations: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
        if policy is None:
            return np.concatenate([actions.random(generator, 1) for generator in generators])
        return policy.choose(observations, None if recipe.evaluation.actions == "greedy" else generators)

    table = pl.DataFrame(play_pool(open_worlds, choose, recipe.evaluation, recipe.training_seed))
    write_table(job.output / EPISODES, table)
    return {"episodes": len(table), "mean": float(table["return"].to_numpy().mean())}
