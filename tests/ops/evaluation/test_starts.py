"""A condition can begin after the teacher's play, or with a Craftax world edited. Every arm gets the same starts."""

import numpy as np
import pytest

from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, EnvSettings
from ops.envs.worlds import replay
from ops.evaluation import evaluation
from ops.evaluation.episodes import evaluation_world_key
from ops.evaluation.settings import EvaluationSettings
from pipeline import BadInput, load_experiment
from resources.store.tables import read_table
from tests.helpers import TOY, build, toy_environment

MIDWAY = "evaluation.conditions.midway.start.teacher_steps=[1, 4]"


@pytest.fixture
def first_observations(monkeypatch):
    """For each evaluation under a start, what its policy first saw in each world."""
    seen = []
    play_worlds = evaluation.play_worlds

    def watched(env, agent, settings, worlds, starts):
        by_world = {}

        def watch(slots, actions):
            for slot in np.flatnonzero(slots.playing & (slots.steps == 0)):
                by_world[int(slots.worlds[slot])] = slots.observations[slot].copy()

        yield from play_worlds(env, agent, settings, worlds, watch, starts)
        if starts:
            seen.append([by_world[world] for world in sorted(by_world)])

    monkeypatch.setattr(evaluation, "play_worlds", watched)
    return seen


def test_every_player_takes_over_where_the_teacher_stopped(toy_home, first_observations):
    built = build(toy_home, MIDWAY, "evaluation.episodes=24")
    teachers_actions = read_table(built["starts[midway]"], "starts.parquet")["actions"].to_list()

    env = toy_environment("Signs", time_limit=12)
    expected = []
    for world, actions in enumerate(teachers_actions):
        key = evaluation_world_key(EvaluationSettings(), world)
        observations, _ = replay(env, key, np.array([*actions, 0]))
        expected.append(observations[len(actions)])
    assert len(first_observations) == 10  # four arms with two seeds, PPO and random play
    for seen in first_observations:
        np.testing.assert_array_equal(seen, expected)

    assert {len(actions) for actions in teachers_actions} == {0, 1, 2, 3, 4}  # a game that ended early starts sooner
    assert built["starts[midway]"].manifest.summary["early_ends"] > 0
    assert "a start after 1 to 4 of the teacher" in built["report"].read_bytes("index.html").decode()


def test_a_checkpoint_alone_gets_the_same_starts(toy_home, cli):
    built = build(toy_home, MIDWAY)
    checkpoint = built["awr_policy[real/0]"].path
    evaluated = cli("evaluate", checkpoint, "--set=evaluation={episodes: 6, num_envs: 4}", f"--set={MIDWAY}", "--json")
    assert str(built["evaluation_condition[real/midway/0]"].path) in evaluated.out


def test_a_gymnasium_game_goes_on_from_its_start_as_if_it_had_never_stopped(tmp_path):
    settings = (
        "env={name: CartPole-v1, time_limit: 9}",
        "awr={arms: [baseline], seeds: [0]}",
        "dataset.labelled=false",
    )
    built = build(tmp_path, *settings, "evaluation.conditions.late.start.teacher_steps=5")
    for player in ("baseline", "ppo", "random"):
        episodes = read_table(built[f"evaluation_condition[{player}/late/0]"], "episodes.parquet")
        assert episodes["return"].max() == 9 - 5


@pytest.mark.slow
def test_a_craftax_start_has_its_edits_and_the_teachers_achievements_are_not_the_players(tmp_path, first_observations):
    start = "evaluation.conditions.set.start={teacher_steps: 40, edits: [wood=7, cow=left, water=2,-1]}"
    settings = (start, "awr={arms: [baseline], seeds: [0]}", "evaluation.max_steps=1")
    built = build(tmp_path, *settings, assets=["evaluation_condition"], source="smoke")

    for scene in load_environment(EnvSettings(name=CLASSIC), {}).describe(np.concatenate(first_observations)):
        assert scene.inventory["wood"] == 7
        assert {"name": "cow", "row": 0, "col": -1} in scene.creatures
        assert {"name": "water", "row": 2, "col": -1} in scene.blocks
    episodes = read_table(built["evaluation_condition[random/set/0]"], "episodes.parquet")
    assert (episodes["achievements"].list.len() == episodes["return"].round()).all()


@pytest.mark.parametrize(
    ("start", "problem"),
    [
        ("{teacher_steps: [5, 2]}", "the least and the most"),
        ("{teacher_steps: -1}", "greater than or equal to 0"),
        ("{teacher_steps: many}", "must be a number"),
        ("{edits: [wood=3]}", "Craftax only"),
    ],
)
def test_a_start_that_cannot_be_made_is_refused(start, problem):
    with pytest.raises(BadInput, match=problem) as refusal:
        load_experiment(TOY, [f"evaluation.conditions.odd.start={start}"])
    assert refusal.value.field.startswith("evaluation.conditions.odd.start.")
