import numpy as np
import pytest
import scipy.stats
import torch

from ops.algorithms.offline.awr import AwrLearner, RunningMetrics
from ops.algorithms.offline.batches import Batch, Inputs
from ops.algorithms.offline.settings import TrainingSettings
from ops.envs.settings import EnvSettings
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork

CPU = torch.device("cpu")
CARD = PolicyCard(player="baseline", env=EnvSettings(), observation_size=3, action_count=3, width=16, depth=2)
STATES = np.eye(3, dtype=np.float32)


def learner(weighted=True, **settings):
    return AwrLearner(OfflineNetwork(CARD), TrainingSettings(learning_rate=1e-2, **settings), weighted, CPU)


def batch(states, actions, returns, discounts=None, last_states=()):
    discounts = np.zeros(len(states)) if discounts is None else discounts
    last_states = np.array(last_states, int)
    return Batch(
        Inputs(STATES[states], None),
        np.array(actions),
        np.array(returns, np.float32),
        np.array(discounts, np.float32),
        Inputs(STATES[last_states], None),
        np.arange(len(last_states)),
    )


def fit(learner, data):
    for _ in range(400):
        learner.learn(data)
    with torch.no_grad():
        states = torch.tensor(STATES)
        return learner.network.logits(states, None).softmax(dim=1).numpy(), learner.network.values(states, None).numpy()


@pytest.mark.parametrize(
    ("weighted", "beta", "chance"),
    [(True, 0.5, np.e**2 / (np.e**2 + 2)), (True, 1e6, 1 / 3), (False, 0.5, 1 / 3)],
    ids=["awr", "awr with no temperature", "bc"],
)
def test_from_random_play_awr_learns_the_paying_action_and_its_controls_do_not(weighted, beta, chance):
    states, actions = np.divmod(np.arange(9), 3)
    probabilities, values = fit(learner(weighted, beta=beta), batch(states, actions, states == actions))
    np.testing.assert_allclose(probabilities.diagonal(), chance, atol=0.02)
    np.testing.assert_allclose(values, 1 / 3, atol=0.02)


def test_bc_learns_what_was_played_even_if_it_does_not_pay():
    probabilities, _ = fit(learner(weighted=False), batch([0, 1, 2], [2, 0, 1], [-5, -5, -5]))
    assert probabilities[[0, 1, 2], [2, 0, 1]].min() > 0.95


def test_truncated_episode_bootstraps_from_last_observation():
    # State 0 was stopped at state 2, which is worth 4. State 1 terminated with the same reward.
    _, values = fit(learner(), batch([0, 1, 2], [0, 0, 0], [1, 1, 4], discounts=[0.5, 0, 0], last_states=[2]))
    np.testing.assert_allclose(values, [1 + 0.5 * 4, 1, 4], atol=0.05)


def test_weights_and_diagnostics_match_their_definitions():
    generator, awr, tally = np.random.default_rng(0), learner(beta=0.5, max_weight=5), RunningMetrics(CPU)
    states, actions, returns = *generator.integers(3, size=(2, 200)), generator.normal(size=200)
    for rows in np.split(np.arange(200), [30]):
        tally.add(awr.assess(batch(states[rows], actions[rows], returns[rows])))

    inputs = torch.tensor(STATES[states])
    advantages = returns - awr.network.values(inputs, None).detach().numpy()
    chances = awr.network.logits(inputs, None).softmax(dim=1).detach().numpy()[np.arange(200), actions]
    weights = np.minimum(np.exp(advantages / 0.5), 5)
    assert 0.05 < (weights == 5).mean() < 0.5
    expected = {
        "negative_log_likelihood": -np.log(chances).mean(),
        "critic_loss": (advantages**2).mean(),
        "explained_variance": 1 - advantages.var() / returns.var(),
        "effective_sample_share": weights.sum() ** 2 / (weights**2).sum() / 200,
        "clipped_share": (weights == 5).mean(),
    }
    assert tally.take() == pytest.approx(expected, abs=1e-5)


def test_an_undefined_metric_is_none_not_zero():
    tally = RunningMetrics(CPU)
    tally.add(learner().assess(batch([0, 1], [0, 0], [0.1, 0.1])))
    assert tally.take()["explained_variance"] is None


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (100, 500)])
def test_the_default_temperature_gives_the_same_weights_whatever_the_rewards_scale(scale, shift):
    advantages = np.random.default_rng(0).normal(size=200)
    weights, _ = learner().weigh(torch.tensor(advantages * scale + shift))
    np.testing.assert_allclose(weights, np.minimum(np.exp(scipy.stats.zscore(advantages)), 20), rtol=1e-3)
    assert learner().weigh(torch.full((5,), 3.0))[0].tolist() == [1] * 5
