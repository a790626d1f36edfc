import numpy as np
import pytest
from scipy.special import log_softmax

from ops.data.trajectories import spread_snapshot
from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, EnvSettings
from ops.envs.worlds import replay
from pipeline import load_policy, open_trajectories
from tests.helpers import build, toy_environment


@pytest.fixture(scope="module")
def episodes(toy_run):
    return list(open_trajectories(toy_run[1].path("trajectories", 0)).episodes())


def test_a_shard_has_exactly_its_budget_and_all_three_endings(episodes):
    assert sum(map(len, episodes)) == 203
    assert {episode.end for episode in episodes} == {"terminated", "truncated", "cut"}
    assert all(len(episode) == 12 for episode in episodes if episode.end == "truncated")
    assert sum(episode.end == "cut" for episode in episodes) <= 4


def test_the_last_observation_is_the_episodes_own(episodes):
    for episode in episodes:
        np.testing.assert_allclose(episode.observations[:, 3], np.arange(len(episode) + 1) / 10, rtol=1e-6)


def test_log_probabilities_are_the_policys(episodes, toy_run):
    policy = load_policy(toy_run[1].path("ppo_policy"))
    episode = max(episodes, key=len)
    expected = log_softmax(policy.logits(episode.observations[:-1]), axis=1)[range(len(episode)), episode.actions]
    np.testing.assert_allclose(episode.log_probs, expected, atol=1e-6)


def test_every_episode_replays_from_its_key(episodes):
    for episode in episodes:
        observations, rewards = replay(toy_environment("Signs", 12), episode.key, episode.actions)
        np.testing.assert_array_equal(observations, episode.observations)
        np.testing.assert_array_equal(rewards, episode.rewards)


@pytest.mark.slow
def test_stored_craftax_observations_are_the_games_bit_for_bit(smoke_run):
    episode = max(open_trajectories(smoke_run[1]["trajectories", "1"]).episodes(), key=len)
    observations, rewards = replay(load_environment(EnvSettings(name=CLASSIC), {}), episode.key, episode.actions)
    assert observations.tobytes() == episode.observations.tobytes()
    assert rewards.tobytes() == episode.rewards.tobytes()


@pytest.mark.slow
def test_two_homes_with_one_seed_get_the_same_trajectories(smoke_run, tmp_path):
    def digests(home, *overrides):
        built = build(home, *overrides, until="trajectories", source="smoke")
        return [built[f"trajectories[{shard}]"].manifest.digest for shard in range(2)]

    assert digests(tmp_path) == digests(smoke_run[0])
    assert len({*digests(tmp_path), *digests(tmp_path, "seed=1")}) == 4


def test_spread_shards_span_training(toy_home):
    assert [spread_snapshot(shard, 8) for shard in range(9)] == [7, 3, 5, 1, 6, 2, 4, 0, 7]
    final, spread = (build(toy_home, f"dataset.checkpoints={how}", until="trajectories") for how in ("final", "spread"))
    assert [spread[f"trajectories[{shard}]"].manifest.summary["ppo_step"] for shard in (0, 1)] == [256, 128]
    assert spread["trajectories[0]"].manifest.digest == final["trajectories[0]"].manifest.digest
    assert spread["trajectories[1]"].manifest.digest != final["trajectories[1]"].manifest.digest
