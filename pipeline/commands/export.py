"""`craftline export`: written beside its folder, which appears only when it is whole."""

import importlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ops.data.views import AnnotatedEpisode, ShardView
from resources.errors import BadInput
from resources.files import user_path, write_json
from resources.runtime.progress import Advance, progress_bar


def export_shards(views: Sequence[ShardView], form: str, folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise BadInput(f"{folder} is in use. Give --output a new or empty folder.", file=folder, field="output")
    if form == "npz" and len({view.labels and view.labels.vectors.shape[1] for view in views}) > 1:
        raise BadInput("These shards differ in their hidden states, so they can't share NPZ files. Export them apart.")
    like = max(views, key=lambda view: view.shard.action_count)  # files may show only the actions that were taken
    writer = importlib.import_module(f"ops.data.exports.to_{form}")
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise BadInput(
            f"{folder} can't be written ({error.strerror}). Change --output.", file=folder, field="output"
        ) from error
    try:
        with progress_bar("export", sum(view.shard.steps for view in views), "steps") as advance:
            writer.write(_episodes(views, advance), like, draft, minari_place(folder)[1])
        sources = [artifact.manifest.ref.model_dump() for view in views for artifact in view.artifacts]
        write_json(draft / "craftline.json", {"gamma": views[0].gamma, "reward": views[0].reward, "artifacts": sources})
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def minari_place(folder: Path) -> tuple[Path, str]:
    """The folder of Minari's datasets that this one would be in, and its id there, with any namespace."""
    root = user_path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets")
    root = root if root in folder.parents else folder.parent
    return root, folder.relative_to(root).as_posix()


def _episodes(views: Sequence[ShardView], advance: Advance) -> Iterator[AnnotatedEpisode]:
    for view in views:
        # A copy, so that what it reads is freed before the next shard.
        for annotated in replace(view).episodes():
            yield annotated
            advance(len(annotated.episode))
