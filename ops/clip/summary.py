"""Every number in the study's report. The training seed is the unit of evidence."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ops.clip.clip_latents import similarity
from ops.clip.settings import CLEAN, CLIP, TRAINING_LEVELS, UNALIGNED, weight_of
from ops.evaluation.statistics import over_seeds
from ops.report.verdict import Verdict

USUAL_WEIGHT, CURVE_POINTS = 0.1, 24


class Run(NamedTuple):
    """One arm with one seed."""

    curves: pl.DataFrame
    returns: dict[str, float]  # the mean under each condition
    latents: np.ndarray
    measures: dict[str, Any]

    @property
    def disturbed(self) -> float:
        """The mean over the disturbances of frames."""
        return float(np.mean([mean for condition, mean in self.returns.items() if "/" in condition]))

    def drop_to(self, mean: float) -> float | None:
        return (self.returns[CLEAN] - mean) / abs(self.returns[CLEAN]) if self.returns[CLEAN] else None


def summarise(runs: Mapping[str, Sequence[Run]], seeds: Sequence[int]) -> dict[str, Any]:
    """Each arm's runs are in the order of `seeds`."""
    differences = {
        f"{arm} - {UNALIGNED}": over_seeds(
            [a.disturbed - b.disturbed for a, b in zip(own, runs[UNALIGNED], strict=True)]
        )
        for arm, own in runs.items()
        if arm != UNALIGNED and UNALIGNED in runs
    }
    word, explanation = _judge(list(runs), differences)
    return {
        "study": CLIP,
        "verdict": word,
        "explanation": explanation,
        "arms": {arm: _of_arm(own) | {"seeds": list(seeds)} for arm, own in runs.items()},
        "differences": differences,
        "similarity": {arm: {other: _similarity(runs[arm], runs[other]) for other in runs} for arm in runs},
    }


def _of_arm(runs: Sequence[Run]) -> dict[str, Any]:
    first = runs[0]
    gaps = [
        run.returns[TRAINING_LEVELS] - run.returns[CLEAN] if TRAINING_LEVELS in run.returns else None for run in runs
    ]
    return {
        "clean": over_seeds([run.returns[CLEAN] for run in runs]),
        "disturbed": over_seeds([run.disturbed for run in runs]),
        "drop": over_seeds([run.drop_to(run.disturbed) for run in runs]),
        "generalisation_gap": over_seeds(gaps),
        "retrieval": over_seeds([run.measures["retrieval"] for run in runs]),
        "returns": {name: over_seeds([run.returns[name] for run in runs]) for name in first.returns},
        "drops": {name: over_seeds([run.drop_to(run.returns[name]) for run in runs]) for name in first.returns},
        "probes": {
            name: over_seeds([run.measures["probes"][name] for run in runs]) for name in first.measures["probes"]
        },
        "curve": _learning_curve(runs),
    }


def _learning_curve(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The mean return of the training episodes that ended in each stretch, where every seed has some."""
    points, updates = [], len(runs[0].curves)
    for rows in np.array_split(np.arange(updates), min(CURVE_POINTS, updates)):
        stretches = [run.curves[rows].drop_nulls("episode_return") for run in runs]
        means = [np.average(own["episode_return"], weights=own["episodes"]) if len(own) else None for own in stretches]
        points += [{"step": runs[0].curves["step"][int(rows[-1])], **found}] if (found := over_seeds(means)) else []
    return points


def _similarity(first: Sequence[Run], second: Sequence[Run]) -> float | None:
    """Over pairs of different seeds, since two arms with one seed start from the same weights."""
    pairs = [similarity(a.latents, b.latents) for i, a in enumerate(first) for j, b in enumerate(second) if i != j]
    return found["mean"] if pairs and (found := over_seeds(pairs)) else None


def _judge(arms: Sequence[str], differences: Mapping[str, Any]) -> Verdict:
    """About one arm, chosen by its weight and never by its result."""
    aligned = min(filter(weight_of, arms), key=lambda arm: abs(np.log(weight_of(arm) / USUAL_WEIGHT)), default=None)
    if (difference := differences.get(f"{aligned} - {UNALIGNED}")) is None:
        return Verdict("no verdict", f"A verdict needs {UNALIGNED} and an aligned arm.")
    if (interval := difference["interval"]) is None:
        return Verdict("no verdict", "One training seed can't show how much of a difference is chance.")
    if interval[0] > 0 or interval[1] < 0:
        word, amount = ("gain", "more") if interval[0] > 0 else ("loss", "less")
        return Verdict(word, f"On disturbed frames, {aligned} earned {amount} than {UNALIGNED}.")
    return Verdict(
        "no measurable difference",
        f"On disturbed frames, the interval for {aligned} minus {UNALIGNED} includes zero. "
        "That doesn't show that the arms are equal.",
    )
