"""`craftline reindex` tells Dagster and MLflow what the store holds, with no experiment file, game or model.

The store is the truth, and those two are only *views* of it, which can be lost and made again.

An *artifact* is a built partition of an asset, and a *checkpoint* is one that holds a policy. The *home* is the folder
that holds the store and both views. It also has each experiment's *last plan*, which lists the artifacts that it needs,
and in `Reported` the ones that the views have been told of.
"""

import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import dagster as dg

from assets.registry import KINDS, POLICY_LOADERS
from assets.to_dagster import metadata_of
from assets.tracking import track
from pipeline.orchestration.corrections import forget_lost_builds
from pipeline.orchestration.dagster_instance import open_instance
from pipeline.orchestration.reporter import materialisation
from resources.errors import Damage
from resources.files import list_folder, write_atomically
from resources.home.last_plan import LastPlan
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest
from resources.store.store import SET_ASIDE
from resources.tracking.mlflow_internals import model_aliases
from resources.tracking.mlflow_tracker import Tracker
from resources.tracking.model_addresses import ModelAddresses
from resources.tracking.reported import Reported
from resources.tracking.writer_lease import WriterLease

_UNPLANNED_EXPERIMENT = "unplanned"  # in MLflow, for checkpoints that no experiment's last plan has


class ReindexCounts(NamedTuple):
    """The counts say how much each view has afterwards. They are the keys of `craftline reindex --json`."""

    checkpoints: int  # in MLflow
    materialisations: int  # in Dagster


def rebuild_views(home: Home, *, fresh: bool) -> ReindexCounts:
    """Give Dagster the artifacts of each experiment's last plan, and MLflow every checkpoint.

    What a view already has is left alone. With `fresh`, both views are first moved aside, and so start empty.
    Registered models get back their addresses and their aliases.
    """
    home.require_present()
    home.require_writable()
    aliases = []
    if fresh:
        with closing(WriterLease(home)):
            ModelAddresses(home).add_from_database()
            aliases = model_aliases(home)
            _move_views_aside(home)

    tracker = Tracker(home)
    mlflow_runs: set[str | None] = set()  # an artifact that MLflow doesn't track adds None
    planned_paths: set[Path] = set()
    materialisations = 0
    with open_instance(home) as instance:
        for experiment in home.experiments():
            forget_lost_builds(instance, home, experiment)
            reported = Reported(home, experiment)
            for artifact in _artifacts_of_last_plan(home, experiment):
                run_id = track(tracker, home.store, experiment, artifact)
                if not _is_report(artifact):
                    mlflow_runs.add(run_id)
                planned_paths.add(artifact.path)
                materialisations += 1
                if artifact not in reported:
                    link = {"mlflow": dg.MetadataValue.url(tracker.link(run_id))} if run_id else {}
                    event = materialisation(experiment, artifact, link | metadata_of(experiment, artifact))
                    instance.report_runless_asset_event(event)
                    reported.add(artifact, run_id)

    unplanned = [Artifact.open(folder) for folder in home.store.folders() if folder not in planned_paths]
    unplanned += [artifact for artifact in _set_aside(home) if tracker.first_experiment_of(artifact.manifest.ref)]
    for artifact in sorted(unplanned, key=lambda artifact: artifact.manifest.timings.started):
        mlflow_runs.add(track(tracker, home.store, _UNPLANNED_EXPERIMENT, artifact, is_planned=False))
    tracker.restore_aliases(aliases)
    return ReindexCounts(checkpoints=len(mlflow_runs - {None}), materialisations=materialisations)


def _artifacts_of_last_plan(home: Home, experiment: str) -> list[Artifact]:
    """Return the artifacts that the experiment last planned, as far as they have been built, with its report last."""
    artifacts = []
    for entry in LastPlan(home.last_plan(experiment)).current:
        artifact = home.store.find(entry.asset, entry.fingerprints[0])
        if artifact:
            artifacts.append(artifact)
    return sorted(artifacts, key=_is_report)  # whose runs link to those of the checkpoints


def _is_report(artifact: Artifact) -> bool:
    kind = KINDS.get(artifact.manifest.asset)  # a stored asset may have left the graph
    return kind is not None and kind.is_report


def _set_aside(home: Home) -> list[Artifact]:
    """Return the intact checkpoints that a rebuild has displaced. An address may still mean one of them."""
    checkpoints = []
    for asset in POLICY_LOADERS:
        for folder in list_folder(home.root / SET_ASIDE / asset):
            with suppress(Damage):
                checkpoint = Artifact(folder, Manifest.read(folder))
                if not checkpoint.damage():
                    checkpoints.append(checkpoint)
    return checkpoints


def _move_views_aside(home: Home) -> None:
    """Move both views to `old-views`. They aren't deleted, since only they hold notes and runs' history."""
    backup = home.root / "old-views" / str(time.time_ns())
    backup.mkdir(parents=True)
    for view in (home.dagster, home.mlflow):
        if view.exists():
            view.rename(backup / view.name)

    dagster_settings = backup / home.dagster.name / "dagster.yaml"
    if dagster_settings.exists():  # they still apply to the new view
        write_atomically(home.dagster / dagster_settings.name, dagster_settings.read_bytes())
