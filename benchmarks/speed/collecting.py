"""Steps a second of building a shard, against the game alone. A round is one shard's steps."""

import itertools
import shutil

import jax

from benchmarks.speed.plain_game import plain_game
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload


def baseline(workload: Workload) -> Rounds:
    """Random actions in one compiled loop. No world is ever reset, and only the last observation is kept."""
    experiment = workload.experiment()
    game = plain_game(experiment.env.name)
    worlds = experiment.dataset.num_envs
    steps = experiment.dataset.steps_per_shard

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        actions = jax.random.randint(key, (worlds,), 0, game.num_actions)
        return jax.vmap(game.step)(jax.random.split(key, worlds), carry[1], actions)[:2], None

    play = jax.jit(lambda start, key: jax.lax.scan(step, start, jax.random.split(key, steps // worlds))[0])
    start = jax.jit(jax.vmap(game.reset))(jax.random.split(jax.random.PRNGKey(0), worlds))
    for number in itertools.count():
        jax.block_until_ready(play(start, jax.random.PRNGKey(number)))
        yield steps


def craftline(workload: Workload) -> Rounds:
    """The whole asset: loading the policy, making worlds, acting, writing, checksums and checks."""
    for number in itertools.count(workload.experiment().dataset.shards):
        shard = workload.artifact("trajectories", str(number), f"dataset.shards={number + 1}")
        shutil.rmtree(shard.path)
        yield shard.manifest.summary["steps"]
