"""Work from one version of a user's game is never reused for another, or compared with it."""

import shutil
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from ops.envs.behaviour import difference_in_replay
from ops.envs.environment import EnvSpec, Outcome
from ops.envs.loading import LoadedEnvironment
from ops.envs.worlds import replay
from ops.randomness import key_for
from pipeline import BadInput, load_experiment, materialize, status
from resources.store.manifest import Manifest
from resources.store.trajectories import Episode
from tests.helpers import TOYS, build, names_in

MAZE = '''
import os
import gymnasium

class Maze(gymnasium.Env):
    """Each of 60 steps pays PAY for the door that it shows, and the last pays a PRIZE too."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.door = 0, int(self.np_random.integers(2))
        return self.door, {}

    def step(self, action):
        reward = 1.0 * float(os.environ.get("PAY", 1)) * (action == self.door)
        self.steps, self.door = self.steps + 1, int(self.np_random.integers(2))
        is_over = self.steps == 60
        return self.door, reward + is_over * float(os.environ.get("PRIZE", 0)), is_over, False, {}
'''
REGISTERING = """
import gymnasium
if "Maze-v0" not in gymnasium.registry:
    gymnasium.register("Maze-v0", entry_point="maze:Maze")
def make():
    return gymnasium.make("Maze-v0")
"""
STUDY = f"""
env: {{name: "mygames:Maze-v0", time_limit: 60}}
ppo: {{total_steps: 64, num_envs: 8, rollout_steps: 8, width: 4, depth: 1, snapshots: 1}}
dataset: {{shards: 1, steps_per_shard: 480, num_envs: 8}}
labeller: {{backend: "{TOYS}:HashLabeller", width: 6, template: plain}}
awr: {{arms: [baseline, real], steps: 2, batch_size: 8, width: 4, seeds: [0]}}
evaluation: {{episodes: 8, num_envs: 8, video: none}}
probes: {{enabled: false}}
"""
CHANGED = "no longer behaves as it did"


def write_project(folder):
    folder.mkdir(exist_ok=True)
    for name, text in {"maze.py": MAZE, "mygames.py": REGISTERING, "study.yaml": STUDY}.items():
        (folder / name).write_text(text)
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = write_project(tmp_path_factory.mktemp("craftax-work"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        materialize(load_experiment(study), study.with_name("home"))
        yield study


@pytest.fixture
def home(finished, tmp_path):
    return shutil.copytree(finished.with_name("home"), tmp_path / "home")


def stored(home):
    return sorted(home.glob("store/*/*"))


@pytest.mark.parametrize("name", ["mygames:Maze-v0", "mygames:make"])
@pytest.mark.parametrize("is_beside", [True, False], ids=["beside the experiment", "on the path"])
def test_editing_a_registered_game_changes_every_fingerprint(tmp_path, monkeypatch, name, is_beside):
    study = write_project(tmp_path / "project")
    if is_beside:
        monkeypatch.chdir(study.parent)  # an override's paths start here
    else:
        monkeypatch.syspath_prepend(study.parent)
        monkeypatch.delitem(sys.modules, "mygames", raising=False)
        study = study.rename(tmp_path / "study.yaml")

    def fingerprints():
        return {state.fingerprint for state in status(load_experiment(study, {"env.name": name}), tmp_path).assets}

    before = fingerprints()
    (tmp_path / "project" / "maze.py").write_text(MAZE.replace("1.0 *", "2.0 *"))
    assert not before & fingerprints()


@pytest.mark.slow
def test_an_edited_game_is_the_one_that_is_played_in_the_same_process(tmp_path):
    study, returns = write_project(tmp_path), []
    for pay in ("1.0 *", "2.0 *"):
        (tmp_path / "maze.py").write_text(MAZE.replace("1.0 *", pay))
        [shard] = (
            a for name, a in build(tmp_path / "home", until="trajectories", source=study).items() if "[0]" in name
        )
        returns.append(shard.manifest.summary["mean_finished_return"])
    assert 20 < returns[0] < 40 < returns[1] < 80


@pytest.mark.slow
def test_a_bundle_has_the_registered_game(cli, finished, home, tmp_path):
    assert cli("bundle", finished, "--home", home, "-o", tmp_path / "study.zip").status == 0
    packed = {name.rpartition("/")[2] for name in zipfile.ZipFile(tmp_path / "study.zip").namelist()}
    assert {"maze.py", "mygames.py"} <= packed
    assert cli("import", tmp_path / "study.zip", "--home", tmp_path / "elsewhere").status == 0
    [unpacked] = tmp_path.glob("elsewhere/bundles/*/experiment.yaml")
    reply = cli("run", unpacked, "--home", tmp_path / "elsewhere", "--dry-run", "--json")
    assert {row["state"] for row in reply.json["assets"]} == {"fresh"}


@pytest.mark.slow
def test_an_unchanged_game_is_reused(cli, finished, home):
    reply = cli("run", finished, "--home", home, "--json")
    assert (reply.status, names_in(reply.json, "built")) == (0, set())


@pytest.mark.parametrize(
    "command",
    [
        ["run"],
        ["run", "--dry-run"],
        ["run", "--set=labeller.width=5"],
        ["run", "--rebuild=awr_policy"],
        ["compare", "--set=sweep.execution.checkpoint_seconds=[1, 2]"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("variable", ["PAY", "PRIZE"])  # random play never gets as far as the prize
def test_a_game_that_behaves_otherwise_is_refused_before_anything_is_reused(
    cli, finished, home, monkeypatch, command, variable
):
    monkeypatch.setenv(variable, "2")
    before = stored(home)
    reply = cli(command[0], finished, *([finished] if command[0] == "compare" else command[1:]), "--home", home)
    assert (reply.status, CHANGED in reply.err, "raise env.version" in reply.err) == (2, True, True), reply.err
    assert stored(home) == before


def test_a_checkpoint_is_not_evaluated_on_a_game_that_behaves_otherwise(cli, finished, home, monkeypatch):
    monkeypatch.setenv("PRIZE", "2")
    reply = cli("evaluate", status(load_experiment(finished), home).path("awr_policy", "baseline/0"), "--home", home)
    assert (reply.status, CHANGED in reply.err) == (2, True), reply.err


def test_what_has_no_episodes_to_replay_is_checked_by_its_sample(cli, finished, home, monkeypatch):
    shutil.rmtree(home / "store" / "trajectories")
    monkeypatch.setenv("PAY", "2")
    reply = cli("run", finished, "--home", home)
    assert (reply.status, "the same seeds and actions give other rewards" in reply.err) == (2, True), reply.err


def test_a_home_from_before_samples_were_kept_is_checked_by_its_episodes(cli, finished, home, monkeypatch):
    for folder in stored(home):
        Manifest.read(folder).model_copy(update={"games": {}}).write(folder)
    monkeypatch.setenv("PAY", "2")
    reply = cli("run", finished, "--home", home)
    assert (reply.status, "it paid 1, and now pays 2" in reply.err) == (2, True), reply.err


def test_a_worker_whose_game_differs_adds_nothing_to_a_report(finished, home, monkeypatch):
    """`build` is a worker's path, with no check of the whole run before it."""
    for asset in ("evaluation", "report"):
        shutil.rmtree(home / "store" / asset)
    monkeypatch.setenv("PAY", "2")
    with pytest.raises(BadInput, match=CHANGED):
        build(home, source=finished)
    assert not list(home.glob("store/report/*"))


def test_evaluations_of_two_versions_never_meet_in_a_report(finished, home, monkeypatch):
    random_play = status(load_experiment(finished), home).path("evaluation", "random/0")
    for folder in (random_play, home / "store" / "report"):
        shutil.rmtree(folder)
    monkeypatch.setenv("PAY", "2")
    with pytest.raises(BadInput, match=CHANGED):
        build(home, source=finished)
    assert random_play.is_dir()  # it has no inputs to disagree with
    assert not list(home.glob("store/report/*"))


def test_training_does_not_resume_on_a_game_that_behaves_otherwise(finished, tmp_path, monkeypatch, interrupt):
    settings = ["ppo.total_steps=192", "execution.checkpoint_seconds=0"]
    interrupt("training", 1)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, *settings, until="ppo_policy", source=finished)
    monkeypatch.setenv("PAY", "2")
    with pytest.raises(BadInput, match="for the saved progress of ppo_policy"):
        build(tmp_path, *settings, until="ppo_policy", source=finished)


@pytest.mark.slow
def test_a_new_version_is_built_beside_the_old_one(cli, finished, home, monkeypatch):
    def random_return(reply):
        [row] = (row for row in reply.json["assets"] if row["partition"] == "random/0")
        return Manifest.read(home / "store" / "evaluation" / row["fingerprint"]).summary["mean"]

    monkeypatch.setenv("PAY", "2")
    new = cli("run", finished, "--home", home, "--set=env.version=2", "--json")
    assert (new.status, names_in(new.json, "reused")) == (0, set())
    monkeypatch.delenv("PAY")
    old = cli("run", finished, "--home", home, "--json")
    assert (old.status, names_in(old.json, "built")) == (0, set())
    assert random_return(new) == 2 * random_return(old)


def test_the_preferences_study_checks_its_game_too(cli, tmp_path, monkeypatch):
    write_project(tmp_path)
    study = "extends: preferences-smoke\nenv: {name: 'mygames:Maze-v0', time_limit: 60}\n"
    (tmp_path / "study.yaml").write_text(study)
    arguments = ["backfill", tmp_path / "study.yaml", "--assets=preference_evaluation", "--partitions=random/0"]
    reply = cli(*arguments)
    assert reply.status == 0, reply.err
    monkeypatch.setenv("PAY", "2")
    reply = cli(*arguments)
    assert (reply.status, CHANGED in reply.err) == (2, True), reply.err


class Logistic:
    """A chaotic game, in which any error doubles at each step."""

    spec = EnvSpec(observation_size=1, action_count=1)

    def __init__(self, start, rate=4.0):
        self.start, self.rate = np.float32(start), rate

    def reset(self, key):
        return self.start[None], self.start

    def step(self, key, state, action):
        state = self.rate * state * (1 - state)
        return Outcome(state[None], state, state, False, False)


def test_rounding_that_grows_is_no_change_but_a_small_change_is():
    key, actions = key_for("logistic"), np.zeros(80, np.int32)
    observations, rewards = replay(LoadedEnvironment(Logistic(0.3), None), key, actions)
    episode = Episode(observations, actions, rewards, rewards, "cut", key)
    rounded_otherwise = LoadedEnvironment(Logistic(0.3 + 1e-6), None)
    assert np.abs(replay(rounded_otherwise, key, actions)[0] - observations).max() > 0.5
    assert difference_in_replay(rounded_otherwise, [episode]) is None
    assert difference_in_replay(LoadedEnvironment(Logistic(0.3, rate=3.999), None), [episode])
    assert "now is not over" in difference_in_replay(
        LoadedEnvironment(Logistic(0.3), None), [replace(episode, end="truncated")]
    )
