"""The suite lists the benchmarks that `make bench` runs, with their units and their targets."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.measuring import TOY
from benchmarks.speed import commands, reading_commands, scheduling
from benchmarks.speed.race import Measurement, Spread, call_in_fresh_process, race
from benchmarks.speed.scheduling import materialize_all
from benchmarks.speed.workload import Workload

_Measure = Callable[[Workload, int], Measurement]  # it is given the number of rounds


class Benchmark(NamedTuple):
    """A `Benchmark` says how to measure one thing, and what result to aim for."""

    unit: str
    target: float  # the least ratio to the baseline; or, with no baseline, the figure that Craftline must stay under
    measure: _Measure
    is_ceiling: bool = False  # whether the ratio is of times or losses, so that the target is the most that it may be

    def is_met(self, measurement: Measurement) -> bool:
        """Say whether a measurement's median reaches the target."""
        if measurement.ratio is None:
            return measurement.craftline.median < self.target
        if self.is_ceiling:
            return measurement.ratio.median <= self.target
        return measurement.ratio.median >= self.target


def _race(module: str, baseline: str = "baseline", craftline: str = "craftline") -> _Measure:
    """Return the race between two functions of a module in this package."""
    return functools.partial(race, f"benchmarks.speed.{module}:{baseline}", f"benchmarks.speed.{module}:{craftline}")


def _measure_size(workload: Workload, _rounds: int) -> Measurement:
    """Measure the bytes a step. The ratio says how many times smaller the store is."""
    npz_bytes, store_bytes = call_in_fresh_process("benchmarks.speed.storage:bytes_a_step", workload)
    return Measurement(Spread.of([npz_bytes]), Spread.of([store_bytes]), Spread.of([npz_bytes / store_bytes]))


def _measure_cloning_loss(workload: Workload, _rounds: int) -> Measurement:
    d3rlpy_loss, craftline_loss = call_in_fresh_process("benchmarks.speed.cloning:held_out_losses", workload)
    return Measurement.of_rounds([d3rlpy_loss], [craftline_loss])


def _materialize_demo(workload: Workload, _rounds: int) -> Measurement:
    """Measure one round, since it builds the demo twice. `orchestration`, or any run of the demo, compiles its code."""
    return materialize_all("demo", workload, rounds=1)


COMMAND_BENCHMARKS = {
    "orchestration": Benchmark("% of the time", 10, commands.orchestration),
    "rerun": Benchmark("seconds", 3, commands.rerun),
    "materialize-toy": Benchmark("seconds", 1.2, functools.partial(materialize_all, TOY), is_ceiling=True),
    "materialize-demo": Benchmark("seconds", 1.2, _materialize_demo, is_ceiling=True),
    "second-study": Benchmark("seconds", 1.5, commands.second_study, is_ceiling=True),
    "workers": Benchmark("steps/min", 1.6, scheduling.workers),
    "start": Benchmark("seconds", 1.3, scheduling.start, is_ceiling=True),
    "reading-usual": Benchmark("seconds", 2, reading_commands.usual_home),
    "reading-large": Benchmark("seconds", 20, reading_commands.large_home),
}
"""These time whole commands, so they need no policy or data to be made for them first."""

BENCHMARKS = {
    "ppo": Benchmark("steps/s", 3, _race("ppo")),
    "ppo-cartpole": Benchmark("steps/s", 2, _race("gymnasium_ppo", "control_baseline", "control_craftline")),
    "ppo-babyai": Benchmark("steps/s", 2, _race("gymnasium_ppo", "babyai_baseline", "babyai_craftline")),
    "ppo-frames": Benchmark("steps/s", 2, _race("gymnasium_ppo", "frames_baseline", "frames_craftline")),
    "ppo-atari": Benchmark("steps/s", 2, _race("gymnasium_ppo", "atari_baseline", "atari_craftline")),
    "collecting": Benchmark("steps/s", 0.8, _race("collecting")),
    "collecting-limit": Benchmark("steps/s", 0.8, _race("collecting", craftline="limit")),
    "size": Benchmark("bytes a step", 40, _measure_size),
    "writing": Benchmark("steps/s", 10, _race("storage", "write_npz", "write_store")),
    "reading": Benchmark("steps/s", 10, _race("storage", "read_npz", "read_store")),
    "text": Benchmark("scenes/s", 20, _race("text")),
    "labels": Benchmark("labels/s", 10, _race("labelling", "brief_baseline", "brief_craftline")),
    "bfloat16-labels": Benchmark("labels/s", 10, _race("labelling", "brief_baseline", "brief_in_bfloat16")),
    "long-labels": Benchmark("labels/s", 10, _race("labelling", "full_baseline", "full_craftline")),
    "encoder-labels": Benchmark("labels/s", 1.5, _race("encoding")),
    "encoder-limit": Benchmark("labels/s", 1.5, _race("encoding", craftline="limit")),
    "awr": Benchmark("steps/s", 8, _race("awr")),
    "cloning": Benchmark("steps/s", 4, _race("cloning")),
    "cloning-loss": Benchmark("held-out nats", 1, _measure_cloning_loss, is_ceiling=True),
    "evaluation": Benchmark("episodes/s", 5, _race("evaluation")),
    "small-evaluation": Benchmark("episodes/s", 5, _race("evaluation", craftline="craftline_on_few")),
    **COMMAND_BENCHMARKS,
}
