"""The main graph: from PPO's play, through labels, to a verdict."""

from functools import partial

from assets.main import recipes, sizes
from assets.main.conflicts import main_clashes
from assets.main.partitions import (
    arms_on_stored_labels,
    evaluated,
    filmed,
    offline_policies,
    online_policies,
    policy_of,
    under_conditions,
    with_snapshots,
)
from assets.settings import Experiment
from assets.spec import AssetKind, Condition, Edge, Partition, Study, is_model_folder
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.online.settings import AWR, SCRATCH, OnlineRecipe
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe
from ops.data.imports.settings import ImportedPolicyRecipe, ImportRecipe, MinariRecipe, RecordedRecipe
from ops.data.settings import AdoptedRecipe, ReturnsRecipe, TrajectoriesRecipe
from ops.evaluation.settings import EPISODES, ConditionRecipe, CurveRecipe, EvaluationRecipe, VideoRecipe
from ops.llm.labels.settings import LabelsRecipe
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
from ops.studies.skills.settings import SKILLS


def _for(*players: str) -> Condition:
    return lambda _, partition: player_of(partition) in players


def _is_imported(experiment: Experiment, shard: Partition) -> bool:
    return shard in experiment.dataset.imported_shards


def _is_labelled_here(experiment: Experiment, shard: Partition) -> bool:
    return not experiment.dataset.keeps_labels_of(shard)


def _reads(labels: LabelSource, _: Experiment, policy: Partition) -> bool:
    return labels_of(player_of(policy)) is labels


def _reads_or_skips(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    """Kept labels may have gaps. Every arm must then know where, to train on the same steps."""
    dataset = experiment.dataset
    may_have_gaps = labels is MODEL and any(map(dataset.keeps_labels_of, dataset.imported_shards))
    return may_have_gaps or _reads(labels, experiment, policy)


def _reads_from_scratch(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    return experiment.online.start == SCRATCH and _reads(labels, experiment, policy)


def _draws_a_bank(labels: LabelSource, experiment: Experiment, policy: Partition) -> bool:
    is_shuffled = ARMS[player_of(policy)].second_input is SecondInput.SHUFFLED
    return is_shuffled and _reads_from_scratch(labels, experiment, policy)


def _is_wanted(labels: LabelSource, experiment: Experiment) -> bool:
    """The model's own can be asked for, as for an export, even where no arm reads them."""
    return experiment.dataset.labelled and labels in (MODEL, *map(labels_of, arms_on_stored_labels(experiment)))


def _is_read(labels: LabelSource, experiment: Experiment) -> bool:
    """By an arm or, if they are the model's, by the probes. A schedule, or keeping them, asks for those too."""
    schedule = experiment.schedule
    is_asked_for = experiment.probes.enabled or experiment.dataset.keep_labels or schedule.cron or schedule.sensor
    return labels in map(labels_of, arms_on_stored_labels(experiment)) or bool(labels is MODEL and is_asked_for)


def _shards(experiment: Experiment) -> list[str]:
    return experiment.dataset.partitions


def _shards_labelled_here(experiment: Experiment) -> list[str]:
    return [shard for shard in _shards(experiment) if _is_labelled_here(experiment, shard)]


def _control_states(labels: LabelSource) -> AssetKind:
    return AssetKind(
        name=labels.states,
        description=f"{labels.description} for each prompt, as a control.",
        op="ops.llm.labels.hidden_states",
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller_of(labels).for_saving()),
        partitions=_shards,
        inputs=(Edge("prompts", same_partition=True),),
        is_used=partial(_is_wanted, labels),
        checks_peers=True,
        size=sizes.states,
        files=sizes.state_files,
        scales_with=("labels",),
        checks="ops.checks:LABEL",
        is_queued=labels.runs_model,
        runs_like=MODEL.states if labels.runs_model else "prompts",
    )


def _stats(labels: LabelSource) -> AssetKind:
    return AssetKind(
        name=labels.stats,
        description=f"The mean and spread of each dimension of `{labels.states}`, over all shards.",
        op="ops.llm.labels.hidden_stats",
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller_of(labels).for_using()),
        inputs=(Edge(labels.states),),
        is_used=partial(_is_wanted, labels),
        is_read=partial(_is_read, labels),
        checks="ops.checks:STATISTIC",
        runs_like=MODEL.stats,
    )


_CHECKPOINT = (
    Edge("awr_policy", same_partition=True, only_for=_for(*ARMS), renamed=lambda _, partition: policy_of(partition)),
    Edge(
        "online_policy",
        same_partition=True,
        only_for=lambda _, partition: player_of(partition).startswith(ONLINE),
        renamed=lambda _, partition: arm_of(policy_of(partition)),
    ),
    Edge("ppo_policy", only_for=_for("ppo")),
    Edge("skill_policy", only_for=_for(SKILLS)),
)

_ASSETS = (
    AssetKind(
        name="imported",
        description="Episodes taken in by `craftline import`, or played in `craftline record`.",
        op="ops.data.imports.imported",
        recipe_type=RecordedRecipe | MinariRecipe | ImportRecipe,
        recipe=lambda pinned, partition: pinned.imports[str(partition)].recipe,
        partitions=lambda experiment: [shard.partition for shard in experiment.dataset.imported_shards.values()],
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
        is_used=lambda experiment: "ppo/0" in evaluated(experiment),
        size=sizes.ppo_policy,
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
            Edge("ppo_policy", only_for=lambda experiment, shard: not _is_imported(experiment, shard)),
            Edge("skill_policy", only_for=lambda experiment, shard: not _is_imported(experiment, shard)),
            Edge(
                "imported",
                same_partition=True,
                only_for=_is_imported,
                renamed=lambda experiment, shard: experiment.dataset.imported_shards[str(shard)].partition,
            ),
        ),
        size=sizes.trajectories,
        files=sizes.trajectory_files,
        scales_with=("dataset.steps_per_shard",),
        preflight="ops.data.adopting:preflight",
        needs_preflight=lambda recipe: isinstance(recipe, AdoptedRecipe) and recipe.other_game is not None,
        is_shard=True,
        checks="ops.checks:SHARD",
    ),
    AssetKind(
        name="returns",
        description="Each step's discounted return, and the discount left over where an episode was stopped.",
        op="ops.data.returns",
        recipe_type=ReturnsRecipe,
        recipe=lambda pinned, _: ReturnsRecipe(returns=pinned.experiment.returns),
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True), Edge("preference_policy")),
        size=lambda of: sizes.steps_in(of.experiment, of.partition) * sizes.BYTES_PER_RETURN,
        files=lambda _: 1,
        checks="ops.checks:RETURN",
    ),
    AssetKind(
        name="prompts",
        description="The scene at each labelled step, as text in the prompt template, and as a frame if wanted.",
        op="ops.llm.text.prompts",
        recipe_type=PromptsRecipe,
        recipe=lambda pinned, _: PromptsRecipe(env=pinned.described_env, labeller=pinned.prompts),
        partitions=_shards,
        inputs=(Edge("trajectories", same_partition=True),),
        is_used=lambda experiment: experiment.dataset.labelled,
        is_read=lambda experiment: any(_is_read(labels, experiment) for labels in LABEL_SOURCES),
        checks_peers=True,
        size=sizes.prompts,
        files=sizes.prompt_files,
        checks="ops.checks:PROMPT",
        preview="ops.report.previews:sample_prompt",
        is_shard=True,
    ),
    AssetKind(
        name="generations",
        description="What the model writes in reply to each prompt.",
        op="ops.llm.labels.generations",
        recipe_type=LabelsRecipe,
        recipe=lambda pinned, _: LabelsRecipe(labeller=pinned.labeller.for_generating()),
        partitions=_shards_labelled_here,
        inputs=(Edge("prompts", same_partition=True),),
        is_used=lambda e: e.dataset.labelled and e.labeller.generates_apart and bool(_shards_labelled_here(e)),
        is_read=partial(_is_read, MODEL),
        checks_peers=True,
        size=lambda of: of.labels(of.partition) * of.experiment.labeller.generate_tokens * sizes.BYTES_PER_TOKEN,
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
            Edge("generations", same_partition=True, only_for=_is_labelled_here),
        ),
        is_used=lambda experiment: experiment.dataset.labelled,
        is_read=partial(_is_read, MODEL),
        checks_peers=True,
        size=sizes.states,
        files=sizes.state_files,
        scales_with=("labels",),
        checks="ops.checks:LABEL",
        is_queued=True,
        is_shard=True,
    ),
    _stats(MODEL),
    AssetKind(
        name="probes",
        description="How well a linear model reads the game from the labels, on episodes that it was not fitted to.",
        op="ops.probes.probes",
        code_version=2,
        recipe_type=ProbesRecipe,
        recipe=lambda pinned, _: ProbesRecipe(probes=pinned.experiment.probes, labeller=pinned.labeller.for_using()),
        inputs=(Edge("trajectories"), Edge("returns"), Edge("hidden_states")),
        is_used=lambda experiment: experiment.dataset.labelled and experiment.probes.enabled,
        preview="ops.report.previews:probe_scores",
    ),
    *(kind(labels) for labels in LABEL_SOURCES if labels is not MODEL for kind in (_control_states, _stats)),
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
            Edge("ppo_policy", only_for=_for(ORACLE.name)),
            *(Edge(labels.states, only_for=partial(_reads_or_skips, labels)) for labels in LABEL_SOURCES),
            *(Edge(labels.stats, only_for=partial(_reads, labels)) for labels in LABEL_SOURCES),
        ),
        size=sizes.awr_policy,
        scales_with=("awr.steps",),
        preflight="ops.algorithms.offline.learner_trial:preflight",
        needs_preflight=lambda recipe: bool(recipe.awr.learner),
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
            *(Edge(labels.states, only_for=partial(_draws_a_bank, labels)) for labels in LABEL_SOURCES),
            *(Edge(labels.stats, only_for=partial(_reads_from_scratch, labels)) for labels in LABEL_SOURCES),
        ),
        is_used=lambda experiment: bool(experiment.online.arms),
        size=sizes.online_policy,
        scales_with=("online.total_steps",),
        checks="ops.checks:POLICY",
        preview="ops.report.previews:ppo_curves",
        is_checkpoint=True,
    ),
    AssetKind(
        name="evaluation",
        description="One policy's episodes on the fixed evaluation worlds. `ppo/0` and `random/0` give the scale.",
        op="ops.evaluation.evaluation",
        plays="worlds",
        recipe_type=EvaluationRecipe,
        recipe=recipes.evaluation,
        partitions=evaluated,
        inputs=_CHECKPOINT,
        is_used=lambda experiment: bool(evaluated(experiment)),
        checks="ops.checks:EVALUATION",
        scales_with=("evaluation.episodes",),
        preview="ops.report.previews:episode_returns",
        episodes_file=EPISODES,
        results="ops.evaluation.results:Results.read",
    ),
    AssetKind(
        name="evaluation_condition",
        description="The same evaluation, with the labels, the prompt or the game changed on purpose.",
        op="ops.evaluation.condition",
        plays="worlds",
        recipe_type=ConditionRecipe,
        recipe=recipes.condition,
        partitions=under_conditions,
        inputs=_CHECKPOINT,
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
        name="evaluation_curve",
        description="The same evaluation, of checkpoints from along a policy's training.",
        op="ops.evaluation.curve",
        plays="worlds",
        recipe_type=CurveRecipe,
        recipe=lambda pinned, partition: CurveRecipe.part_of(
            recipes.evaluation(pinned, partition), points=pinned.experiment.evaluation.curve
        ),
        partitions=with_snapshots,
        inputs=_CHECKPOINT,
        is_used=lambda experiment: experiment.evaluation.curve > 0,
        scales_with=("evaluation.episodes", "points"),
    ),
    AssetKind(
        name="video",
        description="One policy's first evaluation episode as a GIF, with its value estimate and achievements.",
        op="ops.evaluation.video",
        plays="worlds",
        recipe_type=VideoRecipe,
        recipe=lambda pinned, partition: VideoRecipe.part_of(
            recipes.evaluation(pinned, partition), notes_unseen_texts=False
        ),
        partitions=filmed,
        inputs=_CHECKPOINT,
        is_used=lambda experiment: bool(filmed(experiment)),
        size=lambda of: min(sizes.TYPICAL_EPISODE, of.experiment.evaluation.max_steps) * sizes.BYTES_PER_VIDEO_STEP,
        preview="ops.report.previews:gif",
        has_one=True,
    ),
    AssetKind(
        name="report",
        description="The verdict, with intervals, learning curves, achievements and lineage, on one page.",
        op="ops.report.report",
        code_version=3,
        recipe_type=ReportRecipe,
        recipe=lambda pinned, _: ReportRecipe.part_of(pinned.experiment.evaluation),
        is_report=True,
        plots="ops.report.report:plots_of",
        inputs=(
            Edge("evaluation"),
            Edge("evaluation_condition"),
            Edge("awr_policy"),
            Edge("ppo_policy"),
            Edge("online_policy"),
            Edge("evaluation_curve"),
            Edge("video"),
            Edge("probes", only_for=lambda experiment, _: MODEL in map(labels_of, experiment.awr.arms)),
        ),
        preview="ops.report.previews:mean_returns",
    ),
)


STUDY = Study(
    name="main",
    assets=_ASSETS,
    results_table="ops.report.table:results_table",
    shared=("ppo_policy", "evaluation"),  # the skills study compares with plain PPO
    clashes=main_clashes,
    paths={
        "labeller.model": is_model_folder,
        "player.model": is_model_folder,
        "ppo.checkpoint": lambda typed, _: "/" in typed,
        "online.start": lambda typed, _: typed.lower() not in (SCRATCH, AWR),
    },
)

IMPORTED_POLICY = AssetKind(
    name="imported_policy",
    description="A checkpoint that `craftline import` converted.",
    op="ops.data.imports.policy",
    recipe_type=ImportedPolicyRecipe,
    is_checkpoint=True,
)
