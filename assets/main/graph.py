"""The main study's graph leads from PPO's play, through a model's labels and offline learning, to a verdict.

`_ASSETS` declares the assets in the order in which they run, and names the op of each. The functions before it say
which experiments have an asset, and which of its inputs a partition reads. `assets/spec.py` describes every field.

A *label* is the vector, such as a hidden state, that a model gives for one moment of a game. A *shard* is one piece of
the dataset, with a number of episodes. An *arm* is one of the agents compared, and arms differ in what they get beside
the observation. A *control* is an arm that tests another explanation for a gain, and some have labels of their own,
each a `LabelSource`. A *player* is whatever is evaluated: an arm, PPO, random play or a language model. An asset's *op*
is the module that builds it, and its *recipe* is the settings that shape one partition.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from assets.main import recipes, sizes
from assets.main.conflicts import main_clashes
from assets.main.partitions import (
    arms_on_stored_labels,
    condition_in,
    evaluated_policies,
    filmed_policies,
    offline_policies,
    online_policies,
    policies_of_arms,
    policies_under_conditions,
    policies_with_snapshots,
    policy_of,
    teacher_starts,
)
from assets.settings import Experiment
from assets.spec import AssetKind, Edge, Partition, PartitionFilter, Study, is_model_folder
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.online.settings import AWR, SCRATCH, OnlineRecipe
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe
from ops.data.imports.settings import ImportedPolicyRecipe, ImportRecipe, MinariRecipe, RecordedRecipe
from ops.data.settings import AdoptedRecipe, ReturnsRecipe, TrajectoriesRecipe
from ops.evaluation.settings import (
    EPISODES,
    STEERING,
    BehavioursRecipe,
    ConditionRecipe,
    CurveRecipe,
    EvaluationRecipe,
    StartsRecipe,
    SteeringRecipe,
    VideoRecipe,
)
from ops.llm.labels.settings import LabelsRecipe, WritingsRecipe
from ops.llm.text.settings import PromptsRecipe
from ops.policies.arms import (
    ARMS,
    LABEL_SOURCES,
    MODEL,
    ONLINE,
    ORACLE,
    LabelSource,
    SecondInput,
    arm_of,
    labels_of,
    player_of,
)
from ops.probes.settings import ProbesRecipe
from ops.report.settings import ReportRecipe
from ops.settings import Settings
from ops.studies.skills.settings import SKILLS

# --- Shards ---


def _shards(experiment: Experiment) -> list[str]:
    return experiment.dataset.partitions


def _is_imported(experiment: Experiment, shard: Partition) -> bool:
    return shard in experiment.dataset.imported_shards


def _is_played(experiment: Experiment, shard: Partition) -> bool:
    return not _is_imported(experiment, shard)


def _import_partitions(experiment: Experiment) -> list[str]:
    return [shard.partition for shard in experiment.dataset.imported_shards.values()]


def _import_partition_of(experiment: Experiment, shard: Partition) -> str:
    """Return the partition of `imported` that a shard of the dataset is adopted from."""
    return experiment.dataset.imported_shards[str(shard)].partition


def _adopts_other_game(recipe: Settings) -> bool:
    """Say whether a shard is adopted from a game other than Craftax, whose shapes must be checked first."""
    return isinstance(recipe, AdoptedRecipe) and recipe.other_game is not None


# --- Labels ---


def _is_labelled_here(experiment: Experiment, shard: Partition) -> bool:
    """Say whether a shard's labels are computed, and not kept from its import."""
    return not experiment.dataset.keeps_labels_of(shard)


def _shards_labelled_here(experiment: Experiment) -> list[str]:
    return [shard for shard in _shards(experiment) if _is_labelled_here(experiment, shard)]


def _has_generations(experiment: Experiment) -> bool:
    """Say whether the model's replies are an asset of their own, which is made before the hidden states."""
    if not experiment.dataset.labelled or not experiment.labeller.generates_separately:
        return False
    return bool(_shards_labelled_here(experiment))


def _an_arm_trains_on(labels: LabelSource, experiment: Experiment) -> bool:
    return any(labels_of(arm) is labels for arm in arms_on_stored_labels(experiment))


def _has_labels(labels: LabelSource, experiment: Experiment) -> bool:
    """Say whether the experiment has these labels.

    The model's own can be asked for, as for an export, even where no arm reads them.
    """
    return experiment.dataset.labelled and (labels is MODEL or _an_arm_trains_on(labels, experiment))


def _labels_are_read(labels: LabelSource, experiment: Experiment) -> bool:
    """Say whether a plain run builds these labels.

    It does if an arm trains on them. It also builds the model's own for the probes, for a schedule, or to keep them.
    """
    if _an_arm_trains_on(labels, experiment):
        return True
    has_schedule = bool(experiment.schedule.cron or experiment.schedule.sensor)
    return labels is MODEL and (experiment.probes.enabled or experiment.dataset.keep_labels or has_schedule)


def _any_labels_are_read(experiment: Experiment) -> bool:
    return any(_labels_are_read(labels, experiment) for labels in LABEL_SOURCES)


def _control_states(labels: LabelSource) -> AssetKind:
    """Declare the asset that holds a control's labels, as `hidden_states` holds the model's."""
    return AssetKind(
        name=labels.states,
        description=f"{labels.description} for each prompt, as a control.",
        op="ops.llm.labels.hidden_states",
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller_of(labels).for_saving()),
        partitions=_shards,
        inputs=(Edge("prompts", same_partition=True), Edge("writings", same_partition=True)),
        is_used=partial(_has_labels, labels),
        checks_peers=lambda recipe: True,
        size=sizes.state_bytes,
        files=sizes.state_files,
        scales_with=("labels",),
        checks="ops.checks:LABEL",
        is_queued=labels.runs_model,
        runs_like=MODEL.states if labels.runs_model else "prompts",
    )


def _statistics(labels: LabelSource) -> AssetKind:
    """Declare the asset that holds the statistics that these labels are normalised with."""
    return AssetKind(
        name=labels.stats,
        description=f"The mean and spread of each dimension of `{labels.states}`, over all shards.",
        op="ops.llm.labels.hidden_stats",
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller_of(labels).for_using()),
        inputs=(Edge(labels.states),),
        is_used=partial(_has_labels, labels),
        is_read=partial(_labels_are_read, labels),
        checks="ops.checks:STATISTIC",
        runs_like=MODEL.stats,
    )


def _control_assets() -> list[AssetKind]:
    """Declare the labels of each control, and their statistics."""
    kinds = []
    for labels in LABEL_SOURCES:
        if labels is not MODEL:
            kinds += [_control_states(labels), _statistics(labels)]
    return kinds


# --- What a policy and its evaluations read ---


def _player_is(*players: str) -> PartitionFilter:
    return lambda _, partition: player_of(partition) in players


def _is_online_player(_: Experiment, partition: Partition) -> bool:
    return player_of(partition).startswith(ONLINE)


def _trains_on(labels: LabelSource, _: Experiment, policy: Partition) -> bool:
    return labels_of(player_of(policy)) is labels


def _trains_on_or_skips_gaps(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    """Say whether an offline policy reads these labels, if only to learn where they are missing.

    Labels that are kept from an import may have gaps. Every arm must then know where, to train on the same steps.
    """
    dataset = experiment.dataset
    may_have_gaps = labels is MODEL and any(map(dataset.keeps_labels_of, dataset.imported_shards))
    return may_have_gaps or _trains_on(labels, experiment, policy)


def _trains_from_scratch_on(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    return experiment.online.start == SCRATCH and _trains_on(labels, experiment, policy)


def _draws_shuffle_bank_from(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    is_shuffled = ARMS[player_of(policy)].second_input is SecondInput.SHUFFLED
    return is_shuffled and _trains_from_scratch_on(labels, experiment, policy)


def _reports_probes(experiment: Experiment, _: Partition) -> bool:
    """Say whether an offline arm trains on the model's labels, which are what the probes are about."""
    return any(labels_of(arm) is MODEL for arm in experiment.awr.arms)


def _tests_steering(experiment: Experiment) -> bool:
    return experiment.steering.behaviours is not None


def _teachers_start(start_of: Callable[[Partition], Partition]) -> Edge:
    """Declare the input of whatever may begin after the teacher's play. `start_of` names its partition of `starts`."""
    return Edge(
        "starts",
        same_partition=True,
        only_for=lambda experiment, partition: start_of(partition) in teacher_starts(experiment),
        upstream_partition=lambda _, partition: start_of(partition),
    )


_CHECKPOINT_OF_AN_ARM = (
    Edge(
        "awr_policy",
        same_partition=True,
        only_for=_player_is(*ARMS),
        upstream_partition=lambda _, partition: policy_of(partition),
    ),
    Edge(
        "online_policy",
        same_partition=True,
        only_for=_is_online_player,
        upstream_partition=lambda _, partition: arm_of(policy_of(partition)),
    ),
)

# An evaluation reads one of these, according to its player. `random` and the language model have no checkpoint.
_EVALUATED_CHECKPOINT = (
    *_CHECKPOINT_OF_AN_ARM,
    Edge("ppo_policy", only_for=_player_is("ppo")),
    Edge("skill_policy", only_for=_player_is(SKILLS)),
)


# --- The assets ---

_ASSETS = (
    AssetKind(
        name="imported",
        description="Episodes taken in by `craftline import`, or played in `craftline record`.",
        op="ops.data.imports.imported",
        recipe_type=RecordedRecipe | MinariRecipe | ImportRecipe,
        recipe=lambda pinned, partition: pinned.imports[str(partition)].recipe,
        partitions=_import_partitions,
        is_used=lambda experiment: bool(experiment.dataset.imported),
        locations=lambda pinned, partition: pinned.imports[str(partition)].locations,
        checks="ops.checks:SHARD",
        is_shard=True,
    ),
    AssetKind(
        name="ppo_policy",
        description="A PPO agent, with snapshots from along its training.",
        op="ops.algorithms.ppo.ppo_policy",
        plays="worlds",
        recipe_type=PpoRecipe | GivenPolicyRecipe,
        recipe=recipes.ppo,
        is_used=lambda experiment: "ppo/0" in evaluated_policies(experiment),
        size=sizes.ppo_policy_bytes,
        scales_with=("ppo.total_steps",),
        checks="ops.checks:POLICY",
        preview="ops.report.previews:ppo_curves",
        is_checkpoint=True,
    ),
    AssetKind(
        name="trajectories",
        description="A shard of whole episodes, from a policy, the player or an import, stored losslessly.",
        op="ops.data.trajectories",
        plays="worlds",
        recipe_type=TrajectoriesRecipe | AdoptedRecipe,
        recipe=recipes.trajectories,
        partitions=_shards,
        inputs=(
            Edge("ppo_policy", only_for=_is_played),
            Edge("skill_policy", only_for=_is_played),
            Edge("imported", same_partition=True, only_for=_is_imported, upstream_partition=_import_partition_of),
        ),
        size=sizes.trajectory_bytes,
        files=sizes.trajectory_files,
        scales_with=("dataset.steps_per_shard",),
        preflight="ops.data.adopting:preflight",
        needs_preflight=_adopts_other_game,
        is_shard=True,
        checks="ops.checks:SHARD",
    ),
    AssetKind(
        name="returns",
        description="Each step's discounted return, and the discount left over where an episode was stopped.",
        op="ops.data.returns",
        recipe_type=ReturnsRecipe,
        recipe=recipes.returns,
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True), Edge("preference_policy")),
        size=sizes.return_bytes,
        files=lambda _: 1,
        checks="ops.checks:RETURN",
    ),
    AssetKind(
        name="prompts",
        description="The scene at each labelled step, as text in the prompt template, and as a frame if wanted.",
        op="ops.llm.text.prompts",
        recipe_type=PromptsRecipe,
        recipe=recipes.prompts,
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True),),
        is_used=lambda experiment: experiment.dataset.labelled,
        is_read=_any_labels_are_read,
        checks_peers=lambda recipe: True,
        size=sizes.prompt_bytes,
        files=sizes.prompt_files,
        checks="ops.checks:PROMPT",
        preview="ops.report.previews:sample_prompt",
        is_shard=True,
    ),
    AssetKind(
        name="writings",
        description="The writer's reply to each prompt, and the part of it that the labeller reads.",
        op="ops.llm.labels.writings",
        recipe_type=WritingsRecipe,
        recipe=recipes.writings,
        partitions=_shards,
        inputs=(Edge("prompts", same_partition=True),),
        is_used=lambda experiment: experiment.dataset.labelled and experiment.labeller.has_writer,
        is_read=_any_labels_are_read,
        size=sizes.writing_bytes,
        files=lambda _: 1,
        checks="ops.checks:WRITING",
        scales_with=("labels",),
        is_queued=True,
        runs_like=MODEL.states,
        preview="ops.report.previews:sample_writing",
        is_shard=True,
    ),
    AssetKind(
        name="generations",
        description="What the model writes in reply to each prompt.",
        op="ops.llm.labels.generations",
        recipe_type=LabelsRecipe,
        recipe=recipes.generations,
        partitions=_shards_labelled_here,
        inputs=(Edge("prompts", same_partition=True),),
        is_used=_has_generations,
        is_read=partial(_labels_are_read, MODEL),
        checks_peers=lambda recipe: True,
        size=sizes.generation_bytes,
        checks="ops.checks:GENERATION",
        scales_with=("labels",),
        is_queued=True,
        preview="ops.report.previews:sample_generation",
        is_shard=True,
    ),
    AssetKind(
        name="hidden_states",
        description=f"{MODEL.description} for each prompt.",
        op="ops.llm.labels.hidden_states",
        recipe_type=LabelsRecipe,
        recipe=recipes.hidden_states,
        partitions=_shards,
        inputs=(
            Edge("prompts", same_partition=True),
            Edge("writings", same_partition=True),
            Edge("generations", same_partition=True, only_for=_is_labelled_here),
        ),
        is_used=lambda experiment: experiment.dataset.labelled,
        is_read=partial(_labels_are_read, MODEL),
        checks_peers=lambda recipe: True,
        size=sizes.state_bytes,
        files=sizes.state_files,
        scales_with=("labels",),
        checks="ops.checks:LABEL",
        is_queued=True,
        is_shard=True,
    ),
    _statistics(MODEL),
    AssetKind(
        name="probes",
        description="How well a linear model reads the game from the labels, on episodes that it was not fitted to.",
        op="ops.probes.probes",
        code_version=2,
        recipe_type=ProbesRecipe,
        recipe=recipes.probes,
        inputs=(Edge("trajectories"), Edge("returns"), Edge("hidden_states")),
        is_used=lambda experiment: experiment.dataset.labelled and experiment.probes.enabled,
        preview="ops.report.previews:probe_scores",
    ),
    *_control_assets(),
    AssetKind(
        name="awr_policy",
        description="A policy learned offline, for one arm and one training seed.",
        op="ops.algorithms.offline.awr_policy",
        recipe_type=AwrRecipe,
        recipe=recipes.awr,
        partitions=offline_policies,
        inputs=(
            Edge("trajectories"),
            Edge("returns"),
            Edge("ppo_policy", only_for=_player_is(ORACLE.name)),
            *(Edge(labels.states, only_for=partial(_trains_on_or_skips_gaps, labels)) for labels in LABEL_SOURCES),
            *(Edge(labels.stats, only_for=partial(_trains_on, labels)) for labels in LABEL_SOURCES),
        ),
        size=sizes.awr_policy_bytes,
        scales_with=("awr.steps",),
        preflight="ops.algorithms.offline.learner_trial:preflight",
        needs_preflight=lambda recipe: bool(recipe.awr.learner),
        checks_peers=lambda recipe: bool(recipe.awr.learner),
        checks="ops.checks:POLICY",
        preview="ops.report.previews:awr_curves",
        is_checkpoint=True,
    ),
    AssetKind(
        name="online_policy",
        description="A policy trained by PPO with its labels made as it plays, for one arm and one training seed.",
        op="ops.algorithms.online.online_policy",
        plays="worlds",
        recipe_type=OnlineRecipe,
        recipe=recipes.online,
        partitions=online_policies,
        inputs=(
            Edge("awr_policy", same_partition=True, only_for=lambda experiment, _: experiment.online.start == AWR),
            *(Edge(labels.states, only_for=partial(_draws_shuffle_bank_from, labels)) for labels in LABEL_SOURCES),
            *(Edge(labels.stats, only_for=partial(_trains_from_scratch_on, labels)) for labels in LABEL_SOURCES),
        ),
        is_used=lambda experiment: bool(experiment.online.arms),
        size=sizes.online_policy_bytes,
        scales_with=("online.total_steps",),
        checks="ops.checks:POLICY",
        preview="ops.report.previews:ppo_curves",
        is_checkpoint=True,
    ),
    AssetKind(
        name="starts",
        description="The teacher's first steps in each evaluation world, after which every policy takes over.",
        op="ops.evaluation.starts",
        plays="worlds",
        recipe_type=StartsRecipe,
        recipe=recipes.starts,
        partitions=lambda experiment: list(teacher_starts(experiment)),
        inputs=(Edge("ppo_policy"),),
        is_used=lambda experiment: bool(teacher_starts(experiment)),
        scales_with=("evaluation.episodes",),
        runs_like="evaluation",
    ),
    AssetKind(
        name="evaluation",
        description="One policy's episodes on the fixed evaluation worlds. `ppo/0` and `random/0` give the scale.",
        op="ops.evaluation.evaluation",
        plays="worlds",
        recipe_type=EvaluationRecipe,
        recipe=recipes.evaluation,
        partitions=evaluated_policies,
        inputs=_EVALUATED_CHECKPOINT,
        is_used=lambda experiment: bool(evaluated_policies(experiment)),
        checks="ops.checks:EVALUATION",
        scales_with=("evaluation.episodes",),
        preview="ops.report.previews:episode_returns",
        episodes_file=EPISODES,
        results="ops.evaluation.results:Results.read",
    ),
    AssetKind(
        name="evaluation_condition",
        description="The same evaluation, with the labels, the prompt, the game or the start changed on purpose.",
        op="ops.evaluation.condition",
        plays="worlds",
        recipe_type=ConditionRecipe,
        recipe=recipes.condition,
        partitions=policies_under_conditions,
        inputs=(*_EVALUATED_CHECKPOINT, _teachers_start(condition_in)),
        is_used=lambda experiment: bool(experiment.evaluation.conditions),
        preflight="ops.evaluation.condition:preflight",
        checks="ops.checks:EVALUATION",
        scales_with=("evaluation.episodes",),
        runs_like="evaluation",
        preview="ops.report.previews:episode_returns",
        episodes_file=EPISODES,
        results="ops.evaluation.results:Results.read",
    ),
    AssetKind(
        name="behaviours",
        description="How often each behaviour of the steering test happens in the data that the arms learn from.",
        op="ops.evaluation.behaviours",
        recipe_type=BehavioursRecipe,
        recipe=recipes.behaviours,
        inputs=(Edge("trajectories"), Edge("returns")),
        is_used=_tests_steering,
        runs_like="prompts",
    ),
    AssetKind(
        name=STEERING,
        description="What one policy does in each evaluation world, when it is asked for each behaviour in turn.",
        op="ops.evaluation.steering",
        plays="worlds",
        recipe_type=SteeringRecipe,
        recipe=recipes.steering,
        partitions=policies_of_arms,
        inputs=(*_CHECKPOINT_OF_AN_ARM, _teachers_start(lambda _: STEERING)),
        is_used=_tests_steering,
        preflight="ops.evaluation.steering:preflight",
        checks="ops.checks:TRIAL",
        scales_with=("evaluation.episodes", "steering.steps"),
        runs_like="evaluation",
    ),
    AssetKind(
        name="evaluation_curve",
        description="The same evaluation, of checkpoints from along a policy's training.",
        op="ops.evaluation.curve",
        plays="worlds",
        recipe_type=CurveRecipe,
        recipe=recipes.curve,
        partitions=policies_with_snapshots,
        inputs=_EVALUATED_CHECKPOINT,
        is_used=lambda experiment: experiment.evaluation.curve > 0,
        scales_with=("evaluation.episodes", "points"),
    ),
    AssetKind(
        name="video",
        description="One policy's first evaluation episode as a GIF, with its value estimate and achievements.",
        op="ops.evaluation.video",
        plays="worlds",
        recipe_type=VideoRecipe,
        recipe=recipes.video,
        partitions=filmed_policies,
        inputs=_EVALUATED_CHECKPOINT,
        is_used=lambda experiment: bool(filmed_policies(experiment)),
        size=sizes.video_bytes,
        preview="ops.report.previews:gif",
        is_single_partition=True,
    ),
    AssetKind(
        name="report",
        description="The verdict, with intervals, learning curves, achievements and lineage, on one page.",
        op="ops.report.report",
        code_version=4,
        recipe_type=ReportRecipe,
        recipe=recipes.report,
        is_report=True,
        plots="ops.report.report:plots_of",
        inputs=(
            Edge("evaluation"),
            Edge("evaluation_condition"),
            Edge("behaviours"),
            Edge(STEERING),
            Edge("awr_policy"),
            Edge("ppo_policy"),
            Edge("online_policy"),
            Edge("evaluation_curve"),
            Edge("video"),
            Edge("probes", only_for=_reports_probes),
        ),
        preview="ops.report.previews:mean_returns",
    ),
)


def _is_checkpoint_folder(typed: str, _: Path) -> bool:
    """Say whether `ppo.checkpoint` is a folder, and not the name of an imported agent."""
    return "/" in typed


def _is_start_folder(typed: str, _: Path) -> bool:
    """Say whether `online.start` is a checkpoint's folder, and not one of its two keywords."""
    return typed.lower() not in (SCRATCH, AWR)


STUDY = Study(
    name="main",
    assets=_ASSETS,
    results_table="ops.report.table:results_table",
    shared=("ppo_policy", "evaluation"),  # the skills study compares with plain PPO
    clashes=main_clashes,
    paths={
        "labeller.model": is_model_folder,
        "labeller.writer.model": is_model_folder,
        "player.model": is_model_folder,
        "ppo.checkpoint": _is_checkpoint_folder,
        "online.start": _is_start_folder,
    },
)

# It is stored like any asset, but no experiment plans it, so it is not part of the study.
IMPORTED_POLICY = AssetKind(
    name="imported_policy",
    description="A checkpoint that `craftline import` converted.",
    op="ops.data.imports.policy",
    recipe_type=ImportedPolicyRecipe,
    is_checkpoint=True,
)
