"""These benchmarks measure what the command costs beyond its ops: its share of a run, and a run with nothing to do."""

import shutil
from pathlib import Path

from benchmarks.measuring import CommandRun, as_set_options, run_craftline
from benchmarks.speed.race import Measurement, Spread
from benchmarks.speed.workload import Workload
from resources.store.manifest import Manifest

# This compiles the demo's shapes, with little of its work.
_WARM_UP = ("ppo.total_steps=4096", "dataset.shards=1", "awr={steps: 1, arms: [baseline], seeds: [0]}")


def _run_demo(workload: Workload, *overrides: str) -> CommandRun:
    study = ("smoke", "--until=returns") if workload.is_quick else ("demo",)
    return run_craftline("run", *study, *as_set_options(overrides), "--home", workload.folder / "demo")


def orchestration(workload: Workload, _rounds: int) -> Measurement:
    """Measure the percentage of a run's time that is spent outside its ops, with the code already compiled.

    That is imports, the preflight, checks, Dagster and MLflow.
    """
    if not workload.is_quick:
        _run_demo(workload, *_WARM_UP)
    shutil.rmtree(workload.folder / "demo", ignore_errors=True)

    # With workers side by side, the ops' times would add up to more than the whole.
    run = _run_demo(workload, "execution.workers=1")
    seconds_in_ops = sum(Manifest.read(Path(row["path"])).timings.seconds for row in run.document["assets"])
    percent_outside = 100 * (1 - seconds_in_ops / run.seconds)
    return Measurement(baseline=None, craftline=Spread.of([percent_outside]), ratio=None)


def rerun(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds of a run that finds everything built."""
    _run_demo(workload)
    seconds = [_run_demo(workload).seconds for _ in range(rounds)]
    return Measurement(baseline=None, craftline=Spread.of(seconds), ratio=None)
