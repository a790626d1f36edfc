"""`craftline reindex`: telling Dagster and MLflow what the store holds, with no experiment file, game or model."""

import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import dagster as dg

from assets.to_dagster import metadata_of
from assets.tracking import track
from pipeline.orchestration.dagster_instance import open_instance
from pipeline.orchestration.reporter import materialisation
from resources.files import write_atomically
from resources.home.last_plan import LastPlan
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.tracking.mlflow_tracker import Tracker
from resources.tracking.reported import Reported
from resources.tracking.writer_lease import WriterLease

UNPLANNED = "unplanned"
"""The MLflow experiment of checkpoints that no experiment's last plan has."""


class Reindexed(NamedTuple):
    checkpoints: int
    materialisations: int


def rebuild_views(home: Home, *, fresh: bool) -> Reindexed:
    """What a view already has is left alone. Dagster gets each experiment's last plan, and MLflow every checkpoint."""
    home.require_present()
    home.require_writable()
    if fresh:
        with closing(WriterLease(home)):
            _move_aside(home)
    tracker = Tracker(home)
    runs: set[str | None] = set()
    planned: set[Path] = set()
    count = 0
    with open_instance(home) as instance:
        for experiment in home.experiments():
            reported = Reported(home, experiment)
            for artifact in _planned(home, experiment):
                runs.add(run := track(tracker, home.store, experiment, artifact))
                planned.add(artifact.path)
                count += 1
                if artifact not in reported:
                    link = {"mlflow": dg.MetadataValue.url(tracker.link(run))} if run else {}
                    instance.report_runless_asset_event(
                        materialisation(experiment, artifact, link | metadata_of(experiment, artifact))
                    )
                    reported.add(artifact, run)
    for folder in (folder for folder in home.store.folders() if folder not in planned):
        runs.add(track(tracker, home.store, UNPLANNED, Artifact.open(folder)))
    return Reindexed(len(runs - {None}), count)


def _planned(home: Home, experiment: str) -> list[Artifact]:
    found = (
        home.store.find(entry.asset, entry.fingerprints[0]) for entry in LastPlan(home.last_plan(experiment)).current
    )
    return list(filter(None, found))


def _move_aside(home: Home) -> None:
    """They may hold what the store doesn't, such as aliases, notes and the history of runs."""
    (folder := home.root / "old-views" / str(time.time_ns())).mkdir(parents=True)
    for view in (view for view in (home.dagster, home.mlflow) if view.exists()):
        view.rename(folder / view.name)
    if (settings := folder / home.dagster.name / "dagster.yaml").exists():
        write_atomically(home.dagster / settings.name, settings.read_bytes())
