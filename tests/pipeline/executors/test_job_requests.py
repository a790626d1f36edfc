"""What a job asks SLURM for, whether SLURM would take it, and which CPUs and GPUs it then has."""

import json
import os
import re
import sys
from types import SimpleNamespace

import psutil
import pytest

from pipeline import load_experiment
from pipeline.executors.slurm import JobSpec, JobTracker
from resources.cluster.launcher import JobRequest
from resources.cluster.slurm import CommandFailed, LocalShell, Slurm, SubmitLimitReached
from resources.home.layout import Home
from tests.helpers import TOY, eventually

NAMING_OPTIONS = ("--job-name=", "--chdir=", "--output=", "--dependency=")
REPORT = """
import json, os
seen = {"cores": len(os.sched_getaffinity(0)), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
print(json.dumps(seen | {"threads": int(os.environ["OMP_NUM_THREADS"])}))
"""


@pytest.fixture
def slurm():
    return Slurm(LocalShell(), sys.executable, None)


@pytest.fixture
def submitted(monkeypatch):
    """The options of each job that is really submitted, without those that name its folder or other jobs."""
    calls, run = [], LocalShell.run

    def recorded(self, command):
        if command[-1].endswith("job.sh"):
            options = command[command.index("--parsable") + 1 : -1]
            calls.append([option for option in options if not option.startswith(NAMING_OPTIONS)])
        return run(self, command)

    monkeypatch.setattr(LocalShell, "run", recorded)
    return calls


def seen_by_a_job(folder, *options, setup=None):
    folder.mkdir()
    Slurm(LocalShell(), sys.executable, setup).submit(JobRequest(folder, ["-c", REPORT], options))
    log = folder / "log"
    report = eventually(lambda: log.exists() and re.search(r"\{.*\}", log.read_text()), seconds=60)
    return json.loads(report[0])


def test_a_dry_run_shows_the_options_that_the_detached_backfill_gives_sbatch(cli, cluster, study, submitted):
    study.edit({"dataset.shards": 5, "sweep": {"seed": [0, 1]}, "execution.slurm.options": ["--hold"]})
    study.edit({"execution.slurm.jobs.prompts": {"cpus": 2, "partitions_per_job": 4}})
    backfill = study.arguments("backfill", "--detach", "--assets=prompts,returns", "--max-jobs=3")
    foreseen = cli(*backfill, "--dry-run").json["work"]
    jobs = cli(*backfill).json["jobs"]
    assert [row["sbatch"] for row in foreseen] == submitted
    assert [(row["asset"], row["jobs"]) for row in foreseen] == [(job["asset"], job["tasks"]) for job in jobs]
    assert {"--ntasks=1", "--array=0-2%3", "--cpus-per-task=2"} < set(submitted[-1])


def test_a_dry_run_shows_the_options_of_a_worker_and_no_more_workers_than_may_run(cli, cluster, study, submitted):
    study.edit({"dataset.shards": 5, "execution.queue": {"enabled": True, "workers": 4}})
    study.edit({"execution.slurm.jobs.worker.options": ["--hold"], "execution.slurm.max_jobs": 3})
    labels = cli(*study.arguments("backfill", "--assets=hidden_states", "--dry-run")).json["work"][-1]
    cli(*study.arguments("worker", "--slurm=1"))
    assert (labels["jobs"], [labels["sbatch"]]) == (3, submitted)


def test_a_dry_run_gives_each_variant_of_a_waiting_backfill_its_own_array(cli, study):
    study.edit({"dataset.shards": 3, "sweep": {"seed": [0, 1]}, "execution.executor": "slurm"})
    work = cli(*study.arguments("backfill", "--assets=trajectories", "--dry-run")).json["work"]
    arrays = [(row["jobs"], row["sbatch"][4]) for row in work if row["asset"] == "trajectories"]
    assert arrays == [(3, "--array=0-2%16")] * 2


@pytest.mark.parametrize("state", ["DRAIN", "DOWN"])
def test_a_job_may_wait_for_nodes_that_are_out_of_service_but_not_for_one_that_cannot_exist(cluster, slurm, state):
    with cluster.changed("NodeName=localhost", f"State={state} Reason=repairs", undo="State=RESUME"):
        assert slurm.rejection_of(["--gres=gpu:a100:1"]) is None
        assert "configuration is not available" in slurm.rejection_of(["--gres=gpu:h100:1"])
        assert "Memory specification" in slurm.rejection_of(["--mem=900G"])
        assert "PartitionConfig" in slurm.rejection_of(["--cpus-per-task=64"])
        assert not cluster.live()


@pytest.mark.slow
def test_a_backfill_and_doctor_accept_a_drained_node(cli, cluster, study):
    with cluster.changed("NodeName=localhost", "State=DRAIN Reason=repairs", undo="State=RESUME"):
        assert cli(*study.arguments("doctor")).json["checks"][-1]["result"] == "ok"
        reply = cli(*study.arguments("backfill", "--detach", "--assets=ppo_policy"))
        assert reply.status == 0, reply.err
        assert cluster.live() == [job["job"] for job in reply.json["jobs"]]
        cli(*study.arguments("cancel"))


def test_a_job_may_wait_for_a_reservation_to_end(cluster, slurm):
    reservation = "StartTime=now Duration=infinite Users=root Nodes=ALL"
    cluster.administer("create", "ReservationName=course", *reservation.split())
    try:
        assert slurm.rejection_of([]) is None
    finally:
        cluster.administer("delete", "ReservationName=course")


def test_a_partition_that_is_down_queues_jobs_and_one_that_drains_takes_none(cluster, slurm):
    with cluster.changed("PartitionName=main", "State=DOWN", undo="State=UP"):
        assert slurm.rejection_of([]) is None
    with cluster.changed("PartitionName=main", "State=DRAIN", undo="State=UP"):
        assert "inactive or drain" in slurm.rejection_of([])


def test_a_gpu_for_each_task_is_checked_with_the_one_task_that_a_job_has(cluster, slurm):
    assert slurm.rejection_of(["--gpus-per-task=1"]) is None


@pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
def test_a_submit_limit_is_waited_for_only_if_jobs_of_ones_own_will_lift_it(cluster, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.configuration))
    assert "QOSMaxSubmitJobPerUserLimit" in slurm.rejection_of(["--qos=barred"])
    cluster.run("sbatch", "--qos=few", "--hold", "--array=0-1", "--wrap=true")
    assert slurm.rejection_of(["--qos=few"]) is None
    assert slurm.room_for_tasks(["--qos=few"], wanted=4, least=1) == 0


@pytest.mark.parametrize(
    "message",  # from job_allocate in SLURM's job_mgr.c, and its slurm_errno.c
    ["Resource temporarily unavailable", "Unable to create job record, try again", "MaxJobCount limit reached"],
)
def test_a_full_queue_is_waited_for_in_each_versions_words(tmp_path, message):
    commands = []

    def run(command):
        commands.append(command)
        raise CommandFailed("sbatch", f"allocation failure: {message}")

    full = Slurm(SimpleNamespace(run=run), "python", None)
    assert full.rejection_of([]) is None
    assert full.room_for_tasks([], wanted=8, least=2) == 0
    experiment = load_experiment(TOY)
    with pytest.raises(SubmitLimitReached):
        JobTracker(full, Home(tmp_path), experiment).launch(JobSpec(kind="worker", experiment=experiment))
    assert all("--test-only" in command for command in commands)  # a real sbatch would retry for two minutes
    with pytest.raises(SubmitLimitReached):
        full.submit(JobRequest(tmp_path, []))


@pytest.mark.parametrize("cluster", ["bound"], indirect=True)
def test_a_job_has_all_the_cores_that_it_was_given_however_it_got_them(cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = os.cpu_count()
    requests = {
        "cpus": [f"--cpus-per-task={cores}"],
        "exclusive": ["--partition=whole"],
        "gpu": ["--gres=gpu:1", f"--cpus-per-gpu={cores}"],
        "memory": [f"--mem={10 * cores}M"],
    }
    site_rules = "MaxMemPerCPU=10 CpuBind=core"
    with cluster.changed("PartitionName=main", site_rules, undo="MaxMemPerNode=0 CpuBind=off"):
        seen = {name: seen_by_a_job(tmp_path / name, "--mem=1M", *options) for name, options in requests.items()}
    assert {name: (job["cores"], job["threads"]) for name, job in seen.items()} == dict.fromkeys(seen, (cores, cores))
    threads_per_core = cores // psutil.cpu_count(logical=False)
    assert seen_by_a_job(tmp_path / "one")["cores"] == threads_per_core  # so this cluster does bind


def test_a_job_sees_only_the_gpus_that_slurm_or_its_set_up_file_gave_it(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")  # the submitter's own
    assert seen_by_a_job(tmp_path / "none")["gpus"] == ""
    assert seen_by_a_job(tmp_path / "gres", "--gres=gpu:1")["gpus"] == "0"
    assert seen_by_a_job(tmp_path / "per node", "--gpus-per-node=1")["gpus"] == "0"
    assert seen_by_a_job(tmp_path / "whole", "--partition=whole")["gpus"] in (None, "0")  # the node's GPU is its own

    setup = tmp_path / "setup.sh"
    setup.write_text("set -u; export CUDA_VISIBLE_DEVICES=3")
    assert seen_by_a_job(tmp_path / "unmanaged", setup=str(setup))["gpus"] == "3"
