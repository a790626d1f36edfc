"""The benchmarks `evaluation` and `small-evaluation` measure episodes a second, for the policy of the arm `baseline`.

Episodes differ in length, so each side's steps are counted, and divided by the length of the mean episode.
"""

import shutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.speed.plain_game import plain_game
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.evaluation.settings import EPISODES
from ops.randomness import key_for
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS, read_tensors

_BASELINE_WORLDS = 16


class _EpisodeSoFar(NamedTuple):
    key: jax.Array
    observation: jax.Array
    state: Any
    goes_on: jax.Array | bool
    steps: jax.Array | int


def _mean_episode_length(workload: Workload) -> float:
    return read_table(workload.artifact("evaluation", "baseline/0"), EPISODES)["length"].mean()


def baseline(workload: Workload) -> Rounds:
    """Play one world at a time, with the whole episode in one compiled loop.

    Its rate doesn't depend on how many worlds it plays, so it plays only the first few.
    """
    experiment = workload.experiment()
    game = plain_game(experiment.env.name)
    settings = experiment.evaluation
    weights = jax.device_put(read_tensors(workload.artifact("awr_policy", "baseline/0"), WEIGHTS))
    layers = ["observation", *(f"hidden.{number}" for number in range(experiment.awr.depth - 1)), "output"]

    @jax.jit
    def episode_length(weights: dict, key: jax.Array) -> jax.Array:
        def step(episode: _EpisodeSoFar) -> _EpisodeSoFar:
            key, action_key, step_key = jax.random.split(episode.key, 3)
            action = jax.random.categorical(action_key, _actor_logits(weights, layers, episode.observation))
            observation, state, _, done, _ = game.step(step_key, episode.state, action)
            steps = episode.steps + 1
            return _EpisodeSoFar(key, observation, state, ~done & (steps < settings.max_steps), steps)

        observation, state = game.reset(jax.random.fold_in(key, 0))
        start = _EpisodeSoFar(key, observation, state, goes_on=True, steps=0)
        return jax.lax.while_loop(lambda episode: episode.goes_on, step, start).steps

    world_count = min(_BASELINE_WORLDS, settings.episodes)
    keys = [key_for("evaluation world", settings.seed, world) for world in range(world_count)]
    mean_length = _mean_episode_length(workload)
    while True:
        yield sum(int(episode_length(weights, key)) for key in keys) / mean_length


def _actor_logits(weights: dict, layers: list[str], observation: jax.Array) -> jax.Array:
    """Return the logits (actions,) for one observation (size,). Every layer but the last is followed by tanh."""

    def linear(layer: str, inputs: jax.Array) -> jax.Array:
        return weights[f"actor.{layer}.weight"] @ inputs + weights[f"actor.{layer}.bias"]

    features = observation
    for layer in layers[:-1]:
        features = jnp.tanh(linear(layer, features))
    return linear(layers[-1], features)


def craftline(workload: Workload, *overrides: str) -> Rounds:
    """Build the asset `evaluation` again in each round, with its checks and checksums."""
    mean_length = _mean_episode_length(workload)
    while True:
        shutil.rmtree(workload.artifact("evaluation", "baseline/0", *overrides).path)
        evaluation = workload.artifact("evaluation", "baseline/0", *overrides)
        yield read_table(evaluation, EPISODES)["length"].sum() / mean_length


def craftline_on_few(workload: Workload) -> Rounds:
    """Evaluate with all the worlds side by side, as by default, so that each waits for the longest episode."""
    if workload.is_quick:
        return craftline(workload)
    return craftline(workload, "evaluation={episodes: 32, num_envs: 32}")
