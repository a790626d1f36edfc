"""Whole studies of games whose right verdict is known."""

import numpy as np
import pytest

from ops.evaluation.agents import random_agent
from ops.evaluation.comparison import mean_of_table
from ops.evaluation.episodes import play_worlds
from ops.evaluation.settings import EvaluationSettings
from tests.helpers import TOYS, build, toy_environment


def summary_of(*arguments, **options):
    return build(*arguments, assets=["report"], **options)["report"].read_json("summary.json")


@pytest.mark.slow
def test_a_hash_that_only_remembers_a_cue_is_not_a_gain(tmp_path):
    summary = summary_of(
        tmp_path,
        f"env.name={TOYS}:Recall",
        "labeller.every=5",
        "dataset.steps_per_shard=1000",
        "awr={arms: auto, steps: 200, batch_size: 256, learning_rate: 1e-2, seeds: [0, 1, 2]}",
        "evaluation={episodes: 64, num_envs: 64, actions: greedy}",
    )
    answers = {name: row["answer"] for name, row in summary["controls"].items()}
    assert answers == dict.fromkeys(("baseline", "zero", "shuffled"), "yes") | {
        "lexical": "not shown",
        "untrained": "not tested",
    }
    assert (summary["verdict"], "memory" in summary["explanation"]) == ("inconclusive", True)


@pytest.mark.slow
def test_forage_is_a_gain_but_not_with_the_untrained_model_as_real(tmp_path):
    summary = summary_of(tmp_path, source="forage")
    assert summary["verdict"] == "gain"
    assert [row["answer"] for row in summary["controls"].values()] == ["yes"] * 5
    assert summary["detectable_effect"] < summary["differences"]["real - untrained"]["mean"]
    assert summary_of(tmp_path, "labeller.random_weights=0", source="forage")["verdict"] != "gain"


@pytest.mark.slow
def test_where_the_worlds_luck_is_all_the_noise_intervals_cover_the_true_mean():
    """Each study has worlds of its own. The bounds are three standard errors of the share."""
    env, covered = toy_environment("Lottery"), []
    for study in range(200):
        settings = EvaluationSettings(seed=study, episodes=32, num_envs=32)
        episodes_by_seed = [play_worlds(env, random_agent(2, seed), settings, range(32)) for seed in range(3)]
        returns = np.array([[row["return"] for row in episodes] for episodes in episodes_by_seed])
        assert not np.ptp(returns, axis=0).any()
        low, high = mean_of_table(returns).interval
        covered.append(low < 3.5 < high)
    assert 0.905 < np.mean(covered) < 0.995


@pytest.mark.slow
def test_by_default_awr_clearly_beats_a_random_teacher_and_at_beta_10_it_does_not(tmp_path):
    study = (
        f"env.name={TOYS}:OneSign",
        "ppo.learning_rate=1e-12",
        "dataset={shards: 1, steps_per_shard: 1000, num_envs: 50, labelled: false}",
        "awr={arms: [baseline], steps: 300, learning_rate: 3e-3}",
        "evaluation={episodes: 200, num_envs: 200}",
    )
    summary, cloning = summary_of(tmp_path, *study), summary_of(tmp_path, *study, "awr.beta=10")
    assert summary["references"]["ppo"]["mean"] == pytest.approx(1 / 3, abs=0.1)
    assert summary["arms"]["baseline"]["mean"] > 0.7
    assert cloning["arms"]["baseline"]["mean"] < 0.45
