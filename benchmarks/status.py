"""`craftline status` on 1,000 shards, beside a script that only parses their manifests."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from assets.build import ensure
from assets.planner.run_state import RunState
from benchmarks.measuring import measure
from ops.display.text import table
from pipeline import load_experiment
from resources.home.layout import Home

# The size of a shard is nothing to `status`, so the tests' small game and labeller fill the store.
TOY = Path(__file__).parents[1] / "tests" / "toy.yaml"
SHARDS = ["dataset.shards=1000", "dataset.steps_per_shard=24", "awr.seeds=[0,1,2]"]
ROUNDS = 5
CASES = {
    "all fresh": [],
    "labels stale": ["labeller.every=2"],
    "everything stale": ["seed=1"],
}
_PARSE = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*/*/manifest.json"):
    json.loads(path.read_bytes())
"""


def status(folder: Path) -> None:
    run_state = RunState(load_experiment(TOY, SHARDS), home := Home(folder))
    for step in run_state.to_build:
        ensure(step, home.store, run_state.plan.experiment.execution)
    baseline = statistics.median(_parse_manifests(home) for _ in range(ROUNDS))
    print(f"{len(home.store.folders())} artifacts. Parsing their manifests takes {baseline:.2f} s.")
    rows = []
    for case, overrides in CASES.items():
        arguments = ["status", TOY, "--home", folder, *(f"--set={override}" for override in [*SHARDS, *overrides])]
        seconds = statistics.median(measure(*arguments).seconds for _ in range(ROUNDS))
        rows.append((case, f"{seconds:.2f} s", f"{seconds / baseline:.1f}×"))
    print(table(("state", "time", "against parsing"), rows))


def _parse_manifests(home: Home) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", _PARSE, home.root / "store"], check=True)
    return time.perf_counter() - started
