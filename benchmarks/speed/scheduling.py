"""How work is handed out: from the UI's button, to several workers, and at the start of a large run.

Each round begins with an empty home, and the two sides take turns.
"""

import functools
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import CRAFTLINE, measure
from benchmarks.speed.race import Outcome, Spread
from benchmarks.speed.workload import Workload
from benchmarks.ui import finished_backfill, launch_backfill, running_ui

TOY = Path(__file__).parents[2] / "tests" / "toy.yaml"
SWEEP = ("awr={arms: [baseline, real], steps: 1000}", "sweep={awr.beta: [1, 2, 3, 4, 5, 6, 7, 8]}")


def _in_turns(baseline: Callable[[Path], float], craftline: Callable[[Path], float], rounds: int) -> Outcome:
    def once(side: Callable[[Path], float]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return side(Path(folder) / "home")

    pairs = [(once(baseline), once(craftline)) for _ in range(rounds)]
    usual, ours = zip(*pairs, strict=True)
    return Outcome(Spread.of(usual), Spread.of(ours), Spread.of([after / before for before, after in pairs]))


def materialize_all(source: object, workload: Workload, rounds: int) -> Outcome:
    """Seconds from the button to the end of its backfill, in a UI that has just started, against `craftline run`."""
    return _materialize(TOY, ("ppo_policy",), rounds) if workload.is_quick else _materialize(source, (), rounds)


@functools.cache  # the quick form is the same for each experiment
def _materialize(source: object, assets: tuple[str, ...], rounds: int) -> Outcome:
    def from_the_ui(home: Path) -> float:
        with running_ui(source, home, cwd=home.parent) as links:
            started = time.perf_counter()
            backfill = finished_backfill(links["dagster"], launch_backfill(links["dagster"], assets))
            if backfill["status"] != "COMPLETED_SUCCESS":
                raise RuntimeError(backfill)
            return time.perf_counter() - started

    def from_the_command(home: Path) -> float:
        return measure("run", source, "--home", home, *(f"--until={asset}" for asset in assets)).seconds

    return _in_turns(from_the_command, from_the_ui, rounds)


def workers(workload: Workload, rounds: int) -> Outcome:
    """Steps a minute in a sweep of small ones, with two workers against one."""
    chosen = ["--until=trajectories"] if workload.is_quick else [f"--set={setting}" for setting in SWEEP]

    def rate(count: int, home: Path) -> float:
        run = measure("run", TOY, "--home", home, f"--workers={count}", *chosen)
        return 60 * len(run.document["assets"]) / run.seconds

    return _in_turns(lambda home: rate(1, home), lambda home: rate(2, home), rounds)


def start(workload: Workload, rounds: int) -> Outcome:
    """Seconds until the demo's first step begins, with 2,000 shards against 20."""

    def seconds(shards: int, home: Path) -> float:
        started = time.perf_counter()
        command = [CRAFTLINE, "run", str(TOY) if workload.is_quick else "demo", f"--home={home}"]
        with subprocess.Popen([*command, f"--set=dataset.shards={shards}"], stderr=subprocess.DEVNULL) as process:
            while not any(home.glob("store/*/.staging*")):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} ended before its first step.")
                time.sleep(0.02)
            waited = time.perf_counter() - started
            process.send_signal(signal.SIGINT)
        return waited

    return _in_turns(lambda home: seconds(20, home), lambda home: seconds(2000, home), rounds)
