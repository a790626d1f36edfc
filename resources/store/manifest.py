"""`manifest.json`: what an artifact is, what it was made from, and the checksum of each file."""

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
from resources.runtime.hardware import devices_in_use

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Summary = dict[str, int | float | str | None]


def step_name(asset: str, partition: str | None) -> str:
    return asset if partition is None else f"{asset}[{partition}]"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArtifactRef(_Frozen):
    """One build of an artifact: the fingerprint says what was asked for, the digest what came out."""

    asset: str
    partition: str | None
    fingerprint: str
    digest: str

    @property
    def name(self) -> str:
        return step_name(self.asset, self.partition)


class FileEntry(_Frozen):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(size=path.stat().st_size, sha256=sha256_of_file(path))


class CheckResult(_Frozen):
    name: str
    problem: str | None


class Provenance(_Frozen):
    libraries: dict[str, str]
    git_commit: str | None
    host: str
    dagster_run_id: str | None
    slurm_job_id: str | None = None
    devices: dict[str, str] = {}  # of each framework that its process had used


class Timings(_Frozen):
    started: float  # Unix time
    seconds: float


class GameSample(_Frozen):
    """How a game behaved in a little random play, with a number for each world."""

    observations: list[float]  # weighted sums
    rewards: list[float]
    ends: list[int]  # the step at which it terminated, minus that at which it was truncated, or else 0


class Manifest(ArtifactRef):
    format: int = FORMAT_VERSION
    code_version: int
    settings: dict[str, Any]
    locations: dict[str, str]
    inputs: tuple[ArtifactRef, ...]
    files: dict[str, FileEntry]
    summary: Summary
    checks: tuple[CheckResult, ...] = ()
    games: dict[str, GameSample] = Field({}, exclude_if=lambda games: not games)  # those that Craftline doesn't ship
    provenance: Provenance
    timings: Timings

    @property
    def ref(self) -> ArtifactRef:
        return ArtifactRef(asset=self.asset, partition=self.partition, fingerprint=self.fingerprint, digest=self.digest)

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            intact = content.pop("checksum") == sha256_of_json(content)
        except FileNotFoundError as error:
            raise Damage(path, "is missing") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damage(path, "is not a readable manifest") from error
        if not intact:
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
    files = filter(Path.is_file, list_folder(folder, "**/*"))
    return {path.relative_to(folder).as_posix(): FileEntry.of(path) for path in files}


def content_digest(files: dict[str, FileEntry]) -> str:
    return sha256_of_json({name: entry.sha256 for name, entry in files.items()})


def inputs_digest(inputs: Iterable[ArtifactRef]) -> str:
    """Tells apart attempts at one step that were made on different bytes."""
    return sha256_of_json([ref.digest for ref in inputs])[:16]


# Which code, libraries and machine are running.


LIBRARIES = (
    *("craftline", "craftax", "flax", "jax", "jaxlib", "numpy", "optax"),
    *("polars", "safetensors", "torch", "transformers", "zarr"),
    *("envpool", "gymnasium", "tokenizers", "vllm"),
)


def provenance(dagster_run_id: str | None) -> Provenance:
    return Provenance(
        libraries=library_versions(),
        git_commit=_git_commit(),
        host=socket.gethostname(),
        dagster_run_id=dagster_run_id,
        slurm_job_id=os.environ.get("SLURM_JOB_ID"),
        devices=devices_in_use(),
    )


def changed_libraries(then: Provenance) -> dict[str, str]:
    """With the versions that they had."""
    now = library_versions()
    return {name: version for name, version in then.libraries.items() if now.get(name, version) != version}


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # some are extras
            versions[name] = metadata.version(name)
    return versions


@functools.cache
def _git_commit() -> str | None:
    """Craftline's own commit, ending in `-dirty` if the checkout has edits. None for a plain wheel."""
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():
        origin = json.loads(metadata.distribution("craftline").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
