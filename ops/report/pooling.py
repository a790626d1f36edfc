"""One verdict for a sweep over `seed`, which also covers the luck of the dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.evaluation.statistics import over_seeds_and_worlds
from ops.report.summary import ByPlayer, conclude, tables_of
from ops.report.verdict import family_of


def pooled_verdict(studies: Sequence[ByPlayer], *, retrains_teacher: bool) -> dict[str, Any]:
    """The studies must differ in `seed` alone, so that they have the same arms and played the same worlds."""
    each = [tables_of(study) for study in studies]
    tables = {arm: np.array([own[arm] for own in each]) for arm in each[0]}
    sources = "the teacher, the dataset" if retrains_teacher else "the dataset"
    scope = f"This pools {len(studies)} datasets, and covers the luck of {sources}, training and the worlds."
    # Offline, each dataset makes another policy of one training seed. Online, it may make the very same one.
    if len(next(iter(each[0].values()))) == 1 and not family_of(tables):
        tables = {arm: table[:, 0] for arm, table in tables.items()}
        scope += " It takes as given the one training seed's starting weights."
    arms = {arm: over_seeds_and_worlds(table) for arm, table in tables.items()}
    return conclude(tables, scope, with_power=False) | {"datasets": len(studies), "arms": arms}
