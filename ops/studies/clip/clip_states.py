"""The `clip_states` asset holds states from random play, on which every arm's latents are compared.

An *arm* is one agent of the CLIP study, and a *latent* is its last hidden layer. A state's *target* is a frozen
encoder's embedding of its description or frame. Its *facts* are numbers, such as a position, that a linear *probe* will
try to read from the latents. A *world* is one copy of the game.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from ops.algorithms.host_envs import HostEnvs
from ops.envs.make import seeds_for
from ops.envs.settings import has_descriptions
from ops.envs.vector import Description
from ops.job import Job, Trial
from ops.randomness import generator_for
from ops.studies.clip.alignment import TrueState, embed_states, true_states
from ops.studies.clip.embedding import Embedder, content_hash
from ops.studies.clip.envs import open_frame_envs
from ops.studies.clip.settings import FACTS, STATES, Disturbance, StatesRecipe
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import write_tensors

_MAX_WORLDS = 32


class _ProbeState(NamedTuple):
    world: int
    observation: np.ndarray  # (H, W, 3 * stack), undisturbed
    true_state: TrueState
    description: Description | None  # None if the game has none


def build(job: Job[StatesRecipe]) -> Summary:
    """Play at random, and store each distinct state's observation, target and facts."""
    states = _play_at_random(job.recipe, job.locations, job.execution.device)
    targets = embed_states([state.true_state for state in states], Embedder.for_job(job, job.recipe.encoder))

    tensors = {name: np.asarray(array) for name, array in targets._asdict().items()}
    tensors["observations"] = np.stack([state.observation for state in states])
    write_tensors(job.output / STATES, tensors)
    write_table(job.output / FACTS, pl.DataFrame([_facts_row(state) for state in states]))
    return {
        "states": len(states),
        "held_out": int((~targets.is_used).sum()),
        "targets": int(targets.groups.max()) + 1,
    }


def _play_at_random(recipe: StatesRecipe, locations: Locations, device: str) -> list[_ProbeState]:
    """Return each distinct frame's state once, or a probe would be tested on states that it was fitted to."""
    world_count = min(_MAX_WORLDS, recipe.probe_states)
    seeds = seeds_for("probe world", 0, range(world_count))
    generator = generator_for("probe actions")
    envs = open_frame_envs(recipe.env, locations, device, recipe.frames, Disturbance(), seeds, recipe.unseen_levels)
    worlds = HostEnvs(envs, world_count)

    states_by_frame: dict[str, _ProbeState] = {}
    for _ in range(recipe.probe_states // world_count):
        descriptions = envs.describe(worlds.slots) if has_descriptions(recipe.env.name) else None
        for slot, true_state in enumerate(true_states(envs, worlds.slots, recipe.alignment)):
            state = _ProbeState(
                slot, worlds.observations[slot], true_state, descriptions[slot] if descriptions else None
            )
            states_by_frame.setdefault(content_hash(envs.clean_frames[slot]), state)
        worlds.step(envs.actions.sample(generator, world_count))
    return list(states_by_frame.values())


def _facts_row(state: _ProbeState) -> dict[str, str | float]:
    if state.description is None:
        return {"world": state.world}
    return {"world": state.world, "description": state.description.text, **state.description.facts}


def try_out(trial: Trial[StatesRecipe]) -> None:
    """Refuse a description that is too long for the encoder before any arm trains, if random play meets one."""
    recipe = trial.recipes[0]
    encoder = Embedder(recipe.encoder, trial.locations, trial.execution).load_encoder()
    if recipe.alignment.target == "text":
        states = _play_at_random(recipe, trial.locations, trial.execution.device)
        encoder.check_texts([str(state.true_state.content) for state in states])
