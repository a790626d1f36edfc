"""The `evaluation_curve` asset plays the fixed worlds with snapshots from along a policy's training.

A *snapshot* is a copy of the weights, and the checkpoint's *card* lists the training step of each. The evaluation
*worlds* are numbered starts of the game, and every policy plays the same ones, for one episode each. The *job* holds
the inputs, the output folder and the *recipe*, which is the settings that shape the output.
"""

import math

import polars as pl

from ops.evaluation.evaluation import evaluate
from ops.evaluation.settings import CURVE, CurveRecipe
from ops.job import Job
from ops.policies.card import PolicyCard
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[CurveRecipe]) -> Summary:
    """Evaluate some snapshots of the input checkpoint, and write all their episodes with the training `step`."""
    [checkpoint] = job.inputs
    snapshot_steps = PolicyCard.read(checkpoint).snapshot_steps

    tables = []
    for snapshot in _evenly_spaced_snapshots(len(snapshot_steps), job.recipe.points):
        episodes = evaluate(job, snapshot).episodes
        tables.append(episodes.select(pl.lit(snapshot_steps[snapshot]).alias("step"), pl.all()))

    write_table(job.output / CURVE, pl.concat(tables))
    return {"points": len(tables)}


def _evenly_spaced_snapshots(snapshot_count: int, points: int) -> list[int]:
    """Cut the snapshots into `points` equal stretches, and return the index of the last in each, without repeats."""
    return sorted({math.ceil(snapshot_count * point / points) - 1 for point in range(1, points + 1)})
