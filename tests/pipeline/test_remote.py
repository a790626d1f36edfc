"""A job's own part, without SLURM."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from assets.planner.run_state import RunState
from pipeline import load_experiment
from pipeline.executors.executor import PendingSteps, step_id_of
from pipeline.executors.slurm import JobFolder, JobSpec
from pipeline.remote import run_job
from resources.cluster.launcher import STOPPED
from resources.home.layout import Home
from tests.helpers import ROOT, TOY, eventually
from tests.pipeline.executors.studies import Gate


@pytest.fixture
def job(toy_home, tmp_path, monkeypatch):
    """Of two shards to label, behind a gate."""
    gate = Gate(tmp_path / "gate")
    monkeypatch.setenv("TOY_GATE", str(gate.folder))
    settings = ["labeller.width=5", "execution.slurm={resubmissions: 1, warning_seconds: 1}"]
    experiment = load_experiment(TOY, settings)
    home = Home(toy_home)
    with closing(RunState(experiment, home, "hidden_states")) as run:
        for step in run.to_build:
            PendingSteps(home).add(step, None)
    spec = JobSpec(kind="hidden_states", experiment=experiment, step_ids=tuple(map(step_id_of, run.to_build)))
    return JobFolder.create(home, spec), spec, gate


def test_a_failure_after_a_warning_is_a_stop_until_the_attempts_run_out(job):
    folder, spec, gate = job
    with gate.broken():
        for _ in range(2):
            before = gate.prompts()
            assert run_job(folder, spec, lambda before=before: gate.prompts() != before) == STOPPED
            assert not folder.read_outcome().failures
    assert run_job(folder, spec, lambda: False) == 1
    outcome = folder.read_outcome()
    assert "Attempt 2 was the last" in outcome.failures[spec.step_ids[0]].message
    assert outcome.built == [spec.step_ids[1]]


@pytest.mark.slow
def test_a_step_that_cannot_save_in_time_leaves_to_be_requeued(job):
    folder, _, gate = job
    gate.close()
    with subprocess.Popen([sys.executable, "-m", "pipeline.remote", folder.path], cwd=ROOT) as process:
        try:
            gate.visitors(1)
            process.send_signal(signal.SIGUSR1)
            assert process.wait(60) == STOPPED
        finally:
            process.kill()


def test_the_warning_of_a_time_limit_spares_an_engine_that_the_job_has_spawned(tmp_path):
    script = f"""
import multiprocessing, pathlib, time
from resources.runtime.processes import catch_stop_signals
was_warned = catch_stop_signals()
(engine := multiprocessing.get_context("spawn").Process(target=time.sleep, args=(1,))).start()
pathlib.Path({str(tmp_path / "ready")!r}).touch()
engine.join()
print(engine.exitcode, was_warned())
"""
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True)
    eventually((tmp_path / "ready").exists)
    os.killpg(process.pid, signal.SIGUSR1)
    assert process.communicate()[0] == b"0 True\n"
