import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from assets.to_dagster import partition_key
from benchmarks.ui import free_ports
from pipeline.executors.slurm import JobFolder
from resources.cluster.launcher import JobRequest
from resources.cluster.slurm import Slurm
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import TOY, build, eventually, names_in

with_and_without_sacct = pytest.mark.parametrize("cluster", ["accounted", "plain"], indirect=True)


@pytest.mark.slow
def test_a_dry_run_lists_the_jobs_for_what_is_missing_and_needs_no_slurm(cli, study):
    study.edit({"dataset.shards": 7, "execution.executor": "slurm", "execution.slurm.jobs.prompts.cpus": 3})
    study.build("dataset.shards=2", until="trajectories")
    reply = cli(*study.arguments("backfill", "--assets=prompts", "--partitions=1-5", "--per-job=2", "--dry-run"))
    work = [(row["asset"], "".join(row["partitions"]), row["jobs"], row["sbatch"][4:]) for row in reply.json["work"]]
    assert work == [
        ("trajectories", "2345", 2, ["--array=0-1%16", "--signal=USR1@120"]),
        ("prompts", "12345", 3, ["--array=0-2%16", "--cpus-per-task=3", "--signal=USR1@120"]),
    ]
    assert not Home(study.home).jobs.exists()


def test_the_skills_share_a_job_since_each_waits_for_the_one_before(cli):
    on_slurm = ("--set=execution.executor=slurm", "--set=skills.modules=classic/make_wood_pickaxe")
    work = cli("backfill", "skills-demo", *on_slurm, "--dry-run", "--json").json["work"]
    jobs = {row["asset"]: row["jobs"] for row in work}
    assert (jobs["skill"], jobs["skill_evaluation"]) == (1, 3)


@pytest.mark.parametrize(
    ("passed", "withheld"), [("CRAFTLINE_WRITER_KEY", "OTHER_KEY"), ("OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS")]
)
def test_a_job_gets_keys_and_the_choice_of_kernels_in_a_private_file(tmp_path, monkeypatch, passed, withheld):
    monkeypatch.setattr("resources.cluster.slurm.os", SimpleNamespace(environ={passed: "it's secret", withheld: "no"}))
    seen = []

    def run(command):
        seen.append(Path(command[3]).stat().st_mode & 0o077)
        echo = ["bash", "-c", f'echo "${passed}${withheld}"']
        seen.append(subprocess.check_output([*command[:4], *echo], env={}, text=True))
        return "7"

    Slurm(SimpleNamespace(run=run), "python", None).submit(JobRequest(tmp_path, []))
    assert seen == [0, "it's secret\n"]
    assert [path.name for path in tmp_path.iterdir()] == ["job.sh"]


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
def test_smoke_on_slurm_gives_the_local_trajectories_a_report_and_its_lineage(cli, cluster, study, smoke_run):
    study.edit({"extends": "smoke", "awr.seeds": [0], "execution.slurm.cpus": 2})
    document = study.start("backfill", "--per-job=10").result()
    assert {row["state"] for row in document["assets"]} == {"built"}
    assert Path(document["report"], "index.html").is_file()
    for shard, artifact in study.stored("trajectories").items():
        assert artifact.manifest.digest == Artifact.open(smoke_run[1]["trajectories", shard]).manifest.digest
    assert_has_lineage(cli, study, document)


def assert_has_lineage(cli, study, document):
    """Dagster and MLflow name the job of each step."""
    assert len(cli("lineage", document["report"], "--json").json["artifacts"]) == len(document["assets"])
    mlflow = MlflowClient(Home(study.home).tracking_uri)
    found = mlflow.search_runs([mlflow.get_experiment_by_name("study").experiment_id], "tags.craftline.asset != ''")
    runs = {run.data.tags["craftline.fingerprint"]: run for run in found}
    for row in document["assets"]:
        manifest = Artifact.open(row["path"]).manifest
        partition = partition_key(row["asset"], row["partition"])
        [event] = [event for event in study.materialisations(row["asset"]) if event.partition == partition]
        assert event.tags["dagster/data_version"] == manifest.fingerprint
        if row["asset"] not in ("returns", "report"):
            assert str(event.metadata["slurm_job_id"].value) == manifest.provenance.slurm_job_id
            assert f"built   {manifest.name}" in Path(event.metadata["slurm_log"].value).read_text()
        if row["asset"].endswith("_policy"):
            run = runs[manifest.fingerprint]
            assert run.data.tags["slurm.job_id"] == manifest.provenance.slurm_job_id
            assert run.data.tags["dagster.run_id"] == manifest.provenance.dagster_run_id
            assert {used.dataset.name for used in run.inputs.dataset_inputs} == {ref.name for ref in manifest.inputs}
            assert "evaluation/mean" in run.data.metrics
    assert not list(study.folder.parent.rglob("oops"))


@pytest.mark.slow
@with_and_without_sacct
def test_a_backfill_ends_right_after_its_own_kill_a_scancel_and_a_time_limit(cluster, study, gate, tmp_path):
    study.edit({"dataset.shards": 3, "execution.slurm.time_limit": "20m"})
    study.build(until="prompts")
    gate.close()
    killed = study.start("backfill", "--assets=hidden_states", "--max-jobs=2")
    cancelled, timed_out = sorted(map(cluster.task_of, gate.visitors(2)))
    killed.process.kill()

    backfill = study.start("backfill", "--assets=hidden_states", "--max-jobs=2")
    backfill.says(f"in job {cancelled}")
    backfill.says(f"in job {timed_out}")
    assert cluster.run("squeue", "--noheader", "--states=running", "--sort=i", "-o%i").split() == [cancelled, timed_out]
    cluster.run("scancel", cancelled)
    cluster.run("scontrol", "update", f"JobId={timed_out}", "EndTime=now+1")
    backfill.says(f"job {cancelled} ended as CANCELLED")
    backfill.says(f"job {timed_out} ended as TIMEOUT")
    gate.open()

    assert names_in(backfill.result(), "built") == {f"hidden_states[{shard}]" for shard in range(3)}
    assert sum(len(JobFolder(path).read_spec().step_ids) for path in Home(study.home).jobs.glob("[!.]*")) == 3 + 2
    local = build(tmp_path / "local", until="hidden_states", source=study.file)
    for artifact in study.stored("hidden_states").values():
        assert artifact.manifest.digest == local[artifact.manifest.name].manifest.digest


@pytest.mark.slow
@pytest.mark.parametrize("warning", ["pre-emption", "time limit"])
def test_a_warned_job_saves_its_progress_and_its_successor_repeats_none_of_it(cluster, study, gate, warning):
    limit = "1m" if warning == "time limit" else "20m"
    study.edit({"dataset.shards": 1, "labeller.every": 1, "execution.slurm.time_limit": limit})
    study.edit({"execution.label_batch_size": 1, "execution.checkpoint_seconds": 3600})
    study.edit({"execution.slurm.warning_seconds": 20})
    study.build(until="prompts")
    gate.close(seconds_a_batch=8)  # nine batches outlast the minute
    backfill = study.start("backfill", "--assets=hidden_states")
    [first] = gate.visitors(1)
    if warning == "pre-emption":
        cluster.run("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    [log] = Home(study.home).jobs.glob("*/log")
    eventually(lambda: "The progress is saved" in log.read_text())
    gate.open()
    backfill.result()
    assert set(gate.prompts().values()) == {1}
    assert (gate.visitors(1), log.read_text().count("started hidden_states")) == ([first], 2)  # one job, requeued
    assert study.materialisations("hidden_states")[0].metadata["slurm_attempts"].value == 2


@with_and_without_sacct
def test_a_job_that_exits_with_zero_and_no_artifact_fails_after_its_resubmissions(cli, cluster, study):
    (study.folder / "set up.sh").write_text("echo nothing was done; exit 0")
    reply = cli(*study.arguments("backfill", "--assets=trajectories", "--set=execution.slurm.resubmissions=1"))
    [failure] = reply.json["failures"]
    assert (reply.status, failure["asset"], len(names_in(reply.json, "blocked"))) == (1, "ppo_policy", 2)
    assert "Attempt 2 was the last" in failure["reason"]
    assert "ended as COMPLETED" in failure["reason"]
    assert Path(failure["log"]).read_text() == "nothing was done\n"
    assert study.materialisations("ppo_policy") == []


def test_a_step_that_fails_in_a_shared_job_is_not_tried_again_and_spares_the_next(cli, cluster, study):
    cli(*study.arguments("run", "--until=prompts", "--set=execution.executor=local"))
    (study.stored("prompts")["0"].path / "prompts.parquet").unlink()
    reply = cli(*study.arguments("backfill", "--assets=hidden_states", "--per-job=2"))
    assert (names_in(reply.json, "failed"), names_in(reply.json, "built")) == (
        {"hidden_states[0]"},
        {"hidden_states[1]"},
    )
    [log] = Home(study.home).jobs.glob("*/log")
    assert "prompts.parquet is missing" in reply.err
    assert str(log) in reply.err


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs_running_or_pending(cluster, study, gate):
    study.edit({"execution.slurm.gpus": 1, "execution.device": "cpu"})  # the node claims to have one
    study.build(until="prompts")
    gate.close()
    backfill = study.start("backfill", "--assets=hidden_states")
    gate.visitors(1)
    assert len(cluster.live()) == 2
    backfill.process.send_signal(signal.SIGINT)
    backfill.result(status=130)
    eventually(lambda: not cluster.live(), seconds=60)


@pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
@pytest.mark.parametrize(
    ("key", "value", "field", "cause"),
    [
        ("key_file", "stranger", "key_file", "Permission denied"),
        ("known_hosts", "empty", "known_hosts", "Host key verification failed"),
        ("port", "closed", "host", "Connection refused"),
        ("python", "empty", "python", "has no Python"),
        ("jobs.evaluation.partition", "$(id);x", "jobs.evaluation", "invalid partition specified: $(id);x"),
        ("jobs.prompts.gpus", "h100:1", "jobs.prompts", "not available"),
    ],
)
def test_what_the_cluster_refuses_is_reported_before_any_job(cli, cluster, study, tmp_path, key, value, field, cause):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "stranger"], check=True)
    (tmp_path / "empty").touch()
    stand_ins = {"stranger": str(tmp_path / "stranger"), "empty": str(tmp_path / "empty"), "closed": free_ports(1)[0]}
    study.edit({f"execution.slurm.{key}": stand_ins.get(value, value)})
    reply, examined = cli(*study.arguments("backfill")), cli(*study.arguments("doctor"))
    assert (reply.status, reply.json["error"]["field"]) == (2, f"execution.slurm.{field}")
    assert cause in reply.err
    assert not list(Home(study.home).jobs.glob("*/task.json"))
    assert (examined.status, examined.json["error"]["field"]) == (1, f"execution.slurm.{field}")


def test_without_sbatch_the_error_says_to_name_a_login_node(cli, study, monkeypatch, tmp_path):
    (tmp_path / "test").symlink_to(shutil.which("test"))
    monkeypatch.setenv("PATH", str(tmp_path))
    reply = cli(*study.arguments("backfill", "--set=execution.executor=slurm"))
    assert (reply.status, reply.json["error"]["field"]) == (2, "execution.slurm.host")


@pytest.mark.slow
def test_a_served_job_publishes_its_address_for_evaluate(cli, cluster, study, gate):
    policy = study.build("awr.arms=[real]", "awr.seeds=[0]", until="awr_policy")["awr_policy[real/0]"]
    served = cli(*study.arguments("serve", "--slurm", "--host=127.0.0.1")).json
    assert cli(*study.arguments("serve", "--slurm")).json == served
    assert cli("evaluate", policy.path, "--server-url", served["url"]).status != 0  # it has a token of its own
    assert cli("evaluate", policy.path, "--server=study", "--episodes=4", "--json").json["episodes"] == 4
    assert int(served["job"]) in gate.visitors(1)
    cluster.run("scancel", served["job"])
    eventually(lambda: not Home(study.home).server("study").path.exists())
    assert cli("evaluate", policy.path, "--server=study", "--json").json["error"]["field"] == "server"


def test_a_dry_run_counts_the_label_cache_and_the_files(cli, toy_run):
    foreseen = cli("run", TOY, "--dry-run", "--json").json["needs"]
    assert foreseen["files"] == pytest.approx(len(list(toy_run[0].glob("store/*/**/*"))), rel=0.25)
    billion = ["--set=dataset={shards: 480, steps_per_shard: 2097152}", "--set=execution.label_cache_gb=50"]
    billion += ["--set=labeller.every=5", "--set=awr.arms=auto"]
    needs = cli("run", TOY, *billion, "--dry-run", "--json").json["needs"]
    assert 50_000 < needs["files"] < 100_000
    assert needs["label_cache_bytes"] == 4 * 6 * needs["labels"]


@pytest.mark.slow
def test_a_study_is_decided_on_slurm_and_a_repeat_submits_nothing(cli, cluster, study):
    study.edit({"awr.arms": ["baseline", "real", "lexical"], "evaluation.margin": 5, "probes.enabled": False})
    study.edit({"execution.slurm.partitions_per_job": 6})
    study.build(until="awr_policy")
    decided = cli(*study.arguments("run", "--until-decided")).json
    assert decided["decision"]["stages"][-1]["verdict"] == "no useful gain"
    assert study.stored("evaluation")["real/2"].manifest.provenance.slurm_job_id
    assert names_in(cli(*study.arguments("run", "--until-decided")).json, "built") == set()
