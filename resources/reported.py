"""What Dagster and MLflow have been told, so that a run can tell whether they lag without importing them."""

import os

from resources.files import sha256_of_json
from resources.home import Home
from resources.store.artifact import Artifact


class Reported:
    """A log in each view's folder, so that deleting a view has it rebuilt. An asset's last line counts."""

    def __init__(self, home: Home, experiment: str) -> None:
        self._paths = [view / "reported" / f"{experiment}.tsv" for view in (home.dagster, home.mlflow)]
        texts = [path.read_text(errors="replace") if path.exists() else "" for path in self._paths]
        self._logs = [dict(line.partition("\t")[::2] for line in text.splitlines()) for text in texts]

    def __contains__(self, artifact: Artifact) -> bool:
        return all(log.get(artifact.manifest.name) == _stamp(artifact) for log in self._logs)

    def add(self, artifact: Artifact) -> None:
        for path in self._paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as log:
                log.write(f"{artifact.manifest.name}\t{_stamp(artifact)}\n")


def _stamp(artifact: Artifact) -> str:
    tracker = os.environ.get("MLFLOW_TRACKING_URI") or None
    return sha256_of_json([artifact.manifest.fingerprint, artifact.manifest.digest, tracker])[:24]
