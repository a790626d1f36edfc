from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from ops.policies.policy import Policy
from ops.probes import ridge
from ops.probes.probes import run_probes
from ops.probes.ridge import Probe, ProbeTarget, rows_of_other_episodes, split_by_episode
from ops.probes.swaps import swap_effect
from pipeline import load_policy
from resources.store.artifact import Artifact

EPISODES = np.repeat(np.arange(60), 10)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def test_a_planted_signal_is_found_in_the_labels_alone():
    truth, choice = normal(0, 600, 1), np.random.default_rng(1).integers(3, size=600)
    labels = normal(2, 600, 20) + 3 * truth * normal(3, 20) + 3 * normal(4, 3, 20)[choice]
    targets = {
        "number": ProbeTarget(truth),
        "choice": ProbeTarget(np.eye(3)[choice], True),
        "noise": ProbeTarget(normal(5, 600, 1)),
    }
    scores = run_probes(EPISODES, labels, normal(6, 600, 8), targets | {"constant": ProbeTarget(np.ones((600, 1)))})
    for name in ("number", "choice"):
        assert (scores[name]["hidden"]["score"] > 0.9, scores[name]["has_signal"]) == (True, True)
        assert max(scores[name][control]["score"] for control in ("shuffled", "observation")) < 0.15
    assert (scores["noise"]["has_signal"], scores["constant"]) == (False, None)


def test_labels_that_only_repeat_the_observation_add_nothing():
    observations = normal(0, 600, 8)
    labels, truth = observations @ normal(1, 8, 20) + normal(2, 600, 20), observations[:, :1] + normal(3, 600, 1) / 3
    row = run_probes(EPISODES, labels, observations, {"x": ProbeTarget(truth)})["x"]
    assert row["observation"]["score"] > row["hidden"]["score"] > 0.7
    assert (row["added"]["score"], row["has_signal"]) == (pytest.approx(0, abs=0.02), False)


def test_labels_add_the_part_that_the_observation_lacks():
    observations, labels = normal(0, 600, 8), normal(1, 600, 20)
    row = run_probes(EPISODES, labels, observations, {"x": ProbeTarget(2 * observations[:, :1] + labels[:, :1])})["x"]
    assert row["added"]["interval"][0] < 1 / 5 < row["added"]["interval"][1]
    assert (row["both"]["score"] > 0.99, row["has_signal"]) == (True, True)


def test_labels_that_only_name_their_episode_show_no_signal():
    """Splitting by step would score these near 1."""
    labels, truth = normal(0, 60, 100)[EPISODES], normal(1, 60, 1)[EPISODES]
    assert run_probes(EPISODES, labels, labels, {"x": ProbeTarget(truth)})["x"]["hidden"]["score"] < 0.3


@pytest.mark.parametrize("width", [20, 500])
def test_a_score_is_that_of_scikit_learns_ridge(monkeypatch, width):
    monkeypatch.setattr(ridge, "PENALTIES", np.array([0.1]))
    features, split = normal(0, 600, width) * np.linspace(3, 0.1, width) ** 3, split_by_episode(EPISODES)
    truth = features[:, :2] + normal(1, 600, 2)
    centred = features[split.fit] - features[split.fit].mean(axis=0)
    model = Ridge(0.1 * (centred**2).sum() / np.linalg.matrix_rank(centred)).fit(features[split.fit], truth[split.fit])
    errors = [
        ((guess - truth[split.test]) ** 2).sum()
        for guess in (model.predict(features[split.test]), truth[split.fit].mean(axis=0))
    ]
    assert Probe(features, split, standardise=False).score(ProbeTarget(truth))["score"] == pytest.approx(
        1 - errors[0] / errors[1]
    )


def test_a_shuffled_row_comes_from_another_episode():
    episodes = np.repeat([4, 9, 11], [50, 1, 7])
    assert (episodes[rows_of_other_episodes(episodes)] != episodes).all()


def test_swapping_labels_moves_a_policy_only_as_far_as_it_reads_them(toy_run):
    probes, card = Artifact.open(toy_run[1].path("probes")), load_policy(toy_run[1].path("awr_policy", "real/0")).card
    blind = Policy(card, SimpleNamespace(run=lambda head, seen, labels, memory: (50 * seen[:, :3], None)))
    led = Policy(card, SimpleNamespace(run=lambda head, seen, labels, memory: (1e4 * labels[:, :3], None)))
    assert swap_effect(blind, probes) == {"changed_actions": 0, "total_variation": 0}
    effect = swap_effect(led, probes)
    assert effect["changed_actions"] == pytest.approx(effect["total_variation"], abs=1e-3)
    assert effect["changed_actions"] > 0.3
    assert set(toy_run[1].summary["swaps"]) == {"real", "shuffled"}
