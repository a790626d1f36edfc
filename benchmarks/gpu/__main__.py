"""Run every stage on the GPU, or small on the CPU if there is none. Fail if a result is not the CPU's."""

import itertools
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import jax
import torch

from benchmarks.gpu.agreement import CHECKS
from benchmarks.gpu.random_qwen import save_random_qwen
from benchmarks.gpu.studies import STUDIES, StudyRun, new_pool, start_studies
from benchmarks.speed import awr, collecting, evaluation, labelling, ppo
from benchmarks.speed.machine import describe
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.display.text import table
from ops.llm.loading import unload_model
from resources.errors import one_line
from resources.jax_runtime import prepare_jax
from resources.runtime.devices import torch_device

_GPU_SIZE = (
    "ppo={num_envs: 1024, total_steps: 262144, resets: optimistic}",
    "dataset={steps_per_shard: 4096, num_envs: 32}",
    "awr.steps=100",
    "evaluation={episodes: 32, num_envs: 32}",
    "execution.label_batch_size=64",
)

_MOST_ROUNDS = 5  # the benchmark of labels has no more new prompts
_ENOUGH_SECONDS = 3


class _Race(NamedTuple):
    unit: str
    baseline: Callable[[Workload], Rounds]
    craftline: Callable[[Workload], Rounds]
    target: float | None  # the ratio to reach on a GPU


_RACES = {
    "ppo": _Race("steps/s", ppo.baseline, ppo.craftline, 1),
    "collecting": _Race("steps/s", collecting.baseline, collecting.craftline, None),
    "labels": _Race("labels/s", labelling.brief_baseline, labelling.brief_craftline, 10),
    "awr": _Race("steps/s", awr.baseline, awr.craftline, 5),
    "evaluation": _Race("episodes/s", evaluation.baseline, evaluation.craftline, None),
}


def _rate(rounds: Rounds) -> float:
    """Return the work a second over a contender's next few rounds, after a first one that compiles."""
    next(rounds)
    started = time.perf_counter()
    work = 0.0
    for work_in_round in itertools.islice(rounds, _MOST_ROUNDS):
        work += work_in_round
        if time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    return work / (time.perf_counter() - started)


def _peak_gb_so_far(is_gpu: bool) -> float:
    if is_gpu:
        return (torch.cuda.max_memory_allocated() + jax.devices()[0].memory_stats()["peak_bytes_in_use"]) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _make_workload(folder: Path, device: str) -> Workload:
    """Return a workload whose labeller is a Qwen with random weights, with its policies and data built."""
    is_gpu = device == "cuda"
    save_random_qwen(folder / "model", device)

    settings = list(_GPU_SIZE) if is_gpu else []
    settings += [
        f"labeller={{model: {folder / 'model'}, dtype: bfloat16, layer: -1}}",
        f"execution.device={device}",
        "awr.arms=[baseline, real]",
        "dataset.checkpoints=final",
    ]
    workload = Workload(folder, is_quick=not is_gpu, settings=tuple(settings))

    # This also makes labels live, which must first agree with the canaries.
    workload.artifact("evaluation", "real/0", "evaluation={episodes: 4, max_steps: 20}")
    unload_model()
    return workload


def _print_rates(workload: Workload, is_gpu: bool) -> None:
    rows = []
    for name, race in _RACES.items():
        craftline_rate = _rate(race.craftline(workload))
        peak_gb = _peak_gb_so_far(is_gpu)
        unload_model()
        baseline_rate = _rate(race.baseline(workload))

        ratio = craftline_rate / baseline_rate
        verdict = ""
        if race.target and is_gpu:
            verdict = f"{race.target}×: {'met' if ratio >= race.target else 'missed'}"
        figures = (f"{baseline_rate:,.1f}", f"{craftline_rate:,.1f}", f"{ratio:.2f}×")
        rows.append((name, race.unit, *figures, verdict, f"{peak_gb:.1f}"))

    header = ("stage", "unit", "baseline", "craftline", "ratio", "target", "peak GB so far")
    print(table(header, rows), end="\n\n", flush=True)


def _check_against_cpu(workload: Workload) -> list[str]:
    """Print how far each result is from the CPU's, and return the names of the checks that fail."""
    rows = []
    failures = []
    for name, check in CHECKS.items():
        error = check.measure(workload)
        rows.append((name, check.description, f"{error:.2g}", f"{check.limit:g}"))
        if not error <= check.limit:  # so that NaN fails too
            failures.append(name)

    print(table(("stage", "against the CPU", "found", "limit"), rows), end="\n\n")
    return failures


def _check_studies(runs: Mapping[str, Future[StudyRun]], is_gpu: bool) -> list[str]:
    """Print how each study went, and return the names of those that failed, or that left the GPU unused."""
    rows = []
    failures = []
    for name, future in runs.items():
        error = future.exception()
        if error:
            rows.append((name, STUDIES[name].preset, "", "", f"failed: {one_line(error)}"))
            failures.append(name)
            continue

        run = future.result()
        devices = ", ".join(f"{framework} on {device}" for framework, device in run.devices.items())
        rows.append((name, STUDIES[name].preset, str(run.steps), f"{run.seconds:.0f}", devices))
        if is_gpu and "cpu" in run.devices.values():
            failures.append(f"{name} ran on the CPU")

    print(table(("stages", "preset", "steps", "seconds", "outcome"), rows), end="\n\n", flush=True)
    return failures


def main(folder: Path) -> int:
    """Time and check the ops, with `folder` for scratch, and return the exit status."""
    started = time.perf_counter()
    device = torch_device("auto").type
    prepare_jax(device)  # which refuses to leave JAX on the CPU beside a GPU
    is_gpu = device == "cuda"

    print(describe())
    if not is_gpu:
        print("There is no GPU, so this is a small run on the CPU.")
    print()

    # The studies compile while the workload does, and end before anything is timed.
    with new_pool() as pool:
        runs = start_studies(pool, folder / "studies", device)
        workload = _make_workload(folder, device)
    failures = _check_studies(runs, is_gpu)

    _print_rates(workload, is_gpu)
    failures += _check_against_cpu(workload)
    failures += [f"it imported {name}" for name in ("dagster", "mlflow") if name in sys.modules]

    if failures:
        print(f"Failed: {'; '.join(failures)}.")
        return 1
    print(f"Passed, in {time.perf_counter() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
