"""Runs every stage on the GPU, or small on the CPU if there is none. Fails if a result differs from the CPU's."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import torch

from benchmarks.gpu.agreement import CHECKS
from benchmarks.gpu.random_qwen import save_random_qwen
from benchmarks.speed import awr, collecting, evaluation, labelling, ppo
from benchmarks.speed.machine import describe
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.display.text import table
from ops.llm.labels.backends import unload_model
from resources.jax_runtime import prepare_jax
from resources.runtime.devices import torch_device

ON_A_GPU = (
    "ppo={num_envs: 1024, total_steps: 262144, resets: optimistic}",
    "dataset={steps_per_shard: 4096, num_envs: 32}",
    "awr.steps=100",
    "evaluation={episodes: 32, num_envs: 32}",
    "execution.label_batch_size=64",
)
# Each with its unit, its two sides, and the ratio to reach on a GPU.
STAGES = {
    "ppo": ("steps/s", ppo.baseline, ppo.craftline, 1),
    "collecting": ("steps/s", collecting.baseline, collecting.craftline, None),
    "labels": ("labels/s", labelling.brief_baseline, labelling.brief_craftline, 10),
    "awr": ("steps/s", awr.baseline, awr.craftline, 5),
    "evaluation": ("episodes/s", evaluation.baseline, evaluation.craftline, None),
}


def rate(rounds: Rounds) -> float:
    next(rounds)  # which compiles
    start = time.perf_counter()
    return next(rounds) / (time.perf_counter() - start)


def peak_gb(is_gpu: bool) -> float:
    """So far."""
    if is_gpu:
        return (torch.cuda.max_memory_allocated() + jax.devices()[0].memory_stats()["peak_bytes_in_use"]) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def time_stages(workload: Workload, is_gpu: bool) -> None:
    rows = []
    for name, (unit, baseline, craftline, target) in STAGES.items():
        ours = rate(craftline(workload))
        peak = peak_gb(is_gpu)
        unload_model()
        ratio = ours / (usual := rate(baseline(workload)))
        verdict = f"{target}×: {'met' if ratio >= target else 'missed'}" if target and is_gpu else ""
        rows.append((name, unit, f"{usual:,.1f}", f"{ours:,.1f}", f"{ratio:.2f}×", verdict, f"{peak:.1f}"))
    print(
        table(("stage", "unit", "baseline", "craftline", "ratio", "target", "peak GB so far"), rows),
        end="\n\n",
        flush=True,
    )


def main(folder: Path) -> int:
    start, device = time.perf_counter(), torch_device("auto").type
    prepare_jax(device)  # which refuses to leave JAX on the CPU beside a GPU
    is_gpu = device == "cuda"
    print(describe(), *["There is no GPU, so this is a small run on the CPU."] * (not is_gpu), sep="\n", end="\n\n")
    save_random_qwen(folder / "model", device)
    own = (f"labeller={{model: {folder / 'model'}, dtype: bfloat16, layer: -1}}", f"execution.device={device}")
    own += ("awr.arms=[baseline, real]", "dataset.checkpoints=final")
    workload = Workload(folder, is_quick=not is_gpu, settings=(*ON_A_GPU * is_gpu, *own))
    workload.artifact("evaluation", "real/0", "evaluation={episodes: 4, max_steps: 20}")  # labels live, past canaries
    unload_model()
    time_stages(workload, is_gpu)
    errors = {name: check.measure(workload) for name, check in CHECKS.items()}
    rows = [(name, what, f"{errors[name]:.2g}", f"{limit:g}") for name, (what, limit, _) in CHECKS.items()]
    print(table(("stage", "against the CPU", "found", "limit"), rows), end="\n\n")
    failed = [name for name, check in CHECKS.items() if not errors[name] <= check.limit]
    failed += [f"it imported {name}" for name in ("dagster", "mlflow") if name in sys.modules]
    print(f"Failed: {'; '.join(failed)}." if failed else f"Passed, in {time.perf_counter() - start:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
