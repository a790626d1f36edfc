"""Measures the docs' figures that `make bench` doesn't.

Name parts to run only those: `python -m benchmarks.reproduce demo`.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.agents import million, pixels, presets
from benchmarks.canaries import canaries
from benchmarks.clip import frames, robustness
from benchmarks.coverage import coverage
from benchmarks.importing import importing
from benchmarks.measuring import Measured, hardware, measure
from benchmarks.parity import parity
from benchmarks.preferences import cartpole, gap, judge, pendulum, sac
from benchmarks.scale import capped, scale
from benchmarks.server import server
from benchmarks.skills import controls, experts, skills, writer
from benchmarks.speed.race import apart
from benchmarks.status import status
from ops.report.table import pooled_table
from pipeline.cli.output import results_table

HASHES = Path(__file__).with_name("hashes.yaml")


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


def forage(folder: Path) -> None:
    study("forage", folder)
    for settings in (["labeller.random_weights=0"], ["sweep={seed: [0, 1, 2, 3, 4]}"]):
        run = measure("run", "forage", "--home", folder / "home", *(f"--set={setting}" for setting in settings))
        for name, summary in run.document["pooled"].items():
            print(pooled_table(name, summary))
        if report := run.document["report"]:
            print(results_table(json.loads(Path(report, "summary.json").read_text())))


def hashes(folder: Path) -> None:
    """Judge 40 hashes, which know nothing, as if each were a model, on 16 words that training never showed."""
    salts = ", ".join(f"salt{number}" for number in range(40))
    run = measure("run", HASHES, "--home", folder, f"--set=sweep.labeller.model=[{salts}]")
    reports = [Path(variant["report"], "summary.json") for variant in run.document["variants"].values()]
    print(Counter(json.loads(report.read_text())["verdict"] for report in reports))


def decided(folder: Path) -> None:
    """Time the demo beside the same study run until it is decided, each from empty caches."""
    for name, options in {"plain": [], "decided": ["--until-decided", "--set=evaluation.margin=0.3"]}.items():
        compiled = str(folder / f"compiled-{name}")
        run = measure(
            "run", "demo", *options, "--workers=1", "--home", folder / name, JAX_COMPILATION_CACHE_DIR=compiled
        )
        print(f"{name}: {run.seconds:.0f} s")
    print(*(stage["line"] for stage in run.document["decision"]["stages"]), sep="\n")


def instructions(folder: Path) -> None:
    study("instructions", folder)


def scenes(folder: Path) -> None:
    run = measure("run", "scenes", "--home", folder)
    print(f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB at most")
    for name, summary in run.document["pooled"].items():
        print(pooled_table(name, summary))


_PARTS = (
    *(demo, forage, smoke, vlm, coverage, server, status, importing, scale, capped, parity, million, pixels, presets),
    *(hashes, decided, instructions, scenes, skills, controls, writer, experts, robustness, frames),
    *(pendulum, cartpole, gap, judge, sac, canaries),
)
PARTS = {part.__name__: part for part in _PARTS}

if __name__ == "__main__":
    print(hardware())
    for name in sys.argv[1:] or PARTS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            # XLA reads its flags once, so a part must not inherit another's process or environment.
            apart(f"benchmarks.reproduce:{PARTS[name].__name__}", Path(scratch))
