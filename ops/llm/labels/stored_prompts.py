"""A shard's prompts, read back with their frames and generations."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.llm.labels.canaries import COUNT, Window
from ops.llm.labels.labelling import Label, Labelling, canaries_of
from ops.llm.labels.settings import GENERATIONS, LabelsRecipe
from ops.llm.text.settings import FRAMES, PROMPTS, PromptSettings
from ops.randomness import evenly_spaced
from resources.errors import CraftlineError
from resources.models.labeller import Generation, Prompt
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tables import read_table, write_table
from resources.store.trajectories import Trajectories

ROWS_AT_ONCE = 256


class StoredPrompts:
    """`distinct` holds the first row of each distinct prompt, and `position` each row's place in `distinct`."""

    def __init__(self, job: Job[Any], with_observations: bool) -> None:
        self._job = job
        self._artifact = job.one("prompts")
        self._with_observations = with_observations
        self._table = read_table(self._artifact, PROMPTS)
        self._frames = StoredArray(self._artifact, FRAMES) if f"{FRAMES}/zarr.json" in self._artifact else None
        self._generations = next((read_table(source, GENERATIONS) for source in job.all("generations")), None)

        first_row: dict[str, int] = {}
        rows = np.array([first_row.setdefault(key, row) for row, key in enumerate(self._keys())])
        distinct = np.unique(rows)
        order = np.argsort(self._table["prompt"].str.len_chars().to_numpy()[distinct], kind="stable")  # less padding
        self.distinct: np.ndarray = distinct[order]
        self.position: np.ndarray = np.argsort(order)[np.searchsorted(distinct, rows)]

    def __len__(self) -> int:
        return len(self._table)

    def take(self, rows: np.ndarray, with_observations: bool = False) -> list[Prompt]:
        nothing = [None] * len(rows)
        frames = nothing if self._frames is None else self._frames[rows]
        wants_observations = self._frames is None and (with_observations or self._with_observations)
        observations = self._observations(rows) if wants_observations else nothing
        generations: Sequence[Generation | None] = nothing
        if self._generations is not None:
            written = self._generations[rows].select("text", "tokens").iter_rows()
            generations = [Generation(text, tuple(tokens)) for text, tokens in written]
        texts = self._table["prompt"].gather(rows)
        return [Prompt(*parts) for parts in zip(texts, frames, generations, observations, strict=True)]

    def windows(self, rows: np.ndarray, settings: PromptSettings) -> dict[int, Window]:
        """What it takes to write these prompts again, where they don't carry it themselves."""
        if not (settings.history or settings.reads_images):
            return {}
        windows = {}
        for place, (number, step) in enumerate(self._table[rows].select("episode", "step").iter_rows()):
            [episode] = self._shard.episodes(range(number, number + 1))
            start = max(step - settings.history, 0)
            seen = episode.observations[start : step + 1].reshape(step + 1 - start, -1)
            unless_unread = seen[:, :1] if settings.inputs == "image" else seen
            windows[place] = Window(unless_unread.copy(), episode.actions[start:step], episode.rewards[start:step])
        return windows

    def write_generations(self, generations: Sequence[Generation]) -> None:
        """Given one for each distinct prompt, writes one for each row."""
        schema: dict[str, Any] = {"text": pl.String, "tokens": pl.List(pl.Int32)}
        written = pl.DataFrame([(g.text, list(g.tokens)) for g in generations], schema, orient="row")
        write_table(
            self._job.output / GENERATIONS, self._table.select("episode", "step").hstack(written[self.position])
        )

    def _keys(self) -> Iterator[str]:
        for start in range(0, len(self), ROWS_AT_ONCE):
            yield from (prompt.key for prompt in self.take(np.arange(start, min(start + ROWS_AT_ONCE, len(self)))))

    @cached_property
    def source(self) -> Artifact:
        """The trajectories that the prompts were made from."""
        [ref] = self._artifact.manifest.inputs
        if (source := self._job.store.find_build(ref)) is None:
            raise CraftlineError(f"It needs {ref.name}, which is no longer in the store. Run the whole experiment.")
        return source

    @cached_property
    def _shard(self) -> Trajectories:
        return Trajectories(self.source)

    def _observations(self, rows: np.ndarray) -> np.ndarray:
        return self._shard.observations_at(*self._table[rows].select("episode", "step").to_numpy().T)


# Working through a shard's distinct prompts, so that a half-finished shard carries on where it stopped.


log = logging.getLogger(__name__)

BATCHES_PER_PART = 4


def part_size(labelling: Labelling, execution: ExecutionSettings) -> int:
    """How many prompts the back end gets at once."""
    if not labelling.spec.is_in_process:
        return execution.label_batch_size * execution.request_concurrency
    return execution.label_batch_size * getattr(labelling.backend, "batches_at_once", BATCHES_PER_PART)


def label_resumably(
    job: Job[LabelsRecipe],
    prompts: StoredPrompts,
    work: Callable[[Sequence[Prompt]], list[Label]],
    labelling: Labelling,
    unit: str,
) -> list[Label]:
    """One result for each distinct prompt. Progress is saved in pieces, each named by where it starts."""
    done: list[Label] = []
    while piece := job.checkpoints.load(f"from-{len(done)}"):
        generations = [Generation(g[0], tuple(g[1])) if g else None for g in piece.notes["generations"]]
        done += map(Label, piece.arrays["vectors"], generations)
    if done:
        rows = evenly_spaced(len(done), COUNT)
        earlier = canaries_of(prompts.take(prompts.distinct[rows]), [done[row] for row in rows])
        if labelling.has_changed(earlier, "bfloat16"):  # the coarsest, since those were made in batches
            log.warning("The labeller has changed since %s was begun, so it starts again.", job.name)
            job.checkpoints.clear()
            done = []
    saved = len(done)

    def save() -> None:
        nonlocal saved
        if fresh := done[saved:]:
            generations = [g and [g.text, g.tokens] for _, g in fresh]
            start, saved = saved, len(done)
            job.checkpoints.save(f"from-{start}", {"vectors": np.stack([v for v, _ in fresh])}, generations=generations)

    part = part_size(labelling, job.execution)
    with job.progress(len(prompts.distinct), unit, saved) as advance:
        try:
            while len(rows := prompts.distinct[len(done) : len(done) + part]):
                done += work(prompts.take(rows))
                if job.checkpoints.due():
                    save()
                advance(len(rows))
        except BaseException:
            save()
            raise
    return done
