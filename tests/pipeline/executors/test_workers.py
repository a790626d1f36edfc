import signal
import time
from collections import Counter
from contextlib import closing

import numpy as np
import psutil
import pytest
import zarr

from assets.planner.run_state import RunState
from benchmarks.ui import free_ports
from pipeline import CraftlineError, load_experiment
from pipeline.executors.executor import PendingSteps, step_id_of
from pipeline.executors.queue import Worker, open_queue
from resources.home.layout import Home
from resources.models.labeller import Prompt
from resources.store.tables import read_table
from tests.helpers import build, eventually, flip_a_bit, names_in
from tests.toys import hashed_vector

LABELS = "--assets=hidden_states"


@pytest.fixture
def queued(study, own_redis):
    study.edit({"execution.queue": {"enabled": True, "url": own_redis.url, "workers": 0, "idle_seconds": 1}})
    with closing(open_queue(load_experiment(study.file), Home(study.home))) as queue:
        yield queue


def work(study):
    worker = Worker(load_experiment(study.file), Home(study.home), was_warned=lambda: False)
    worker.run()
    return worker


@pytest.mark.slow
def test_200_jobs_survive_a_kill_a_pause_a_poison_job_and_an_empty_restart(cli, study, queued, own_redis, gate):
    study.edit({"dataset": {"shards": 200, "steps_per_shard": 24, "num_envs": 2}, "labeller.every": 1})
    study.edit({"execution.queue.lease_seconds": 3, "execution.queue.idle_seconds": 600})
    prompts = study.build(until="prompts")
    first_seen = {}

    def published():
        for path in study.home.glob("store/hidden_states/[!.]*/manifest.json"):
            if path not in first_seen:
                first_seen[path] = path.read_bytes()
        return len(first_seen)

    gate.close()
    backfill = study.start("backfill", LABELS)
    eventually(lambda: queued.snapshot().waiting == 200)
    poison = prompts["prompts[150]"].path / "prompts.parquet"
    flip_a_bit(poison)
    killed, paused, steady = (study.start("worker") for _ in range(3))
    gate.visitors(3)
    held = {int(row["worker"].partition("@")[0]): row["step"] for row in cli(*study.arguments("queue")).json["workers"]}
    killed.process.kill()
    paused.process.send_signal(signal.SIGSTOP)
    gate.close(seconds_a_batch=0.1)
    steady.says(f"built   {held[killed.process.pid]}")
    steady.says(f"built   {held[paused.process.pid]}")
    published()
    paused.process.send_signal(signal.SIGCONT)

    eventually(lambda: published() >= 60)
    own_redis.kill()
    time.sleep(2)
    assert published() < 199
    own_redis.start()
    gate.open()
    eventually(lambda: published() == 199)

    document = backfill.result(status=1)
    assert (len(names_in(document, "built")), names_in(document, "failed")) == (199, {"hidden_states[150]"})
    assert {path: path.read_bytes() for path in first_seen} == first_seen
    assert not (study.home / "set-aside").exists()
    assert list(Counter(event.partition for event in study.materialisations("hidden_states")).values()) == [1] * 199
    for shard, labels in study.stored("hidden_states").items():
        texts = read_table(prompts[f"prompts[{shard}]"], "prompts.parquet")["prompt"]
        assert np.array_equal(zarr.open(labels.path / "vectors.zarr"), [hashed_vector(Prompt(text)) for text in texts])
    now = cli(*study.arguments("queue")).json
    assert (now["depth"], len(now["workers"]), [dead["step"] for dead in now["dead"]]) == (0, 2, ["hidden_states[150]"])
    assert "does not match its checksum" in now["dead"][0]["error"]

    flip_a_bit(poison)
    assert cli(*study.arguments("queue", "--retry")).json["retried"] == 1
    eventually(lambda: published() == 200)
    for worker in (paused, steady):
        worker.process.terminate()
        assert worker.result()["built"] > 1


def test_a_job_that_kills_its_workers_and_a_message_of_code_become_dead_letters(study, queued, tmp_path):
    deadly, code = f"hidden_states/{'a' * 24}", f"__import__('pathlib').Path('{tmp_path}/oops').touch()"
    study.edit({"execution.queue.lease_seconds": 0.05})
    queued.add([deadly, code])
    with closing(open_queue(load_experiment(study.file), Home(study.home))) as hasty:
        for _ in range(3):
            assert hasty.take("doomed").step_id == deadly
            time.sleep(0.1)
    study.edit({"execution.queue.lease_seconds": 0.5})
    assert work(study).built == 0
    dead = queued.snapshot().dead
    assert "worker died" in dead[deadly]["message"]
    assert "is not a labelling job" in dead[code]["message"]
    assert not (tmp_path / "oops").exists()


def test_a_worker_whose_model_is_broken_takes_no_job(study, queued, monkeypatch):
    queued.add([f"hidden_states/{'a' * 24}"])
    monkeypatch.setenv("TOY_FAULT", "nan")
    with pytest.raises(CraftlineError, match="NaN"):
        work(study)
    assert queued.take("next").deliveries == 1


def test_a_run_starts_a_private_redis_and_its_workers_and_leaves_neither(cli, study, own_redis, tmp_path):
    study.edit({"execution.queue": {"enabled": True, "workers": 2}, "labeller.generate_tokens": 2})
    reply = cli(*study.arguments("backfill", LABELS))
    assert reply.status == 0, reply.err
    local = build(tmp_path / "local", until="hidden_states", source=study.file)
    for artifact in [*study.stored("generations").values(), *study.stored("hidden_states").values()]:
        assert artifact.manifest.digest == local[artifact.manifest.name].manifest.digest
    assert "".join(log.read_text() for log in Home(study.home).jobs.glob("worker-*/log")).count("built   ") == 4

    def left_behind():
        processes = psutil.Process().children()
        return [p for p in processes if p.status() != "zombie" and str(study.home) in p.cwd() + "".join(p.cmdline())]

    eventually(lambda: not left_behind(), seconds=60)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
def test_workers_on_slurm_are_replaced_and_the_password_shows_nowhere(cli, cluster, services, study, gate, monkeypatch):
    password = services.redis_password
    monkeypatch.setenv("CRAFTLINE_REDIS_PASSWORD", password)
    study.edit({"execution.queue": {"enabled": True, "url": services.redis_url, "lease_seconds": 3}})
    study.build(until="prompts")
    gate.close()
    [by_hand] = cli(*study.arguments("worker", "--slurm=1")).json["jobs"]
    backfill = study.start("backfill", LABELS)
    assert gate.visitors(1) == [int(by_hand["id"])]
    seen = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    seen.append(cluster.run("scontrol", "show", "job"))
    cluster.run("scancel", by_hand["id"])
    backfill.says("sent    a worker")
    gate.open()
    assert len(names_in(backfill.result(), "built")) == 2
    eventually(lambda: not cluster.live(), seconds=60)
    assert password not in "".join(seen)
    files = [path for path in study.folder.rglob("*") if path.is_file()]
    assert [path for path in files if password.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("command", ["backfill", "worker", "queue"])
def test_an_unreachable_redis_is_refused_before_any_work(cli, study, command):
    study.edit({"execution.queue": {"enabled": True, "url": f"redis://127.0.0.1:{free_ports(1)[0]}"}})
    reply = cli(*study.arguments(command))
    assert (reply.status, reply.json["error"]["field"]) == (2, "execution.queue.url")
    assert "Connection refused" in reply.err
    assert Home(study.home).store.folders() == []


def test_a_wrong_password_is_named_and_not_shown(cli, study, own_redis, monkeypatch):
    own_redis.client.config_set("requirepass", "right")
    monkeypatch.setenv("CRAFTLINE_REDIS_PASSWORD", "hunter2")
    study.edit({"execution.queue": {"enabled": True, "url": own_redis.url}})
    reply = cli(*study.arguments("queue"))
    assert (reply.status, reply.json["error"]["field"]) == (2, "CRAFTLINE_REDIS_PASSWORD")
    assert "hunter2" not in reply.out + reply.err


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["accounted"], indirect=True)
def test_at_the_submit_limit_the_workers_that_run_go_on_across_nodes(cluster, services, study, gate):
    study.edit({"dataset.shards": 4, "execution.queue": {"enabled": True, "workers": 4, "listen_on": services.head}})
    study.edit({"execution.slurm.jobs.worker": {"qos": "few", "partition": "whole"}})
    study.edit({"execution.slurm.outage_seconds": 0})
    study.build(until="prompts")
    gate.close()
    backfill = study.start("backfill", LABELS)
    gate.visitors(2)
    gate.open()
    assert len(names_in(backfill.result(), "built")) == 4
    assert {labels.manifest.provenance.host for labels in study.stored("hidden_states").values()} == {"node1", "node2"}


def test_a_workers_failure_after_a_warning_blames_no_job_and_loads_no_model(study, queued, gate, monkeypatch):
    study.build(until="prompts")
    step = RunState(load_experiment(study.file), Home(study.home), "hidden_states").to_build[0]
    PendingSteps(Home(study.home)).add(step, None)
    queued.add([step_id_of(step)])
    tried = []
    monkeypatch.setattr(Worker, "_try_model", lambda _: tried.append(True))
    worker = Worker(load_experiment(study.file), Home(study.home), lambda: bool(gate.prompts()))
    with gate.broken():
        worker.run()
    assert (worker.failed, len(tried), queued.take("next").deliveries) == (0, 1, 1)
