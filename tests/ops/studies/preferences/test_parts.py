"""Each part of the study against an obvious calculation."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from scipy import stats

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.replay import Transition
from ops.algorithms.rewards import GameReward
from ops.algorithms.sac import SacTrainer, SacUpdate
from ops.algorithms.settings import SacSettings, UpdateSettings
from ops.envs.make import make_vector_env
from ops.envs.settings import EnvSettings
from ops.policies.distributions import Gaussian
from ops.policies.vector_networks import SacNetwork
from ops.randomness import generator_for, key_for
from ops.studies.preferences import reward_model, rewarder
from ops.studies.preferences.episodes import (
    ActedSteps,
    EpisodeRecorder,
    RecordedEpisode,
    Segment,
    SegmentReplayer,
    TrueRewards,
)
from ops.studies.preferences.reward_model import Comparisons, RewardModel
from ops.studies.preferences.rewarder import Discriminator, PreferenceReward, novelty
from ops.studies.preferences.rounds import draw_pairs, informativeness, never_fitted_error
from ops.studies.preferences.settings import DirectSettings, Feedback, RewardModelSettings, Teaching
from ops.studies.preferences.teachers import ScriptedTeacher, why_unfittable
from pipeline import BadInput, load_experiment

SMALL = RewardModelSettings(width=16, depth=1, learning_rate=1e-2)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def pendulums(time_limit=10):
    return make_vector_env(EnvSettings(name="Pendulum-v1", time_limit=time_limit), {}, [1, 2])


@pytest.mark.slow
def test_gaussian_densities_and_sacs_squashed_ones_equal_scipys_and_torchs(random):
    outputs, actions = random.normal(size=(5, 4)), random.normal(size=(5, 2))
    normal = stats.norm(outputs[:, :2], np.exp(outputs[:, 2:]))
    np.testing.assert_allclose(Gaussian().log_prob(outputs, actions), normal.logpdf(actions).sum(1), rtol=1e-5)
    np.testing.assert_allclose(Gaussian().entropy(outputs), normal.entropy().sum(1), atol=1e-5)

    update, seen = SacUpdate(SacNetwork(2, 8, 1), SacSettings(gamma=0.5)), random.normal(size=(5, 3))
    state = update.start(key_for("test"), seen)
    state = state._replace(targets=jax.tree.map(lambda weights: 2 * weights, state.targets))
    key = key_for("sample")
    taken, log_probs = update.sample(state.params, seen, key)
    mean, log_std = torch.tensor(np.array(update.network.apply({"params": state.params}, seen).logits)).chunk(2, dim=1)
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    np.testing.assert_allclose(log_probs, squashed.log_prob(torch.tensor(np.array(taken))).sum(1), atol=1e-3)

    later = np.minimum(*update.network.apply({"params": state.params | state.targets}, seen, taken, method="q_values"))
    terminated = np.array([0, 1, 0, 0, 1])
    wanted = update.target_values(state, Transition(None, None, np.ones(5), 0.5 * (1 - terminated), seen), key)
    np.testing.assert_allclose(wanted, 1 + 0.5 * (1 - terminated) * (later - 0.1 * log_probs), rtol=1e-5)


def test_sac_keeps_last_observations_lowers_its_temperature_and_relabels_its_replay():
    steps = UpdateSettings(total_steps=100, num_envs=2, rollout_steps=12)
    sac = SacSettings(batch_size=8, warm_up=0, learning_rate=1e-2)
    learner = SacTrainer(HostEnvs(pendulums(), 2), SacNetwork(1, 8, 1), steps, sac, GameReward(), 0)
    learner.train_once()
    replay, before = learner.replay.columns, learner.train_state
    goes_on = (replay.next_observations[:22] == replay.observations[2:24]).all(axis=1)
    assert np.flatnonzero(~goes_on).tolist() == [18, 19]
    assert (replay.discounts[:24] == np.float32(sac.gamma)).all()  # a time limit is no termination
    assert learner.curve[0]["temperature"] < 0.095  # its entropy starts above the target
    for is_first in (False, True):
        learner.relabel(lambda seen, actions: seen[:, 0] + actions[:, 0], is_first=is_first)
        np.testing.assert_allclose(replay.rewards, replay.observations[:, 0] + replay.actions[:, 0])
        kept = {
            part: jax.tree.all(jax.tree.map(np.array_equal, before.params[part], learner.train_state.params[part]))
            for part in ("actor", "first_critic")
        }
        assert kept == {"actor": True, "first_critic": not is_first}


def test_segments_stay_within_episodes_and_their_footage_is_of_the_same_steps(random):
    truth = TrueRewards(2)
    recorder = EpisodeRecorder(pendulums(), 2, 3, truth, reveals_rewards=False)
    worlds = HostEnvs(recorder, 2)
    assert not any(worlds.step(recorder.actions.sample(random, 2)).rewards.any() for _ in range(25))
    assert [(episode.slot, episode.first_step) for episode in recorder.recent] == [(1, 0), (0, 10), (1, 10)]
    assert draw_pairs(recorder.recent, 11, 5, random) == draw_pairs(list(recorder.recent)[:1], 4, 5, random) == []
    pairs = draw_pairs(recorder.recent, 4, 100, random)
    assert {segment.start for pair in pairs for segment in pair} == set(range(7))
    assert all(first.episode is not second.episode for first, second in pairs)

    def speeds(envs, slots):
        return [envs._instances[slot].env.unwrapped.state[1] for slot in slots]

    seen = np.array(SegmentReplayer(lambda: HostEnvs(pendulums(), 2), worlds.history).views_of(pairs, 2, speeds))
    asked = Comparisons.of(pairs)
    np.testing.assert_allclose(seen, asked.observations[:, :, [0, 3], 2], atol=1e-5)
    cos, sin, speed = pairs[0][0].observations.T
    costs = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * (2 * pairs[0][0].actions[:, 0]) ** 2
    np.testing.assert_allclose(truth.of_segment(pairs[0][0]), -costs, atol=1e-4)


def answers(teacher, left, right, count=1, **settings):
    truth = TrueRewards(2)
    truth.by_slot = [left, right]
    episodes = [RecordedEpisode(slot, 0, np.zeros((2, 1)), np.zeros(2)) for slot in range(2)]
    usual = RecordedEpisode(0, 2, np.zeros((2, 1)), np.zeros(2))
    left += [5, 5]  # so a segment's average return is 10, and the margin 1
    pair = tuple(Segment(episode, 0, 2) for episode in episodes)
    return np.array(
        ScriptedTeacher(Teaching(teacher=teacher, **settings), truth, [usual]).answer(
            [pair] * count, generator_for("test")
        )
    )


@pytest.mark.parametrize(
    ("teacher", "left", "right", "answer"),
    [
        *[
            ("oracle", [3, 0], [0, 2.9], "left"),
            ("oracle", [1, 1], [0, 2], "equal"),
            ("myopic", [3, 0], [0, 2.9], "right"),
        ],
        *[("equal", [3, 0], [0, 2.1], "equal"), ("equal", [3, 0], [0, 1.9], "left")],
        *[("skipping", [0.9, 0], [0, 0], "skip"), ("skipping", [0, 0], [1.1, 0], "right")],
    ],
)
def test_a_scripted_teacher_answers_by_its_rule(teacher, left, right, answer):
    assert answers(teacher, list(left), right).tolist() == [answer]


def test_the_noisy_teachers_err_as_often_as_they_should():
    assert (answers("mistaken", [0, 0], [1, 0], 4000) == "left").mean() == pytest.approx(0.1, abs=0.02)
    assert (answers("stochastic", [0, 0], [1, 0], 4000) == "right").mean() == pytest.approx(np.e / (1 + np.e), abs=0.02)


def test_each_sampler_prefers_its_own_kind_of_pair():
    sure, unsure, disputed = [9, 9, 9], [0.1, 0, -0.1], [9, 9, -9]
    advantages = np.array([sure, unsure, disputed]).T
    assert informativeness("entropy", advantages).argsort().tolist() == [0, 2, 1]
    assert informativeness("disagreement", advantages).argsort().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [
        ("constant", [80, 80, 40, 0]),
        ("linear", [80, 57, 33, 10]),
        ("exponential", [80, 40, 20, 10]),
        ("piecewise", [9, 9, 3, 3]),
    ],
)
def test_a_schedule_gives_each_rounds_size_until_the_budget_is_spent(schedule, sizes):
    feedback = Feedback(
        schedule=schedule, pairs=80, last_pairs=10, pieces=(9, 3), budget=200, pretraining_steps=15, round_steps=20
    )
    rounds = feedback.round_schedule(UpdateSettings(total_steps=100, num_envs=1, rollout_steps=10, minibatches=1))
    assert (list(rounds), np.diff([0, *rounds.values()]).tolist()) == ([2, 4, 6, 8], sizes)


@pytest.mark.slow
@pytest.mark.parametrize("is_flipped", [False, True])
def test_the_reward_model_recovers_the_reward_behind_its_labels(random, is_flipped):
    seen, actions = random.normal(size=(300, 2, 5, 3)).astype("f4"), random.integers(2, size=(300, 2, 5))
    true = seen[..., 0] + actions
    pairs = Comparisons(seen, actions, ((true[:, 1].sum(1) > true[:, 0].sum(1)) != is_flipped).astype("f4"))
    model = RewardModel(SMALL, 2, key_for("test"), (seen[0, 0], actions[0, 0]))
    chances = torch.tensor(model._rewards_by_member(seen, actions)[0].sum(axis=-1))
    expected = torch.nn.functional.cross_entropy(chances, torch.tensor(pairs.labels).long())
    assert model._network.loss(model.members[0].params, pairs)[0] == pytest.approx(expected.item(), rel=1e-4)
    assert model.fit(Comparisons(*(part[:200] for part in pairs)), random) >= 0.97
    correlation = np.corrcoef(model.rewards(seen[200:], actions[200:]).ravel(), true[200:].ravel())[0, 1]
    assert correlation * (-1 if is_flipped else 1) > 0.9


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_constant_added_to_the_models_outputs_changes_neither_rewards_nor_the_best_episodes(
    random, monkeypatch, is_centred
):
    episodes = [
        RecordedEpisode(n, 0, random.normal(size=(n, 3)).astype("f4"), np.zeros(n, int)) for n in (5, 10, 20, 40)
    ]
    steps, score_steps = episodes[-1].steps, reward_model.score_steps
    asked = Comparisons.of(draw_pairs(episodes, 5, 8, random), np.ones(8))
    recorder = SimpleNamespace(
        recent=episodes, finished=[], statistics=lambda: {"mean": np.zeros(3), "std": np.ones(3)}
    )

    def taught(constant):
        for module in (reward_model, rewarder):
            monkeypatch.setattr(module, "score_steps", lambda *given: score_steps(*given) + constant)
        model = RewardModel(SMALL, 2, key_for("test"), episodes[0].steps)
        direct = Discriminator(DirectSettings(episodes=1), SMALL, 2, key_for("test"), episodes[0].steps)
        reward = PreferenceReward(Feedback(centre_reward=is_centred), recorder, model, direct, 0)
        reward.adopt_fit(asked)
        scored = reward.score(*steps, np.zeros(40))
        return scored, model.rewards(*steps), reward.add_shaping(0, *steps), direct.best_episodes[0].slot

    alike = [np.allclose(low, high, atol=1e-5) for low, high in zip(taught(-2), taught(2), strict=True)]
    assert alike == [is_centred] * 4


@pytest.mark.parametrize(
    ("teacher", "given", "field"),
    [
        ("model", ["equal", "skip"], "model.model"),
        ("person", ["skip"], "budget"),
        ("equal", ["equal"], "margin"),
        ("oracle", ["equal"], "segment_steps"),
        ("model", [], "segment_steps"),
    ],
)
def test_answers_that_choose_no_side_are_no_fit_and_the_error_names_what_to_change(teacher, given, field):
    assert why_unfittable(given)
    assert why_unfittable([*given, "left"]) is None
    error = never_fitted_error(Feedback(teacher=teacher), given)
    assert error.field == f"preferences.{field}"
    assert error.field in str(error)


def test_novelty_is_the_distance_to_the_kth_neighbour(random):
    states, earlier, std = random.normal(size=(20, 3)), random.normal(size=(50, 3)), np.array([1, 2, 3])
    every = np.concatenate([states, earlier])
    expected = np.array([sorted(np.linalg.norm((every - state) / std, axis=1))[3] for state in states])
    np.testing.assert_allclose(novelty(states, earlier, std, 3), expected / expected.mean(), rtol=1e-6)


def test_the_discriminator_rewards_the_steps_of_the_episodes_that_the_learned_reward_ranks_best(random):
    episodes = [RecordedEpisode(n, 0, np.full((9, 1), n / 2, "f4"), np.zeros(9, int)) for n in range(4)]
    every = ActedSteps(*map(np.concatenate, zip(*(episode.steps for episode in episodes), strict=True)))
    for sign, best in ((1, 3), (-1, 0)):
        direct = Discriminator(DirectSettings(episodes=1, weight=1), SMALL, 2, key_for("test"), episodes[0].steps)
        direct.keep_best(episodes, lambda seen, _, sign=sign: sign * seen[:, 0])
        direct.learn(every, {"mean": np.zeros(1, "f4"), "std": np.ones(1, "f4")}, 100, random)
        assert direct.mix_into(0, *every, is_centred=True).argmax() // 9 == direct.best_episodes[0].slot == best
        assert direct.mix_into(0, *every, is_centred=True).mean() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("preferences.segment_steps=201", "longer than an episode, which has 200 steps"),
        ("env.time_limit=20", "longer than an episode, which has 20 steps"),
        ("preferences.budget=5000", "rounds that fit in ppo.total_steps ask for"),
        ("preferences={schedule: exponential, last_pairs: 1}", "preferences.budget is 400, but"),
        ("preferences.teacher=model", "Pendulum-v1 has no descriptions"),
        ("returns.reward=pebble/0", "must be game, or pref_ppo"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_load(setting, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load_experiment("preferences-demo", [setting])
