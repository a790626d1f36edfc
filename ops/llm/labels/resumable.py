"""Working through a shard's distinct prompts, so that a half-finished shard carries on where it stopped."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.llm.labels.canaries import COUNT
from ops.llm.labels.labelling import Label, Labelling, canaries_of
from ops.llm.labels.settings import LabelsRecipe
from ops.llm.labels.stored_prompts import StoredPrompts
from ops.randomness import evenly_spaced
from resources.models.labeller import Generation, Prompt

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
