import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from ops.algorithms.ppo.bonuses import RIDGE, elliptical_bonuses
from ops.algorithms.ppo.ppo import Rollout, RolloutState, ScanCollector, estimate_bonus_advantages
from ops.algorithms.ppo.ppo_policy import PpoTrainer
from ops.algorithms.ppo.settings import PpoSettings
from ops.envs.worlds import JaxVectorEnv, replay
from ops.policies.distributions import log_prob_of
from ops.policies.flax_network import ActorCritic, Gru, forward
from ops.randomness import key_for
from pipeline import load_policy, open_trajectories
from resources.store.tables import read_table
from tests.helpers import TOYS, build, toy_environment

SMALL = {"num_envs": 16, "rollout_steps": 16, "minibatches": 4, "width": 16, "depth": 2, "learning_rate": 3e-3}
UNLABELLED = ("dataset.labelled=false", "awr={arms: [baseline], seeds: [0]}")


def curve_of(env, seed=0, **settings):
    trainer = PpoTrainer(env, PpoSettings(**SMALL | settings), seed)
    for _ in range(trainer.settings.updates):
        trainer.train_once()
    return trainer.curve


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "low", "high"), [(16, 0.9, 1), (0, 0.3, 0.7)])
def test_only_an_agent_with_memory_recalls_the_cue(tmp_path, memory, low, high):
    ppo = SMALL | {"memory": memory, "total_steps": 15_360}
    study = (f"env.name={TOYS}:Recall", f"ppo={ppo}", "evaluation={episodes: 100, num_envs: 16}", *UNLABELLED)
    built = build(tmp_path, *study, until="evaluation")
    assert low <= built["evaluation[ppo/0]"].manifest.summary["mean"] <= high
    assert low <= built["trajectories[0]"].manifest.summary["mean_finished_return"] <= high


def test_the_gru_equals_torchs_and_clears_between_episodes():
    generator, gru = np.random.default_rng(0), Gru(5)
    inputs, ended = generator.normal(size=(2, 7, 3)).astype("f"), np.arange(14).reshape(2, 7) == 3
    params = gru.init(key_for("weights"), inputs, None, ended)["params"]
    params = jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype("f"), params)
    states, _ = gru.apply({"params": params}, inputs, None, ended)

    twin, projection = torch.nn.GRU(3, 5).requires_grad_(False), params["inputs"]
    for weight, array in zip(
        twin.parameters(), (projection["kernel"], params["kernel"], projection["bias"], params["bias"]), strict=True
    ):
        weight[:] = torch.tensor(array.T)
    for world, steps in ((0, slice(0, 4)), (0, slice(4, 7)), (1, slice(0, 7))):
        np.testing.assert_allclose(states[world, steps], twin(torch.tensor(inputs[world, steps]))[0], atol=1e-5)


@pytest.mark.slow
def test_the_update_sees_the_memory_that_the_collector_had():
    env, network = toy_environment("Signs", time_limit=5), ActorCritic(3, 8, 2, memory=6)
    worlds = JaxVectorEnv(env, [key_for("test", slot) for slot in range(8)]).batch
    params = jax.tree.map(lambda leaf: 3 * leaf, network.init(key_for("weights"), worlds.observations)["params"])
    playing = RolloutState(worlds, jnp.zeros(8), jnp.zeros((8, network.memory)))
    for number in range(2):  # the second starts in mid-episode
        playing, rollout, _ = ScanCollector(env, network, 7, None).collect(params, playing, key_for("go", number))
    again = forward(network, params, rollout.observations.swapaxes(0, 1), rollout.memory, rollout.ended.T)
    assert rollout.memory.any()
    np.testing.assert_allclose(again.values.T, rollout.values, atol=1e-4)
    np.testing.assert_allclose(log_prob_of(again.logits, rollout.actions.T).T, rollout.log_probs, atol=1e-5)


@functools.cache
def furthest_cell(bonus):
    """That any training episode reached, on average over seeds."""
    env, settings = toy_environment("Corridor", time_limit=32), {"total_steps": 25_600, "bonus_weight": 0.1}
    curves = [curve_of(env, seed, bonus=bonus, **settings) for seed in range(5)]
    return np.mean([sum(any(p[f"reached_{cell}"] for p in curve) for cell in env.spec.floors) for curve in curves])


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["rnd", "icm", "e3b"])
def test_a_bonus_explores_further_than_plain_ppo(bonus):
    assert furthest_cell(bonus) > furthest_cell("none") + 2


def test_elliptical_bonuses_match_an_inverted_matrix():
    features, ended = np.random.default_rng(0).normal(size=(12, 1, 4)), np.arange(12)[:, None] == 6
    expected = [
        0 if ended[t, 0] else phi @ np.linalg.inv(earlier.T @ earlier + RIDGE * np.eye(4)) @ phi
        for t, phi in enumerate(features[:, 0])
        for earlier in [features[0 if t < 6 else 6 : t, 0]]
    ]
    bonuses, _ = elliptical_bonuses(features, ended, jnp.eye(4)[None] / RIDGE)
    np.testing.assert_allclose(bonuses[:, 0], expected, rtol=1e-3)


def test_a_bonus_with_its_own_values_runs_on_across_episodes():
    ones, zeros = np.ones((3, 1)), np.zeros((3, 1))
    rollout = Rollout(*[None] * 6, ones > 0, zeros > 0, bonuses=ones, bonus_values=zeros, last_bonus_values=8 * ones[0])
    np.testing.assert_allclose(estimate_bonus_advantages(rollout, 0.5, 1)[:, 0], [2.75, 3.5, 5])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "low", "high"), [("PictureSigns", 0.9, 1), ("UnpaidPictureSigns", 0, 0.5)])
def test_ppo_learns_from_frames_only_what_pays(name, low, high):
    trainer = PpoTrainer(
        toy_environment(name), PpoSettings(**SMALL | {"total_steps": 3072, "gamma": 0, "epochs": 3}), 0
    )
    for _ in range(trainer.settings.updates):
        trainer.train_once()
    logits = forward(trainer.network, trainer.train_state.params, jnp.tile(jnp.eye(3), 27 * 27)).logits
    assert low <= jax.nn.softmax(logits).diagonal().min() <= high


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bonus"), [("Signs", "e3b"), ("WideSigns", "rnd"), ("PictureSigns", "icm")])
def test_variants_combine_resume_and_store_the_games_own_reward(tmp_path, interrupt, name, bonus):
    study = (f"env.name={TOYS}:{name}", f"ppo={{memory: 4, bonus: {bonus}, epochs: 1}}", *UNLABELLED)
    interrupt("training", 2)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "resumed", *study, "execution.checkpoint_seconds=0")
    resumed = build(tmp_path / "resumed", *study, until="ppo_policy")
    whole = build(tmp_path / "whole", *study, until="trajectories")
    assert resumed["ppo_policy"].manifest.summary["resumed_at_step"] == 128
    assert resumed["ppo_policy"].manifest.digest == whole["ppo_policy"].manifest.digest
    assert (read_table(whole["ppo_policy"], "curves.parquet")["bonus"] > 0).all()

    policy, env = load_policy(whole["ppo_policy"].path), toy_environment(name, time_limit=12)
    for episode in open_trajectories(whole["trajectories[0]"].path).episodes():
        observations, rewards = replay(env, episode.key, episode.actions)
        np.testing.assert_array_equal(episode.rewards, rewards)
        np.testing.assert_array_equal(episode.observations.reshape(observations.shape), observations)
        log_probs = log_prob_of(policy.logits(episode.observations[:-1]), episode.actions)
        np.testing.assert_allclose(episode.log_probs, log_probs, atol=1e-6)
