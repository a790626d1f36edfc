import shutil
import subprocess
from pathlib import Path

import pytest
from mlflow import MlflowClient

from assets.planner.status import status_of
from pipeline import load_experiment, materialize
from pipeline.executors.executor import PendingSteps
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import CRAFTLINE, ONE_POLICY, TOY, build, eventually, flip_a_bit
from tests.pipeline.commands.old_files import real_play, save
from tests.pipeline.executors.studies import Gate


@pytest.fixture
def gc(cli, toy_home):
    def gc(*options):
        reply = cli("gc", "--home", toy_home, "--json", *options)
        assert reply.status == 0, reply.err
        return {Path(item["path"]) for item in reply.json["garbage"]}

    return gc


def paths_of(built, *assets):
    return {artifact.path for artifact in built.values() if artifact.manifest.asset in assets}


def is_whole(cli, path):
    return all(ancestor["path"] for ancestor in cli("lineage", path, "--json").json["artifacts"])


def test_gc_lists_what_a_change_left_behind_and_deletes_it_only_when_told(cli, gc, toy_home):
    assert gc() == set()
    current, changed = build(toy_home), ("labeller.every=2", "dataset.shards=3")
    old = build(toy_home, *changed, until="hidden_stats")
    assert gc(TOY) == set()
    build(toy_home)
    garbage = {artifact.path for artifact in old.values()} - {artifact.path for artifact in current.values()}
    assert (gc(), len(garbage)) == (garbage, 3 + 3 + 1 + 1)
    assert all(path.exists() for path in garbage)
    assert gc("--delete") == garbage
    assert set(Home(toy_home).store.folders()) == {artifact.path for artifact in current.values()}
    assert not list(toy_home.glob("trash/*"))


def test_a_registered_model_keeps_its_whole_lineage_and_an_alias_outlasts_unregister(cli, gc, toy_home):
    built, client = build(toy_home), MlflowClient(Home(toy_home).tracking_uri)
    assert gc("--forget=toy", "--delete") == paths_of(built, "evaluation", "report", "probes")
    assert all(is_whole(cli, path) for path in paths_of(built, "awr_policy"))

    client.set_registered_model_alias("toy.baseline", "best", 1)
    gc("--unregister", "--delete")
    assert {(version.name, int(version.version)) for version in client.search_model_versions()} == {
        ("toy.baseline", 1),
        ("toy.ppo", 1),
    }
    assert is_whole(cli, built["awr_policy[baseline/0]"].path)
    assert not list(toy_home.glob("store/hidden_states/*"))


def test_imports_and_what_a_queued_job_needs_are_kept(cli, gc, toy_home, tmp_path):
    cli("import", save(tmp_path / "old", real_play(), [0]), "--name=old", "--home", toy_home)
    steps = status_of(load_experiment(TOY, ["labeller.width=5"]), Home(toy_home)).plan.steps
    PendingSteps(Home(toy_home)).add(steps["hidden_states", "1"], None)
    gc("--forget=toy", "--unregister", "--delete")
    left = {Artifact.open(path).manifest.name for path in Home(toy_home).store.folders()}
    assert left == {"imported[old/0]", "prompts[1]", "trajectories[1]", "ppo_policy"}


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_running_job_keeps_what_it_needs_and_a_killed_one_does_not(gc, toy_home, tmp_path, monkeypatch, is_killed):
    gate = Gate(tmp_path / "gate")
    gate.close()
    monkeypatch.setenv("TOY_GATE", str(gate.folder))
    overrides = [f"--set={override}" for override in [*ONE_POLICY, "labeller.width=5"]]
    with subprocess.Popen([CRAFTLINE, "run", TOY, "--home", toy_home, *overrides]) as run:
        try:
            gate.visitors(1)
            if is_killed:
                run.kill()
                eventually(lambda: run.poll() is not None)
            assert gc("--forget=toy", "--unregister", "--delete")
        finally:
            gate.open()
    left = list(toy_home.glob("store/*/*"))
    if is_killed:
        assert left == []
    else:
        assert run.returncode == 0
        assert {
            s.state for s in materialize(load_experiment(TOY, [*ONE_POLICY, "labeller.width=5"]), toy_home).assets
        } == {"reused"}


@pytest.mark.parametrize("pattern", ["plans/toy.json", "plans/toy/*/own.json", "store/report/*/manifest.json"])
def test_nothing_is_deleted_while_what_must_be_kept_cannot_be_read(cli, toy_home, pattern):
    before, [path] = Home(toy_home).store.folders(), toy_home.glob(pattern)
    flip_a_bit(path)
    reply = cli("gc", "--home", toy_home, "--delete", "--json")
    assert (reply.status != 0, reply.json["error"]["file"]) == (True, str(path))
    assert Home(toy_home).store.folders() == before


@pytest.fixture
def twins(tmp_path):
    """Two files of the name that `init` writes."""
    files = [tmp_path / name / "experiment.yaml" for name in "ab"]
    for seed, file in enumerate(files, start=1):
        file.parent.mkdir()
        file.write_text(f"extends: {TOY}\nseed: {seed}")
    return files


def test_two_files_of_one_name_are_both_kept_and_each_can_be_forgotten(cli, gc, toy_home, twins):
    first, _ = (build(toy_home, source=file, until="hidden_states") for file in twins)
    twins[0].write_text("not: [valid")
    assert gc("--delete") == set()
    listed = cli("gc", "--home", toy_home, "--forget", twins[0], "--json").json["garbage"]
    assert {Path(item["path"]) for item in listed} == {artifact.path for artifact in first.values()}
    assert {owner for item in listed for owner in item["owners"]} == {f"experiment ({twins[0]})"}
    assert f"experiment ({twins[0]})" in cli("gc", "--home", toy_home, "--forget=experiment").out


@pytest.mark.parametrize("first", [[], ["awr.beta=5"]], ids=["as it is", "only ever with --set"])
def test_a_smaller_run_leaves_the_files_own_labels_alone(gc, toy_home, twins, first):
    build(toy_home, *first, source=twins[0], until="hidden_states")
    build(toy_home, "dataset.shards=1", "labeller.every=2", source=twins[0], until="hidden_states")
    assert gc() == set()


def test_a_plan_with_no_known_file_outlasts_another_file_of_its_name(gc, toy_home, twins):
    build(toy_home, source=twins[0], until="hidden_states")
    shutil.rmtree(toy_home / "plans" / "experiment")  # as the first release left it
    build(toy_home, source=twins[1], until="hidden_states")
    assert gc() == set()


def test_a_removed_import_frees_its_name_and_then_its_space(cli, gc, toy_home, tmp_path):
    folder, home = save(tmp_path / "old", real_play(), [0, 1]), ("--home", toy_home, "--json")
    [kept] = cli("import", folder, "--name=other", *home).json["paths"]
    cli("import", folder, "--name=old", *home)
    removed = cli("remove-import", "old", *home).json["set_aside"]
    assert cli("remove-import", "old", *home).status == 2
    assert cli("import", min(folder.iterdir()), "--name=old", *home).json["steps"] == 128
    assert gc("--delete") == set(map(Path, removed)) != set()
    assert Path(kept).is_dir()
