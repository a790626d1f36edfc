"""What MLflow is told about checkpoints and their evaluations."""

import pkgutil
from typing import TYPE_CHECKING, Any

from assets.registry import KINDS, POLICY_LOADERS
from ops.policies.arms import MODEL, labels_of
from ops.policies.card import CARD, CURVES, PolicyCard
from ops.report.writing import merged_settings
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker


def track(tracker: "Tracker", store: ArtifactStore, experiment: str, artifact: Artifact) -> str | None:
    """Returns the id of its MLflow run, if it is a checkpoint or an evaluation of one."""
    if artifact.manifest.asset in POLICY_LOADERS and CARD in artifact:
        return track_checkpoint(tracker, store, experiment, artifact)
    if (kind := KINDS.get(artifact.manifest.asset)) and kind.episodes_file:
        for checkpoint in filter(None, map(store.find_build, artifact.manifest.inputs)):
            if run_id := track(tracker, store, experiment, checkpoint):
                track_evaluation(tracker, run_id, artifact)
                return run_id
    return None


def track_checkpoint(tracker: "Tracker", store: ArtifactStore, experiment: str, checkpoint: Artifact) -> str:
    """Returns the id of the checkpoint's MLflow run."""
    return tracker.log_checkpoint(
        experiment,
        checkpoint,
        settings=_settings_behind(checkpoint, store),
        curves=read_table(checkpoint, CURVES).to_dicts() if CURVES in checkpoint else [],
        model_name=f"{experiment}.{PolicyCard.read(checkpoint).player}",
        loader_module="ops.policies.pyfunc",
    )


def track_evaluation(tracker: "Tracker", run_id: str, evaluation: Artifact) -> None:
    kind = KINDS[evaluation.manifest.asset]
    measures = dict(evaluation.manifest.summary)
    if kind.results:
        results = pkgutil.resolve_name(kind.results)(evaluation)
        measures |= results.measures() | {f"achievements/{n}": rate for n, rate in results.achievement_rates.items()}
    assert kind.episodes_file
    tracker.log_evaluation(run_id, evaluation, measures, kind.episodes_file)


def _settings_behind(checkpoint: Artifact, store: ArtifactStore) -> dict[str, Any]:
    """Its own settings and its ancestors', so that runs can be compared by labeller or by dataset."""
    labels = labels_of(PolicyCard.read(checkpoint).player) or MODEL
    settings = merged_settings(reversed(lineage(store, [checkpoint])), labels)
    settings.pop("shard", None)
    if shards := sum(ref.asset == "trajectories" for ref in checkpoint.manifest.inputs):
        settings["dataset.shards"] = shards
    return settings
