"""The home is one folder that holds the store, Dagster's history, MLflow's database and small records.

A *step* builds one partition of an asset, and the *store* keeps its output, an *artifact*. A *plan* lists an
experiment's steps. A *bundle* is an experiment and its artifacts, packed in one file to be shared.
"""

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

PAGES_ROUTE = "/craftline"
"""`craftline ui` serves its own pages here, beside Dagster's. Links to them have no host, so any port will do."""


@dataclass(frozen=True)
class Record:
    """A `Record` is a small JSON file of something that Craftline remembers. Losing one loses no data."""

    path: Path

    def read(self) -> dict[str, Any]:
        """Return the record's entries. It has none if its file is absent or damaged."""
        try:
            return read_record(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError:
            log.warning("Ignoring %s, which is damaged. The next run writes it again.", self.path)
            return {}

    def update(self, entries: dict[str, Any]) -> None:
        """Add or replace entries. The file is written only if that changes it."""
        stored = self.read()
        updated = stored | entries
        if updated != stored:
            write_record(self.path, updated, indent=None)  # indenting a large plan takes ten times as long


@dataclass(frozen=True)
class Home:
    """A `Home` says where each thing in the home's folder is. Asking for a path doesn't create it."""

    root: Path

    @classmethod
    def at(cls, folder: Path | str | None = None) -> Self:
        """Return the home in `folder`, or else in `CRAFTLINE_HOME`, or else in `./.craftline`. Nothing is created."""
        root = user_path(folder or os.environ.get("CRAFTLINE_HOME") or ".craftline", field="home")
        if root.is_file():
            raise BadInput(f"The home {root} is a file. Give --home a folder instead.", file=root, field="home")
        return cls(root)

    @property
    def store(self) -> ArtifactStore:
        """The store holds the artifacts, the progress of unfinished steps, and the caches."""
        return ArtifactStore(self.root)

    # --- Dagster and MLflow ---

    @property
    def dagster(self) -> Path:
        """Dagster's instance keeps its history in this folder."""
        return self.root / "dagster"

    @property
    def mlflow(self) -> Path:
        """MLflow's database and files are in this folder."""
        return self.root / "mlflow"

    @property
    def mlflow_database(self) -> Path:
        """MLflow's SQLite database has this path, which is safe to put in a URL."""
        return self.url_safe_root / "mlflow" / "mlflow.db"

    @property
    def mlflow_files(self) -> Path:
        """MLflow keeps its runs' files in this folder, whose path is safe to put in a URL."""
        return self.url_safe_root / "mlflow" / "artifacts"

    @property
    def tracking_records(self) -> Path:
        """Models' addresses and the home's id are in this folder, since they must outlast MLflow's database."""
        return self.root / "tracking"

    @property
    def tracking_uri(self) -> str:
        """MLflow is reached at `MLFLOW_TRACKING_URI` if that is set, and otherwise in the home's database."""
        return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.mlflow_database}"

    @property
    def url_safe_root(self) -> Path:
        """The root can be reached by this path in a URL, into which Dagster and MLflow put paths without quoting them.

        If the root's own path would be misread there, this is a link to it, which is made in the user's cache.
        """
        if not any(character in str(self.root) for character in "%?#"):
            return self.root

        link = cache_folder() / "homes" / sha256_of_json(str(self.root))[:16]
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(self.root)
        return link

    # --- Plans and models ---

    @property
    def models(self) -> Record:
        """A record remembers what each model's name last resolved to, so that planning can be done offline."""
        return Record(self.root / "models.json")

    def last_plan(self, experiment: str) -> Record:
        """Return the record of the last plan under an experiment's name, which `LastPlan` reads."""
        return Record(self.root / "plans" / f"{experiment}.json")

    def experiments(self) -> list[str]:
        """Return the names of the experiments that have a last plan, in order."""
        return sorted(path.stem for path in list_folder(self.root / "plans", "*.json"))

    @property
    def runs(self) -> Path:
        """Every run's settings are kept in this folder, which `KeptRun` reads."""
        return self.root / "runs"

    @property
    def copied_files(self) -> Path:
        """The user's files that runs have named are copied to this folder, under hashes of their content."""
        return self.runs / ".files"

    # --- What users have brought in ---

    def imports(self) -> list[str]:
        """Return the names that datasets have been imported under, in order."""
        return sorted(path.stem for path in list_folder(self.root / "imports", "*.json"))

    def catalogue(self, name: str) -> Path:
        """Return the file that lists an import's shards."""
        return self.root / "imports" / f"{name}.json"

    def bundle(self, name: str) -> Path:
        """Return the folder that has an imported bundle's experiment file, and its author's own files."""
        return self.root / "bundles" / name

    def recording(self, name: str) -> Path:
        """Return the folder that has the journals of a recording's games, and its examples."""
        return self.root / "recordings" / name

    # --- Work that runs elsewhere ---

    @property
    def jobs(self) -> Path:
        """Each SLURM job has a folder in this one, for its task and its logs."""
        return self.root / "jobs"

    @property
    def pending_steps(self) -> Path:
        """Steps are written to this folder, for a SLURM job or a queue worker to read and build."""
        return self.root / "orders"

    @property
    def queue(self) -> Path:
        """The labelling queue keeps its files in this folder."""
        return self.root / "queue"

    def server(self, experiment: str) -> Record:
        """Return the record that says where an experiment's label server listens, while it does."""
        return Record(self.root / "servers" / f"{experiment}.json")

    # --- Checks ---

    def require_present(self) -> None:
        """Refuse a home that doesn't exist."""
        if not self.root.is_dir():
            raise BadInput(f"There is no home at {self.root}. Name one with --home.", file=self.root, field="home")

    def require_writable(self) -> None:
        """Create the home if need be, and refuse it unless files can be written and locked in it."""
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
        """Refuse a file system that has no locks. The library filelock would go on without them, and not say so."""
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError as error:
            raise BadInput(
                f"The home {self.root} has no file locks ({error.strerror}). Ask for its file system to be mounted "
                "with flock, or choose another folder with --home or CRAFTLINE_HOME.",
                file=self.root,
                field="home",
            ) from error
