"""Ways to build things in tests."""

import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from assets.build import ensure
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from ops.envs.loading import load_environment
from ops.envs.settings import EnvSettings
from pipeline import load_experiment
from resources import plugins
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest, Provenance, Timings, content_digest, list_files

ROOT = Path(__file__).parents[1]
TOY, TOYS = ROOT / "tests" / "toy.yaml", ROOT / "tests" / "toys.py"
BUTTONS = ROOT / "tests" / "buttons.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CRAFTLINE = str(Path(sys.executable).with_name("craftline"))
ONE_POLICY = ["awr.arms=[real]", "awr.seeds=[0]"]


class Built(dict):
    """Artifacts by name. `rebuilt` names those that were not reused."""

    rebuilt: set


def build(home, *overrides, until=None, assets=(), source=TOY):
    """Run an experiment's steps without Dagster or MLflow."""
    return build_experiment(load_experiment(source, overrides), home, until, assets)


def build_experiment(experiment, home, until=None, assets=()):
    run_state = RunState(experiment, Home.at(home), until, Selection(assets))
    steps, execution = run_state.plan.steps.values(), run_state.plan.experiment.execution
    with closing(run_state):
        ensured = {step.name: ensure(step, run_state.home.store, execution) for step in steps}
    built = Built({name: result.artifact for name, result in ensured.items()})
    built.rebuilt = {name for name, result in ensured.items() if result.was_built}
    return built


def toy_environment(name, time_limit=None):
    reference = f"{TOYS}:{name}"
    pinned = plugins.pin(reference, "env.name")
    return load_environment(EnvSettings(name=pinned, time_limit=time_limit), {pinned: reference})


def seal(folder, asset="thing", fingerprint="f" * 24, inputs=(), settings=()):
    """Turn a folder of files into an artifact."""
    files = list_files(folder)
    manifest = Manifest(
        asset=asset,
        partition=None,
        fingerprint=fingerprint,
        digest=content_digest(files),
        code_version=1,
        settings=dict(settings),
        locations={},
        inputs=tuple(artifact.manifest.ref for artifact in inputs),
        files=files,
        summary={},
        provenance=Provenance(libraries={}, git_commit=None, host="test", dagster_run_id=None),
        timings=Timings(started=0, seconds=0),
    )
    manifest.write(folder)
    return Artifact(folder, manifest)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def run_json(*arguments, **options):
    """The installed command, in a process of its own."""
    done = subprocess.run([CRAFTLINE, *map(str, arguments), "--json"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def eventually(condition, seconds=240):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(0.1)
    return value


def names_in(document, state):
    rows = [row for row in document["assets"] if row["state"] == state]
    return {row["asset"] + (f"[{row['partition']}]" if row["partition"] else "") for row in rows}


def build_buttons(home, *overrides, **options):
    """Run the steps of the toy study of steering."""
    return build(home, *overrides, source=BUTTONS, **options)
