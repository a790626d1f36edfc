"""These benchmarks measure how work is handed out: from the UI, to several workers, and at the start of a large run.

Each round begins with an empty home, and the two sides take turns.
"""

import functools
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import CRAFTLINE, TOY, as_set_options, run_craftline
from benchmarks.speed.race import Measurement
from benchmarks.speed.workload import Workload
from benchmarks.ui import launch_backfill, running_ui, wait_for_backfill

_SWEEP = ("awr={arms: [baseline, real], steps: 1000}", "sweep={awr.beta: [1, 2, 3, 4, 5, 6, 7, 8]}")

_Side = Callable[[Path], float]  # it is given an empty home, and returns its figure


def _take_turns(baseline: _Side, craftline: _Side, rounds: int) -> Measurement:
    def in_empty_home(side: _Side) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return side(Path(folder) / "home")

    baseline_figures = []
    craftline_figures = []
    for _ in range(rounds):
        baseline_figures.append(in_empty_home(baseline))
        craftline_figures.append(in_empty_home(craftline))
    return Measurement.of_rounds(baseline_figures, craftline_figures)


def materialize_all(source: str | Path, workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds from "Materialize all" to the end of its backfill, in a new UI, against `craftline run`."""
    if workload.is_quick:
        return _materialize(TOY, ("ppo_policy",), rounds)
    return _materialize(source, (), rounds)


@functools.cache  # the quick form is the same for each experiment
def _materialize(source: str | Path, assets: tuple[str, ...], rounds: int) -> Measurement:
    def seconds_from_ui(home: Path) -> float:
        with running_ui(source, home, cwd=home.parent) as links:
            started = time.perf_counter()
            backfill_id = launch_backfill(links["dagster"], assets)
            backfill = wait_for_backfill(links["dagster"], backfill_id)
            if backfill["status"] != "COMPLETED_SUCCESS":
                raise RuntimeError(backfill)
            return time.perf_counter() - started

    def seconds_from_command(home: Path) -> float:
        return run_craftline("run", source, "--home", home, *(f"--until={asset}" for asset in assets)).seconds

    return _take_turns(seconds_from_command, seconds_from_ui, rounds)


def workers(workload: Workload, rounds: int) -> Measurement:
    """Measure the steps a minute in a sweep of small steps, with two workers against one."""
    options = ["--until=trajectories"] if workload.is_quick else as_set_options(_SWEEP)

    def steps_a_minute(worker_count: int, home: Path) -> float:
        run = run_craftline("run", TOY, "--home", home, f"--workers={worker_count}", *options)
        return 60 * len(run.document["assets"]) / run.seconds

    return _take_turns(functools.partial(steps_a_minute, 1), functools.partial(steps_a_minute, 2), rounds)


def start(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds until the demo's first step begins, with 2,000 shards against 20."""
    source = str(TOY) if workload.is_quick else "demo"

    def seconds_to_start(shards: int, home: Path) -> float:
        started = time.perf_counter()
        command = [CRAFTLINE, "run", source, f"--home={home}"]
        with subprocess.Popen([*command, f"--set=dataset.shards={shards}"], stderr=subprocess.DEVNULL) as process:
            while not any(home.glob("store/*/.staging*")):  # a step makes that folder as it begins
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} ended before its first step.")
                time.sleep(0.02)
            seconds = time.perf_counter() - started
            process.send_signal(signal.SIGINT)
        return seconds

    return _take_turns(functools.partial(seconds_to_start, 20), functools.partial(seconds_to_start, 2000), rounds)
