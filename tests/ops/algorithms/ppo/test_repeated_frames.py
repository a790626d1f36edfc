from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ops.algorithms.ppo import repeated_frames
from ops.algorithms.ppo.ppo import PpoUpdate, Rollout
from ops.algorithms.settings import UpdateSettings
from ops.policies.frame_networks import FramePolicy

SHAPE = (36, 36, 3)
STEPS, WORLDS = 32, 4


@dataclass(frozen=True)
class Pull:
    weight: float = 1.0

    def loss(self, outputs, targets):
        projections, log_scale = outputs.extra
        return log_scale * ((projections - targets) ** 2).mean()


def rollout_of_few_frames():
    generator = np.random.default_rng(0)
    frames = generator.integers(0, 256, (5, *SHAPE), np.uint8)
    numbers = generator.normal(size=(3, STEPS, WORLDS)).astype(np.float32)
    never = np.zeros((STEPS, WORLDS), bool)
    return Rollout(
        observations=frames[generator.integers(0, 5, (STEPS, WORLDS))],
        actions=generator.integers(0, 3, (STEPS, WORLDS), np.int32),
        log_probs=np.full((STEPS, WORLDS), -1.1, np.float32),
        values=numbers[0],
        rewards=numbers[1],
        next_values=numbers[2],
        terminated=never,
        truncated=never,
        targets=generator.normal(size=(STEPS, WORLDS, 2)).astype(np.float32),
    )


def test_frames_are_alike_only_if_every_byte_is():
    frames = np.zeros((4, *SHAPE), np.uint8)
    frames[[1, 3], -1, -1, -1] = 1
    assert repeated_frames.first_rows_alike(frames).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("steps", "kinds", "padded"), [(128, 5, 16), (128, 17, 32), (130, 130, 130)])
def test_each_step_finds_its_own_frame_among_the_distinct_ones(steps, kinds, padded):
    first_rows = np.random.default_rng(0).permutation(steps) % kinds * 3
    distinct = repeated_frames.distinct_rows(first_rows)
    assert len(distinct.rows) == padded
    assert distinct.rows[distinct.positions].tolist() == first_rows.tolist()


@pytest.mark.slow
def test_an_update_on_the_distinct_frames_is_the_update_on_all(monkeypatch):
    settings = UpdateSettings(total_steps=1280, num_envs=WORLDS, rollout_steps=STEPS, minibatches=1, epochs=2)
    update = PpoUpdate(FramePolicy(3, SHAPE, target_width=2), settings, auxiliary=Pull())
    rollout = rollout_of_few_frames()
    key = jax.random.PRNGKey(0)
    start = update.start(key, jnp.asarray(rollout.observations[0]))
    frames_read = []
    plain_loss = PpoUpdate.loss

    def counting_loss(self, params, batch):
        frames_read.append(len(batch.observations))
        return plain_loss(self, params, batch)

    monkeypatch.setattr(PpoUpdate, "loss", counting_loss)
    quick_state, quick_metrics = update.update(start, rollout, key)
    monkeypatch.setattr(repeated_frames, "MIN_MINIBATCH", 1000)
    plain_state, plain_metrics = update.update(start, rollout, key)

    assert frames_read == [16, 128]
    quick_leaves = jax.tree.leaves((quick_state, quick_metrics))
    for quick, plain in zip(quick_leaves, jax.tree.leaves((plain_state, plain_metrics)), strict=True):
        np.testing.assert_allclose(quick, plain, atol=1e-5, rtol=1e-4)
