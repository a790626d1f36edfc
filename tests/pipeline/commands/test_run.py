import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline import RunFailed, load_experiment, materialize
from pipeline.orchestration.dagster_instance import open_instance
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import CRAFTLINE, ONE_POLICY, TOY, TOYS, build, flip_a_bit, names_in

FEW = ["--set=awr.arms=[baseline,real]", "--set=awr.seeds=[0]"]


@pytest.mark.slow
def test_running_again_builds_nothing_and_ends_with_the_table_and_the_report(cli, toy_home):
    document = cli("run", TOY, "--home", toy_home, "--json").json
    assert {row["state"] for row in document["assets"]} == {"reused"}
    assert list(document["assets"][0]) == ["asset", "partition", "state", "fingerprint", "path", "reason", "built_with"]

    reply = cli("run", TOY, "--home", toy_home)
    assert (reply.status, reply.err) == (0, "")
    assert "real - baseline" in reply.out
    assert reply.out.endswith(f"Report: {document['report']}/index.html\n")


def test_a_dry_run_says_what_a_run_then_builds(cli, toy_home):
    arguments = ("run", TOY, "--home", toy_home, "--json", *FEW, "--set", "awr.beta=5")
    foreseen, done = cli(*arguments, "--dry-run").json, cli(*arguments).json
    expected = {f"{asset}[{arm}/0]" for asset in ("awr_policy", "evaluation") for arm in ("baseline", "real")}
    assert names_in(foreseen, "stale") == names_in(done, "built") == expected | {"report"}
    assert foreseen["report"] is None
    assert [row["fingerprint"] for row in foreseen["assets"]] == [row["fingerprint"] for row in done["assets"]]


@pytest.mark.slow
def test_a_dry_run_foresees_the_labels_and_the_disk(cli, smoke_run, tmp_path):
    needs = cli("run", "smoke", "--dry-run", "--json").json["needs"]
    manifests = [Artifact.open(path).manifest for path in smoke_run[1].values()]
    sizes = [(2 if m.asset.endswith("_policy") else 1) * entry.size for m in manifests for entry in m.files.values()]
    assert needs["labels"] == pytest.approx(
        sum(m.summary["labels"] for m in manifests if m.asset in ("hidden_states", "untrained_states")), rel=0.15
    )
    assert needs["disk_bytes"] == pytest.approx(sum(sizes), rel=0.25)
    assert needs["evaluation_labels_at_most"] == 2 * 2 * 4 * 100 / 20  # two arms that need a model, and two seeds
    assert set(cli("run", "smoke", "--dry-run", "--json", "--home", smoke_run[0]).json["needs"].values()) == {0}


@pytest.mark.slow
def test_a_labelling_failure_blocks_only_what_needs_labels(cli, toy_home, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "crash")
    reply = cli("run", TOY, "--home", toy_home, "--json", *FEW, "--set=labeller.width=5", "--set=awr.beta=5")
    assert reply.status == 1
    assert names_in(reply.json, "failed") == {"hidden_states[0]", "hidden_states[1]"}
    assert names_in(reply.json, "blocked") == {
        "hidden_stats",
        "probes",
        "awr_policy[real/0]",
        "evaluation[real/0]",
        "report",
    }
    assert names_in(reply.json, "built") == {"awr_policy[baseline/0]", "evaluation[baseline/0]"}
    assert "the model fell over" in reply.err
    assert "Traceback" not in reply.err
    with open_instance(Home.at(toy_home)) as instance:
        assert instance.get_runs(limit=1)[0].is_failure


@pytest.mark.slow
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink])
def test_a_damaged_chunk_fails_the_run_by_name_and_repair_restores_it(cli, toy_home, harm):
    shard = build(toy_home)["trajectories[1]"]
    chunk = shard.path / "steps.zarr/rewards/c/0"
    harm(chunk)
    experiment = load_experiment(TOY, {"returns.gamma": 0.5})
    with pytest.raises(RunFailed) as caught:
        materialize(experiment, toy_home, until="returns")
    assert caught.value.file == str(chunk)

    found = cli("verify", "--home", toy_home, "--json")
    assert (found.status, [damage["path"] for damage in found.json["damaged"]]) == (1, [str(chunk)])
    cli("verify", "--repair", "--home", toy_home)
    assert names_in(cli("run", TOY, "--home", toy_home, "--json").json, "built") == {"trajectories[1]"}
    assert Artifact.open(shard.path).manifest.digest == shard.manifest.digest
    assert cli("verify", "--home", toy_home).status == 0


def test_dagsters_history_is_rebuilt_from_the_store(toy_home):
    shutil.rmtree(toy_home / "dagster")
    assert {state.state for state in materialize(load_experiment(TOY), toy_home, until="returns").assets} == {"reused"}
    with open_instance(Home.at(toy_home)) as instance:
        assert len(instance.all_asset_keys()) == 3


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("awr.betta=1", "awr.betta"),
        ("labeller={backend: transformers, model: ./absent, width: null}", "labeller.model"),
        ("labeller.backend=no_such_module:make", "labeller.backend"),
        (f"labeller.backend={TOYS}:Signs", "labeller.backend"),
        (f"env.name={TOYS}:WrongWidth", "env.name"),
        (f"env.name={TOYS}:Treadmill", "env.name"),  # it can't describe a scene
        ("labeller.template=brief", "labeller.template"),  # the toy's scenes are plain strings
    ],
)
def test_bad_input_is_refused_before_any_work(cli, toy_home, override, field):
    before = Home.at(toy_home).store.folders()
    reply = cli("run", TOY, "--home", toy_home, "--json", "--set", "seed=1", "--set", override)
    assert (reply.status, reply.json["error"]["field"]) == (2, field)
    assert reply.json["error"]["message"] in reply.err
    assert Home.at(toy_home).store.folders() == before


@pytest.mark.parametrize("home", ["file", "file/below"])
def test_a_home_that_cannot_be_written_is_refused(cli, tmp_path, home):
    (tmp_path / "file").touch()
    reply = cli("run", TOY, "--home", home, "--json")
    assert (reply.status, reply.json["error"]["field"]) == (2, "home")


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_after_ctrl_c_or_a_kill_the_same_command_carries_on(cli, toy_home, tmp_path, stop, exit_status):
    overrides = [*ONE_POLICY, "awr.steps=1500", "execution.checkpoint_seconds=0.1"]
    arguments = ["run", TOY, "--home", toy_home, *(f"--set={override}" for override in overrides)]
    before = Home.at(toy_home).store.folders()
    with subprocess.Popen([CRAFTLINE, *arguments], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(toy_home.glob("checkpoints/awr_policy/*/*/training.safetensors")):
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == exit_status
    assert Home.at(toy_home).store.folders() == before

    reply = cli(*arguments, "--json")
    assert reply.status == 0, reply.err
    [path] = [row["path"] for row in reply.json["assets"] if row["asset"] == "awr_policy"]
    resumed = Artifact.open(path).manifest
    assert resumed.summary["resumed_at_step"] > 0
    assert resumed.digest == build(tmp_path, *overrides, until="awr_policy")["awr_policy[real/0]"].manifest.digest
    assert not list(toy_home.glob("store/*/.staging*"))
    with open_instance(Home.at(toy_home)) as instance:
        assert all(run.is_finished for run in instance.get_runs())


def imported_by(code):
    report = "; import sys; print('imported:', *sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code + report], capture_output=True, text=True, check=True)
    return set(done.stderr.rpartition("imported:")[2].split())


@pytest.mark.parametrize("command", ["--help", "config", "status", "run"])
def test_quick_commands_import_nothing_heavy(smoke_run, command):
    arguments = [command] if command == "--help" else [command, "smoke", "--home", str(smoke_run[0])]
    modules = imported_by(f"from pipeline.cli import main; assert main({arguments}) == 0")
    assert "click" in modules
    assert not modules & {"jax", "torch", "craftax", "transformers", "dagster", "mlflow"}


@pytest.mark.slow
def test_loading_the_definitions_imports_neither_jax_nor_torch():
    modules = imported_by("from pipeline.definitions import definitions; definitions().get_repository_def()")
    assert "dagster" in modules
    assert not modules & {"jax", "torch", "craftax", "transformers", "mlflow"}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["manifest.json", "summary.json", "index.html"])
def test_a_damaged_report_fails_the_run_in_its_usual_shape(cli, toy_home, file):
    path = build(toy_home)["report"].path / file
    flip_a_bit(path)
    reply = cli("run", TOY, "--home", toy_home, "--json")
    assert (reply.status, names_in(reply.json, "failed"), reply.json["report"]) == (1, {"report"}, None)
    assert reply.json["error"]["file"] == str(path)
