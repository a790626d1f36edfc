"""`awr.best_share` keeps the best whole episodes of the whole dataset."""

from dataclasses import replace

import numpy as np
import pytest

from ops.data.selection import best_episodes
from pipeline import BadInput, load_policy
from resources.store.trajectories import Trajectories
from tests.helpers import build, build_buttons


@pytest.fixture
def dataset(toy_home):
    built = build(toy_home, until="returns")
    return [Trajectories(built[f"trajectories[{n}]"]) for n in (0, 1)], [built[f"returns[{n}]"] for n in (0, 1)]


def test_the_kept_episodes_are_whole_and_none_that_is_left_out_is_better(dataset):
    shards, returns = dataset
    episodes = [episode for shard in shards for episode in shard.episodes()]
    is_kept = np.concatenate(best_episodes(shards, returns, 0.3))
    kept = [episode for episode, keep in zip(episodes, is_kept, strict=True) if keep]
    left_out = [episode for episode, keep in zip(episodes, is_kept, strict=True) if not keep and episode.end != "cut"]

    assert all(episode.end != "cut" for episode in kept)
    assert len(kept) == np.ceil(0.3 * (len(kept) + len(left_out)))
    assert min(episode.rewards.sum() for episode in kept) >= max(episode.rewards.sum() for episode in left_out)
    assert np.concatenate(best_episodes(shards, returns, 1)).all()
    with pytest.raises(BadInput, match="best_share keeps 1 of"):
        best_episodes(shards, returns, 0.001)


def test_a_learned_reward_is_summed_from_the_stored_returns(dataset):
    shards, returns = dataset
    settings = {"returns": {"gamma": 0.99, "reward": "pref_ppo/0"}}
    as_learned = [replace(each, manifest=each.manifest.model_copy(update={"settings": settings})) for each in returns]
    totals = np.concatenate([shard.index["return"] for shard in shards])

    by_game = totals[np.concatenate(best_episodes(shards, returns, 0.3))]
    by_returns = totals[np.concatenate(best_episodes(shards, as_learned, 0.3))]
    assert sorted(by_returns) == sorted(by_game)


def test_cloning_the_best_episodes_plays_better_and_every_arm_gets_the_same(tmp_path):
    def trained(share):
        settings = f"awr={{arms: [bc, real], seeds: [0], best_share: {share}, early_stopping: false}}"
        built = build_buttons(tmp_path, settings, "steering.behaviours=", until="awr_policy")
        steps = {built[f"awr_policy[{arm}/0]"].manifest.summary["training_steps"] for arm in ("bc", "real")}
        return steps, load_policy(built["awr_policy[bc/0]"].path).probabilities([0.5, 0.5])[0]

    [few_steps], chance_of_red = trained(0.1)
    [all_steps], usual_chance = trained(1)
    assert (few_steps, all_steps) == (18 * 8, 180 * 8)
    assert chance_of_red > usual_chance + 0.15
