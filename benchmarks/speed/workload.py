"""The benchmarks work on one real experiment, at full size or at the quick size that CI runs."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from assets.build import ensure
from assets.planner.plan import AssetPartition, Plan
from assets.planner.run_state import RunState
from assets.settings import Experiment
from ops.envs.settings import FULL
from pipeline import load_experiment
from resources.home.layout import Home
from resources.store.artifact import Artifact

_FULL_SIZE = (
    f"env.name={FULL}",
    "ppo={total_steps: 131072, num_envs: 64, rollout_steps: 64, width: 512, learning_rate: 2e-4}",
    "dataset={shards: 2, steps_per_shard: 32768, num_envs: 64}",
    "labeller={layer: -1}",
    "awr={steps: 500, batch_size: 256, width: 512, learning_rate: 3e-4, arms: [baseline], seeds: [0]}",
    "evaluation={episodes: 256, num_envs: 64, max_steps: 1000}",
)
_QUICK_SIZE = ("labeller={layer: -1}", "awr={arms: [baseline], seeds: [0]}")


@dataclass(frozen=True)
class Workload:
    """A `Workload` is the preset `smoke` at a benchmark's size, with a home, in which it builds what is asked for."""

    folder: Path
    is_quick: bool
    settings: tuple[str, ...] = ()  # overrides, which win over those of its size

    def experiment(self, *overrides: str) -> Experiment:
        """Return the workload's experiment, with more overrides."""
        size = _QUICK_SIZE if self.is_quick else _FULL_SIZE
        return load_experiment("smoke", [*size, *self.settings, *overrides])

    def plan(self, *overrides: str) -> Plan:
        """Plan the experiment as a run does."""
        with closing(RunState(self.experiment(*overrides), Home.at(self.folder / "home"))) as run_state:
            return run_state.plan

    def artifact(self, asset: str, partition: str | None = None, *overrides: str) -> Artifact:
        """Return an artifact. If need be, build it and its inputs as a run does, with checks and checksums."""
        plan = self.plan(*overrides)
        store = Home.at(self.folder / "home").store

        def build(node: AssetPartition) -> Artifact:
            step = plan.steps[node]
            inputs = [build(address.node) for address in step.inputs]
            return ensure(step, store, plan.experiment.execution, inputs=inputs).artifact

        return build(AssetPartition(asset, partition))

    def shards(self, asset: str) -> list[Artifact]:
        """Return an asset's artifact for each shard of the dataset."""
        return [self.artifact(asset, shard) for shard in self.experiment().dataset.partitions]


def prepare(workload: Workload) -> None:
    """Build the policies and the data that the benchmarks start from, so that none of them is timed doing so."""
    workload.artifact("evaluation", "baseline/0")
