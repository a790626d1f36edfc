"""What the command costs beyond its ops: the share of a warm run, and a run with nothing to do."""

import shutil
from pathlib import Path

from benchmarks.measuring import Measured, measure
from benchmarks.speed.race import Outcome, Spread
from benchmarks.speed.workload import Workload
from resources.store.manifest import Manifest

# The demo's compiled shapes, with little of its work.
WARMING = ("ppo.total_steps=4096", "dataset.shards=1", "awr={steps: 1, arms: [baseline], seeds: [0]}")


def run(workload: Workload, *overrides: str) -> Measured:
    study = ("smoke", "--until=returns") if workload.is_quick else ("demo",)
    return measure("run", *study, *(f"--set={override}" for override in overrides), "--home", workload.folder / "demo")


def orchestration(workload: Workload, _: int) -> Outcome:
    """Percent of the wall time that no op's manifest accounts for: imports, preflight, checks, Dagster and MLflow."""
    if not workload.is_quick:
        run(workload, *WARMING)
    shutil.rmtree(workload.folder / "demo", ignore_errors=True)
    warm = run(workload, "execution.workers=1")  # side by side, the ops' times would add up to more than the whole
    in_ops = sum(Manifest.read(Path(row["path"])).timings.seconds for row in warm.document["assets"])
    return Outcome(None, Spread.of([100 * (1 - in_ops / warm.seconds)]), None)


def rerun(workload: Workload, rounds: int) -> Outcome:
    run(workload)
    return Outcome(None, Spread.of([run(workload).seconds for _ in range(rounds)]), None)
