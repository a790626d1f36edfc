import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import play_worlds
from ops.evaluation.results import SCHEMA, Results
from ops.evaluation.settings import EvaluationSettings
from ops.policies.card import PolicyCard
from ops.policies.policy import Policy
from ops.randomness import key_for
from pipeline import BadInput, open_trajectories
from tests.helpers import ONE_POLICY, build, toy_environment


def follow_the_sign(observations, labels):
    return observations[:, :3]


def agent_of(logits, feed=None, is_greedy=False):
    """`logits` takes observations and labels, as a policy's network does."""
    card = PolicyCard(player="real", env=None, observation_size=0, action_count=0, width=0, depth=0)
    acting = SimpleNamespace(logits=logits, forget=lambda slots: None)
    policy = SimpleNamespace(start=lambda slots: acting, select=Policy(card, None).select)
    return PolicyAgent(policy, 0, is_greedy=is_greedy, feed=feed)


def play_all(env, agent, **settings):
    return sorted(play_worlds(env, agent, EvaluationSettings(**settings)), key=lambda row: row["world"])


def test_every_world_is_played_to_its_end_as_if_alone():
    env, expected = toy_environment("Signs", time_limit=12), []
    for number in range(21):
        world = JaxVectorEnv(env, [key_for("evaluation world", 0, number)])
        while not (stepped := world.step(np.zeros(1, int))).ended[0]:
            pass
        expected.append((number, int(world.steps[0]), "terminated" if stepped.terminated[0] else "truncated"))

    rows = play_all(env, agent_of(follow_the_sign, is_greedy=True), episodes=21, num_envs=8)
    assert [(row["world"], row["length"], row["end"]) for row in rows] == expected
    assert all(row["return"] == row["length"] for row in rows)
    assert {row["end"] for row in rows} == {"terminated", "truncated"}


def test_an_episode_at_the_cap_counts_as_cut():
    rows = play_all(toy_environment("Treadmill"), agent_of(lambda *_: np.zeros((2, 2))), episodes=2, max_steps=5)
    assert [(row["return"], row["length"], row["end"]) for row in rows] == [(5, 5, "cut")] * 2


def test_sampled_actions_follow_the_policys_probabilities():
    agent = agent_of(lambda observations, _: np.log(np.where(observations[:, :3], 0.6, 0.2)))
    rows = play_all(toy_environment("Signs"), agent, episodes=400, num_envs=400)
    assert sum(row["return"] for row in rows) / sum(row["length"] for row in rows) == pytest.approx(0.6, abs=0.03)


def test_labels_are_refreshed_and_held_as_in_training():
    class Clock:
        every, history = 3, 0

        def labels(self, request):
            return np.column_stack([request.worlds, np.round(request.observations[:, 3] * 10)])

    seen = []
    agent = agent_of(lambda observations, labels: seen.append(labels.copy()) or observations[:, :3], Clock(), True)
    for row in play_all(toy_environment("Signs"), agent, episodes=8):
        held = [tuple(labels[row["world"]]) for labels in seen[: row["length"]]]
        assert held == [(row["world"], step // 3 * 3) for step in range(row["length"])]


def test_a_world_that_takes_over_a_slot_gets_the_labels_and_history_that_it_would_alone():
    class Spy:
        every, history = 3, 4

        def __init__(self):
            self.seen = {}

        def labels(self, request):
            for world, step, now, past in zip(
                request.worlds, request.steps, request.observations, request.pasts, strict=True
            ):
                self.seen[world, step] = [part.tolist() for part in (now, *past)]
            return request.observations[:, :3]

    def played(slots):
        spy = Spy()
        agent = agent_of(lambda _, labels: 3 * labels, spy)
        return play_all(toy_environment("Signs"), agent, episodes=21, num_envs=slots), spy.seen

    assert played(8) == played(21)


def test_all_players_get_the_same_worlds_and_training_gets_others(toy_run):
    result = toy_run[1]
    evaluations = [state.path for state in result.assets if state.asset == "evaluation"]
    # In this game, only the world decides how long an episode lasts.
    assert len({tuple(pl.read_parquet(path / "episodes.parquet")["length"]) for path in evaluations}) == 1
    trained_on = [
        tuple(key) for shard in (0, 1) for key in open_trajectories(result.path("trajectories", shard)).index["key"]
    ]
    assert len(set(trained_on)) == len(trained_on)
    assert not set(trained_on) & {tuple(key_for("evaluation world", 0, world)) for world in range(6)}


def test_a_labeller_whose_canaries_have_drifted_is_refused(toy_home, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "drift")
    with pytest.raises(BadInput, match="canary"):
        build(toy_home, *ONE_POLICY, "evaluation.episodes=3")


def test_an_interrupted_evaluation_ends_with_the_same_bytes(toy_home, tmp_path, interrupt):
    overrides = (*ONE_POLICY, "evaluation.episodes=10", "execution.checkpoint_seconds=0")
    interrupt("episodes", 1)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *overrides)
    resumed, undisturbed = (build(home, *overrides)["evaluation[real/0]"].manifest for home in (toy_home, tmp_path))
    assert resumed.digest == undisturbed.digest


def test_measures_match_a_calculation_by_hand():
    rows = [(0, 0.0, 10, "cut", []), (1, 2.0, 20, "terminated", ["a"]), (2, 4.0, 30, "truncated", ["a", "b"])]
    results = Results(
        pl.DataFrame([*rows, (3, 14.0, 40, "terminated", ["a"])], SCHEMA, orient="row"), list("abc"), 20, True
    )
    assert results.achievement_rates == {"a": 0.75, "b": 0.25, "c": 0}
    expected = {"episodes": 4, "mean": 5, "iqm": 3, "percent_of_best": 25, "mean_length": 25, "cut_episodes": 1}
    assert results.measures() == pytest.approx(expected | {"score": (76 * 26 * 1) ** (1 / 3) - 1})


def test_a_later_shard_from_a_drifted_labeller_is_noticed(toy_home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "drift")
        patch.setattr("assets.planner.run_state.with_peers", lambda plan, *_: plan)  # as if all were labelled at once
        build(toy_home, "dataset.shards=3", until="hidden_states")
    with pytest.raises(BadInput, match="canary"):
        build(toy_home, *ONE_POLICY, "dataset.shards=3")


def test_live_prompts_have_the_frame_and_the_history_of_their_own_step(toy_home, labelled):
    settings = (*ONE_POLICY, "labeller={inputs: both, history: 2, generate_tokens: 3}")
    build(toy_home, *settings, until="awr_policy")
    labelled.clear()
    build(toy_home, *settings)

    assert len(labelled) > 10
    for prompt in labelled:
        sign, step, _ = prompt.image[0, 0].tolist()
        scenes = [tuple(map(int, scene)) for scene in re.findall(r"Sign (\d) at step (\d+)", prompt.text)]
        assert scenes[-1] == (sign, step)
        assert [at for _, at in scenes] == list(range(max(step - 2, 0), step + 1))
        for (shown, _), (action, reward) in zip(
            scenes, re.findall(r"chose (\d), for a reward of (\d)", prompt.text), strict=False
        ):
            assert int(reward) == (shown == int(action))
        assert prompt.generation.tokens
