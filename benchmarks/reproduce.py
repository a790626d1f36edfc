"""These benchmarks measure the figures in the docs that `make bench` doesn't. Each is a function of a scratch folder.

Name some to run only those: `python -m benchmarks.reproduce demo`.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.agents import classic, million, pixels, plain, presets, teacher
from benchmarks.canaries import canaries
from benchmarks.clip import robustness
from benchmarks.coverage import coverage
from benchmarks.endpoint import endpoint
from benchmarks.importing import importing
from benchmarks.measuring import CommandRun, as_set_options, hardware, read_summary, run_craftline
from benchmarks.parity import parity
from benchmarks.preferences import cartpole, gap, judge, pendulum, sac
from benchmarks.scale import capped, scale
from benchmarks.server import server
from benchmarks.skills import controls, experts, skills, writer
from benchmarks.sooner import sooner
from benchmarks.speed.race import call_in_fresh_process
from benchmarks.status import status
from benchmarks.steering import alarms, steering
from ops.report.settings import DEFINITE
from ops.report.table import pooled_table
from pipeline.commands.run import results_table

_HASHES_EXPERIMENT = Path(__file__).with_name("hashes.yaml")
_DATASETS_BY_SCENE_STAGE = (5, 8, 12, 18)


def _run_from_nothing(preset: str, folder: Path) -> None:
    """Run a preset in an empty home with an empty compile cache, and print its cost and its results."""
    run = run_craftline("run", preset, "--home", folder / "home", JAX_COMPILATION_CACHE_DIR=str(folder / "compiled"))

    labels = 0
    for row in run.document["assets"]:
        if row["asset"] == "hidden_states":
            manifest = json.loads(Path(row["path"], "manifest.json").read_text())
            labels += manifest["summary"]["distinct_labels"]

    print(f"{run.cost}, {labels} training labels\n")
    print(results_table(read_summary(run.document["report"])))


def _print_pooled_results(run: CommandRun) -> None:
    for name, summary in run.document["pooled"].items():
        print(pooled_table(name, summary))


def demo(folder: Path) -> None:
    """Run the demo, and then time a second run and a `status` on the finished study."""
    _run_from_nothing("demo", folder)
    for arguments in (("run", "demo"), ("status", "demo", "--set", "awr.beta=5")):
        seconds = statistics.median(run_craftline(*arguments, "--home", folder / "home").seconds for _ in range(5))
        print(f"craftline {' '.join(arguments)}, afterwards: {seconds:.2f} s")


def smoke(folder: Path) -> None:
    """Time the preset `smoke` in an empty home twice: with nothing compiled, and then with the game compiled."""
    for state in ("cold", "compiled"):
        run = run_craftline("run", "smoke", "--home", folder / state, JAX_COMPILATION_CACHE_DIR=str(folder / "cache"))
        print(f"{state}: {run.cost}")


def vlm(folder: Path) -> None:
    """Run the demo whose labeller is a vision-language model."""
    _run_from_nothing("demo-vlm", folder)


def forage(folder: Path) -> None:
    """Run the preset `forage`, then the same with a labeller of random weights, and then over five datasets."""
    _run_from_nothing("forage", folder)
    for override in ("labeller.random_weights=0", "sweep={seed: [0, 1, 2, 3, 4]}"):
        run = run_craftline("run", "forage", "--home", folder / "home", f"--set={override}")
        _print_pooled_results(run)
        if run.document["report"]:
            print(results_table(read_summary(run.document["report"])))


def hashes(folder: Path) -> None:
    """Judge 40 hashes, which know nothing, as if each were a model, on 16 words that training never showed."""
    salts = ", ".join(f"salt{number}" for number in range(40))
    run = run_craftline("run", _HASHES_EXPERIMENT, "--home", folder, f"--set=sweep.labeller.model=[{salts}]")
    verdicts = [read_summary(variant["report"])["verdict"] for variant in run.document["variants"].values()]
    print(Counter(verdicts))


def decided(folder: Path) -> None:
    """Time the demo beside the same study run until it is decided, each from empty caches."""

    def time_demo(name: str, *options: str) -> CommandRun:
        arguments = ["run", "demo", *options, "--workers=1", "--home", folder / name]
        run = run_craftline(*arguments, JAX_COMPILATION_CACHE_DIR=str(folder / f"compiled-{name}"))
        print(f"{name}: {run.seconds:.0f} s")
        return run

    time_demo("plain")
    until_decided = time_demo("decided", "--until-decided", "--set=evaluation.margin=0.5")
    for stage in until_decided.document["decision"]["stages"]:
        print(stage["line"])


def instructions(folder: Path) -> None:
    """Run the preset `instructions`, in which the agent's goal is given in words."""
    _run_from_nothing("instructions", folder)


def scenes(folder: Path) -> None:
    """Run the preset `scenes` in its plan's stages until both pooled verdicts are definite, and print each stage's."""
    for stage, datasets in enumerate(_DATASETS_BY_SCENE_STAGE, start=1):
        overrides = [f"sweep.seed={list(range(datasets))}", f"evaluation.stage={stage}"]
        run = run_craftline("run", "scenes", "--home", folder, *as_set_options(overrides))
        print(f"stage {stage}: {run.cost}")
        _print_pooled_results(run)
        if all(pooled["verdict"] in DEFINITE for pooled in run.document["pooled"].values()):
            break

    summaries = [read_summary(variant["report"]) for variant in run.document["variants"].values()]
    teachers = sorted({summary["references"]["ppo"]["mean"] for summary in summaries})
    print("The teachers earn", ", ".join(f"{mean:.2f}" for mean in teachers))


_IN_ORDER = (
    demo,
    forage,
    smoke,
    vlm,
    coverage,
    server,
    status,
    importing,
    scale,
    capped,
    parity,
    classic,
    million,
    teacher,
    plain,
    sooner,
    pixels,
    presets,
    hashes,
    decided,
    instructions,
    scenes,
    steering,
    alarms,
    endpoint,
    skills,
    controls,
    writer,
    experts,
    robustness,
    pendulum,
    cartpole,
    gap,
    judge,
    sac,
    canaries,
)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in _IN_ORDER}


def main(names: list[str]) -> None:
    """Run the named benchmarks, or all of them if there are no names."""
    print(hardware())
    for name in names or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            # XLA reads its flags once, so a benchmark must not inherit another's process or environment.
            call_in_fresh_process(f"benchmarks.reproduce:{BENCHMARKS[name].__name__}", Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
