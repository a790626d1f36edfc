"""Hugging Face's download cache is read here, and kept fit for machines that have no network.

The cache has a *snapshot* for each commit of a model, with those of its files that were asked for. A *ref* says which
commit a branch or a tag stood for. Craftline asks for files by commit, which by itself writes no ref.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

log = logging.getLogger(__name__)

_SMALL_SUFFIXES = (".json", ".jinja", ".model", ".txt")  # of a model's settings and its tokenizer


def downloaded_file(model: str, revision: str | None, name: str) -> Path | None:
    """Return the path of one of a hub model's files, if it is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(model, name, revision=revision)
    except ValueError:  # not a possible hub name
        return None
    return Path(path) if isinstance(path, str) else None


def downloaded_folder(model: str, revision: str | None) -> Path | None:
    """Return the snapshot of a hub model at a commit or a ref, or None if it has not been downloaded."""
    config_path = downloaded_file(model, revision, "config.json")
    return config_path.parent if config_path else None


def snapshots_for(model: str, revision: str) -> list[Path]:
    """Return the snapshots that a revision may have stood for when it was downloaded.

    That is the one which the cache knows it by. If `main` has no ref, it is those with no other ref, and of them those
    with weights if any has.
    """
    from huggingface_hub import constants

    snapshot = downloaded_folder(model, revision)
    if snapshot:
        return [snapshot]
    if revision != "main":
        return []

    repository = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    named_commits = {ref.read_text().strip() for ref in repository.glob("refs/**/*") if ref.is_file()}
    snapshots = sorted(config_path.parent for config_path in repository.glob("snapshots/*/config.json"))
    unnamed = [snapshot for snapshot in snapshots if snapshot.name not in named_commits]
    return [snapshot for snapshot in unnamed if any(snapshot.glob("*.safetensors"))] or unnamed


def follow_branch(model: str, branch: str, commit: str, files: Sequence[str], earlier: Collection[Path]) -> None:
    """Give the snapshot of a branch's `commit` what its `earlier` snapshots have, and then move the branch's ref to it.

    So a machine with no network that could load the model still can. `files` are all that the commit has on the hub.
    One whose content has not changed is linked, and not downloaded again.
    """
    from huggingface_hub import hf_hub_download

    earlier_files = {
        path.relative_to(snapshot).as_posix()
        for snapshot in earlier
        if snapshot.name != commit
        for path in snapshot.rglob("*")
    }
    missing = [name for name in _successors(earlier_files, files) if not downloaded_file(model, commit, name)]
    if missing:
        log.warning("%s has moved to revision %s. Any file that has changed is downloaded now.", model, commit)
    for name in missing:
        hf_hub_download(model, name, revision=commit)

    snapshot = downloaded_folder(model, branch)
    if snapshot is None or snapshot.name != commit:
        with suppress(OSError):  # a lab's shared cache may be read-only
            hf_hub_download(model, "config.json", revision=branch)


def _successors(earlier_files: Collection[str], files: Sequence[str]) -> list[str]:
    """Return those of a commit's files that take the place of earlier ones, which may have been split or renamed."""
    if set(earlier_files) <= {"config.json"}:  # the model was only ever planned with
        return []

    had_weights = any(_is_weights(name) for name in earlier_files)
    successors = []
    for name in files:
        path = PurePosixPath(name)
        is_small = len(path.parts) == 1 and path.suffix in _SMALL_SUFFIXES
        if name in earlier_files or is_small or (had_weights and _is_weights(name)):
            successors.append(name)
    return successors


def _is_weights(name: str) -> bool:
    """Say whether a file holds weights that transformers loads, whole or as one shard."""
    return name.startswith("model") and name.endswith(".safetensors") and "/" not in name
