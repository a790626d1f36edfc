"""The benchmark `status` times `craftline status` on 1,000 shards, beside a script that only parses manifests."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from assets.build import ensure
from assets.planner.run_state import RunState
from benchmarks.measuring import TOY, as_set_options, run_craftline
from ops.display.text import table
from pipeline import load_experiment
from resources.home.layout import Home

# The size of a shard makes no difference to `status`, so the tests' small game and labeller fill the store.
_MANY_SHARDS = ["dataset.shards=1000", "dataset.steps_per_shard=24", "awr.seeds=[0,1,2]"]
_ROUNDS = 5
_CASES = {
    "all fresh": [],
    "labels stale": ["labeller.every=2"],
    "everything stale": ["seed=1"],
}
_PARSING_SCRIPT = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*/*/manifest.json"):
    json.loads(path.read_bytes())
"""


def status(folder: Path) -> None:
    """Fill a store, and print the time of `status` when nothing, the labels, or everything is stale."""
    home = Home(folder)
    run_state = RunState(load_experiment(TOY, _MANY_SHARDS), home)
    for step in run_state.to_build:
        ensure(step, home.store, run_state.plan.experiment.execution)

    parsing_seconds = statistics.median(_seconds_to_parse_manifests(home) for _ in range(_ROUNDS))
    print(f"{len(home.store.folders())} artifacts. Parsing their manifests takes {parsing_seconds:.2f} s.")

    rows = []
    for case, overrides in _CASES.items():
        arguments = ["status", TOY, "--home", folder, *as_set_options([*_MANY_SHARDS, *overrides])]
        seconds = statistics.median(run_craftline(*arguments).seconds for _ in range(_ROUNDS))
        rows.append((case, f"{seconds:.2f} s", f"{seconds / parsing_seconds:.1f}×"))
    print(table(("state", "time", "against parsing"), rows))


def _seconds_to_parse_manifests(home: Home) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", _PARSING_SCRIPT, home.root / "store"], check=True)
    return time.perf_counter() - started
