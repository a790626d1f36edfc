"""`craftline export` writes shards in another tool's format, to a folder that appears only when it is whole.

A *shard* is one piece of the dataset, with a number of episodes. A `ShardView` reads one together with what was made
from it, such as its returns and its *labels*, which are a model's hidden states.
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ops.data.views import AnnotatedEpisode, ShardView
from resources.errors import BadInput
from resources.files import user_path, write_json
from resources.runtime.progress import Advance, progress_bar


class MinariLocation(NamedTuple):
    """Minari finds a dataset by the folder that holds all its datasets, and the dataset's id within that."""

    root: Path
    dataset_id: str  # with any namespace


def export_shards(views: Sequence[ShardView], export_format: str, folder: Path) -> None:
    """Write the shards to a new or empty folder, as `minari`, `npz` or `parquet`, with a note of their origin."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise BadInput(f"{folder} is in use. Give --output a new or empty folder.", file=folder, field="output")
    if export_format == "npz" and len({_label_width(view) for view in views}) > 1:
        raise BadInput("These shards differ in their hidden states, so they can't share NPZ files. Export them apart.")

    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise BadInput(
            f"{folder} can't be written ({error.strerror}). Change --output.", file=folder, field="output"
        ) from error

    try:
        _write_episodes(views, export_format, draft, minari_location(folder).dataset_id)
        sources = [artifact.manifest.ref.model_dump() for view in views for artifact in view.artifacts]
        write_json(draft / "craftline.json", {"gamma": views[0].gamma, "reward": views[0].reward, "artifacts": sources})
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def minari_location(folder: Path) -> MinariLocation:
    """Return how Minari would find a dataset in this folder: under its own root if it lies there, else its parent."""
    root = user_path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets")
    if root not in folder.parents:
        root = folder.parent
    return MinariLocation(root, folder.relative_to(root).as_posix())


def _write_episodes(views: Sequence[ShardView], export_format: str, draft: Path, minari_id: str) -> None:
    """Call the format's writer. Each is imported only when it is needed, since their libraries are slow to load."""
    # An imported shard may know only of the actions that were taken in it.
    example = max(views, key=lambda view: view.shard.action_count)

    with progress_bar("export", sum(view.shard.steps for view in views), "steps") as advance:
        episodes = _read_episodes(views, advance)
        if export_format == "minari":
            from ops.data.exports.to_minari import write_minari

            write_minari(episodes, example, draft, minari_id)
        elif export_format == "npz":
            from ops.data.exports.to_npz import write_npz

            write_npz(episodes, example, draft)
        else:
            from ops.data.exports.to_parquet import write_parquet

            write_parquet(episodes, draft)


def _read_episodes(views: Sequence[ShardView], advance: Advance) -> Iterator[AnnotatedEpisode]:
    for view in views:
        # A view caches what it reads. That of a copy is freed before the next shard.
        for annotated in replace(view).episodes():
            yield annotated
            advance(len(annotated.episode))


def _label_width(view: ShardView) -> int | None:
    return view.labels.vectors.shape[1] if view.labels else None
