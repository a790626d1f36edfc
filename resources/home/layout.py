"""The home: one folder that holds the store, Dagster's history, MLflow's database and small records."""

import fcntl
import logging
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from resources.errors import BadInput
from resources.files import cache_folder, list_folder, read_record, sha256_of_json, user_path, write_record
from resources.store.store import ArtifactStore

log = logging.getLogger(__name__)

PAGES = "/craftline"
"""Where `craftline ui` serves its own pages, beside Dagster's. Links to them have no host, so any port will do."""


@dataclass(frozen=True)
class Record:
    """A small JSON file of what Craftline remembers. Losing one loses no data."""

    path: Path

    def read(self) -> dict[str, Any]:
        try:
            return read_record(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError:
            log.warning("Ignoring %s, which is damaged. The next run writes it again.", self.path)
            return {}

    def update(self, entries: dict[str, Any]) -> None:
        known = self.read()
        if known | entries != known:
            write_record(self.path, known | entries, indent=None)  # indenting a large plan takes ten times as long


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def at(cls, folder: Path | str | None = None) -> Self:
        """`folder`, else `CRAFTLINE_HOME`, else `./.craftline`. Nothing is created."""
        root = user_path(folder or os.environ.get("CRAFTLINE_HOME") or ".craftline", field="home")
        if root.is_file():
            raise BadInput(f"The home {root} is a file. Give --home a folder instead.", file=root, field="home")
        return cls(root)

    @property
    def store(self) -> ArtifactStore:
        return ArtifactStore(self.root)

    @property
    def dagster(self) -> Path:
        return self.root / "dagster"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"

    @property
    def mlflow_database(self) -> Path:
        return self.url_safe / "mlflow" / "mlflow.db"

    @property
    def mlflow_files(self) -> Path:
        return self.url_safe / "mlflow" / "artifacts"

    @property
    def tracking_uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.mlflow_database}"

    @property
    def url_safe(self) -> Path:
        """The root, or a link to it: Dagster and MLflow put paths into URLs without quoting them."""
        if not set(str(self.root)) & set("%?#"):
            return self.root
        link = cache_folder() / "homes" / sha256_of_json(str(self.root))[:16]
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(self.root)
        return link

    @property
    def models(self) -> Record:
        """What each model name last resolved to."""
        return Record(self.root / "models.json")

    def last_plan(self, experiment: str) -> Record:
        return Record(self.root / "plans" / f"{experiment}.json")

    def experiments(self) -> list[str]:
        """Those that have a last plan."""
        return sorted(path.stem for path in list_folder(self.root / "plans", "*.json"))

    def imports(self) -> list[str]:
        return sorted(path.stem for path in list_folder(self.root / "imports", "*.json"))

    def catalogue(self, name: str) -> Path:
        """The list of an import's shards."""
        return self.root / "imports" / f"{name}.json"

    def bundle(self, name: str) -> Path:
        """The folder of an imported bundle's experiment file, and of its author's own files."""
        return self.root / "bundles" / name

    def recording(self, name: str) -> Path:
        """The folder of its games' journals, and of its examples."""
        return self.root / "recordings" / name

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def pending_steps(self) -> Path:
        return self.root / "orders"

    @property
    def queue(self) -> Path:
        return self.root / "queue"

    def server(self, experiment: str) -> Record:
        """Where the experiment's label server listens, while it does."""
        return Record(self.root / "servers" / f"{experiment}.json")

    def require_present(self) -> None:
        if not self.root.is_dir():
            raise BadInput(f"There is no home at {self.root}. Name one with --home.", file=self.root, field="home")

    def require_writable(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root, buffering=0) as probe:
                probe.write(b"\0")
                self._require_locks(probe)
        except OSError as error:
            raise BadInput(
                f"The home {self.root} can't be written ({error.strerror}). "
                "Choose another folder with --home or CRAFTLINE_HOME.",
                file=self.root,
                field="home",
            ) from error

    def _require_locks(self, probe: IO[bytes]) -> None:
        """filelock would go on without them, and without a word."""
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError as error:
            raise BadInput(
                f"The home {self.root} has no file locks ({error.strerror}). Ask for its file system to be mounted "
                "with flock, or choose another folder with --home or CRAFTLINE_HOME.",
                file=self.root,
                field="home",
            ) from error
