"""These helpers run the installed `craftline` command as a user would, and measure its time and memory."""

import json
import os
import platform
import select
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CRAFTLINE = str(Path(sys.executable).with_name("craftline"))
TOY = Path(__file__).parents[1] / "tests" / "toy.yaml"
_SECONDS_BETWEEN_MEMORY_SAMPLES = 3


class CommandRun(NamedTuple):
    """A `CommandRun` holds what a finished command printed, and what it took."""

    document: Any  # its output with `--json`
    seconds: float
    peak_gb: float  # summed over its workers

    @property
    def cost(self) -> str:
        """The cost puts its time and memory into words."""
        return f"{self.seconds:.0f} s, {self.peak_gb:.1f} GB at most"


def run_craftline(*arguments: object, **environment: str) -> CommandRun:
    """Run `craftline` with these arguments and extra environment variables. Exit if it fails."""
    command = [CRAFTLINE, *map(str, arguments), "--json"]
    peak_bytes = 0
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        assert process.stdout
        # It prints nothing until it ends, so its memory is sampled for as long as there is nothing to read.
        while not select.select([process.stdout], [], [], _SECONDS_BETWEEN_MEMORY_SAMPLES)[0]:
            peak_bytes = max(peak_bytes, _bytes_with_workers(process.pid))
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")

    peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)  # of the largest process, which no sample can miss
    return CommandRun(json.loads(output), time.perf_counter() - started, peak_bytes / 1e9)


def _bytes_with_workers(pid: int) -> int:
    """Return the memory of a process and all its descendants. Pages that they share are counted once."""
    try:
        command = psutil.Process(pid)
        return sum(process.memory_full_info().pss for process in (command, *command.children(recursive=True)))
    except psutil.Error:  # one of them has just ended
        return 0


def as_set_options(overrides: Iterable[str]) -> list[str]:
    """Turn overrides such as `awr.beta=5` into options for the command line."""
    return [f"--set={override}" for override in overrides]


def read_summary(report: str) -> Any:
    """Return the `summary.json` in a report's folder."""
    return json.loads(Path(report, "summary.json").read_text())


def run_and_read_summary(preset: str, home: Path, *overrides: str) -> Any:
    """Run a preset, print what that took, and return its report's summary."""
    run = run_craftline("run", preset, "--home", home, *as_set_options(overrides))
    print(f"{preset} {' '.join(overrides)}: {run.cost}", flush=True)
    return read_summary(run.document["report"])


def hardware() -> str:
    """Describe this machine in a few words, without importing JAX or torch."""
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
