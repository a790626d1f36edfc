"""What the stages work on: one real experiment, at full size or at the size that CI runs."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from assets.build import ensure
from assets.planner.plan import AssetPartition, Plan
from assets.planner.run_state import RunState
from assets.settings import Experiment
from ops.envs.settings import CLASSIC, FULL
from pipeline import load_experiment
from resources.home.layout import Home
from resources.store.artifact import Artifact

FULL_SIZE = (
    f"env.name={FULL}",
    "ppo={total_steps: 131072, width: 512, learning_rate: 2e-4}",
    "dataset={shards: 2, steps_per_shard: 32768, num_envs: 64}",
    "labeller={layer: -1}",
    "awr={steps: 500, width: 512, learning_rate: 3e-4, arms: [baseline], seeds: [0]}",
    "evaluation={episodes: 256, num_envs: 64}",
)
QUICK_SIZE = (
    f"env.name={CLASSIC}",
    "ppo={total_steps: 4096, num_envs: 16, rollout_steps: 32, width: 32}",
    "dataset={shards: 2, steps_per_shard: 512, num_envs: 4}",
    "labeller={layer: -1}",
    "awr={steps: 40, batch_size: 64, width: 32, arms: [baseline], seeds: [0]}",
    "evaluation={episodes: 4, max_steps: 100}",
)


@dataclass(frozen=True)
class Workload:
    folder: Path
    is_quick: bool
    settings: tuple[str, ...] = ()  # over those of its size

    def experiment(self, *overrides: str) -> Experiment:
        return load_experiment("demo", [*(QUICK_SIZE if self.is_quick else FULL_SIZE), *self.settings, *overrides])

    def plan(self, *overrides: str) -> Plan:
        with closing(RunState(self.experiment(*overrides), Home.at(self.folder / "home"))) as run_state:
            return run_state.plan

    def artifact(self, asset: str, partition: str | None = None, *overrides: str) -> Artifact:
        """Built as a run builds it, with its checks and checksums, unless it is there already."""
        plan = self.plan(*overrides)
        store = Home.at(self.folder / "home").store
        steps, execution = plan.steps, plan.experiment.execution

        def build(node: AssetPartition) -> Artifact:
            inputs = [build(source) for source, _ in steps[node].inputs]
            return ensure(steps[node], store, execution, inputs=inputs).artifact

        return build(AssetPartition(asset, partition))

    def all(self, asset: str) -> list[Artifact]:
        """One for each shard."""
        return [self.artifact(asset, shard) for shard in self.experiment().dataset.partitions]


def prepare(workload: Workload) -> None:
    workload.artifact("evaluation", "baseline/0")
