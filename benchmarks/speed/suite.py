"""The stages, with their units and targets."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.speed import commands, scheduling
from benchmarks.speed.race import Outcome, Spread, apart, race
from benchmarks.speed.scheduling import TOY, materialize_all
from benchmarks.speed.workload import Workload


class Stage(NamedTuple):
    unit: str
    target: float  # the least ratio, or without a baseline the most that Craftline may take
    measure: Callable[[Workload, int], Outcome]
    is_ceiling: bool = False  # the ratio is of times or losses, and the target is the most that it may be

    def is_met(self, outcome: Outcome) -> bool:
        if outcome.ratio and self.is_ceiling:
            return outcome.ratio.median <= self.target
        return outcome.ratio.median >= self.target if outcome.ratio else outcome.craftline.median < self.target


def _race(module: str, baseline: str = "baseline", craftline: str = "craftline") -> Callable[[Workload, int], Outcome]:
    return functools.partial(race, f"benchmarks.speed.{module}:{baseline}", f"benchmarks.speed.{module}:{craftline}")


def _size(workload: Workload, _: int) -> Outcome:
    usual, ours = apart("benchmarks.speed.storage:bytes_a_step", workload)
    return Outcome(Spread.of([usual]), Spread.of([ours]), Spread.of([usual / ours]))


def _cloning_loss(workload: Workload, _: int) -> Outcome:
    usual, ours = apart("benchmarks.speed.cloning:held_out_losses", workload)
    return Outcome(Spread.of([usual]), Spread.of([ours]), Spread.of([ours / usual]))


WHOLE_COMMANDS = {
    "orchestration": Stage("% of the time", 10, commands.orchestration),
    "rerun": Stage("seconds", 3, commands.rerun),
    "materialize-toy": Stage("seconds", 1.3, functools.partial(materialize_all, TOY), is_ceiling=True),
    "materialize-demo": Stage("seconds", 1.3, functools.partial(materialize_all, "demo"), is_ceiling=True),
    "workers": Stage("steps/min", 1.6, scheduling.workers),
    "start": Stage("seconds", 1.3, scheduling.start, is_ceiling=True),
}
"""The stages that need no policy or data made for them."""

STAGES = {
    "ppo": Stage("steps/s", 3, _race("ppo")),
    "collecting": Stage("steps/s", 0.7, _race("collecting")),
    "size": Stage("bytes a step", 40, _size),
    "writing": Stage("steps/s", 10, _race("storage", "write_npz", "write_store")),
    "reading": Stage("steps/s", 10, _race("storage", "read_npz", "read_store")),
    "text": Stage("scenes/s", 20, _race("text")),
    "labels": Stage("labels/s", 10, _race("labelling", "brief_baseline", "brief_craftline")),
    "bfloat16-labels": Stage("labels/s", 10, _race("labelling", "brief_baseline", "brief_in_bfloat16")),
    "long-labels": Stage("labels/s", 10, _race("labelling", "full_baseline", "full_craftline")),
    "encoder-labels": Stage("labels/s", 1, _race("encoding")),
    "awr": Stage("steps/s", 8, _race("awr")),
    "cloning": Stage("steps/s", 4, _race("cloning")),
    "cloning-loss": Stage("held-out nats", 1, _cloning_loss, is_ceiling=True),
    "evaluation": Stage("episodes/s", 5, _race("evaluation")),
    "small-evaluation": Stage("episodes/s", 5, _race("evaluation", craftline="craftline_on_few")),
    **WHOLE_COMMANDS,
}
