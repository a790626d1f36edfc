"""A skill module is tried in a process of its own, with limits on time and memory, before it comes near training.

A *skill module* is source code, often from a language model, with the `done` and `reward` functions of a skill's tasks.
It may use the tasks of earlier modules, so it is tried with their sources before its own.

`trial_process.py` is what runs in that process.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import psutil

from ops.envs.craftax.layout import Layout
from ops.studies.skills.language import ModuleRejected
from ops.studies.skills.settings import Limits
from resources.errors import CraftlineError
from resources.runtime.guardian import guard

_WALL_CLOCK_FACTOR = 10  # a busy machine must not reject what an idle one accepts
_SECONDS_BETWEEN_CHECKS = 0.02
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME")  # and no token or key


class TrialInput(TypedDict):
    """A `TrialInput` is the JSON that the trial process reads from its standard input."""

    chains: list[tuple[str, ...]]  # for each module to try: the sources that it builds on, and then its own
    layout: dict[str, Any]  # the fields of the game's `Layout`
    starts: list[list[float]]  # first observations of real worlds
    seconds: int  # of processor time, for each module


class _EndedProcess(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    exceeded_limit: str | None  # in words, such as "30 s"


def require_sound(sources: tuple[str, ...], layout: Layout, starts: np.ndarray, limits: Limits) -> None:
    """Try the last module of `sources`, and raise `ModuleRejected` if it has a fault."""
    fault = find_faults([sources], layout, starts, limits)[0]
    if fault:
        raise ModuleRejected(fault)


def find_faults(chains: list[tuple[str, ...]], layout: Layout, starts: np.ndarray, limits: Limits) -> list[str | None]:
    """Try the last module of each chain of sources, and return its fault, or None.

    `starts` is (worlds, size), the first observations of real worlds. The list stops at a module that exceeds a limit.
    """
    trial_input = TrialInput(chains=chains, layout=asdict(layout), starts=starts.tolist(), seconds=limits.check_seconds)
    process = _run_trial_process(trial_input, limits)

    faults: list[str | None] = [json.loads(line) for line in process.stdout.splitlines()]
    if len(faults) >= len(chains):
        return faults
    if not process.exceeded_limit:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CraftlineError(f"The process that tries modules ended with status {process.status} ({last_line}).")
    return [*faults, f"Trying it took more than {process.exceeded_limit}. Make its functions simpler."]


def _run_trial_process(trial_input: TrialInput, limits: Limits) -> _EndedProcess:
    environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    environment["JAX_PLATFORMS"] = "cpu"
    # A cluster's modules may provide JAX and the other libraries through PYTHONPATH.
    users_entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [Path(__file__).parents[3], *(Path(entry).resolve() for entry in users_entries)]  # the first holds `ops`
    environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as input_file:
        input_file.write(json.dumps(trial_input).encode())
        input_file.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "ops.studies.skills.trial_process"],
            stdin=input_file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=Path(folder),
            env=environment,
        ) as process:
            try:
                guard(process.pid, os.getpid())  # so that it ends if this process does
                return _wait_within_limits(process, limits, module_count=len(trial_input["chains"]))
            finally:
                process.kill()


def _wait_within_limits(process: "subprocess.Popen[bytes]", limits: Limits, module_count: int) -> _EndedProcess:
    """Wait for the process to end, and kill it if it takes too long or too much memory.

    Memory is watched from outside, since JAX reserves far more addresses than it uses.
    """
    time_limit = f"{limits.check_seconds} s"
    deadline = time.monotonic() + _WALL_CLOCK_FACTOR * limits.check_seconds * module_count
    exceeded_limit = None
    while True:
        with suppress(subprocess.TimeoutExpired):
            stdout, stderr = process.communicate(timeout=_SECONDS_BETWEEN_CHECKS)
            break
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(process.pid).memory_info().rss > limits.check_megabytes * 1e6:
                exceeded_limit = f"{limits.check_megabytes} MB of memory"
        if time.monotonic() > deadline:
            exceeded_limit = time_limit
        if exceeded_limit:
            process.kill()

    if process.returncode == -signal.SIGXCPU:  # it reached the limit on processor time that it sets for itself
        exceeded_limit = time_limit
    return _EndedProcess(process.returncode, stdout, stderr, exceeded_limit)
