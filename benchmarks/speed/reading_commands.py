"""These benchmarks time the commands that only read a home, on a usual home and on one ten times that size.

The home holds one sweep of the tests' toy study, with a condition that names a plugin. Each variant has 12 evaluations.
Only the first variant is trained. The others get copies of its artifacts, published under their own fingerprints.
"""

import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import yaml

from assets.experiment.sweeps import variants_of
from assets.planner.keeping import keep_run
from assets.planner.plan import Step
from assets.planner.run_state import RunState
from assets.planner.status import status_of
from benchmarks.measuring import CRAFTLINE, TOY, run_craftline
from benchmarks.speed.race import Measurement, Spread
from benchmarks.speed.workload import Workload
from pipeline import load_experiment
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore

_STUDY = {
    "extends": str(TOY),
    "awr": {"arms": ["baseline", "real", "shuffled"], "beta": 1, "learning_rate": 1e-4},
    "evaluation": {"conditions": {"shouted": {"env": {"describe": f"{TOY.with_name('toys.py')}:shout"}}}},
}

# These run in the folder that has `sweep.yaml` and the home.
_COMMANDS = (
    "status sweep.yaml",
    "status sweep@1",
    "config sweep.yaml",
    "runs",
    "results",
    "results --over-seeds",
    "results sweep.yaml",
    "results sweep.yaml --each-seed",
    "methods sweep.yaml",
    "compare sweep.yaml",
    "plots sweep.yaml",
    "lineage first:report",
    "inspect first",
    "verify",
    "gc",
)
_QUICK_COMMANDS = ("status sweep.yaml",)


def usual_home(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds of the slowest command, on a home with 25 variants and 300 evaluations."""
    return _slowest_command(workload, rounds, values_per_key=5)


def large_home(workload: Workload, rounds: int) -> Measurement:
    """Measure the seconds of the slowest command, on a home with 256 variants and 3,000 evaluations."""
    return _slowest_command(workload, rounds, values_per_key=16)


def _slowest_command(workload: Workload, rounds: int, values_per_key: int) -> Measurement:
    """Time each command, print its seconds on stderr, and return the slowest one's."""
    commands: tuple[str, ...] = _COMMANDS
    if workload.is_quick:
        commands = _QUICK_COMMANDS
        values_per_key = 2

    folder = workload.folder / f"sweep-of-{values_per_key**2}"
    if not (folder / "home" / "runs" / "sweep").exists():  # which is made last
        make_home(folder, values_per_key, until="ppo_policy" if workload.is_quick else "report")

    spreads = []
    for command in commands:
        spread = Spread.of([_seconds_of(command, folder) for _ in range(rounds)])
        print(f"  craftline {command}: {spread} s", file=sys.stderr, flush=True)
        spreads.append(spread)
    return Measurement(baseline=None, craftline=max(spreads), ratio=None)


def _seconds_of(command: str, folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run([CRAFTLINE, *command.split(), "--home=home"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def make_home(folder: Path, values_per_key: int, until: str = "report") -> None:
    """Write `sweep.yaml`, which sweeps two keys, and fill `home` beside it as a run up to the asset `until` would."""
    numbers = range(1, values_per_key + 1)
    sweep = {"awr.beta": list(numbers), "awr.learning_rate": [number / 10_000 for number in numbers]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "first.yaml").write_text(yaml.safe_dump(_STUDY))
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"extends": "first.yaml", "sweep": sweep}))

    home = Home.at(folder / "home")
    run_craftline("run", folder / "first.yaml", "--home", home.root, f"--until={until}")
    originals = status_of(load_experiment(folder / "first.yaml"), home).artifacts

    experiment = load_experiment(folder / "sweep.yaml")
    plans = []
    for variant in variants_of(experiment):
        with closing(RunState(variant, home, until)) as run_state:
            for step in run_state.to_build:
                original = originals[step.node]
                assert original
                _publish_copy(original, step, home.store)
            plans.append(run_state.plan)
    keep_run(experiment, home, plans)


def _publish_copy(original: Artifact, step: Step, store: ArtifactStore) -> None:
    """Put an artifact's files into the store as those of another step, whose inputs it must have already."""
    inputs = [Artifact.open(store.path(node.asset, fingerprint)).manifest.ref for node, fingerprint in step.inputs]
    changes = {"fingerprint": step.fingerprint, "settings": step.settings, "inputs": tuple(inputs)}
    folder = store.path(step.asset, step.fingerprint)
    shutil.copytree(original.path, folder)
    original.manifest.model_copy(update=changes).write(folder)
