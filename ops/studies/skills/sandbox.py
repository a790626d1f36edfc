"""Trying a module in a process of its own, with limits on time and memory, before it comes near training."""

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

import numpy as np
import psutil

from ops.envs.craftax.layout import Layout
from ops.studies.skills.language import Rejected
from ops.studies.skills.settings import Limits
from resources.errors import CraftlineError
from resources.runtime.guardian import guard

WALL_CLOCK_FACTOR = 10  # a busy machine must not reject what an idle one accepts
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME")  # and no token or key


def find_faults(chains: list[tuple[str, ...]], layout: Layout, starts: np.ndarray, limits: Limits) -> list[str | None]:
    """Why each chain's last module is rejected, or None. `starts` are first observations of real worlds.

    The list stops at a module that exceeds a limit.
    """
    order = {"chains": chains, "layout": asdict(layout), "starts": starts.tolist(), "seconds": limits.check_seconds}
    environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[3])}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as given:
        given.write(json.dumps(order).encode())
        given.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "ops.studies.skills.trial_process"],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=Path(folder),
            env=environment,
        ) as process:
            try:
                guard(process.pid, os.getpid())
                output, errors, excess = _watch(process, limits, len(chains))
            finally:
                process.kill()
    faults: list[str | None] = [json.loads(line) for line in output.splitlines()]
    if process.returncode == -signal.SIGXCPU:
        excess = f"{limits.check_seconds} s"
    if len(faults) < len(chains) and not excess:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise CraftlineError(f"The process that tries modules ended with status {process.returncode} ({last_words}).")
    return faults + [f"Trying it took more than {excess}. Make its functions simpler."] * (len(faults) < len(chains))


def require_sound(sources: tuple[str, ...], layout: Layout, starts: np.ndarray, limits: Limits) -> None:
    if fault := find_faults([sources], layout, starts, limits)[0]:
        raise Rejected(fault)


def _watch(process: "subprocess.Popen[bytes]", limits: Limits, count: int) -> tuple[bytes, bytes, str | None]:
    """Memory is watched from outside, since JAX reserves far more addresses than it uses."""
    deadline = time.monotonic() + WALL_CLOCK_FACTOR * limits.check_seconds * count
    excess = None
    while True:
        with suppress(subprocess.TimeoutExpired):
            return *process.communicate(timeout=0.02), excess
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(process.pid).memory_info().rss > limits.check_megabytes * 1e6:
                excess = f"{limits.check_megabytes} MB of memory"
        if time.monotonic() > deadline:
            excess = f"{limits.check_seconds} s"
        if excess:
            process.kill()
