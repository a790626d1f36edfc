"""Measures the docs' figures that `make bench` doesn't.

Name parts to run only those: `python -m benchmarks.reproduce demo`.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.agents import million, pixels, presets
from benchmarks.clip import frames, robustness
from benchmarks.coverage import simulate
from benchmarks.importing import importing
from benchmarks.measuring import Measured, hardware, measure
from benchmarks.parity import parity
from benchmarks.preferences import gap, judge, pendulum, sac
from benchmarks.scale import capped, scale
from benchmarks.server import server
from benchmarks.skills import controls, experts, skills, writer
from benchmarks.speed.race import apart
from benchmarks.status import status
from pipeline.cli.output import table
from pipeline.cli.tables import results_table


def study(experiment: object, folder: Path) -> Measured:
    """From an empty home and an empty compile cache."""
    run = measure("run", experiment, "--home", folder / "home", JAX_COMPILATION_CACHE_DIR=str(folder / "compiled"))
    summaries = [
        (row["asset"], json.loads(Path(row["path"], "manifest.json").read_text())["summary"])
        for row in run.document["assets"]
    ]
    labels = sum(summary["distinct_labels"] for asset, summary in summaries if asset == "hidden_states")
    print(f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB at most, {labels} training labels\n")
    print(results_table(json.loads(Path(run.document["report"], "summary.json").read_text())))
    return run


def demo(folder: Path) -> None:
    study("demo", folder)
    for arguments in (("run", "demo"), ("status", "demo", "--set", "awr.beta=5")):
        seconds = statistics.median(measure(*arguments, "--home", folder / "home").seconds for _ in range(5))
        print(f"craftline {' '.join(arguments)}, afterwards: {seconds:.2f} s")


def smoke(folder: Path) -> None:
    for state in ("cold", "compiled"):
        run = measure("run", "smoke", "--home", folder / state, JAX_COMPILATION_CACHE_DIR=str(folder / "cache"))
        print(f"{state}: {run.seconds:.0f} s, {run.peak_gb:.1f} GB at most")


def vlm(folder: Path) -> None:
    study("demo-vlm", folder)


def coverage(_: Path) -> None:
    rows = [(str(seeds), *(f"{share:.1%}" for share in simulate(seeds, 0, 4000))) for seeds in (3, 10)]
    print(table(("seeds", "arm covered", "difference covered", "called different", "called a gain"), rows))


_PARTS = (
    *(demo, smoke, vlm, coverage, server, status, importing, scale, capped, parity, million, pixels, presets),
    *(skills, controls, writer, experts, robustness, frames, pendulum, gap, judge, sac),
)
PARTS = {part.__name__: part for part in _PARTS}

if __name__ == "__main__":
    print(hardware())
    for name in sys.argv[1:] or PARTS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            # XLA reads its flags once, so a part must not inherit another's process or environment.
            apart(f"benchmarks.reproduce:{PARTS[name].__name__}", Path(scratch))
