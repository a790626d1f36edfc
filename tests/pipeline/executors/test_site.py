"""What a real site does to a run: hyperthreads, limits, pre-emption, lost nodes, NFS, and no GPU or locks."""

import errno
import fcntl
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
from mlflow import MlflowClient

from pipeline.executors import slurm
from resources.cluster.slurm import LocalShell
from resources.cluster.ssh import SshShell
from resources.home.layout import Home
from tests.helpers import TOYS, build, eventually, names_in

on_the_site = pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
LABELS = "--assets=hidden_states"
STUDIES = {
    "sweep": {"sweep": {"awr.beta": [1, 3]}, "awr": {"arms": ["baseline", "real"], "seeds": [0]}},
    **{name: {"extends": f"{name}-smoke"} for name in ("skills", "clip", "preferences")},
}


def states(cli, study, asset):
    rows = cli(*study.arguments("status")).json["assets"]
    return Counter(row["state"] for row in rows if row["asset"] == asset)


def digests(study, *assets):
    manifests = [artifact.manifest for asset in assets for artifact in study.stored(asset).values()]
    return {manifest.name: manifest.digest for manifest in manifests}


@pytest.fixture
def sbatch_calls(monkeypatch):
    calls = []
    for shell in (LocalShell, SshShell):
        monkeypatch.setattr(
            shell, "run", lambda self, words, run=shell.run: calls.extend({"sbatch"} & set(words)) or run(self, words)
        )
    return calls


@pytest.mark.slow
@on_the_site
def test_a_detached_run_is_shown_cancelled_and_finished_by_single_copies_of_its_planned_code(cli, cluster, study, gate):
    labeller = Path(shutil.copy(TOYS, study.folder / "mine.py"))
    study.edit({"dataset.shards": 5, "labeller.backend": "mine.py:HashLabeller", "execution.slurm.partition": "whole"})
    study.edit({"execution.slurm.qos": "few"})
    study.build(until="prompts")
    gate.close()
    assert (
        "needs 3 jobs in the queue"
        in cli(*study.arguments("backfill", "--detach", "--assets=hidden_stats,returns")).err
    )
    assert not cluster.live()

    jobs = cli(*study.arguments("backfill", "--detach", "--assets=hidden_stats")).json["jobs"]
    assert [(job["asset"], job["tasks"]) for job in jobs] == [("hidden_states", 1), ("hidden_stats", 1)]
    gate.visitors(1)
    assert states(cli, study, "hidden_states") == {"running": 1, "queued": 4}
    assert states(cli, study, "hidden_stats") == {"queued": 1}
    assert cli(*study.arguments("backfill", "--detach", "--assets=hidden_stats")).json["jobs"] == []
    assert set(cli(*study.arguments("cancel")).json["cancelled"]) == {job["job"] for job in jobs}
    cluster.wait()
    assert states(cli, study, "hidden_states") == {"missing": 5}

    gate.open()
    with cluster.changed("PartitionName=whole", "State=DOWN", undo="State=UP"):
        cli(*study.arguments("backfill", "--detach", "--assets=hidden_stats"))
        labeller.write_text("raise SystemExit('half an edit')")
    cluster.wait()
    shutil.copy(TOYS, labeller)
    assert states(cli, study, "hidden_stats") == {"fresh": 1}
    log = max(Home(study.home).jobs.glob("hidden_states-*/log")).read_text()
    assert (log.count("started hidden_states[0]"), log.count("built ")) == (1, 5)
    assert "hidden_stats" in names_in(cli(*study.arguments("run", "--until=hidden_stats")).json, "reused")
    assert len(study.materialisations("hidden_states")) == 5


@pytest.mark.slow
def test_a_job_that_asked_for_a_gpu_and_has_none_fails_at_once_and_status_says_why(cli, cluster, study):
    study.edit({"execution.slurm.gpus": 1})
    cli(*study.arguments("backfill", "--detach", "--assets=ppo_policy"))
    cluster.wait()
    [row] = [row for row in cli(*study.arguments("status")).json["assets"] if row["asset"] == "ppo_policy"]
    assert (row["state"], "asked for a GPU, but JAX finds none" in row["reason"]) == ("failed", True)


def test_an_artifact_that_nfs_shows_late_is_waited_for_and_not_built_again(cli, cluster, study, monkeypatch):
    study.edit({"dataset.shards": 1})
    study.build(until="prompts")
    first_seen, is_published = [], slurm.is_published

    def late(step, store):
        if is_published(step, store):
            first_seen.append(time.monotonic())
        return bool(first_seen) and time.monotonic() > first_seen[0] + 3

    monkeypatch.setattr(slurm, "is_published", late)
    reply = cli(*study.arguments("backfill", LABELS))
    assert (names_in(reply.json, "built"), "again" in reply.err) == ({"hidden_states[0]"}, False)


def test_a_home_without_locks_is_refused_by_doctor_and_by_run(cli, study, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "has no file locks" in cli(*study.arguments("doctor")).json["checks"][0]["detail"]
    reply = cli(*study.arguments("run"))
    assert (reply.status, "has no file locks" in reply.err) == (2, True)


@pytest.mark.slow
@on_the_site
def test_detached_shards_outlive_a_pre_emption_and_a_lost_node(cli, cluster, services, study, gate, tmp_path):
    study.edit({"dataset.shards": 4, "labeller.every": 1, "execution.label_batch_size": 1})
    study.edit({"execution.slurm.cpus": 4})  # a task fills a node
    study.build(until="prompts")
    local_home = shutil.copytree(study.home, tmp_path / "local")
    gate.close(seconds_a_batch=5)
    assert cli(*study.arguments("backfill", "--detach", "--assets=hidden_stats", "--per-job=2")).status == 0
    gate.visitors(2)
    [lost_task] = cluster.run("squeue", "--noheader", "--nodelist=node2", "--format=%i").split()

    with services.node2_lost():
        cluster.administer("update", "NodeName=node2", "State=DOWN", "Reason=lost")  # SLURM would take 40 s to notice
    urgent = ("--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null")
    cluster.run("sbatch", *urgent, "--wrap=true")
    logs = list(Home(study.home).jobs.glob("hidden_states-*/log.*"))
    eventually(lambda: any("The progress is saved" in log.read_text() for log in logs))
    gate.open()
    cluster.wait()

    history = ("sacct", "--duplicates", "--allocations", "--format=state", f"--jobs={lost_task}")
    eventually(lambda: "NODE_FAIL" in cluster.run(*history), seconds=30)
    local = build(local_home, until="hidden_stats", source=study.file)
    assets = ("hidden_states", "hidden_stats")
    assert digests(study, *assets) == {
        name: artifact.manifest.digest for name, artifact in local.items() if artifact.manifest.asset in assets
    }


@pytest.mark.long
@on_the_site
def test_200_detached_shards_outlive_a_pre_emption_and_a_lost_node(
    cli, cluster, services, study, gate, sbatch_calls, tmp_path
):
    study.edit({"dataset": {"shards": 200, "steps_per_shard": 24, "num_envs": 2}, "labeller.every": 1})
    study.edit({"awr": {"arms": ["baseline", "real"], "seeds": [0]}})
    gate.close(seconds_a_batch=1)
    assert cli(*study.arguments("backfill", "--detach")).status == 0
    eventually(lambda: len(study.stored("hidden_states")) >= 10, seconds=600)
    cluster.run("sbatch", "--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null", "--wrap=true")
    eventually(lambda: "urgent" not in cluster.run("squeue", "--format=%P"))
    eventually(lambda: "hidden_states" in cluster.run("squeue", "--nodelist=node2", "--format=%j"))
    with services.node2_lost():
        eventually(lambda: "DOWN" in cluster.run("scontrol", "show", "node", "node2"))  # sinfo hides it if it drains
    gate.open()
    cluster.wait(seconds=900)

    logs = "".join(path.read_text() for path in Home(study.home).jobs.glob("hidden_states-*/log*"))
    assert "Stopped on a warning" in logs
    assert "NODE_FAIL" in cluster.run("sacct", "--duplicates", "--allocations", "--format=state")
    assert len(sbatch_calls) <= 20
    print(f"{len(sbatch_calls)} calls of sbatch")
    assets = ("trajectories", "returns", "prompts", "hidden_states", "hidden_stats", "awr_policy", "evaluation")
    local = build(tmp_path / "local", source=study.file)
    assert digests(study, *assets) == {
        name: artifact.manifest.digest for name, artifact in local.items() if artifact.manifest.asset in assets
    }
    assert {row["state"] for row in cli(*study.arguments("run")).json["assets"]} == {"reused"}
    mlflow = MlflowClient(Home(study.home).tracking_uri)
    experiment_id = mlflow.get_experiment_by_name("study").experiment_id
    assert len(mlflow.search_runs([experiment_id], "tags.craftline.asset != ''")) == 3


@pytest.mark.long
@on_the_site
@pytest.mark.parametrize("name", STUDIES)
def test_a_sweep_and_each_further_study_goes_to_its_report_detached(cli, cluster, study, name):
    study.edit(STUDIES[name])
    reply = cli(*study.arguments("backfill", "--detach", "--per-job=8"))
    assert reply.status == 0, reply.err
    cluster.wait(seconds=900)
    rows = cli(*study.arguments("status")).json["assets"]
    assert {(row["state"], row["reason"]) for row in rows} == {("fresh", None)}
    assert rows[-1]["asset"].endswith("report")
