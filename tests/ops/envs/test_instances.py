"""Gymnasium games as people write them are read rightly, or refused for their true cause."""

import inspect
import json
import subprocess

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from ops.data.rollouts import collect_episodes
from ops.envs.hosting import hosting_games
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.make import make_vector_env
from ops.envs.settings import EnvSettings
from ops.envs.spaces import Flattener
from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.agents import random_agent
from ops.evaluation.episodes import play_worlds
from ops.evaluation.settings import EvaluationSettings
from ops.randomness import key_for
from resources import plugins
from resources.errors import BadInput
from tests import gym_toys, toys
from tests.helpers import CRAFTLINE, ROOT, TOY, build

GYM_TOYS = ROOT / "tests" / "gym_toys.py"


def load(name, time_limit=None):
    """The environment, and the class that it was made from."""
    reference = f"{GYM_TOYS}:{name}"
    pinned = plugins.pin(reference, "env.name")
    env = load_environment(EnvSettings(name=pinned, time_limit=time_limit), {pinned: reference})
    return env, plugins.load(pinned, {pinned: reference}, "env.name")


def collect(env, steps, worlds=8):
    def always_right(_, observations, __):
        return np.ones(len(observations), np.int32), np.zeros(len(observations))

    with hosting_games():
        return list(collect_episodes(env, always_right, steps, worlds, (0,), lambda _: None))


def settings_for(name):
    return [f"env={{name: '{GYM_TOYS}:{name}', time_limit: 70}}", "labeller.template=plain"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NumpysDoors", "PythonsDoors", "TorchsDoors"])
def test_a_game_that_seeds_a_global_generator_gives_each_seed_its_own_episode(name):
    env, game_class = load(name)
    episodes = collect(env, 200)
    assert len(episodes) == 40
    for episode in episodes:
        seed = int(jax.random.bits(jax.random.fold_in(episode.key, 0)) >> 1)
        alone = game_class()
        doors = [alone.reset(seed=seed)[0], *(alone.step(1)[0] for _ in range(5))]
        assert env.spec.codec.unpack(episode.observations).argmax(axis=1).tolist() == doors


def test_the_other_studies_keep_such_a_games_worlds_apart_too(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("NumpysDoors-v0", gym_toys.NumpysDoors)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs, slots = make_vector_env(EnvSettings(name=spec.id), {}, range(8)), np.arange(8)
    seen = [envs.reset(slots), *(envs.step(np.ones(8), slots).observations for _ in range(5))]
    for seed in range(8):
        alone = gym_toys.NumpysDoors()
        doors = [alone.reset(seed=seed)[0], *(alone.step(1)[0] for _ in range(5))]
        assert [observations[seed].argmax() for observations in seen] == doors


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("SharedDoors", "an episode changes when another is played beside it"),
        ("SpokenDoors", "its describe method gave both 'Go"),
        ("MissingDoors", "has the value -1, which is not in its space, Discrete(2)"),
        ("UnpayableDoors", "step gave array([1., 2.]) for reward"),
        ("OldDoors", "step must return an observation, a reward, terminated, truncated"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--dry-run"]], ids=["run", "dry run"])
def test_a_game_that_would_be_misread_is_refused_before_any_work(cli, tmp_path, name, cause, options):
    reply = cli("run", TOY, *(f"--set={setting}" for setting in settings_for(name)), "--home", tmp_path, *options)
    assert (reply.status, cause in reply.err) == (2, True), reply.err
    assert not list(tmp_path.glob("store/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [("LateUnseededDoors", "one seed gave two different episodes"), ("LateSpokenDoors", "and hurry")],
)
def test_a_fault_beyond_the_trials_reach_is_found_in_the_stored_episodes(tmp_path, name, cause):
    shard = "dataset={shards: 1, steps_per_shard: 280, num_envs: 4}"
    with pytest.raises(BadInput, match=cause):
        build(tmp_path, *settings_for(name), shard, until="prompts")
    assert not list(tmp_path.glob("store/prompts/*"))


def test_describe_runs_on_an_instance_that_is_open_and_has_been_reset():
    env, _ = load("NamedDoors")
    for _ in range(2):  # its instances are closed after each step of a run
        with hosting_games():
            assert env.describe(np.eye(2, dtype=np.float32)) == ["Go left.", "Go right."]


@pytest.mark.parametrize(
    ("scenes", "cause"), [(["one"], "as many scenes"), ("ab", "as many scenes"), ([None, None], "gave None")]
)
def test_a_jax_games_describe_must_give_a_scene_for_each_observation(monkeypatch, scenes, cause):
    monkeypatch.setattr(toys.Treadmill, "describe", lambda *_: scenes, raising=False)
    with pytest.raises(BadInput, match=cause):
        LoadedEnvironment(toys.Treadmill(), None).describe(np.ones((2, 1), np.float32))


FRAME = spaces.Box(0, 255, (30, 28, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (spaces.Discrete(3), -1, "the value -1"),
        (spaces.Discrete(3), 3, "the value 3"),
        (spaces.Discrete(3, start=1), 0, "the value 0"),
        (spaces.Discrete(3), 0.5, "the value 0.5"),
        (spaces.Discrete(3), None, "is None"),
        (spaces.MultiDiscrete([2, 3]), [2, 0], "the value 2"),
        (spaces.MultiBinary(2), [0, 2], "the value 2"),
        (FRAME, np.zeros((28, 30, 3), np.uint8), r"the shape \(28, 30, 3\)"),
        (FRAME, np.zeros((3, 30, 28), np.uint8), r"the shape \(3, 30, 28\)"),
        (FRAME, np.full((30, 28, 3), 0.5), "the value 0.5"),
        (FRAME, np.full((30, 28, 3), -1), "the value -1"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"the shape \(3, 2\)"),
        (spaces.Box(0, 1, (2,)), [0, np.nan], "the value nan"),
        (spaces.Box(0, 9, (1,), np.int8), [300], "the value 300"),
        (spaces.Dict({"door": spaces.Discrete(2)}), {"door": 2}, "an observation's door has the value 2"),
        (spaces.Dict({"door": spaces.Discrete(2)}), {"gate": 1}, "has the keys door"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (1, 1, 1), "a tuple of 2"),
    ],
)
def test_an_observation_that_its_space_cannot_hold_is_refused(space, observation, cause):
    with pytest.raises(ValueError, match=cause):
        Flattener(space).flatten(observation)


@pytest.mark.parametrize(
    ("space", "observation", "row"),
    [
        (spaces.Box(0, 1, (2,)), np.array([-3, 7.5]), [-3, 7.5]),
        (spaces.Box(0, 1, (1,)), 0.5, [0.5]),
        (spaces.Box(0, 9, (2, 2), np.int64), [1.0, 2.0, 3.0, 4.0], [1, 2, 3, 4]),
        (spaces.Discrete(3), np.array([2]), [0, 0, 1]),
        (spaces.Discrete(2), True, [0, 1]),
    ],
)
def test_a_loosely_typed_observation_is_stored_as_it_is(space, observation, row):
    assert Flattener(space).flatten(observation).tolist() == row


def test_a_reward_with_one_entry_is_that_number_in_evaluation():
    def returns(name):
        rows = play_worlds(load(name)[0], random_agent(2, 0), EvaluationSettings(episodes=8, num_envs=8))
        return [row["return"] for row in rows]

    assert returns("ArrayDoors") == returns("Doors")
    assert any(returns("Doors"))


def test_a_jax_games_reward_with_one_entry_is_that_number(monkeypatch):
    step = toys.Treadmill.step
    monkeypatch.setattr(toys.Treadmill, "step", lambda *given: step(*given)._replace(reward=np.array([2.0])))
    worlds = JaxVectorEnv(LoadedEnvironment(toys.Treadmill(), None), [key_for("world", number) for number in range(3)])
    assert worlds.step(np.zeros(3, int)).rewards.tolist() == [2, 2, 2]


@pytest.mark.slow
def test_an_error_deep_in_training_gives_its_message_file_and_line(tmp_path):
    lines, first = inspect.getsourcelines(gym_toys.LateBrokenDoors)
    [line] = [first + offset for offset, text in enumerate(lines) if "raise" in text]
    with pytest.raises(BadInput) as refusal:
        build(tmp_path, *settings_for("LateBrokenDoors"), "ppo.total_steps=512", until="ppo_policy")
    assert f"in step (KeyError: 'the cellar has no door', in {GYM_TOYS}, line {line})" in refusal.value.message


def test_no_more_instances_are_open_than_worlds_and_none_afterwards():
    env, game_class = load("CountedDoors")
    assert len(collect(env, 803)) > 160
    assert (game_class.most_open, game_class.open_now) == (8, 0)


@pytest.mark.parametrize(
    ("time_limit", "length", "end"), [(None, 2, "truncated"), (4, 4, "truncated"), (9, 5, "terminated")]
)
def test_the_time_limit_replaces_a_factorys_own(time_limit, length, end):
    [first, *_] = collect(load("short_doors", time_limit)[0], 80)
    assert (len(first), first.end) == (length, end)


@pytest.mark.slow
def test_native_code_that_prints_leaves_json_readable(tmp_path):
    source = "import ctypes, os, gymnasium\nos.write(1, b'engine\\n')\nctypes.CDLL(None).puts(b'buffered')\n"
    (tmp_path / "noisy.py").write_text(source + "def make(): return gymnasium.make('CartPole-v1')")
    settings = [f"--set=env.name={tmp_path}/noisy.py:make", "--set=labeller.template=plain"]
    command = [CRAFTLINE, "run", TOY, *settings, "--dry-run", "--json", "--home", tmp_path / "home"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["assets"]
    assert {"engine", "buffered"} <= set(done.stderr.split())
