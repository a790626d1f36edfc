"""Each stage's time and memory at ten times the data, and AWR under a memory cap."""

import re
import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from assets.build import ensure
from assets.planner.run_state import RunState
from benchmarks.speed.race import apart
from benchmarks.speed.workload import Workload
from ops.display.text import table
from pipeline import load_experiment
from resources.home.layout import Home

PPO_STEPS = 24_576
SHARED = (f"ppo.total_steps={PPO_STEPS}", "labeller={layer: 1, every: 40}", "awr={arms: [baseline, real], seeds: [0]}")
STEPS = {"awr_policy": "real/0", "evaluation": "baseline/0"}  # of other assets, every partition is built
STAGES = ("ppo_policy", "trajectories", "returns", "prompts", "hidden_states", "hidden_stats", "probes", *STEPS)
HEADROOM = 800e6  # over what the libraries have mapped


def scale(folder: Path) -> None:
    rows = []
    for stage in STAGES:
        apart("benchmarks.scale:build_stage", folder / "warming", stage, 1)  # or only the small run would compile
        small, large = (apart("benchmarks.scale:build_stage", folder, stage, times) for times in (1, 10))
        seconds = (f"{small[0]:.2f}", f"{large[0]:.2f}", f"{large[0] / small[0]:.1f}")
        rows.append((stage, *seconds, f"{small[1]:.2f}", f"{large[1]:.2f}", f"{large[1] / small[1]:.2f}"))
    print(table(("stage", "seconds", "at 10×", "ratio", "GB", "at 10×", "ratio"), rows))


def build_stage(folder: Path, stage: str, times: int) -> tuple[float, float]:
    """Seconds in the op, and this process's peak memory in GB."""
    sizes = [f"dataset.shards={4 * times}", f"awr.steps={600 * times}", f"evaluation.episodes={32 * times}"]
    # Both datasets are played by the shorter run's policy, so that their episodes are alike.
    longer = [f"ppo.total_steps={PPO_STEPS * times}"] if stage == "ppo_policy" else []
    run_state = RunState(load_experiment("demo", [*SHARED, *sizes, *longer]), Home.at(folder / str(times)))
    steps = run_state.plan.steps
    store = run_state.home.store
    execution = run_state.plan.experiment.execution
    wanted = [
        step for node, step in steps.items() if node.asset == stage and STEPS.get(stage) in (None, node.partition)
    ]
    for node, fingerprint in wanted[0].inputs:
        if store.find(node.asset, fingerprint) is None:  # not one that an earlier stage measured
            apart("assets.build:ensure", steps[node], store, execution)
    seconds = sum(ensure(step, store, execution).artifact.manifest.timings.seconds for step in wanted)
    return seconds, peak_gb()


def peak_gb() -> float:
    """Unlike `getrusage`'s, this peak doesn't start from the parent's."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def capped(folder: Path) -> None:
    workload = Workload(folder, is_quick=False)
    apart("benchmarks.speed.workload:prepare", workload)
    print(apart("benchmarks.scale:train_under_cap", workload))


def train_under_cap(workload: Workload) -> str:
    """One epoch, on as many copies of the shards as it takes to exceed the cap even when packed."""
    import torch

    from ops.algorithms.offline.awr import AwrLearner
    from ops.algorithms.offline.stream import EpisodeStream
    from ops.policies.card import PolicyCard
    from ops.policies.torch_network import OfflineNetwork
    from resources.store.trajectories import Trajectories

    shards = list(map(Trajectories, workload.all("trajectories")))
    returns = workload.all("returns")
    card = PolicyCard.read(workload.artifact("awr_policy", "baseline/0")).model_copy(update={"width": 32})
    settings = workload.experiment().awr
    learner = AwrLearner(OfflineNetwork(card), settings, True, torch.device("cpu"), sparse=True)

    def stream_of(copies: int) -> EpisodeStream:
        everything = [np.ones(len(shard), bool) for shard in shards]
        return EpisodeStream(shards * copies, returns * copies, None, everything * copies, settings.buffer_steps)

    def actions_seen(stream: EpisodeStream) -> np.ndarray:
        counts = np.zeros(card.action_count, int)
        batches = stream.batches(1024, seed=0)
        while counts.sum() < stream.steps:
            learner.learn(batch := next(batches))
            counts += np.bincount(batch.actions, minlength=len(counts))
        return counts

    actions_seen(stream_of(1))  # starts every thread, whose stacks count toward the cap
    cap = int(psutil.Process().memory_info().data + HEADROOM)
    codec = shards[0].codec
    packed = stream_of(1).steps * (codec.bytes_of_bits + 4 * (codec.size - codec.binary_size))
    stream = stream_of(copies := cap // packed + 2)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    stored = copies * np.bincount(np.concatenate([shard.actions[:] for shard in shards]), minlength=card.action_count)
    saw_all = (actions_seen(stream) == stored).all()
    peak = peak_gb()
    try:
        actions_seen(replace(stream, buffer_steps=stream.steps))
        control = "fits too, so the cap proves nothing"
    except MemoryError:
        control = "runs out of memory"
    return (
        f"{stream.steps:,} steps, {copies * packed / 1e9:.1f} GB packed, under a cap of {cap / 1e9:.1f} GB, with a "
        f"peak of {peak:.1f} GB. Every action was seen as often as it is stored: {saw_all}. "
        f"One buffer for everything {control}."
    )
