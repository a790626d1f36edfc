"""Datasets that Minari wrote and NPZ files of other games, in and out again."""

import json
import warnings
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest

from benchmarks.speed.cloning import PEERS
from ops.envs.gymnasium_env import gymnasium_factory
from ops.envs.spaces import Flattener
from tests.helpers import ROOT, TOY, build
from tests.ops.data.imports.minari_files import stored

LIMIT = 15
CARTPOLE = ["env={name: CartPole-v1, time_limit: 15}", "dataset.imported=mine"]

# Minari asks for an author.
pytestmark = [pytest.mark.usefixtures("root"), pytest.mark.filterwarnings("ignore::UserWarning")]


def collected(env, form="hdf5", episodes=12):
    collector = minari.DataCollector(env, data_format=form)
    collector.action_space.seed(0)
    for seed in range(episodes):
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    return collector.create_dataset("lab/played-v0")


def cartpole(form="hdf5", **options):
    return collected(gymnasium.make("CartPole-v1", LIMIT, **options), form)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
def test_each_of_minaris_formats_comes_in_whole(cli, root, form):
    dataset = cartpole(form)
    reply = cli("import", root / "lab" / "played-v0", "--name=mine", "--shard-steps=60", "--json").json
    assert len(reply["paths"]) == 3
    episodes = stored(reply["paths"])
    for ours, theirs in zip(episodes, dataset, strict=True):
        for column in ("observations", "actions", "rewards"):
            assert np.array_equal(getattr(ours, column), getattr(theirs, column))
        assert ours.end == ("terminated" if theirs.terminations[-1] else "truncated")
    assert {episode.end for episode in episodes} == {"terminated", "truncated"}
    again = cli("import", next(root.glob("lab/played-v0/data/[0m]*")).parent, "--name=mine").out
    assert "with 0 new" in again
    assert f"--set env.name=CartPole-v1 --set env.time_limit={LIMIT}" in again


@pytest.mark.slow
def test_a_minari_dataset_goes_to_a_verdict_and_out_again(cli, root):
    original = cartpole()
    cli("import", root / "lab/played-v0/data/main_data.hdf5", "--name=mine")
    settings = [f"--set={setting}" for setting in CARTPOLE]
    summary = json.loads(Path(cli("run", TOY, *settings, "--json").json["report"], "summary.json").read_text())
    assert list(summary["arms"]) == ["baseline", "real", "zero", "shuffled"]
    assert all(8 <= arm["mean"] <= LIMIT for arm in summary["arms"].values())

    assert (
        "load_dataset('lab/out-v0')" in cli("export", TOY, *settings, "--format=minari", "-o", root / "lab/out-v0").out
    )
    with warnings.catch_warnings(action="error"):
        assert set(minari.list_local_datasets()) == {"lab/played-v0", "lab/out-v0"}
    exported = minari.load_dataset("lab/out-v0")
    assert exported.recover_environment().spec == original.recover_environment().spec
    assert all(np.array_equal(a.observations, b.observations) for a, b in zip(exported, original, strict=True))


def test_an_export_of_a_jax_game_recovers_it_and_can_be_imported_again(cli, root, toy_run):
    cli("export", TOY, "--home", toy_run[0], "--format=minari", "-o", root / "lab/signs-v0")
    assert minari.namespace.list_local_namespaces() == ["lab"]
    env = minari.load_dataset("lab/signs-v0").recover_environment()
    seen, _ = env.reset(seed=0)
    assert (env.step(seen[:3].argmax())[1], env.spec.max_episode_steps) == (1, 12)
    assert cli("import", root, "--name=back", "--json").json["steps"] == 2 * 203


def test_a_minigrid_dataset_is_stored_as_the_live_game_is(cli, root):
    env = gymnasium_factory("BabyAI-GoToObj-v0", 5)()
    space = gymnasium.spaces.Dict(dict(env.observation_space) | {"mission": gymnasium.spaces.Text(99, charset=" a-z")})
    collector = minari.DataCollector(env, observation_space=space)
    seen = [collector.reset(seed=0)[0], *(collector.step(0)[0] for _ in range(5))]
    collector.create_dataset("baby-v0")
    [episode] = stored(cli("import", root, "--name=mine", "--json").json["paths"])
    assert np.array_equal(episode.observations, list(map(Flattener(env.observation_space).flatten, seen)))


def test_a_changed_game_is_not_taken_for_the_usual_one(cli, root):
    cartpole(sutton_barto_reward=True)
    cli("import", root, "--name=mine")
    reply = cli("status", TOY, *(f"--set={setting}" for setting in CARTPOLE))
    assert "is from CartPole-v1 with sutton_barto_reward=True" in reply.err


def test_a_datasets_own_time_limit_is_not_dropped_unasked(cli, root):
    cartpole()
    cli("import", root, "--name=mine")
    reply = cli("run", TOY, "--set=dataset.imported=mine", "--set=env={name: CartPole-v1, time_limit: null}")
    assert (reply.status, f"a time limit of {LIMIT}" in reply.err) == (2, True), reply.err


def truncate(path):
    path.write_bytes(path.read_bytes()[:3000])


def without_spaces(path):
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "space" not in key})
    )


@pytest.mark.parametrize(
    ("game", "file", "harm", "cause"),
    [
        ("Pendulum-v1", "metadata.json", Path.touch, "needs Discrete ones"),
        ("CartPole-v1", "main_data.hdf5", truncate, "its episodes can't be read"),
        ("CartPole-v1", "metadata.json", without_spaces, "has no spaces"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_with_its_cause(cli, root, tmp_path, game, file, harm, cause):
    collected(gymnasium.make(game, LIMIT), episodes=2)
    harm(root / "lab/played-v0/data" / file)
    reply = cli("import", root, "--name=mine")
    assert (reply.status, cause in reply.err, str(root) in reply.err) == (2, True, True), reply.err
    assert not list(tmp_path.glob(".craftline/store/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("terminated", "truncated"), ("done",)])
def test_npz_files_of_another_game_keep_their_last_observations_and_their_time_outs(cli, tmp_path, flags):
    episodes = list(cartpole())
    parts = {
        "obs": [episode.observations[:-1] for episode in episodes],
        "next_obs": [episode.observations[1:] for episode in episodes],
        "action": [episode.actions for episode in episodes],
        "reward": [episode.rewards for episode in episodes],
        "terminated": [episode.terminations for episode in episodes],
        "truncated": [episode.truncations for episode in episodes],
        "done": [episode.terminations | episode.truncations for episode in episodes],
    }
    np.savez(tmp_path / "a.npz", **{key: np.concatenate(parts[key]) for key in (*list(parts)[:4], *flags)})
    assert "env.name=GAME" in cli("import", "a.npz", "--name=mine").out
    shard = build(tmp_path / ".craftline", *CARTPOLE, until="trajectories")["trajectories[0]"]
    for ours, theirs in zip(stored([shard.path]), episodes, strict=True):
        assert np.array_equal(ours.observations, theirs.observations)
        is_late = len(theirs) == LIMIT if flags == ("done",) else not theirs.terminations[-1]
        assert ours.end == ("truncated" if is_late else "terminated")
    reply = cli("run", TOY, "--set=dataset.imported=mine", "--set=env.name=Acrobot-v1")
    assert "observations of shape (4,) and 2 actions, but env.name has (6,) and 3" in reply.err


def test_one_episode_of_numbered_states_is_stored_as_the_live_games_is(cli, tmp_path):
    np.savez(tmp_path / "a.npz", obs=[0, 1, 2], next_obs=[1, 2, 3], action=[2] * 3, reward=[0] * 3, done=[0, 0, 1])
    cli("import", "a.npz", "--name=mine")
    shard = build(tmp_path / ".craftline", "env.name=FrozenLake-v1", "dataset.imported=mine", until="trajectories")
    [episode] = stored([shard["trajectories[0]"].path])
    assert np.array_equal(episode.observations, np.eye(4, 16))


def test_steps_that_only_reset_a_vector_environment_are_refused(cli, tmp_path):
    envs, rows = gymnasium.make_vec("CartPole-v1", 2, "sync"), []
    seen, _ = envs.reset(seed=0)
    for _ in range(30):
        actions = np.zeros(2, int)
        following, rewards, terminated, _, _ = envs.step(actions)
        rows.append({"obs": seen, "next_obs": following, "action": actions, "reward": rewards, "done": terminated})
        seen = following
    np.savez(tmp_path / "a.npz", **{key: np.concatenate([row[key] for row in rows]) for key in rows[0]})
    assert "only resets the game" in cli("import", "a.npz", "--name=mine").err


@pytest.mark.slow
def test_an_export_trains_in_d3rlpy(cli, root, toy_run, monkeypatch):
    monkeypatch.syspath_prepend(PEERS)
    import d3rlpy

    cli("export", TOY, "--home", toy_run[0], "--format=minari", "-o", root / "lab/signs-v0")
    whole, env = d3rlpy.datasets.get_minari("lab/signs-v0")
    [example] = [block for block in (ROOT / "docs/how-to/data.md").read_text().split("```") if "import d3rlpy" in block]
    names = {}
    exec(example.removeprefix("python"), names)
    dataset = names["dataset"]
    assert dataset.transition_count == whole.transition_count
    d3rlpy.seed(0)
    learner = d3rlpy.algos.DQNConfig(gamma=0, learning_rate=1e-3).create("cpu:0")
    learner.fit(dataset, 300, 300, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    seen, _ = env.reset(seed=0)
    assert env.step(learner.predict(seen[None])[0])[1] == 1
    assert learner.predict(np.eye(3, 4)).tolist() == [0, 1, 2]
