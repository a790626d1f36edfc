"""Episodes a second of the `baseline` arm's policy, on the same worlds."""

import shutil

import jax
import jax.numpy as jnp

from benchmarks.speed.plain_game import plain_game
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.evaluation.settings import EPISODES
from ops.randomness import key_for
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS, read_tensors

BASELINE_WORLDS = 16


def mean_length(workload: Workload) -> float:
    return read_table(workload.artifact("evaluation", "baseline/0"), EPISODES)["length"].mean()


def baseline(workload: Workload) -> Rounds:
    """One world at a time, with the whole episode in one compiled loop.

    Its rate doesn't depend on how many it plays, so it plays a few, and counts their steps in mean episodes.
    """
    experiment = workload.experiment()
    game = plain_game(experiment.env.name)
    settings = experiment.evaluation
    weights = jax.device_put(read_tensors(workload.artifact("awr_policy", "baseline/0"), WEIGHTS))
    layers = ["observation", *(f"hidden.{number}" for number in range(experiment.awr.depth - 1)), "output"]

    @jax.jit
    def play(weights: dict, key: jax.Array) -> jax.Array:
        def step(carry: tuple) -> tuple:
            key, features, state, _, steps = carry
            key, action_key, step_key = jax.random.split(key, 3)
            for layer in layers:
                logits = weights[f"actor.{layer}.weight"] @ features + weights[f"actor.{layer}.bias"]
                features = jnp.tanh(logits)
            observation, state, _, done, _ = game.step(step_key, state, jax.random.categorical(action_key, logits))
            return key, observation, state, ~done & (steps + 1 < settings.max_steps), steps + 1

        start = key, *game.reset(jax.random.fold_in(key, 0)), True, 0
        return jax.lax.while_loop(lambda carry: carry[3], step, start)[4]

    keys = [key_for("evaluation world", settings.seed, n) for n in range(min(BASELINE_WORLDS, settings.episodes))]
    length = mean_length(workload)
    while True:
        yield sum(int(play(weights, key)) for key in keys) / length


def craftline(workload: Workload, *overrides: str) -> Rounds:
    """The whole asset."""
    length = mean_length(workload)
    while True:
        shutil.rmtree(workload.artifact("evaluation", "baseline/0", *overrides).path)
        yield read_table(workload.artifact("evaluation", "baseline/0", *overrides), EPISODES)["length"].sum() / length


def craftline_on_few(workload: Workload) -> Rounds:
    """The default: as many slots as worlds, so every slot waits for the longest episode."""
    return craftline(workload, *(() if workload.is_quick else ("evaluation={episodes: 32, num_envs: 32}",)))
