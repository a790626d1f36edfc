"""What Dagster and MLflow have been told, so that a run can tell whether they lag without importing them."""

import os
from pathlib import Path

from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.tracking.mlflow_internals import whole_runs


class Reported:
    """A log in each view's folder, so that deleting a view has it rebuilt. An asset's last line counts."""

    def __init__(self, home: Home, experiment: str) -> None:
        self._paths = [view / "reported" / f"{experiment}.tsv" for view in (home.dagster, home.mlflow)]
        self._dagster, self._mlflow = map(_read, self._paths)
        server = os.environ.get("MLFLOW_TRACKING_URI") or None
        self._place = [server, str(home.root)]  # both views show paths
        self._runs = None if server else whole_runs(home)

    def __contains__(self, artifact: Artifact) -> bool:
        stamp, name = self._stamp(artifact), artifact.manifest.name
        (in_dagster, _), (in_mlflow, run) = (log.get(name, ("", "")) for log in (self._dagster, self._mlflow))
        return stamp == in_dagster == in_mlflow and (not run or self._runs is None or run in self._runs)

    def is_in_dagster(self, artifact: Artifact) -> bool:
        """Whether it is the build that Dagster shows."""
        return self._dagster.get(artifact.manifest.name, ("", ""))[0] == self._stamp(artifact)

    def add(self, artifact: Artifact, mlflow_run: str | None) -> None:
        self._append(artifact.manifest.name, self._stamp(artifact), mlflow_run or "")

    def forget(self, name: str) -> None:
        """For a step that Dagster now shows as under way or failed, whatever it showed before."""
        self._append(name, "", "")

    def _append(self, *fields: str) -> None:
        for path in self._paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as log:
                log.write("\t".join(fields) + "\n")

    def _stamp(self, artifact: Artifact) -> str:
        return sha256_of_json([artifact.manifest.fingerprint, artifact.manifest.digest, *self._place])[:24]


def _read(path: Path) -> dict[str, tuple[str, str]]:
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return {fields[0]: (fields[1], fields[2]) for line in lines if len(fields := line.split("\t")) == 3}
