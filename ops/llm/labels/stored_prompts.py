"""`StoredPrompts` reads a shard's prompts back, and `label_resumably` works through the distinct ones.

That saves its progress, so a half-finished shard carries on where it stopped.

A *shard* is one piece of the dataset. A prompt's *label* is the hidden state of a model, the *labeller*, after reading
it, and a *generation* is what the model writes for it. The `hidden_states` and `generations` assets call this with
their `Job`, which holds their inputs, their output folder and their saved progress.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.llm.labels.canaries import CANARY_COUNT, Window
from ops.llm.labels.labelling import Label, Labelling, canaries_of, generation_from_json, generation_to_json
from ops.llm.labels.settings import GENERATIONS, WRITINGS, LabellerSpec, LabelsRecipe
from ops.llm.text.settings import FRAMES, PROMPTS
from ops.randomness import evenly_spaced
from resources.errors import CraftlineError
from resources.models.labeller import Generation, Prompt
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.checkpoints import Checkpoints
from resources.store.tables import read_table, write_table
from resources.store.trajectories import Trajectories

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256  # of prompts that are read to find the distinct ones
_BATCHES_PER_PART = 4  # unless the back end has a `batches_at_once`


class StoredPrompts:
    """`StoredPrompts` are the prompts among a job's inputs, with their frames and generations, if they have any.

    Where the job also has a writer's texts, those take the prompts' place.

    Equal prompts are labelled once. `distinct_rows` has the first row of each distinct prompt, shortest text first, so
    that batches need little padding. `position_of_row` gives each row's position in `distinct_rows`.
    """

    def __init__(self, job: Job[Any], with_observations: bool) -> None:
        """Read the prompts, and find the distinct ones.

        With `with_observations`, each prompt that has no frame carries its observation, and is distinct if that is.
        """
        self._job = job
        self._with_observations = with_observations
        self._artifact = job.one("prompts")
        self._table = read_table(self._artifact, PROMPTS)
        for writings in job.all("writings"):
            self._table = self._table.with_columns(prompt=read_table(writings, WRITINGS)["text"])
        self._frames = StoredArray(self._artifact, FRAMES) if f"{FRAMES}/zarr.json" in self._artifact else None
        generations = job.all("generations")
        self._generations = read_table(generations[0], GENERATIONS) if generations else None

        first_rows = self._first_row_of_each_prompt()
        distinct_in_order = np.unique(first_rows)
        text_lengths = self._table["prompt"].str.len_chars().to_numpy()
        shortest_first = np.argsort(text_lengths[distinct_in_order], kind="stable")
        self.distinct_rows: np.ndarray = distinct_in_order[shortest_first]

        position_by_length = np.argsort(shortest_first)
        self.position_of_row: np.ndarray = position_by_length[np.searchsorted(distinct_in_order, first_rows)]

    def __len__(self) -> int:
        return len(self._table)

    @cached_property
    def trajectories(self) -> Artifact:
        """The prompts were written from this shard of trajectories, which must still be in the store."""
        [ref] = self._artifact.manifest.inputs
        trajectories = self._job.store.find_build(ref)
        if trajectories is None:
            raise CraftlineError(f"It needs {ref.name}, which is no longer in the store. Run the whole experiment.")
        return trajectories

    def take(self, rows: np.ndarray, with_observations: bool = False) -> list[Prompt]:
        """Return the prompts in these rows. `with_observations` adds observations to any that have no frames."""
        absent = [None] * len(rows)
        frames = absent if self._frames is None else self._frames[rows]
        wants_observations = self._frames is None and (with_observations or self._with_observations)
        observations = self._observations_at(rows) if wants_observations else absent

        generations: Sequence[Generation | None] = absent
        if self._generations is not None:
            stored = self._generations[rows].select("text", "tokens").iter_rows()
            generations = [Generation(text, tuple(tokens)) for text, tokens in stored]

        texts = self._table["prompt"].gather(rows)
        return [Prompt(*fields) for fields in zip(texts, frames, generations, observations, strict=True)]

    def windows(self, rows: np.ndarray, settings: LabellerSpec) -> dict[int, Window]:
        """Return the steps that it takes to write these rows' prompts again, by position in `rows`.

        There are none for prompts with no history and no frame, since those carry their one observation themselves.
        Nor are there any where the text came from a future or a writer, and so can't be written again.
        """
        if not settings.reads_present_prompts:
            return {}
        if not settings.history and not settings.reads_images:
            return {}

        windows = {}
        for position, (number, step) in enumerate(self._table[rows].select("episode", "step").iter_rows()):
            [episode] = self._shard.episodes(range(number, number + 1))
            start = max(step - settings.history, 0)
            observations = episode.observations[start : step + 1].reshape(step + 1 - start, -1)
            if settings.inputs == "image":  # no scene is made from them, so only their number matters
                observations = observations[:, :1]
            windows[position] = Window(observations.copy(), episode.actions[start:step], episode.rewards[start:step])
        return windows

    def write_generations(self, generations: Sequence[Generation]) -> None:
        """Write a generation for every row into the job's output, given one for each distinct prompt."""
        schema: dict[str, Any] = {"text": pl.String, "tokens": pl.List(pl.Int32)}
        records = [(generation.text, list(generation.tokens)) for generation in generations]
        distinct_table = pl.DataFrame(records, schema, orient="row")
        table = self._table.select("episode", "step").hstack(distinct_table[self.position_of_row])
        write_table(self._job.output / GENERATIONS, table)

    def _first_row_of_each_prompt(self) -> np.ndarray:
        """Return for each row the first row that has an equal prompt."""
        first_row_by_key: dict[str, int] = {}
        return np.array(
            [first_row_by_key.setdefault(prompt.key, row) for row, prompt in enumerate(self._all_prompts())]
        )

    def _all_prompts(self) -> Iterator[Prompt]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, len(self))
            yield from self.take(np.arange(start, stop))

    @cached_property
    def _shard(self) -> Trajectories:
        return Trajectories(self.trajectories)

    def _observations_at(self, rows: np.ndarray) -> np.ndarray:
        episodes, steps = self._table[rows].select("episode", "step").to_numpy().T
        return self._shard.observations_at(episodes, steps)


def part_size(labelling: Labelling, execution: ExecutionSettings) -> int:
    """Return how many prompts to give the back end at once: several batches, or one for each concurrent request."""
    if labelling.spec.is_in_process:
        batches = getattr(labelling.backend, "batches_at_once", _BATCHES_PER_PART)
    else:
        batches = execution.request_concurrency
    return execution.label_batch_size * batches


def label_resumably(
    job: Job[LabelsRecipe],
    prompts: StoredPrompts,
    compute: Callable[[Sequence[Prompt]], list[Label]],
    labelling: Labelling,
    unit: str,
) -> list[Label]:
    """Return a label for each of `prompts.distinct_rows`, going on from any that an earlier attempt saved.

    `compute` is `labelling.label` or `labelling.generate`, and `unit` is what the progress bar counts.
    """
    progress = _SavedLabels(job.checkpoints)
    if progress.labels and _has_labeller_changed(labelling, prompts, progress.labels):
        log.warning("The labeller has changed since %s was begun, so it starts again.", job.name)
        progress.clear()

    size = part_size(labelling, job.execution)
    total = len(prompts.distinct_rows)
    with job.progress(total, unit, done=len(progress.labels)) as advance:
        try:
            for start in range(len(progress.labels), total, size):
                rows = prompts.distinct_rows[start : start + size]
                progress.labels.extend(compute(prompts.take(rows)))
                if job.checkpoints.is_due():
                    progress.save()
                advance(len(rows))
        except BaseException:
            progress.save()
            raise
    return progress.labels


def _has_labeller_changed(labelling: Labelling, prompts: StoredPrompts, labels: Sequence[Label]) -> bool:
    """Test the labeller on a few of the labels that an earlier attempt made for the first distinct prompts."""
    positions = evenly_spaced(len(labels), CANARY_COUNT)
    canaries = canaries_of(prompts.take(prompts.distinct_rows[positions]), [labels[position] for position in positions])
    return labelling.has_changed(canaries, rounding="bfloat16")  # the coarsest, since those were made in batches


class _SavedLabels:
    """`_SavedLabels` holds a job's labels so far. They are saved in pieces, each named by where it starts."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self.labels: list[Label] = []
        while piece := checkpoints.load(f"from-{len(self.labels)}"):
            for vectors, stored in zip(piece.arrays["vectors"], piece.notes["generations"], strict=True):
                self.labels.append(Label(vectors, generation_from_json(stored)))
        self._saved_count = len(self.labels)

    def save(self) -> None:
        """Save the labels that are new since the last piece, if there are any."""
        start = self._saved_count
        unsaved = self.labels[start:]
        if not unsaved:
            return

        self._saved_count = len(self.labels)  # first, so that an interruption while saving doesn't save them again
        vectors = np.stack([label.vectors for label in unsaved])
        generations = [generation_to_json(label.generation) for label in unsaved]
        self._checkpoints.save(f"from-{start}", {"vectors": vectors}, generations=generations)

    def clear(self) -> None:
        """Forget every label, and delete the saved pieces."""
        self._checkpoints.clear()
        self.labels = []
        self._saved_count = 0
