"""An artifact's `manifest.json` says what it is, what it was made from and by, and the checksum of each file.

A *step* builds one partition of an asset from settings called its *recipe*, and the folder that it builds is an
*artifact*. The artifact's *fingerprint* is a hash of the recipe, the code's version and the inputs' fingerprints. Its
*digest* is a hash of its files.
"""

import functools
import json
import os
import platform
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from resources.errors import BadInput, Damage
from resources.files import list_folder, sha256_of_file, sha256_of_json, write_record
from resources.runtime.hardware import devices_in_use, processor_name

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

# A manifest records the versions of these libraries, in this order.
LIBRARIES = (
    "craftline",
    "craftax",
    "flax",
    "jax",
    "jaxlib",
    "numpy",
    "optax",
    "polars",
    "safetensors",
    "torch",
    "transformers",
    "zarr",
    "envpool",
    "gymnasium",
    "tokenizers",
    "vllm",
)

Summary = dict[str, int | float | str | None]
"""A `Summary` holds the few figures that a step reports about what it has built."""


def step_name(asset: str, partition: str | None) -> str:
    """Return a step's name as users see it, such as `ppo_policy` or `trajectories[3]`."""
    return asset if partition is None else f"{asset}[{partition}]"


def split_step_name(name: str) -> tuple[str, str | None]:
    """Return the asset and the partition that `step_name` made a name from."""
    asset, bracket, partition = name.removesuffix("]").partition("[")
    if not bracket:
        return asset, None
    return asset, partition


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArtifactRef(_Frozen):
    """An `ArtifactRef` names one build: the fingerprint says what was asked for, and the digest what came out."""

    asset: str
    partition: str | None
    fingerprint: str
    digest: str

    @property
    def name(self) -> str:
        """Users know the step that built it by this name, such as `trajectories[3]`."""
        return step_name(self.asset, self.partition)


class FileEntry(_Frozen):
    """A `FileEntry` is the size, in bytes, and the checksum that a file must have."""

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        """Measure and hash the file at `path`."""
        return cls(size=path.stat().st_size, sha256=sha256_of_file(path))


class CheckResult(_Frozen):
    """A `CheckResult` is the outcome of one check that was run on an artifact as it was built."""

    name: str
    problem: str | None  # None if it passed


class Provenance(_Frozen):
    """`Provenance` records which code, libraries and machine built an artifact."""

    libraries: dict[str, str]  # the version of each
    git_commit: str | None
    host: str
    dagster_run_id: str | None
    slurm_job_id: str | None = None
    devices: dict[str, str] = {}  # of each framework that its process had used
    processor: str | None = Field(None, exclude_if=lambda processor: processor is None)  # its model and its cores


class Timings(_Frozen):
    """`Timings` records how long a build took in all its attempts, and when it would have begun had they been one."""

    started: float  # Unix time
    seconds: float


class GameSample(_Frozen):
    """A `GameSample` sums up a little seeded random play, to show later whether the game has changed.

    Each list has a number for each *world*, which is one fixed start of the game.
    """

    observations: list[float]  # summed with fixed random weights, as are the rewards
    rewards: list[float]
    ends: list[int]  # N if it terminated at step N, -N if it was truncated there, or else 0


class Manifest(ArtifactRef):
    """A `Manifest` describes one artifact in full. It is stored in the artifact's folder, with its own checksum."""

    format: int = FORMAT_VERSION
    code_version: int  # of the asset's code. Raising it changes the fingerprint
    settings: dict[str, Any]  # the step's recipe, as JSON
    locations: dict[str, str]  # where the models and modules that the recipe names were found
    inputs: tuple[ArtifactRef, ...]
    files: dict[str, FileEntry]
    summary: Summary
    checks: tuple[CheckResult, ...] = ()
    games: dict[str, GameSample] = Field({}, exclude_if=lambda games: not games)  # those that Craftline doesn't ship
    provenance: Provenance
    timings: Timings

    @property
    def ref(self) -> ArtifactRef:
        """Other manifests list this artifact among their inputs by this reference."""
        return ArtifactRef(asset=self.asset, partition=self.partition, fingerprint=self.fingerprint, digest=self.digest)

    def write(self, folder: Path) -> None:
        """Write this manifest into an artifact's folder. `write_record` adds the checksum that `read` checks."""
        write_record(folder / MANIFEST, self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest in an artifact's folder. Raise `Damage` if it is missing or has been altered."""
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            checksum = content.pop("checksum")
            is_intact = checksum == sha256_of_json(content)
        except FileNotFoundError as error:
            raise Damage(path, "is missing") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damage(path, "is not a readable manifest") from error
        if not is_intact:
            raise Damage(path, "does not match its checksum")

        if content["format"] > FORMAT_VERSION:
            raise BadInput(
                f"{path} has store format {content['format']}, and this Craftline reads up to "
                f"{FORMAT_VERSION}. Upgrade Craftline.",
                file=path,
                field="format",
            )
        return cls.model_validate(content)


def list_files(folder: Path) -> dict[str, FileEntry]:
    """Measure and hash every file under a folder, by its name there. Leftovers such as `.DS_Store` don't count."""
    files = [path for path in list_folder(folder, "**/*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): FileEntry.of(path) for path in files}


def content_digest(files: dict[str, FileEntry]) -> str:
    """Return the digest of an artifact that has these files."""
    return sha256_of_json({name: entry.sha256 for name, entry in files.items()})


def inputs_digest(inputs: Iterable[ArtifactRef]) -> str:
    """Hash the content of a step's inputs, to tell apart attempts at one step that were made on different bytes."""
    return sha256_of_json([ref.digest for ref in inputs])[:16]


def current_provenance(dagster_run_id: str | None) -> Provenance:
    """Describe the code, libraries and machine that are running now."""
    return Provenance(
        libraries=library_versions(),
        git_commit=_git_commit(),
        host=socket.gethostname(),
        dagster_run_id=dagster_run_id,
        slurm_job_id=os.environ.get("SLURM_JOB_ID"),
        devices=devices_in_use(),
        processor=processor_name(),
    )


def changed_libraries(recorded: Provenance) -> dict[str, str]:
    """Return the recorded version of each library that is now installed in another version."""
    installed = library_versions()
    return {name: version for name, version in recorded.libraries.items() if installed.get(name, version) != version}


@functools.cache
def library_versions() -> dict[str, str]:
    """Return the versions of Python and of those `LIBRARIES` that are installed, without importing any."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # some are extras
            versions[name] = metadata.version(name)
    return versions


@functools.cache
def _git_commit() -> str | None:
    """Return Craftline's own commit, ending in `-dirty` if the checkout has edits. A plain wheel has none."""
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():  # pip records the commit if it installed from a repository
        origin = json.loads(metadata.distribution("craftline").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")

    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:  # git is not installed
        return None
