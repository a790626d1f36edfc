"""The benchmark `collecting` measures steps a second in building a shard, against the game alone.

`collecting-limit` measures how near to the game alone any collecting could come.
"""

import functools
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


def limit(workload: Workload) -> Rounds:
    """Do only what no collecting can leave out, in one compiled loop: act, step the game, and replace ended worlds."""
    from ops.envs.loading import load_environment
    from ops.envs.worlds import JaxVectorEnv, WorldBatch, step_and_replace
    from ops.policies.card import PolicyCard
    from ops.policies.flax_actor import load_flax_actor
    from ops.policies.sparsity import forward_sparsely
    from ops.randomness import key_for

    experiment = workload.experiment()
    env = load_environment(experiment.env, {})
    checkpoint = workload.artifact("ppo_policy")
    actor = load_flax_actor(checkpoint, PolicyCard.read(checkpoint), "auto", snapshot=-1)
    world_count = experiment.dataset.num_envs
    steps = experiment.dataset.steps_per_shard

    def step_all(params: dict, worlds: WorldBatch, key: jax.Array) -> tuple[WorldBatch, None]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        logits = forward_sparsely(actor.network, params, worlds.observations).logits
        actions = jax.random.categorical(action_key, logits)
        return step_and_replace(env, None, worlds.states, actions, step_key, reset_key).worlds, None

    @jax.jit
    def play(params: dict, worlds: WorldBatch, key: jax.Array) -> WorldBatch:
        step_keys = jax.random.split(key, steps // world_count)
        last_worlds, _ = jax.lax.scan(functools.partial(step_all, params), worlds, step_keys)
        return last_worlds

    for round_number in itertools.count():
        world_keys = [key_for("limit world", round_number, slot) for slot in range(world_count)]
        first_worlds = JaxVectorEnv(env, world_keys).batch
        jax.block_until_ready(play(actor.params, first_worlds, jax.random.PRNGKey(round_number)))
        yield steps
