"""The `evaluation_curve` asset: the fixed worlds, played by snapshots from along a policy's training."""

import polars as pl

from ops.evaluation.evaluation import evaluate
from ops.evaluation.settings import CURVE, CurveRecipe
from ops.job import Job
from ops.policies.card import PolicyCard
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[CurveRecipe]) -> Summary:
    steps = PolicyCard.read(job.inputs[0]).snapshot_steps
    points = job.recipe.points
    snapshots = sorted({-(-len(steps) * number // points) - 1 for number in range(1, points + 1)})
    parts = [
        evaluate(job, snapshot).episodes.select(pl.lit(steps[snapshot]).alias("step"), pl.all())
        for snapshot in snapshots
    ]
    write_table(job.output / CURVE, pl.concat(parts))
    return {"points": len(parts)}
