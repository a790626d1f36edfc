"""The main graph, declared once: each asset's partitions, inputs, settings and op.

Raise an asset's `code_version` when its op starts to write something else for the same recipe and inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ops.dataset.settings import ReturnsRecipe, ShardSettings, TrajectoriesRecipe
from ops.evaluation.settings import REFERENCES, EvaluationRecipe
from ops.labels.settings import LabelsRecipe
from ops.offline.settings import ARMS_WITH_HIDDEN_INPUT, ARMS_WITH_LABELS, AwrRecipe, ShuffledSettings, TrainingSettings
from ops.plan.experiment import Experiment
from ops.plan.pinning import Pinned
from ops.ppo.settings import PpoRecipe
from ops.report.settings import ReportRecipe
from ops.settings import Settings
from ops.text.settings import PromptsRecipe

Partition = str | None


def player_of(partition: Partition) -> str:
    """`real/0` is the player `real`, trained with seed 0."""
    return str(partition).partition("/")[0]


def seed_of(partition: Partition) -> int:
    return int(str(partition).partition("/")[2])


@dataclass(frozen=True)
class Edge:
    asset: str
    same_partition: bool = False  # otherwise, all of them
    only_for: Callable[[str], bool] = lambda player: True

    def partitions(self, experiment: Experiment, downstream: Partition) -> Sequence[Partition]:
        if not self.only_for(player_of(downstream)):
            return ()
        kind = GRAPH[self.asset]
        if not kind.is_used(experiment):
            return ()
        return (downstream,) if self.same_partition else kind.partitions(experiment)


@dataclass(frozen=True)
class AssetKind:
    name: str
    description: str
    op: str  # a module with `build(job)`, named so that planning doesn't import it
    code_version: int
    recipe_type: type[Settings]
    recipe: Callable[[Pinned, Partition], Settings]
    partitions: Callable[[Experiment], Sequence[Partition]] = lambda experiment: (None,)
    inputs: tuple[Edge, ...] = ()
    is_used: Callable[[Experiment], bool] = lambda experiment: True


def _shards(experiment: Experiment) -> list[str]:
    return [str(shard) for shard in range(experiment.dataset.shards)]


def _policies(experiment: Experiment) -> list[str]:
    return [f"{arm}/{seed}" for arm in experiment.awr.arms for seed in experiment.awr.seeds]


def _players(experiment: Experiment) -> list[str]:
    return [*_policies(experiment), *(f"{reference}/0" for reference in REFERENCES)]


def _ppo(pinned: Pinned, _: Partition) -> PpoRecipe:
    return PpoRecipe(seed=pinned.experiment.seed, env=pinned.env, ppo=pinned.experiment.ppo)


def _trajectories(pinned: Pinned, shard: Partition) -> TrajectoriesRecipe:
    dataset = ShardSettings.part_of(pinned.experiment.dataset)
    return TrajectoriesRecipe(seed=pinned.experiment.seed, env=pinned.env, dataset=dataset, shard=int(str(shard)))


def _awr(pinned: Pinned, partition: Partition) -> AwrRecipe:
    arm = player_of(partition)
    return AwrRecipe.model_validate(
        {
            "env": pinned.env,
            "awr": (ShuffledSettings if arm == "shuffled" else TrainingSettings).part_of(pinned.experiment.awr),
            "arm": arm,
            "training_seed": seed_of(partition),
            "label_width": pinned.labeller.width if arm in ARMS_WITH_HIDDEN_INPUT else None,
        }
    )


def _evaluation(pinned: Pinned, partition: Partition) -> EvaluationRecipe:
    player = player_of(partition)
    return EvaluationRecipe(
        env=pinned.env,
        evaluation=pinned.experiment.evaluation,
        player=player,
        training_seed=seed_of(partition),
        labeller=pinned.labeller.for_using() if player == "real" else None,
    )


_KINDS = (
    AssetKind(
        name="ppo_policy",
        description="A PPO agent, with snapshots from along its training.",
        op="ops.ppo.ppo_policy",
        code_version=1,
        recipe_type=PpoRecipe,
        recipe=_ppo,
    ),
    AssetKind(
        name="trajectories",
        description="A shard of whole episodes, played by a frozen PPO snapshot and stored losslessly.",
        op="ops.dataset.trajectories",
        code_version=1,
        recipe_type=TrajectoriesRecipe,
        recipe=_trajectories,
        partitions=_shards,
        inputs=(Edge("ppo_policy"),),
    ),
    AssetKind(
        name="returns",
        description="Each step's discounted return, and the discount left over where an episode was stopped.",
        op="ops.dataset.returns",
        code_version=1,
        recipe_type=ReturnsRecipe,
        recipe=lambda pinned, _: ReturnsRecipe(returns=pinned.experiment.returns),
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True),),
    ),
    AssetKind(
        name="prompts",
        description="The scene at each labelled step, as text in the prompt template, and as a frame if wanted.",
        op="ops.text.prompts",
        code_version=1,
        recipe_type=PromptsRecipe,
        recipe=lambda pinned, _: PromptsRecipe(env=pinned.env, labeller=pinned.prompts),
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True),),
    ),
    AssetKind(
        name="generations",
        description="What the model writes in reply to each prompt.",
        op="ops.labels.generations",
        code_version=1,
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller.for_generating()),
        partitions=_shards,
        inputs=(Edge("prompts", same_partition=True),),
        is_used=lambda experiment: experiment.labeller.generates_apart,
    ),
    AssetKind(
        name="hidden_states",
        description="The model's hidden state for each prompt.",
        op="ops.labels.hidden_states",
        code_version=1,
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller.for_saving()),
        partitions=_shards,
        inputs=(Edge("prompts", same_partition=True), Edge("generations", same_partition=True)),
    ),
    AssetKind(
        name="hidden_stats",
        description="The mean and spread of each hidden dimension, over all shards.",
        op="ops.labels.hidden_stats",
        code_version=1,
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller.for_using()),
        inputs=(Edge("hidden_states"),),
    ),
    AssetKind(
        name="awr_policy",
        description="A policy learned offline, for one arm and one training seed.",
        op="ops.offline.awr_policy",
        code_version=1,
        recipe_type=AwrRecipe,
        recipe=_awr,
        partitions=_policies,
        inputs=(
            Edge("trajectories"),
            Edge("returns"),
            Edge("hidden_states", only_for=lambda arm: arm in ARMS_WITH_LABELS),
            Edge("hidden_stats", only_for=lambda arm: arm in ARMS_WITH_LABELS),
        ),
    ),
    AssetKind(
        name="evaluation",
        description="One policy's episodes on the fixed evaluation worlds. `ppo/0` and `random/0` give the scale.",
        op="ops.evaluation.evaluation",
        code_version=1,
        recipe_type=EvaluationRecipe,
        recipe=_evaluation,
        partitions=_players,
        inputs=(
            Edge("awr_policy", same_partition=True, only_for=lambda player: player not in REFERENCES),
            Edge("ppo_policy", only_for=lambda player: player == "ppo"),
        ),
    ),
    AssetKind(
        name="report",
        description="The verdict, with intervals, learning curves, achievements and lineage, on one page.",
        op="ops.report.report",
        code_version=1,
        recipe_type=ReportRecipe,
        recipe=lambda pinned, _: ReportRecipe(),
        inputs=(Edge("evaluation"), Edge("awr_policy"), Edge("ppo_policy")),
    ),
)

GRAPH: dict[str, AssetKind] = {kind.name: kind for kind in _KINDS}
"""In an order that puts every asset after its inputs."""
