"""Working through a shard's distinct prompts, so that a half-finished shard carries on where it stopped."""

from collections.abc import Callable, Sequence

import numpy as np

from ops.job import Job
from ops.labels.labelling import Label
from ops.labels.settings import LabelsRecipe
from ops.labels.stored_prompts import StoredPrompts
from resources.models.labeller import Generation, Prompt

BATCHES_PER_PART = 4


def work_through(
    job: Job[LabelsRecipe], prompts: StoredPrompts, work: Callable[[Sequence[Prompt]], list[Label]], unit: str
) -> list[Label]:
    """One result for each distinct prompt. Progress is saved in pieces, each named by where it starts."""
    done: list[Label] = []
    while piece := job.checkpoints.load(f"from-{len(done)}"):
        generations = [Generation(g[0], tuple(g[1])) if g else None for g in piece.notes["generations"]]
        done += map(Label, piece.arrays["vectors"], generations)
    saved = len(done)

    def save() -> None:
        nonlocal saved
        if fresh := done[saved:]:
            generations = [g and [g.text, g.tokens] for _, g in fresh]
            start, saved = saved, len(done)
            job.checkpoints.save(f"from-{start}", {"vectors": np.stack([v for v, _ in fresh])}, generations=generations)

    execution = job.execution
    part = execution.label_batch_size * (
        BATCHES_PER_PART if job.recipe.labeller.is_in_process else execution.request_concurrency
    )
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
