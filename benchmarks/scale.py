"""The benchmark `scale` measures each asset at ten times the data, and `capped` trains AWR under a memory limit."""

import re
import resource
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from assets.build import ensure
from assets.planner.run_state import RunState
from benchmarks.speed.race import call_in_fresh_process
from benchmarks.speed.workload import Workload
from ops.display.text import table
from pipeline import load_experiment
from resources.home.layout import Home

_PPO_STEPS = 24_576
_SETTINGS = (
    f"ppo.total_steps={_PPO_STEPS}",
    "labeller={layer: 1, every: 40}",
    "awr={arms: [baseline, real], seeds: [0]}",
)
_ASSETS = (
    "ppo_policy",
    "trajectories",
    "returns",
    "prompts",
    "hidden_states",
    "hidden_stats",
    "probes",
    "awr_policy",
    "evaluation",
)
_ONLY_PARTITION = {"awr_policy": "real/0", "evaluation": "baseline/0"}  # of other assets, every partition is built
_BYTES_OF_HEADROOM = 800e6  # the cap is this much more than the libraries have mapped


class Cost(NamedTuple):
    """A `Cost` is what it took to build an asset."""

    seconds: float  # in its op
    peak_gb: float  # of the whole process


def scale(folder: Path) -> None:
    """Print each asset's time and memory at the demo's size and at ten times that, each in a fresh process."""
    rows = []
    for asset in _ASSETS:
        # This fills the compile cache. Otherwise the small run alone would pay for compiling.
        call_in_fresh_process("benchmarks.scale:build_asset", folder / "warming", asset, 1)
        small = call_in_fresh_process("benchmarks.scale:build_asset", folder, asset, 1)
        large = call_in_fresh_process("benchmarks.scale:build_asset", folder, asset, 10)

        seconds = (f"{small.seconds:.2f}", f"{large.seconds:.2f}", f"{large.seconds / small.seconds:.1f}")
        memory = (f"{small.peak_gb:.2f}", f"{large.peak_gb:.2f}", f"{large.peak_gb / small.peak_gb:.2f}")
        rows.append((asset, *seconds, *memory))
    print(table(("stage", "seconds", "at 10×", "ratio", "GB", "at 10×", "ratio"), rows))


def build_asset(folder: Path, asset: str, times: int) -> Cost:
    """Build an asset in this process, with `times` as many shards, steps and episodes, and return what that took."""
    overrides = [
        *_SETTINGS,
        f"dataset.shards={4 * times}",
        f"awr.steps={600 * times}",
        f"evaluation.episodes={32 * times}",
    ]
    # Both datasets are played by the shorter run's policy, so that their episodes are alike.
    if asset == "ppo_policy":
        overrides.append(f"ppo.total_steps={_PPO_STEPS * times}")

    run_state = RunState(load_experiment("demo", overrides), Home.at(folder / str(times)))
    plan = run_state.plan
    store = run_state.home.store
    execution = plan.experiment.execution

    steps = [step for step in plan.steps.values() if step.asset == asset]
    if asset in _ONLY_PARTITION:
        steps = [step for step in steps if step.node.partition == _ONLY_PARTITION[asset]]

    # An input that no earlier measurement has left is built elsewhere, so that its memory doesn't count.
    for node, fingerprint in steps[0].inputs:
        if store.find(node.asset, fingerprint) is None:
            call_in_fresh_process("assets.build:ensure", plan.steps[node], store, execution)

    seconds = sum(ensure(step, store, execution).artifact.manifest.timings.seconds for step in steps)
    return Cost(seconds, _peak_gb())


def _peak_gb() -> float:
    """Return this process's peak memory. Unlike `getrusage`'s, this peak doesn't start from the parent's."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def capped(folder: Path) -> None:
    """Print whether AWR can train on more data than its process may hold in memory."""
    workload = Workload(folder, is_quick=False)
    call_in_fresh_process("benchmarks.speed.workload:prepare", workload)
    print(call_in_fresh_process("benchmarks.scale:train_under_cap", workload))


def train_under_cap(workload: Workload) -> str:
    """Limit this process's memory, train for one epoch, and put the outcome into words.

    It trains on as many copies of the shards as it takes to exceed the limit, even with their observations packed.
    """
    import torch

    from ops.algorithms.offline.awr import AwrLearner
    from ops.algorithms.offline.stream import EpisodeStream
    from ops.policies.card import PolicyCard
    from ops.policies.torch_network import OfflineNetwork
    from resources.store.trajectories import Trajectories

    shards = [Trajectories(shard) for shard in workload.shards("trajectories")]
    returns = workload.shards("returns")
    card = PolicyCard.read(workload.artifact("awr_policy", "baseline/0")).model_copy(update={"width": 32})
    settings = workload.experiment().awr
    learner = AwrLearner(OfflineNetwork(card), settings, True, torch.device("cpu"), sparse=True)

    def stream_of(copies: int) -> EpisodeStream:
        all_episodes = [np.ones(len(shard), bool) for shard in shards]
        return EpisodeStream(shards * copies, returns * copies, None, all_episodes * copies, settings.buffer_steps)

    def train_one_epoch(stream: EpisodeStream) -> np.ndarray:
        """Return how often each action was learned from."""
        action_counts = np.zeros(card.action_count, int)
        batches = stream.batches(1024, seed=0)
        while action_counts.sum() < stream.steps:
            batch = next(batches)
            learner.learn(batch)
            action_counts += np.bincount(batch.actions, minlength=card.action_count)
        return action_counts

    train_one_epoch(stream_of(1))  # starts every thread, whose stacks count toward the cap
    cap_bytes = int(psutil.Process().memory_info().data + _BYTES_OF_HEADROOM)
    codec = shards[0].codec
    bytes_per_step = codec.packed_bits_size + 4 * (codec.size - codec.binary_size)
    bytes_per_copy = stream_of(1).steps * bytes_per_step
    copies = cap_bytes // bytes_per_copy + 2
    stream = stream_of(copies)
    resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))

    stored_counts = np.bincount(np.concatenate([shard.actions[:] for shard in shards]), minlength=card.action_count)
    saw_all = (train_one_epoch(stream) == copies * stored_counts).all()
    peak_gb = _peak_gb()

    # As a control, the same data in one buffer should not fit.
    try:
        train_one_epoch(replace(stream, buffer_steps=stream.steps))
        control = "fits too, so the cap proves nothing"
    except MemoryError:
        control = "runs out of memory"

    return (
        f"{stream.steps:,} steps, {copies * bytes_per_copy / 1e9:.1f} GB packed, "
        f"under a cap of {cap_bytes / 1e9:.1f} GB, with a peak of {peak_gb:.1f} GB. "
        f"Every action was seen as often as it is stored: {saw_all}. One buffer for everything {control}."
    )
