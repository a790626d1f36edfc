"""Which code, libraries and machine are running."""

import functools
import json
import os
import platform
import socket
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from resources.runtime.hardware import devices_in_use
from resources.store.manifest import Provenance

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
