"""Logs record what Dagster and MLflow have been told, so that a run can see if they lag without importing them.

A *step* builds one partition of an asset, and its output is an *artifact*. The *home* is the folder that holds the
artifacts, with Dagster's and MLflow's records.
"""

import os
from pathlib import Path
from typing import NamedTuple

from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.tracking.mlflow_internals import complete_runs


class _Report(NamedTuple):
    """A line of a log has a step's name, and then these two fields."""

    stamp: str  # says which build of the step was reported, and to where
    mlflow_run: str  # the run's id, or empty if the artifact has none


_NOT_REPORTED = _Report(stamp="", mlflow_run="")

# It ends each stamp in MLflow's log. Raise it when MLflow is told something new, so that a home's next run catches up.
_MLFLOW_LAYOUT = "-2"


class Reported:
    """`Reported` is the set of an experiment's artifacts that both Dagster and MLflow already show.

    Each of the two has a log in its own folder, so that deleting the folder has everything reported again. A step's
    last line counts. The logs are read once, when this object is made.
    """

    def __init__(self, home: Home, experiment: str) -> None:
        self._dagster_log = home.dagster / "reported" / f"{experiment}.tsv"
        self._mlflow_log = home.mlflow / "reported" / f"{experiment}.tsv"
        self._in_dagster = _read_log(self._dagster_log)
        self._in_mlflow = _read_log(self._mlflow_log)

        self._home_root = str(home.root)
        self._mlflow_server = os.environ.get("MLFLOW_TRACKING_URI") or None
        # A user may have deleted a run or its model since. A server can't be asked that without importing MLflow.
        self._complete_runs = None if self._mlflow_server else complete_runs(home)

    def __contains__(self, artifact: Artifact) -> bool:
        stamp = self._stamp(artifact)
        in_dagster = self._in_dagster.get(artifact.manifest.name, _NOT_REPORTED)
        in_mlflow = self._in_mlflow.get(artifact.manifest.name, _NOT_REPORTED)
        if in_dagster.stamp != stamp or in_mlflow.stamp != stamp + _MLFLOW_LAYOUT:
            return False

        if in_mlflow.mlflow_run and self._complete_runs is not None:
            return in_mlflow.mlflow_run in self._complete_runs
        return True

    def is_in_dagster(self, artifact: Artifact) -> bool:
        """Say whether this artifact is the build that Dagster shows for its step."""
        return self._in_dagster.get(artifact.manifest.name, _NOT_REPORTED).stamp == self._stamp(artifact)

    @property
    def names_in_dagster(self) -> list[str]:
        """Dagster has been told of a build of each of the steps with these names."""
        return [name for name, report in self._in_dagster.items() if report.stamp]

    def add(self, artifact: Artifact, mlflow_run: str | None) -> None:
        """Record that Dagster and MLflow have both been told of an artifact."""
        self._append(artifact.manifest.name, _Report(self._stamp(artifact), mlflow_run or ""))

    def forget(self, name: str) -> None:
        """Record that Dagster now shows the step `name` as under way or failed, whatever it showed before."""
        self._append(name, _NOT_REPORTED)

    def _append(self, step_name: str, report: _Report) -> None:
        for path, stamp in ((self._dagster_log, report.stamp), (self._mlflow_log, report.stamp + _MLFLOW_LAYOUT)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as log:
                log.write(f"{step_name}\t{stamp}\t{report.mlflow_run}\n")

    def _stamp(self, artifact: Artifact) -> str:
        # Dagster and MLflow both show paths, so a home that has moved must report again.
        manifest = artifact.manifest
        return sha256_of_json([manifest.fingerprint, manifest.digest, self._mlflow_server, self._home_root])[:24]


def _read_log(path: Path) -> dict[str, _Report]:
    """Return the last report of each step, by the step's name. A damaged line is skipped."""
    if not path.exists():
        return {}

    reports = {}
    for line in path.read_text(errors="replace").splitlines():
        fields = line.split("\t")
        if len(fields) == 3:
            step_name, stamp, mlflow_run = fields
            reports[step_name] = _Report(stamp, mlflow_run)
    return reports
