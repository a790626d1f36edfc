"""One verdict for a sweep over `seed`, with the dataset in the training seed's place as the unit of evidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.evaluation.statistics import over_seeds_and_worlds
from ops.report.summary import ByPlayer, conclude, tables_of


def pooled_verdict(studies: Sequence[ByPlayer], *, retrains_teacher: bool) -> dict[str, Any]:
    """The studies must differ in `seed` alone, so that they have the same arms and played the same worlds."""
    each = [tables_of(study) for study in studies]
    tables = {arm: np.array([own[arm].mean(axis=0) for own in each]) for arm in each[0]}
    sources = "the teacher and the dataset" if retrains_teacher else "the dataset"
    scope = f"This pools {len(studies)} datasets, and covers the luck of {sources}, of training and of the worlds."
    arms = {arm: over_seeds_and_worlds(table) for arm, table in tables.items()}
    return conclude(tables, scope) | {"datasets": len(studies), "arms": arms}
