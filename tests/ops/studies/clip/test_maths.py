"""Each part of the study against an obvious calculation."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from ops.algorithms.rainbow import MultiStep, RainbowUpdate, as_columns, project_distribution
from ops.algorithms.replay import PrioritisedReplayBuffer, Transition
from ops.envs.vector import ActionSpace, VectorStep
from ops.policies.flax_network import Outputs
from ops.policies.frame_networks import Encoder, RainbowNetwork, convolve, plain_convolution, split_for_cache
from ops.randomness import generator_for, key_for
from ops.studies.clip.alignment import AlignmentLoss, AlignmentTargets, permute_targets
from ops.studies.clip.clip_evaluation import seen_in_training, short_hashes
from ops.studies.clip.clip_latents import is_retrieved
from ops.studies.clip.envs import STRENGTHS, DisturbedEnv, disturb
from ops.studies.clip.report import shares_seen
from ops.studies.clip.settings import Disturbance, Targets
from ops.studies.clip.summary import similarity

RANDOM = np.random.default_rng(0)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(("log_scale", "scale"), [(1.0, np.e), (9.0, 100)])
def test_infonce_leaves_out_equal_descriptions_and_held_out_frames(log_scale, scale):
    groups, used = np.array([0, 1, 0, 2, 3, 1]), np.array([1, 1, 1, 1, 0, 1], bool)
    latents, embeddings = RANDOM.normal(size=(6, 4)), unit(RANDOM.normal(size=(4, 4)))[groups]
    scores, expected = torch.tensor(scale * unit(latents) @ embeddings.T), []
    for row in np.flatnonzero(used):
        among = [row, *(other for other in np.flatnonzero(used) if groups[other] != groups[row])]
        expected += [
            torch.nn.functional.cross_entropy(logits[row, among], torch.tensor(0)) for logits in (scores, scores.T)
        ]
    given = (
        Outputs(None, None, None, None, extra=(jnp.array(latents), log_scale)),
        AlignmentTargets(embeddings, groups, used),
    )
    assert AlignmentLoss(1, "infonce").loss(*given) == pytest.approx(np.mean(expected), rel=1e-4)
    assert AlignmentLoss(1, "cosine").loss(*given) == pytest.approx(
        1 - (scores.diag()[used] / scale).mean().item(), rel=1e-4
    )


def test_permuted_targets_are_the_same_ones_but_say_nothing_of_their_frames_and_stay_held_out():
    groups, used = np.arange(4000) % 4, np.arange(4000) >= 1000
    groups[~used] = 4
    dealt = jax.device_get(permute_targets(AlignmentTargets(np.eye(5)[groups], groups, used), generator_for("test")))
    np.testing.assert_array_equal(dealt.embeddings, np.eye(5)[dealt.groups])
    np.testing.assert_array_equal(dealt.is_used, used)
    assert np.bincount(dealt.groups[used]).tolist() == [750] * 4
    np.testing.assert_allclose(np.bincount(4 * groups[used] + dealt.groups[used]) / 3000, 1 / 16, atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "size", "stride"), [(42, 8, 4), (9, 4, 2), (5, 3, 1)])
def test_the_fast_convolution_and_its_gradients_equal_the_plain_one(side, size, stride):
    inputs = jnp.array(RANDOM.normal(size=(6, side, side, 3))), jnp.array(RANDOM.normal(size=(size, size, 3, 5)) / 20)
    fast, plain = (
        jax.value_and_grad(lambda x, w, convolution=convolution: jnp.sin(convolution(x, w, stride)).sum(), (0, 1))(
            *inputs
        )
        for convolution in (convolve, plain_convolution)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), fast, plain)


def test_an_encoder_in_uneven_parts_has_the_latents_and_gradients_of_a_whole_one(monkeypatch):
    encoder, frames = Encoder((36, 36, 3)), jnp.array(RANDOM.integers(256, size=(7, 36, 36, 3)), jnp.uint8)
    shapes, generator = jax.eval_shape(encoder.init, key_for("parts"), frames), generator_for("parts")
    params = jax.tree.map(lambda leaf: generator.normal(0, 0.06, leaf.shape).astype("f4"), shapes)

    def latents_and_gradients(params):
        latents, backward = jax.vjp(lambda params: encoder.apply(params, frames), params)
        return latents, backward(latents)

    whole = jax.jit(latents_and_gradients)(params)
    monkeypatch.setattr("ops.policies.frame_networks.VALUES_IN_A_PART", 1)
    assert [len(part) for part in split_for_cache(frames)] == [2, 2, 2, 1]
    split = jax.jit(lambda params: latents_and_gradients(params))(params)  # a new function, so it is traced again
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), split, whole)


@pytest.mark.parametrize(("level", "severity"), list(enumerate(["mild", "moderate", "hard", "severe"])))
def test_each_disturbance_has_its_stated_strength(level, severity):
    def disturbed(kind, frames):
        generators = [generator_for("test", row) for row in range(len(frames))]
        return disturb(frames, Disturbance(kinds=[kind], severity=severity), generators) / 255

    grey, line = np.full((200, 84, 84, 3), 128, np.uint8), np.zeros((1, 84, 84, 3), np.uint8)
    assert disturbed("noise", grey[:2]).std() == pytest.approx(STRENGTHS["noise"][level], rel=0.06)
    assert (disturbed("cutout", grey[:4]) == 0).mean() == pytest.approx(
        STRENGTHS["cutout"][level], abs=0.004
    )  # whole pixels
    line[:, 42] = 255
    spread = np.average((np.arange(84) - 42) ** 2, weights=disturbed("blur", line)[0, :, 0, 0]) ** 0.5
    assert spread == pytest.approx(STRENGTHS["blur"][level], rel=0.05)
    grey[:, :42] = 28
    factors = np.ptp(disturbed("contrast", grey), axis=(1, 2, 3)) * 255 / 100
    assert np.abs(factors - 1).max() == pytest.approx(STRENGTHS["contrast"][level], abs=0.02)


class Counter:
    """Pays its action, shows its step, and ends after 50."""

    actions, time_limit = ActionSpace(1000), 50

    def __init__(self, worlds):
        self.steps = np.zeros(worlds, np.uint8)

    def reset(self, slots):
        self.steps[slots] = 0
        return self.steps[slots, None, None, None] + np.zeros((8, 8, 3), np.uint8)

    def step(self, actions, slots):
        self.steps[slots] += 1
        frames, never = self.steps[slots, None, None, None] + np.zeros((8, 8, 3), np.uint8), np.zeros(len(slots), bool)
        return VectorStep(frames, actions.astype("f4"), never, self.steps[slots] == 50)


def test_actions_stick_and_frames_are_skipped_as_often_as_set_and_stacks_start_afresh():
    slots = np.arange(2000)
    sticky = DisturbedEnv(Counter(2000), Disturbance(sticky=0.25), 3, slots)
    sticky.reset(slots)
    assert (sticky.step(slots * 0 + 1, slots).rewards == 1).all()
    second = sticky.step(slots * 0 + 2, slots)
    assert (second.rewards == 1).mean() == pytest.approx(0.25, abs=0.03)
    assert second.observations[0, 0, 0, ::3].tolist() == [0, 1, 2]
    assert not sticky.reset(slots[:1]).any()

    inner = Counter(2000)
    skipping = DisturbedEnv(inner, Disturbance(frame_skip=3), 1, slots)
    inner.steps[:1000] = 49
    stepped = skipping.step(slots * 0 + 1, slots)
    assert stepped.truncated.tolist() == [True] * 1000 + [False] * 1000
    assert (stepped.rewards[:1000] == 1).all()
    np.testing.assert_array_equal(stepped.rewards[1000:], stepped.observations[1000:, 0, 0, 0])
    np.testing.assert_allclose(np.bincount(stepped.rewards[1000:].astype(int)) / 1000, [0, *[1 / 3] * 3], atol=0.05)


def test_a_worlds_disturbance_is_seeded_and_does_not_depend_on_its_batch():
    every = Disturbance(kinds=list(STRENGTHS))
    pair, alone = (DisturbedEnv(Counter(2), every, 1, seeds) for seeds in ([5, 6], [6, 0]))
    first, second = pair.reset(np.arange(2))
    np.testing.assert_array_equal(second, alone.reset(np.array([0]))[0])
    assert (first != second).any()


def test_training_saw_the_frames_that_it_acted_on_and_the_loss_none_that_was_held_out():
    frames = [np.full((8, 8, 3), step, np.uint8) for step in range(51)]  # the last ends the episode
    used = [frame for frame in frames[:50] if zlib.crc32(frame.tobytes()) >= 2**31]
    envs = DisturbedEnv(Counter(2), Disturbance(kinds="noise"), 2, [0, 1])
    seen = seen_in_training(envs, np.zeros((60, 2), int), Targets(target="image", held_out_share=0.5))
    for name, expected in (("starts", frames[:1]), ("frames", frames[:50]), ("targets", used)):
        assert set(seen[name]) == set(short_hashes(expected))
    measured = {"starts": short_hashes([frames[0]] * 3 + [frames[1]]), "frames": short_hashes([])}
    assert shares_seen(measured, seen) == {"starts": 0.75, "frames": None}


def test_the_projection_equals_the_papers_loop():
    support, probabilities = np.linspace(-2, 2, 9), RANDOM.dirichlet(np.ones(9), 4)
    returns, discounts, expected = np.array([0.5, -3, 0.3, 0]), np.array([0, 0.9, 0.81, 1]), np.zeros((4, 9))
    for row, atom in np.ndindex(4, 9):
        place = (np.clip(returns[row] + discounts[row] * support[atom], -2, 2) + 2) / 0.5
        expected[row, int(place)] += probabilities[row, atom] * (1 - place % 1)
        expected[row, min(int(place) + 1, 8)] += probabilities[row, atom] * (place % 1)
    np.testing.assert_allclose(project_distribution(probabilities, returns, discounts, support), expected, atol=1e-6)


@pytest.mark.slow
def test_rainbow_picks_with_the_online_network_values_with_the_target_and_explores_by_noise():
    frames, rows = RANDOM.integers(256, size=(16, 36, 36, 3), dtype=np.uint8), np.arange(16)
    update = RainbowUpdate(RainbowNetwork(3, (36, 36, 3), 5, 2.0, 0.5), 1e-3)
    noisy = [update.start(key_for("test", n), frames).params for n in (0, 1)]
    online, target = jax.tree.map_with_path(
        lambda path, leaf: np.zeros_like(leaf) if "_scale" in path[-1].key else np.asarray(leaf), noisy
    )
    batch = Transition(frames, rows % 3, np.full(16, 0.3), np.full(16, 0.9), frames)
    now, later = (jax.device_get(update.run_with_noise(params, frames, key_for("test"))) for params in (online, target))
    assert (now.logits.argmax(1) != later.logits.argmax(1)).any()
    wanted = project_distribution(
        np.exp(later.extra[rows, now.logits.argmax(1)]), batch.rewards, batch.discounts, np.linspace(-2, 2, 5)
    )
    expected = -(wanted * now.extra[rows, rows % 3]).sum(axis=1)
    np.testing.assert_allclose(update.losses(online, target, batch, key_for("test")), expected, rtol=1e-5)
    chosen = {
        np.asarray(update.run_with_noise(noisy[0], frames, key_for("noise", n)).logits)[0].argmax() for n in range(20)
    }
    assert len(chosen) > 1


@pytest.mark.parametrize(("terminated", "last_discounts"), [(True, [0, 0]), (False, [0.25, 0.5])])
def test_multi_step_returns_stop_at_an_episodes_end_and_priorities_set_the_odds(terminated, last_discounts):
    frame = np.zeros((1, 2), np.uint8)
    steps, replay = MultiStep(2, 0.5, frame), PrioritisedReplayBuffer(100, as_columns([]), exponent=1)
    for step, reward in enumerate([1, 2, 4, 8]):
        ends = np.array([step == 3 and terminated]), np.array([step == 3 and not terminated])
        replay.add(steps.push(frame + step, np.array([step]), VectorStep(frame + step + 1, np.array([reward]), *ends)))
    batch = steps.decompressed(replay[replay.sample(4, RANDOM, 1)[0]])
    assert batch.rewards.tolist() == [2, 4, 8, 8]
    assert batch.discounts.tolist() == [0.25, 0.25, *last_discounts]
    assert batch.next_observations[:, 0].tolist() == [2, 3, 4, 4]
    replay.prioritise(np.arange(4), np.array([3.0, 0, 0, 1]))
    rows, weights = replay.sample(4, RANDOM, 1)
    assert rows.tolist() == [0, 0, 0, 3]
    np.testing.assert_allclose(weights, [1 / 3] * 3 + [1], rtol=1e-4)


def test_similarity_ignores_rotation_and_scale_and_retrieval_accepts_an_equal_description():
    latents, rotation = RANDOM.normal(size=(500, 4)), np.linalg.qr(RANDOM.normal(size=(4, 4)))[0]
    assert similarity(latents, 3 * latents @ rotation + 1) == pytest.approx(1)
    assert similarity(latents, RANDOM.normal(size=(500, 4))) < 0.05
    assert similarity(latents, np.ones((500, 4))) is None
    assert is_retrieved(np.eye(2)[[0, 0, 0]], np.eye(2)[[0, 0, 1]], np.array([0, 0, 1])).tolist() == [True, True, False]
