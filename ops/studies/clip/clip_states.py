"""The `clip_states` asset: states from random play, on which every arm's latents are compared."""

from typing import Any

import numpy as np
import polars as pl

from ops.algorithms.host_envs import HostEnvs
from ops.envs.make import seeds_for
from ops.envs.settings import has_descriptions
from ops.job import Job, Trial
from ops.randomness import generator_for
from ops.studies.clip.alignment import TrueState, targets_of, true_states
from ops.studies.clip.embedding import Embedder, key_of
from ops.studies.clip.envs import open_frames
from ops.studies.clip.settings import STATES, Disturbance, StatesRecipe
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import write_tensors

FACTS, WORLDS = "facts.parquet", 32


def build(job: Job[StatesRecipe]) -> Summary:
    observations, states, rows = zip(*_play(job.recipe, job.locations, job.execution.device), strict=True)
    target = targets_of(states, Embedder.for_job(job, job.recipe.encoder))
    arrays = {name: np.asarray(part) for name, part in target._asdict().items()}
    write_tensors(job.output / STATES, arrays | {"observations": np.stack(observations)})
    write_table(job.output / FACTS, pl.DataFrame(rows))
    return {"states": len(rows), "held_out": int((~target.is_used).sum()), "targets": int(target.groups.max()) + 1}


def _play(
    recipe: StatesRecipe, locations: Locations, device: str
) -> list[tuple[np.ndarray, TrueState, dict[str, Any]]]:
    """Each distinct frame's observation, target and facts."""
    count = min(WORLDS, recipe.probe_states)
    seeds = seeds_for("probe world", 0, range(count))
    generator = generator_for("probe actions")
    envs = open_frames(recipe.env, locations, device, recipe.frames, Disturbance(), seeds, recipe.unseen_levels)
    worlds = HostEnvs(envs, count)
    found: dict[str, Any] = {}
    for _ in range(recipe.probe_states // count):
        about = envs.describe(worlds.slots) if has_descriptions(recipe.env.name) else [None] * count
        for slot, state in enumerate(true_states(envs, worlds.slots, recipe.alignment)):
            facts = {"description": told.text, **told.facts} if (told := about[slot]) else {}
            # Each frame once, or a probe would be tested on states that it was fitted to.
            found.setdefault(key_of(envs.clean[slot]), (worlds.observations[slot], state, {"world": slot, **facts}))
        worlds.step(envs.actions.random(generator, count))
    return list(found.values())


def try_out(trial: Trial[StatesRecipe]) -> None:
    """Finds a description that is too long before any arm trains, if random play meets one."""
    recipe, locations, execution = trial.recipes[0], trial.locations, trial.execution
    encoder = Embedder(recipe.encoder, locations, execution).encoder
    if recipe.alignment.target == "text":
        encoder.check_texts([str(state.item) for _, state, _ in _play(recipe, locations, execution.device)])
