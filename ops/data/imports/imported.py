"""The `imported` asset: one shard of episodes, rebuilt from time-major files, a Minari dataset or a recorded game."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.imports.catalogue import unchanged_file
from ops.data.imports.rollouts import Columns, Rollout, read_rollout
from ops.data.imports.settings import STARTS, TEXTS, ImportRecipe, MinariRecipe, RecordedRecipe, Source
from ops.envs.settings import GAMES
from ops.job import Job
from ops.llm.labels.stored_labels import LabelWriter
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.observations import Packed
from resources.store.trajectories import End, Episode, TrajectoryWriter, summary_of

EpisodeColumns = tuple[Columns, Packed | None]
"""An episode's steps, and its last observation if the files hold it."""


def build(job: Job[ImportRecipe]) -> Summary:
    if isinstance(job.recipe, RecordedRecipe):
        from ops.data.recording.game import write_game  # only this needs JAX

        return write_game(job.recipe.game, job.output, job.execution.device)
    recipe = job.recipe
    writer = TrajectoryWriter(job.output, recipe.environment, recipe.codec, recipe.action_count)
    if isinstance(recipe, MinariRecipe):
        from ops.data.imports.from_minari import MinariSource

        dataset = MinariSource(unchanged_file(recipe.files[0], job.locations), replays=recipe.has_starts)
        for episode in dataset.episodes(range(*recipe.episodes)):
            writer.add(episode)
        if recipe.has_starts:
            (job.output / STARTS).write_text(json.dumps(dataset.starts(range(*recipe.episodes))))
        return summary_of(writer.close())
    with ExitStack() as stack, job.progress(recipe.steps, "steps") as advance:
        labels = (
            stack.enter_context(closing(LabelWriter(job.output, recipe.label_width))) if recipe.label_width else None
        )
        schema = pa.schema(dict.fromkeys(recipe.texts, pa.string()))
        texts = stack.enter_context(pq.ParquetWriter(job.output / TEXTS, schema)) if recipe.texts else None
        for columns, last in _episode_columns(recipe, job.locations):
            writer.add(_episode(columns, last, recipe))
            if labels:
                is_present = np.count_nonzero(columns["hidden_state"], axis=1) > 0  # zeros marked a failure
                labels.append(is_present, columns["hidden_state"][is_present])
            if texts:
                texts.write_table(pa.table({key: columns[key] for key in recipe.texts}, schema))
            advance(len(columns["action"]))
    return summary_of(writer.close()) | ({"missing_labels": labels.missing} if labels else {})


def _episode_columns(recipe: ImportRecipe, locations: Locations) -> Iterator[EpisodeColumns]:
    unfinished: dict[int, list[Columns]] = {}
    for number, source in enumerate(recipe.files):
        rollout = read_rollout(unchanged_file(source, locations), with_labels=recipe.label_width is not None)
        for episode in _finish(rollout, source, _columns(rollout, recipe), unfinished):
            if number >= recipe.first_own:
                yield episode


def _columns(rollout: Rollout, recipe: ImportRecipe) -> Columns:
    """A file without labels or texts can share a shard with files that have them."""
    lacking: Columns = {key: np.full(len(rollout), None) for key in recipe.texts}
    if recipe.label_width:
        lacking["hidden_state"] = np.zeros((len(rollout), recipe.label_width), np.float32)
    return lacking | rollout.columns


def _finish(
    rollout: Rollout, source: Source, columns: Columns, unfinished: dict[int, list[Columns]]
) -> Iterator[EpisodeColumns]:
    """The episodes that end in this file. The beginnings of the others are left in `unfinished`."""
    keeps_last = rollout.keeps_last_observations(source.num_envs)
    for env in range(source.num_envs):
        rows = np.arange(source.first_row + env, len(rollout), source.num_envs)
        for part in filter(len, np.split(rows, np.flatnonzero(columns["done"][rows]) + 1)):
            unfinished.setdefault(env, []).append({key: column[part] for key, column in columns.items()})
            is_done = columns["done"][part[-1]]
            if is_done or not source.is_continued:
                pieces = unfinished.pop(env)
                last = rollout.following.take(part[-1:]) if rollout.following and (keeps_last or not is_done) else None
                yield {key: np.concatenate([piece[key] for piece in pieces]) for key in columns}, last


def _episode(columns: Columns, last: Packed | None, recipe: ImportRecipe) -> Episode:
    seen, game = Packed(columns["bits"], columns["values"]), GAMES.get(recipe.environment)
    is_late = columns["is_late"][-1] or (game and len(columns["action"]) == game.time_limit)
    end: End = "truncated" if is_late else "terminated"
    return Episode(
        observations=recipe.codec.unpack(Packed.join([seen, last or seen.take(slice(-1, None))])),
        actions=columns["action"],
        rewards=columns["reward"],
        log_probs=columns["log_prob"],
        end=end if columns["done"][-1] else "cut",
        key=None,
        last_is_repeated=last is None,
    )
