"""Episodes a second of the `baseline` arm's policy, on the same worlds."""

import functools
import shutil

import jax
import jax.numpy as jnp

from benchmarks.speed.plain_game import plain_game
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.evaluation.results import EPISODES
from ops.policies.card import WEIGHTS
from ops.randomness import key_for
from resources.store.tables import read_table
from resources.store.tensors import read_tensors

BASELINE_WORLDS = 16


def mean_length(workload: Workload) -> float:
    return read_table(workload.artifact("evaluation", "baseline/0"), EPISODES)["length"].mean()


def baseline(workload: Workload) -> Rounds:
    """One world at a time, with the policy and the game in one jitted step.

    Its rate doesn't depend on how many it plays, so it plays a few, and counts their steps in mean episodes.
    """
    experiment = workload.experiment()
    game, settings = plain_game(experiment.env.name), experiment.evaluation
    weights = jax.device_put(read_tensors(workload.artifact("awr_policy", "baseline/0"), WEIGHTS))
    layers = ["observation", *(f"hidden.{number}" for number in range(experiment.awr.depth - 1)), "output"]

    @functools.partial(jax.jit, donate_argnums=3)
    def step(weights: dict, key: jax.Array, observation: jax.Array, state: object) -> tuple:
        key, action_key, step_key = jax.random.split(key, 3)
        for layer in layers:
            logits = weights[f"actor.{layer}.weight"] @ observation + weights[f"actor.{layer}.bias"]
            observation = jnp.tanh(logits)
        return key, *game.step(step_key, state, jax.random.categorical(action_key, logits))[:4]

    reset = jax.jit(lambda key: game.reset(jax.random.fold_in(key, 0)))
    length = mean_length(workload)
    while True:
        steps = 0
        for number in range(min(BASELINE_WORLDS, settings.episodes)):
            observation, state = reset(key := key_for("evaluation world", settings.seed, number))
            for _ in range(settings.max_steps):
                key, observation, state, _, done = step(weights, key, observation, state)
                steps += 1
                if done:
                    break
        yield steps / length


def craftline(workload: Workload, *overrides: str) -> Rounds:
    """The whole asset."""
    length = mean_length(workload)
    while True:
        shutil.rmtree(workload.artifact("evaluation", "baseline/0", *overrides).path)
        yield read_table(workload.artifact("evaluation", "baseline/0", *overrides), EPISODES)["length"].sum() / length


def craftline_on_few(workload: Workload) -> Rounds:
    """The default: as many slots as worlds, so every slot waits for the longest episode."""
    return craftline(workload, *(() if workload.is_quick else ("evaluation={episodes: 32, num_envs: 32}",)))
