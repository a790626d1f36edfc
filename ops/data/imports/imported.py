"""The `imported` asset is one shard of episodes, built from NPZ files, a Minari dataset or a recorded game.

A *shard* is one piece of a dataset. `craftline import` has already checked the files and written the shard's *recipe*,
which lists those to read. A *label* is a model's hidden state for one step, which NPZ files may hold. An episode is
*cut* if its data stops before it ends.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.imports.catalogue import locate_unchanged
from ops.data.imports.rollouts import Columns, NpzRollout, read_rollout
from ops.data.imports.settings import STARTS, TEXTS, ImportRecipe, MinariRecipe, RecordedRecipe, SourceFile
from ops.envs.settings import CRAFTAX_GAMES
from ops.job import Job
from ops.llm.labels.stored_labels import LabelWriter
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.observations import PackedObservations
from resources.store.trajectories import End, Episode, TrajectoryWriter, summarise_shard


class _EpisodeRows(NamedTuple):
    """These are the rows of one episode, gathered from one or more NPZ files."""

    columns: Columns
    last_observation: PackedObservations | None  # from after the last action, if the files hold it


def build(job: Job[ImportRecipe]) -> Summary:
    """Write one imported shard, from whichever kind of source its recipe names."""
    recipe = job.recipe
    if isinstance(recipe, RecordedRecipe):
        from ops.data.recording.game import write_shard  # only this needs JAX

        return write_shard(recipe.game, job.output, job.execution.device)

    writer = TrajectoryWriter(job.output, recipe.environment, recipe.codec, recipe.action_count)
    if isinstance(recipe, MinariRecipe):
        return _write_from_minari(job, recipe, writer)
    return _write_from_npz(job, writer)


def _write_from_minari(job: Job[ImportRecipe], recipe: MinariRecipe, writer: TrajectoryWriter) -> Summary:
    from ops.data.imports.from_minari import MinariSource  # only this needs Minari

    dataset = MinariSource(locate_unchanged(recipe.files[0], job.locations), replays=recipe.has_starts)
    numbers = range(*recipe.episodes)
    for episode in dataset.episodes(numbers):
        writer.add(episode)
    if recipe.has_starts:
        (job.output / STARTS).write_text(json.dumps(dataset.reset_arguments(numbers)))
    return summarise_shard(writer.close())


def _write_from_npz(job: Job[ImportRecipe], writer: TrajectoryWriter) -> Summary:
    """Write the episodes, with the hidden states and the texts that came with them."""
    recipe = job.recipe
    text_schema = pa.schema(dict.fromkeys(recipe.texts, pa.string()))
    label_writer = None
    text_writer = None

    with ExitStack() as stack, job.progress(recipe.steps, "steps") as advance:
        if recipe.label_width:
            label_writer = stack.enter_context(closing(LabelWriter(job.output, recipe.label_width)))
        if recipe.texts:
            text_writer = stack.enter_context(pq.ParquetWriter(job.output / TEXTS, text_schema))

        for rows in _episodes_of_shard(recipe, job.locations):
            writer.add(_to_episode(rows, recipe))
            if label_writer:
                labels = rows.columns["hidden_state"]
                is_present = np.count_nonzero(labels, axis=1) > 0  # the files mark a missing label with zeros
                label_writer.append(is_present, labels[is_present])
            if text_writer:
                text_writer.write_table(pa.table({key: rows.columns[key] for key in recipe.texts}, text_schema))
            advance(len(rows.columns["action"]))

    summary = summarise_shard(writer.close())
    if label_writer:
        summary["missing_labels"] = label_writer.missing
    return summary


def _episodes_of_shard(recipe: ImportRecipe, locations: Locations) -> Iterator[_EpisodeRows]:
    """Yield the episodes that end in the shard's own files. Those that end in earlier files are another shard's."""
    open_episodes: dict[int, list[Columns]] = {}
    for number, source in enumerate(recipe.files):
        rollout = read_rollout(locate_unchanged(source, locations), with_labels=recipe.label_width is not None)
        for episode in _episodes_ending_in(rollout, source, _with_blank_columns(rollout, recipe), open_episodes):
            if number >= recipe.first_own:
                yield episode


def _with_blank_columns(rollout: NpzRollout, recipe: ImportRecipe) -> Columns:
    """Return the file's columns, with blanks for the labels or texts that only other files of its shard have."""
    blanks: Columns = {key: np.full(len(rollout), None) for key in recipe.texts}
    if recipe.label_width:
        blanks["hidden_state"] = np.zeros((len(rollout), recipe.label_width), np.float32)
    return blanks | rollout.columns


def _episodes_ending_in(
    rollout: NpzRollout, source: SourceFile, columns: Columns, open_episodes: dict[int, list[Columns]]
) -> Iterator[_EpisodeRows]:
    """Yield the episodes that end in this file, or are cut at its end.

    `open_episodes` has, by environment, the pieces of the episode that earlier files left unfinished. It is updated.
    """
    keeps_last_observations = rollout.keeps_last_observations(source.num_envs)
    for env in range(source.num_envs):
        env_rows = np.arange(source.first_row + env, len(rollout), source.num_envs)
        episode_starts = np.flatnonzero(columns["done"][env_rows]) + 1
        for rows in np.split(env_rows, episode_starts):
            if len(rows) == 0:
                continue
            open_episodes.setdefault(env, []).append({key: column[rows] for key, column in columns.items()})
            is_done = columns["done"][rows[-1]]
            if not is_done and source.is_continued:
                continue

            last_observation = None
            if rollout.next_observations and (keeps_last_observations or not is_done):
                last_observation = rollout.next_observations.take(rows[-1:])
            yield _EpisodeRows(_join(open_episodes.pop(env)), last_observation)


def _join(pieces: list[Columns]) -> Columns:
    joined = {}
    for key in pieces[-1]:
        joined[key] = np.concatenate([piece[key] for piece in pieces])
    return joined


def _to_episode(rows: _EpisodeRows, recipe: ImportRecipe) -> Episode:
    """Return the rows as an episode. If its last observation is unknown, the one before is repeated."""
    columns = rows.columns
    observations = PackedObservations(columns["bits"], columns["values"])
    last_observation = rows.last_observation or observations.take(slice(-1, None))
    return Episode(
        observations=recipe.codec.unpack(PackedObservations.join([observations, last_observation])),
        actions=columns["action"],
        rewards=columns["reward"],
        log_probs=columns["log_prob"],
        end=_ending_of(columns, recipe.environment),
        key=None,
        last_is_repeated=rows.last_observation is None,
    )


def _ending_of(columns: Columns, environment: str) -> End:
    if not columns["done"][-1]:
        return "cut"
    if columns["is_truncated"][-1]:
        return "truncated"
    # Craftax's files don't mark a time-out, but an episode's length shows it.
    if environment in CRAFTAX_GAMES and len(columns["action"]) == CRAFTAX_GAMES[environment].time_limit:
        return "truncated"
    return "terminated"
