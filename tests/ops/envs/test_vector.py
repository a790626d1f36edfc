import sys

import numpy as np
import pytest

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.ppo import HostCollector, RolloutState
from ops.envs.descriptions import ATARI_RAM
from ops.envs.make import make_vector_env, seeds_for
from ops.envs.settings import CLASSIC_PIXELS, EnvSettings
from ops.envs.vector import LevelRange
from ops.policies.flax_network import ActorCritic, forward
from ops.randomness import generator_for, key_for
from pipeline import BadInput, load_experiment

BOTH = np.arange(2)
STARPILOT = pytest.param("StarpilotEasy-v0", marks=pytest.mark.needs("qt"))


def envs_of(name, time_limit=None, seeds=(1, 2), **options):
    return make_vector_env(EnvSettings(name=name, time_limit=time_limit), {}, seeds, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CartPole-v1", "MiniGrid-DoorKey-5x5-v0"])
def test_a_truncated_episode_bootstraps_from_its_last_observation_and_no_step_is_a_dummy(name):
    worlds, twin = HostEnvs(envs_of(name, 3), 2), envs_of(name, 3)
    network = ActorCritic(twin.actions.count, 4, 1)
    params = network.init(key_for("test"), worlds.observations)["params"]
    _, rollout, _ = HostCollector(worlds, network, 7).collect(
        params, RolloutState(worlds.batch, np.zeros(2)), key_for("test")
    )
    assert rollout.truncated[:, 0].tolist() == [False, False, True] * 2 + [False]
    assert not rollout.terminated.any()
    for step, actions in enumerate(np.asarray(rollout.actions)):
        if step % 3 == 0:
            np.testing.assert_array_equal(rollout.observations[step], twin.reset(BOTH))
        reached = twin.step(actions, BOTH).observations
        np.testing.assert_allclose(rollout.next_values[step], forward(network, params, reached).values, atol=1e-5)


def test_reaching_the_goal_terminates_and_the_description_follows_the_grid():
    envs, first = envs_of("MiniGrid-Empty-5x5-v0", frame_size=40), np.array([1])
    start = envs.reset(BOTH)
    assert envs.describe(first)[0].text == "The agent faces right. The green goal is 2 down and 2 right."
    steps = [envs.step(np.array([action]), first) for action in (2, 2, 1, 2)]  # forward, forward, right, forward
    assert [told.text.partition(". ")[2] for told in envs.describe(BOTH)] == [
        "The green goal is 2 down and 2 right.",
        "The green goal is 1 down.",
    ]
    assert len({frame.tobytes() for frame in (start[1], *(step.observations[0] for step in steps))}) == 5
    last = envs.step(np.array([2]), first)
    assert (last.terminated[0], last.truncated[0], last.rewards[0]) == (True, False, pytest.approx(1 - 0.9 * 5 / 100))


def test_a_key_and_a_door_are_described_where_they_are_drawn():
    envs = envs_of("MiniGrid-DoorKey-5x5-v0", seeds=range(6), frame_size=40)
    for frame, told in zip(envs.reset(np.arange(6)), envs.describe(np.arange(6)), strict=True):
        cells = frame.reshape(5, 8, 5, 8, 3).astype(int).mean(axis=(1, 3))
        row, column = np.unravel_index((cells[..., 0] - cells[..., 1]).argmax(), (5, 5))  # the agent is red
        assert (told.facts["row"], told.facts["column"]) == (row, column)
        down = (cells[:, 1, 1] - cells[:, 1, 2]).argmax() - row  # the key is yellow, and in the same narrow room
        assert f"The yellow key is {abs(down)} {'down' if down > 0 else 'up'}." in told.text
        assert "locked yellow door" in told.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "ways"),
    [("Breakout-v5", "player_x", (3, 2)), ("Pong-v5", "player_y", (2, 3)), ("Seaquest-v5", "player_x", (4, 3))],
)
def test_an_atari_description_follows_the_joystick(name, part, ways):
    envs = envs_of(name, frame_size=84)
    assert envs.reset(BOTH).shape == (2, 84, 84, 3)
    for _ in range(60):
        envs.step(np.array(ways), BOTH)
    low, high = envs.describe(BOTH)
    assert low.facts.keys() == ATARI_RAM[name].keys()
    assert low.facts[part] + 50 < high.facts[part]
    assert (
        ("top" in low.text and "bottom" in high.text)
        if part == "player_y"
        else ("far left" in low.text and "far right" in high.text)
    )


@pytest.mark.needs("qt")
def test_procgen_plays_only_the_levels_that_it_is_given():
    envs = envs_of("CoinrunEasy-v0", 2, frame_size=84, levels=LevelRange(200, 5))
    levels = {level for _ in range(20) for level in envs._envs.reset()[1]["level_seed"].tolist()}
    assert len(levels) > 1
    assert levels <= set(range(200, 205))


@pytest.mark.slow
@pytest.mark.parametrize("name", [CLASSIC_PIXELS, STARPILOT, "Pong-v5", "CartPole-v1"])
def test_a_world_depends_only_on_its_own_seed_and_actions(name):
    together, alone, second = envs_of(name, frame_size=40), envs_of(name, seeds=(7, 2), frame_size=40), np.array([1])
    np.testing.assert_array_equal(together.reset(BOTH)[1], alone.reset(BOTH)[1])
    for actions in together.actions.sample(generator_for("test"), 8).reshape(4, 2):
        alone.step(actions[:1] * 0, np.array([0]))
        np.testing.assert_array_equal(
            together.step(actions, BOTH).observations[1:], alone.step(actions[1:], second).observations
        )
    if name == CLASSIC_PIXELS:
        assert together.describe(second)[0].text.startswith("The player faces ")


def test_an_unknown_name_gets_the_nearest_and_a_missing_extra_its_command(monkeypatch):
    with pytest.raises(BadInput, match="The nearest are MiniGrid-DoorKey-6x6-v0"):
        envs_of("minigrid-doorkey-6x6")
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[envpool\]'"):
        envs_of("Pong-v5")


@pytest.mark.needs("qt")
def test_the_procgen_presets_evaluation_worlds_are_distinct_unseen_levels():
    preset = load_experiment("clip-procgen")
    clip = preset.clip
    worlds = 400  # from 10,000 levels, some 8 would repeat
    assert (preset.ppo.total_steps, preset.evaluation.episodes) == (25_000_000, 10_000)
    seeds = seeds_for("evaluation world", preset.evaluation.seed, range(worlds))
    envs = make_vector_env(
        preset.env, {}, seeds, frame_size=64, levels=LevelRange(clip.training_levels, clip.unseen_levels)
    )
    levels = set(envs._envs.reset()[1]["level_seed"].tolist())
    assert len(levels) == worlds
    assert min(levels) >= clip.training_levels
