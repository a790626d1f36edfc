"""Steps side by side, in worker processes."""

import os
import pickle
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from assets.planner.run_state import RunState
from pipeline import load_experiment, materialize
from pipeline.commands.ui import _warm_up_workers
from pipeline.executors.local import workers_for
from resources.cluster.worker_pool import TaskResult
from resources.home.layout import Home
from resources.models.revisions import ResolvedModel
from resources.runtime.capacity import Machine
from resources.runtime.processes import has_died, this_process
from tests.helpers import MODEL, TOY, eventually, names_in
from tests.resources.tracking.test_mlflow_tracker import runs_of

GB = 10**9


@pytest.mark.parametrize(
    ("machine", "settings", "until", "expected"),
    [
        (Machine(2, 20 * GB, 20 * GB), [], None, [("1", None)] * 2),
        (Machine(64, 500 * GB, 500 * GB), ["dataset.shards=20"], None, [("8", None)] * 8),
        (Machine(8, 6 * GB, 6 * GB), [], None, [("4", None)] * 2),
        (Machine(8, 1 * GB, 1 * GB), [], None, []),
        (Machine(8, 99 * GB, 99 * GB), [], "ppo_policy", []),
        (Machine(8, 99 * GB, 6 * GB), ["dataset.shards=20"], None, [("1", None)] * 2),
        (Machine(8, 99 * GB, 99 * GB, ("a",)), [], None, []),
        (Machine(8, 99 * GB, 99 * GB, ("a", "b")), [], None, [("4", "a"), ("4", "b")]),
        (
            Machine(8, 99 * GB, 99 * GB, tuple("abcde")),
            ["execution.tensor_parallel=2"],
            None,
            [("4", "a,b"), ("4", "c,d")],
        ),
        (Machine(3, 1 * GB, 1 * GB, ("a", "b")), ["execution.workers=3"], None, [("1", "a"), ("1", "b"), ("1", "a")]),
        (Machine(2, 99 * GB, 99 * GB, ("a",)), ["execution.device=cpu"], None, [("1", "")] * 2),
        (Machine(2, 99 * GB, 99 * GB, ("a",)), ["execution={device: cpu, workers: 1}"], None, [("2", "")]),
    ],
)
def test_workers_suit_the_cores_memory_gpus_and_plan(tmp_path, monkeypatch, machine, settings, until, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(Machine, "here", lambda: machine)
    run_state = RunState(load_experiment(TOY, settings), Home(tmp_path), until)
    workers = workers_for([run_state])
    assert [(worker["OMP_NUM_THREADS"], worker.get("CUDA_VISIBLE_DEVICES")) for worker in workers] == expected


def test_a_larger_model_leaves_room_for_fewer_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda: Machine(8, 11 * GB, 11 * GB))
    states = [RunState(load_experiment(source), Home(tmp_path)) for source in (TOY, "smoke")]
    assert [len(workers_for([state])) for state in states] == [4, 3]


def test_a_worker_is_allowed_the_memory_of_a_labeller_and_its_writer_together(tmp_path):
    alone = RunState(load_experiment("smoke"), Home(tmp_path)).model_bytes
    with_writer = load_experiment("smoke", [f"labeller.writer={{backend: transformers, model: {MODEL}}}"])
    assert RunState(with_writer, Home(tmp_path)).model_bytes == 2 * alone


@pytest.mark.parametrize(
    ("width", "layers", "weights"),
    [(576, 30, 135e6), (2048, 24, 1.71e9), (2560, 36, 4.02e9), (4096, 36, 8.19e9)],
    ids=["SmolLM2-135M", "SmolLM2-1.7B", "Qwen3-4B", "Qwen3-8B"],
)
def test_a_models_memory_is_not_underestimated(width, layers, weights):
    assert 4 * weights <= ResolvedModel("", width, layers).typical_bytes <= 2 * 4 * weights


class RecordingPool:
    """It notes what it is sent, and does it at once in this process."""

    def __init__(self):
        self.names, self.work, self._results = [], [], {}

    def submit(self, requester, key, name, work, priority, environments):
        self.names.append(name)
        self.work.append(work)
        self._results.setdefault(requester, []).append(TaskResult(key, True, work(lambda: False)))

    def collect(self, requester):
        return self._results.pop(requester, [])

    def withdraw(self, requester):
        pass

    def close(self):
        pass


def test_a_runs_workers_start_on_their_imports_and_are_sent_nothing_that_imports_dagster(toy_home, monkeypatch):
    pool = RecordingPool()
    monkeypatch.setattr("pipeline.executors.local.WorkerPool", lambda: pool)
    materialize(load_experiment(TOY, ["returns.gamma=0.5", "execution.workers=3"]), toy_home, until="returns")
    assert pool.names[:3] == ["the imports", "the imports", "the preflight"]  # there are only two shards to build
    assert pool.names[-2:] == ["returns[0]", "returns[1]"]
    assert not [work for work in pool.work if b"pipeline.orchestration" in pickle.dumps(work)]


@pytest.mark.parametrize(
    ("settings", "workers", "ops"),
    [
        ([], 0, set()),
        (["evaluation.episodes=5"], 2, {"ops.evaluation.evaluation", "ops.report.report"}),
        (["evaluation.episodes=5", "execution.executor=slurm"], 1, {"ops.report.report"}),
    ],
)
def test_the_ui_starts_workers_ahead_only_for_what_this_machine_has_to_build(
    toy_run, monkeypatch, settings, workers, ops
):
    pool, imported = RecordingPool(), set()
    experiment = load_experiment(TOY, [*settings, "execution.workers=2"])
    monkeypatch.setattr("pipeline.executors.local.importlib", SimpleNamespace(import_module=imported.add))
    _warm_up_workers(pool, experiment, Home(toy_run[0]))
    assert (len(pool.names), imported) == (workers, ops)


@pytest.mark.slow
def test_a_script_with_no_guard_builds_a_sweep_side_by_side_with_the_serial_runs_bytes(
    study, gate, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # as in the serial run, for its rounding
    study.edit({"awr": {"arms": ["real"], "seeds": [0]}, "dataset.shards": 1, "sweep": {"labeller.width": [5, 6]}})
    gate.close()
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, pipeline\n"
        "result = pipeline.materialize(pipeline.load_experiment(sys.argv[1], {'execution.workers': 2}), sys.argv[2])\n"
        "print(*(state.state for variant in result.variants.values() for state in variant.assets[:1]))"
    )
    with subprocess.Popen([sys.executable, script, study.file, study.home], stdout=subprocess.PIPE, text=True) as run:
        workers = gate.visitors(at_least=2)  # each variant has one shard, so both variants are at the gate
        gate.open()
        assert (run.communicate()[0], run.returncode) == ("built reused\n", 0)
    assert run.pid not in workers
    assert not any(map(psutil.pid_exists, workers))

    study.edit({"sweep": {}})
    parallel, study.home = study.home, tmp_path / "serial"
    for width in (5, 6):
        for built in study.build(f"labeller.width={width}", until="evaluation").values():
            manifest = built.manifest
            assert Home(parallel).store.find(manifest.asset, manifest.fingerprint).manifest.digest == manifest.digest
    names = sorted(run.info.run_name.rpartition(" ")[0] for run in runs_of(parallel))
    assert names == ["awr_policy[real/0] width-5", "awr_policy[real/0] width-6", "ppo_policy width-5"]


@pytest.mark.slow
def test_ctrl_c_a_killed_command_and_a_killed_worker_lose_no_label(study, gate):
    study.edit({"dataset.steps_per_shard": 4000, "execution": {"label_batch_size": 1, "checkpoint_seconds": 0}})
    study.edit({"labeller.history": 3})  # so that there are many prompts
    study.build(until="prompts")
    gate.close(seconds_a_batch=0.3)
    arguments, known = ("--until=hidden_states", "--workers=2"), set()

    def new_workers():
        found = set(gate.visitors(at_least=len(known) + 2)) - known
        known.update(found)
        return sorted(found)

    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        command, workers = study.start("run", *arguments), new_workers()
        command.process.send_signal(stop)
        command.result(status)
        assert "Traceback" not in command.log.read_text()
        host = this_process().partition("@")[2]
        eventually(lambda: all(has_died(f"{pid}@{host}") for pid in workers), 20)  # noqa: B023
    before_the_kill = gate.prompts()

    command, (killed, _) = study.start("run", *arguments), new_workers()
    os.kill(killed, signal.SIGKILL)
    command.says("its worker was killed. Going on with 1 at a time.")
    gate.open()
    assert names_in(command.result(), "built") == {"hidden_states[0]", "hidden_states[1]"}
    distinct = sum(shard.manifest.summary["distinct_labels"] for shard in study.stored("hidden_states").values())
    assert before_the_kill.total() > 8
    assert gate.prompts().total() <= distinct + 4  # the one batch that the killed worker held


@pytest.mark.slow
def test_a_partial_run_ends_when_its_steps_are_blocked_two_deep(study):
    study.build(until="trajectories")
    (study.stored("trajectories")["0"].path / "episodes.parquet").unlink()
    run = study.start("run", "--until=hidden_states")
    assert run.process.wait(120) == 1
    assert '"blocked"' in run.log.with_suffix(".json").read_text()
