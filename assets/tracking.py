"""MLflow is told about checkpoints, their evaluations and reports here.

Each checkpoint has one MLflow run, and its evaluations are attached to that run. A report becomes its experiment's
*comparison*, which has a run for each *player*, such as an arm, whichever experiment trained it.

An *artifact* is a built partition of an asset, and its *manifest* records its settings, its inputs and its
*fingerprint*, the hash that identifies it. A *checkpoint* is an artifact that holds a trained policy, and its *card*
describes that policy. `POLICY_LOADERS` has a key for each asset that is one. A *condition* is a change that a policy
meets only in evaluation, such as zeroed labels.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from assets.planner.plan import AssetPartition, Step
from assets.registry import KINDS, POLICY_LOADERS
from assets.settings import VARIANT_MARK
from assets.tracked_comparison import player_metrics, report_description, report_metrics
from ops.policies.arms import MODEL, labels_of, player_of
from ops.policies.card import CARD, CURVES, PolicyCard
from ops.report.settings import SUMMARY
from ops.report.writing import merged_settings, used_settings
from resources.files import sha256_of_json
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.manifest import inputs_digest
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

if TYPE_CHECKING:  # MLflow is slow to import
    from resources.tracking.mlflow_tracker import ComparisonRun, TrackedModel, TrackedTraining, Tracker

# An evaluation's other settings say how it was played, and these by whom.
_PLAYER_KEYS = ("player", "training_seed", "labeller", "notes_unseen_texts")


def is_tracked(asset: str) -> bool:
    """Tell whether MLflow is told about an asset, which it is for checkpoints, evaluations and reports."""
    kind = KINDS[asset]
    return asset in POLICY_LOADERS or kind.episodes_file is not None or kind.is_report


def track(
    tracker: "Tracker", store: ArtifactStore, experiment: str, artifact: Artifact, *, is_planned: bool = True
) -> str | None:
    """Log a checkpoint, an evaluation of one or a report, and return the id of its MLflow run, if it has one.

    `is_planned` says whether the artifact is part of the experiment as that now is.
    """
    asset = artifact.manifest.asset
    if asset in POLICY_LOADERS and CARD in artifact:
        return track_checkpoint(tracker, store, experiment, artifact)

    kind = KINDS.get(asset)  # a stored asset may have left the graph
    if kind and kind.is_report and is_planned:
        return _track_report(tracker, store, experiment, artifact)
    if kind is None or not kind.episodes_file:
        return None
    for ref in artifact.manifest.inputs:
        checkpoint = store.find_build(ref)
        run_id = track(tracker, store, experiment, checkpoint) if checkpoint else None
        if run_id:
            track_evaluation(tracker, run_id, artifact, planned_by=experiment if is_planned else None)
            return run_id
    return None


def track_training(tracker: "Tracker", experiment: str, step: Step, inputs: str, dagster_run_id: str) -> str:
    """Open the run of a checkpoint that is being trained, and return its id. `inputs` is the digest of its inputs."""
    training = _describe_training(experiment, step.node, step.fingerprint, inputs, dagster_run_id)
    return tracker.open_run(training, used_settings(step.settings))


def track_checkpoint(tracker: "Tracker", store: ArtifactStore, experiment: str, checkpoint: Artifact) -> str:
    """Log a finished checkpoint with its settings, its curves and its model, and return the id of its run."""
    manifest = checkpoint.manifest
    card = PolicyCard.read(checkpoint)
    experiment = tracker.first_experiment_of(manifest.ref) or experiment
    training = _describe_training(
        experiment,
        AssetPartition(manifest.asset, manifest.partition),
        manifest.fingerprint,
        inputs_digest(manifest.inputs),
        manifest.provenance.dagster_run_id,
    )
    return tracker.log_checkpoint(
        training,
        checkpoint,
        settings=lambda: _settings_behind(checkpoint, card.player, store),
        curves=read_table(checkpoint, CURVES).to_dicts() if CURVES in checkpoint else [],
        model=_describe_model(experiment, card),
    )


def track_evaluation(tracker: "Tracker", run_id: str, evaluation: Artifact, *, planned_by: str | None) -> None:
    """Attach an evaluation to the run of the checkpoint that played. `planned_by` is its experiment, if it has one."""
    from resources.tracking.mlflow_tracker import TrackedEvaluation

    kind = KINDS[evaluation.manifest.asset]
    assert kind.episodes_file

    metrics = dict(evaluation.manifest.summary)
    if kind.results:
        results = pkgutil.resolve_name(kind.results)(evaluation)
        metrics.update(results.measures())
        for achievement, rate in results.achievement_rates.items():
            metrics[f"achievements/{achievement}"] = rate

    settings = evaluation.manifest.settings
    condition = settings.get("condition")
    group = f"condition/{condition['name']}" if condition else "evaluation"
    settings_hash = sha256_of_json({key: value for key, value in settings.items() if key not in _PLAYER_KEYS})[:6]
    tracked = TrackedEvaluation(evaluation, metrics, kind.episodes_file, group, settings_hash, planned_by)
    tracker.log_evaluation(run_id, tracked)


def _track_report(tracker: "Tracker", store: ArtifactStore, experiment: str, report: Artifact) -> str:
    """Log a report as its experiment's comparison, and return the id of the report's own run."""
    from resources.tracking.mlflow_tracker import ComparisonRun

    summary = report.read_json(SUMMARY)
    fingerprint = report.manifest.fingerprint
    evaluations_by_player = _plain_evaluations_behind(report, store)
    # The players' returns are from this condition, if the verdict is.
    condition = {"evaluation.verdict_under": summary["verdict_under"]} if summary.get("verdict_under") else {}

    players = {}
    for player, metrics in player_metrics(summary).items():
        evaluations = evaluations_by_player[player]
        settings = _settings_behind(evaluations[0], player, store) if evaluations else {}
        settings.pop("training_seed", None)
        name = _run_name(player, experiment, fingerprint)
        players[player] = ComparisonRun(
            name, metrics, settings | condition, {}, _list_checkpoints(tracker, evaluations)
        )

    tags = {"craftline.verdict": summary.get("verdict"), "dagster.run_id": report.manifest.provenance.dagster_run_id}
    overall = ComparisonRun(
        _run_name("report", experiment, fingerprint),
        report_metrics(summary),
        _undisputed_settings(players.values()),
        tags,
        report_description(summary),
    )
    return tracker.log_comparison(experiment, report, overall, players)


def _plain_evaluations_behind(report: Artifact, store: ArtifactStore) -> Mapping[str, list[Artifact]]:
    """Return a report's evaluations under no condition, by player. A player has one for each training seed."""
    by_player = defaultdict(list)
    for ref in report.manifest.inputs:
        is_evaluation = ref.asset in KINDS and KINDS[ref.asset].episodes_file
        evaluation = store.find_build(ref) if is_evaluation else None
        if evaluation and "condition" not in evaluation.manifest.settings:
            by_player[player_of(ref.partition)].append(evaluation)
    return by_player


def _list_checkpoints(tracker: "Tracker", evaluations: Sequence[Artifact]) -> str:
    """Return Markdown that links to the runs of the checkpoints that played, with their models' addresses."""
    lines = []
    for evaluation in evaluations:
        for ref in evaluation.manifest.inputs:
            pages = tracker.pages_of(ref) if ref.asset in POLICY_LOADERS else None
            if pages:
                lines.append(f"- [`{ref.name}`]({pages.run_page}) is `{pages.model_address or 'not registered'}`")
    return "\n".join(lines)


def _undisputed_settings(players: Iterable["ComparisonRun"]) -> dict[str, Any]:
    """Return the settings that have one value among the players that have them."""
    values_by_key: dict[str, list[Any]] = defaultdict(list)
    for player in players:
        for key, value in player.settings.items():
            if value not in values_by_key[key]:
                values_by_key[key].append(value)
    return {key: values[0] for key, values in values_by_key.items() if len(values) == 1}


def _describe_model(experiment: str, card: PolicyCard) -> "TrackedModel":
    """Name a policy's model, and say what its `predict` takes and gives."""
    from resources.tracking.mlflow_tracker import TrackedModel

    input_widths = {"observations": card.observation_size}
    if card.label_width and card.reads_labels:
        input_widths["hidden_states"] = card.label_width
    # A continuous action has a mean and a log standard deviation.
    output_width = 2 * card.action_count if card.action_bounds else card.action_count
    return TrackedModel(f"{experiment}.{card.player}", "ops.policies.pyfunc", input_widths, output_width)


def _describe_training(
    experiment: str, node: AssetPartition, fingerprint: str, inputs: str, dagster_run_id: str | None
) -> "TrackedTraining":
    """Identify a checkpoint's run, and name it."""
    from resources.tracking.mlflow_tracker import TrackedTraining

    run_name = _run_name(node.name, experiment, fingerprint)
    return TrackedTraining(experiment, run_name, node.asset, node.partition, fingerprint, inputs, dagster_run_id)


def _run_name(subject: str, experiment: str, fingerprint: str) -> str:
    """Return a name such as `awr_policy[real/0] beta-5 3fa2c1`, with any variant of a sweep in the middle."""
    _, _, variant = experiment.partition(VARIANT_MARK)
    name = f"{subject} {variant}" if variant else subject
    return f"{name} {fingerprint[:6]}"  # the fingerprint tells apart the runs from before and after an edit


def _settings_behind(artifact: Artifact, player: str, store: ArtifactStore) -> dict[str, Any]:
    """Return an artifact's flat settings with its ancestors', so that runs can be compared by labeller or dataset."""
    ancestors = lineage(store, [artifact])
    settings = merged_settings(reversed(ancestors), labels_of(player) or MODEL)
    settings.pop("shard", None)

    checkpoints = [found for ref, found in ancestors if found and ref.asset in POLICY_LOADERS]
    shards = [ref for ref in checkpoints[0].manifest.inputs if ref.asset == "trajectories"] if checkpoints else []
    if shards:
        settings["dataset.shards"] = len(shards)
    return settings
