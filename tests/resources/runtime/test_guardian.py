import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from resources.cluster.launcher import JobRequest, LocalProcesses
from tests.helpers import ROOT, eventually

# A call through PyDLL keeps the GIL, and a sleep that a signal cuts short is begun again without leaving C.
HANG = """
import ctypes, os, pathlib, signal, subprocess, sys
def hang(_=None):
    signal.signal(signal.SIGTERM, lambda *_: None)
    engine = subprocess.Popen(["sleep", "60"])
    pathlib.Path(os.environ["PIDS"]).write_text(f"{os.getpid()} {engine.pid}")
    list(map(ctypes.PyDLL(None).sleep, [30, 30, 30]))
"""
POOL = f"""{HANG}
import time
from resources.cluster import worker_pool
worker_pool.SECONDS_TO_SAVE = 0.5
worker = worker_pool.WorkerProcess({{}})
worker.start(hang)
time.sleep(60)
"""
COMMAND = f"""
import sys
from resources.runtime.guardian import run_guarded
run_guarded([sys.executable, "-c", {HANG + "hang()"!r}])
"""
LIBRARY = f"""
import subprocess, sys, time
from resources.runtime.guardian import guarding_new_children
with guarding_new_children(seconds_to_stop=0.1):
    subprocess.Popen([sys.executable, "-c", {HANG + "hang()"!r}])
time.sleep(60)
"""


@pytest.fixture
def pids(tmp_path, monkeypatch):
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return tmp_path / "pids"


@contextmanager
def hung_processes(pids):
    """The one that hangs, and the child that it started."""
    listed = eventually(lambda: pids.exists() and pids.read_text(), 60)
    processes = [psutil.Process(int(pid)) for pid in listed.split()]
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.parametrize("program", [POOL, COMMAND, LIBRARY], ids=["worker", "command", "a library's process"])
def test_a_child_that_hangs_with_the_gil_ends_with_its_killed_parent(pids, program):
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as parent:
        try:
            with hung_processes(pids) as hung:
                assert psutil.wait_procs(hung, timeout=0.5)[0] == []  # nothing ends while the parent lives
                parent.kill()
                eventually(lambda: not any(map(is_alive, hung)), 15)
        finally:
            parent.kill()


def test_a_cancelled_job_that_hangs_is_killed(pids, tmp_path, monkeypatch):
    monkeypatch.setattr("resources.cluster.launcher.SECONDS_TO_STOP", 0.1, raising=False)
    jobs = LocalProcesses(tmp_path)
    [job] = jobs.submit(JobRequest(tmp_path, ["-c", HANG + "hang()"], []))
    with hung_processes(pids) as hung:
        jobs.cancel([job.id])
        eventually(lambda: not any(map(is_alive, hung)), 15)
