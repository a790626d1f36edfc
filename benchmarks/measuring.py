"""Timing the installed command as a user would run it."""

import json
import os
import platform
import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CRAFTLINE = str(Path(sys.executable).with_name("craftline"))
SAMPLE_SECONDS = 3


class Measured(NamedTuple):
    document: Any
    seconds: float
    peak_gb: float


def measure(*arguments: object, **environment: str) -> Measured:
    started, peak_bytes = time.perf_counter(), 0
    command = [CRAFTLINE, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        assert process.stdout
        while not select.select([process.stdout], [], [], SAMPLE_SECONDS)[0]:
            peak_bytes = max(peak_bytes, _bytes_with_workers(process.pid))
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)  # of the largest process, which no sample can miss
    return Measured(json.loads(output), time.perf_counter() - started, peak_bytes / 1e9)


def _bytes_with_workers(pid: int) -> int:
    """Pages that the processes share are counted once."""
    with suppress(psutil.Error):
        command = psutil.Process(pid)
        return sum(process.memory_full_info().pss for process in (command, *command.children(recursive=True)))
    return 0  # one ended meanwhile


def hardware() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def summary_of(preset: str, home: Path, *settings: str) -> dict[str, Any]:
    """Runs it, and reads its report."""
    run = measure("run", preset, "--home", home, *(f"--set={setting}" for setting in settings))
    print(f"{preset} {' '.join(settings)}: {run.seconds:.0f} s, {run.peak_gb:.1f} GB at most", flush=True)
    return json.loads(Path(run.document["report"], "summary.json").read_text())
