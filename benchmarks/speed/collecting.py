"""The benchmark `collecting` measures steps a second in building a shard, against the game alone."""

import itertools
import shutil

import jax

from benchmarks.speed.plain_game import plain_game
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload


def baseline(workload: Workload) -> Rounds:
    """Take a shard's worth of random actions in one compiled loop, with no resets and nothing stored."""
    experiment = workload.experiment()
    game = plain_game(experiment.env.name)
    world_count = experiment.dataset.num_envs
    steps = experiment.dataset.steps_per_shard

    def step_all(worlds: tuple, key: jax.Array) -> tuple[tuple, None]:
        _, states = worlds
        actions = jax.random.randint(key, (world_count,), 0, game.num_actions)
        observations, states, *_ = jax.vmap(game.step)(jax.random.split(key, world_count), states, actions)
        return (observations, states), None

    @jax.jit
    def play(worlds: tuple, key: jax.Array) -> tuple:
        last_worlds, _ = jax.lax.scan(step_all, worlds, jax.random.split(key, steps // world_count))
        return last_worlds

    first_worlds = jax.jit(jax.vmap(game.reset))(jax.random.split(jax.random.PRNGKey(0), world_count))
    for round_number in itertools.count():
        jax.block_until_ready(play(first_worlds, jax.random.PRNGKey(round_number)))
        yield steps


def craftline(workload: Workload) -> Rounds:
    """Build one more shard, which means loading the policy, making worlds, acting, writing, checksums and checks."""
    for shard_number in itertools.count(workload.experiment().dataset.shards):
        shard = workload.artifact("trajectories", str(shard_number), f"dataset.shards={shard_number + 1}")
        shutil.rmtree(shard.path)
        yield shard.manifest.summary["steps"]
