import jax
import numpy as np
import pytest

from ops.algorithms.ppo.ppo import PpoUpdate, Rollout
from ops.algorithms.ppo.settings import PpoSettings
from ops.policies.flax_network import ActorCritic, forward
from ops.policies.sparsity import columns_to_train, forward_sparsely
from ops.randomness import key_for

SIZE, NETWORK = 2048, ActorCritic(3, 8, 2)
UPDATE = PpoUpdate(NETWORK, PpoSettings(num_envs=4, rollout_steps=8, total_steps=320, learning_rate=3e-3))


def rollout_on(columns, seed=0):
    generator, observations = np.random.default_rng(seed), np.zeros((8, 4, SIZE), np.float32)
    shape = (8, 4, len(columns))
    draws = generator.normal(size=shape)
    observations[..., columns] = np.where(generator.random(shape) < 0.3, draws, 0)
    values, rewards, next_values = generator.normal(size=(3, 8, 4)).astype(np.float32)
    actions, log_probs, ended = generator.integers(3, size=(8, 4)), np.full((8, 4), -1.1), np.zeros((8, 4), bool)
    return Rollout(observations, actions, log_probs, values, rewards, next_values, ended, ended)


@pytest.mark.parametrize("set_columns", [0, 40, SIZE // 8, SIZE // 8 + 1, SIZE])
def test_acting_on_the_set_columns_equals_the_dense_pass(set_columns):
    observations = np.zeros((4, SIZE), np.float32)
    observations[:, :set_columns] = np.random.default_rng(0).normal(size=(4, set_columns))
    params = UPDATE.start(key_for("weights"), observations).params
    sparse, dense = (way(NETWORK, params, jax.device_put(observations))[:2] for way in (forward_sparsely, forward))
    np.testing.assert_allclose(np.column_stack(sparse), np.column_stack(dense), atol=1e-5)


@pytest.mark.slow
def test_training_the_columns_seen_so_far_equals_training_all():
    # The first rollout's columns are never set again, but Adam's momentum still moves their weights.
    rollouts = [rollout_on(range(1900, 2000)), rollout_on(range(500, 700), 1), rollout_on(range(SIZE), 2)]
    sparse = dense = UPDATE.start(key_for("weights"), rollouts[0].observations)
    widths = []
    for rollout in rollouts:
        columns = columns_to_train(sparse.optimiser_state, rollout.observations)
        widths.append(None if columns is None else len(columns))
        sparse, _ = UPDATE.update(sparse, rollout, key_for("order"))
        dense, _ = UPDATE.update_densely(dense, rollout, key_for("order"))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), sparse, dense)
    assert widths == [256, 512, None]
