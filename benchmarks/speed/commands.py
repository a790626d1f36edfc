"""These benchmarks measure what the command costs beyond its ops: in a large run, a small one and one with no work."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.measuring import TOY, CommandRun, as_set_options, run_craftline
from benchmarks.speed.race import Measurement, Spread
from benchmarks.speed.workload import Workload
from resources.store.manifest import Manifest

# This compiles the demo's shapes, with little of its work.
_WARM_UP = ("ppo.total_steps=4096", "dataset.shards=1", "awr={steps: 1, arms: [baseline], seeds: [0]}")


def _run_demo(workload: Workload, *overrides: str) -> CommandRun:
    study = ("smoke", "--until=returns") if workload.is_quick else ("demo",)
    return run_craftline("run", *study, *as_set_options(overrides), "--home", workload.folder / "demo")


def _seconds_in_ops(run: CommandRun) -> float:
    """Add up the times in the manifests of what a run has built. An op's time includes the import of its module."""
    built = [row for row in run.document["assets"] if row["state"] == "built"]
    return sum(Manifest.read(Path(row["path"])).timings.seconds for row in built)


def orchestration(workload: Workload, _rounds: int) -> Measurement:
    """Measure the percentage of a run's time that is spent outside its ops, with the code already compiled.

    That is imports, the preflight, checks, Dagster and MLflow.
    """
    if not workload.is_quick:
        _run_demo(workload, *_WARM_UP)
    shutil.rmtree(workload.folder / "demo", ignore_errors=True)

    # With workers side by side, the ops' times would add up to more than the whole.
    run = _run_demo(workload, "execution.workers=1")
    percent_outside = 100 * (1 - _seconds_in_ops(run) / run.seconds)
    return Measurement(baseline=None, craftline=Spread.of([percent_outside]), ratio=None)


def second_study(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds of a toy study in a home where another has run, against the seconds inside its ops.

    Each study has seeds of its own, so it reuses nothing. It has one worker, so no two ops' times overlap.
    """
    options = ["--workers=1", "--until=ppo_policy"] if workload.is_quick else ["--workers=1"]
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(1 + rounds):
            seeds = as_set_options([f"seed={seed}", f"evaluation.seed={seed}"])
            runs.append(run_craftline("run", TOY, "--home", Path(folder) / "home", *seeds, *options))
        warm_runs = runs[1:]
        return Measurement.of_rounds([_seconds_in_ops(run) for run in warm_runs], [run.seconds for run in warm_runs])


def rerun(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds of a run that finds everything built."""
    _run_demo(workload)
    seconds = [_run_demo(workload).seconds for _ in range(rounds)]
    return Measurement(baseline=None, craftline=Spread.of(seconds), ratio=None)
