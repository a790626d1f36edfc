import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ops.algorithms.ppo.ppo import PpoUpdate, Rollout, estimate_advantages
from ops.algorithms.ppo.settings import PpoSettings
from ops.policies.flax_network import ActorCritic, forward
from ops.randomness import key_for
from ops.studies.skills.experts import Experts, ExpertsUpdate, split_by_task

EXPERT = ActorCritic(action_count=3, width=8, depth=1)
EXPERTS = Experts(EXPERT, ("a", "b", "a", "c"))
UPDATE = ExpertsUpdate(EXPERTS, PpoUpdate(EXPERT, PpoSettings(num_envs=4, rollout_steps=8, anneal=False)), {})


def observations_at(positions):
    seen = np.random.default_rng(0).normal(size=(*np.shape(positions), 5))
    return jnp.asarray(np.concatenate([seen, np.asarray(positions)[..., None]], axis=-1), jnp.float32)


def rollout_at(positions, rewards):
    seen, zeros = observations_at(positions), jnp.zeros_like(rewards)
    never = zeros.astype(bool)
    return Rollout(seen[:-1], zeros.astype(int), zeros - 1, zeros, rewards, zeros, never, never, None, seen[-1])


@pytest.mark.slow
@pytest.mark.parametrize("positions", [[0] * 9, [3, 0, 1, 1, 2, 4, 0, 1, 3], [1]])
def test_each_world_gets_its_own_experts_answer(positions):
    seen = observations_at(positions)
    params = UPDATE.start(key_for("test"), seen).params
    outputs = forward(EXPERTS, params, seen)
    for row, position in enumerate(positions):
        alone = forward(EXPERT, params["abacc"[position]], seen[row, :-1])
        np.testing.assert_allclose(outputs.logits[row], alone.logits, atol=1e-6)
        np.testing.assert_allclose(outputs.values[row], alone.values, atol=1e-6)


def test_an_expert_is_not_credited_with_the_next_tasks_reward():
    rollout = rollout_at([[0], [0], [1], [1], [1]], jnp.array([[0.0], [1], [0], [100]]))
    assert estimate_advantages(split_by_task(rollout), 1, 1).ravel().tolist() == [1, 1, 100, 100]
    assert estimate_advantages(rollout, 1, 1).ravel().tolist() == [101, 101, 100, 100]


def test_only_the_experts_that_played_are_changed():
    rollout = rollout_at(np.tile([0, 0, 2, 3], (9, 1)), jnp.ones((8, 4)))
    before = UPDATE.start(key_for("test"), rollout.last_observations)
    after, _ = UPDATE.update(before, rollout, key_for("update"))
    is_same = {
        name: jax.tree.all(jax.tree.map(np.array_equal, before.params[name], after.params[name])) for name in "abc"
    }
    assert is_same == {"a": False, "b": True, "c": False}
