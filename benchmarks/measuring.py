"""Timing the installed command as a user would run it."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

CRAFTLINE = str(Path(sys.executable).with_name("craftline"))


class Measured(NamedTuple):
    document: Any
    seconds: float
    peak_gb: float


def measure(*arguments: object, **environment: str) -> Measured:
    started = time.perf_counter()
    command = [CRAFTLINE, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(json.loads(output), time.perf_counter() - started, peak_bytes / 1e9)


def hardware() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def summary_of(preset: str, home: Path, *settings: str) -> dict[str, Any]:
    """Runs it, and reads its report."""
    run = measure("run", preset, "--home", home, *(f"--set={setting}" for setting in settings))
    print(f"{preset} {' '.join(settings)}: {run.seconds:.0f} s, {run.peak_gb:.1f} GB at most", flush=True)
    return json.loads(Path(run.document["report"], "summary.json").read_text())
