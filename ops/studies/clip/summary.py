"""Every number in the study's report. Intervals on returns cover the luck of both training seeds and worlds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ops.evaluation.comparison import difference_of_tables, mean_of_table, over_seeds
from ops.studies.clip.clip_latents import similarity
from ops.studies.clip.robustness import Returns, judge, relative_drop
from ops.studies.clip.settings import CLEAN, CLIP, LAMBDA, TRAINING_LEVELS, UNALIGNED, control_of

CURVE_POINTS = 24


class Run(NamedTuple):
    """One arm with one seed."""

    curves: pl.DataFrame
    returns: dict[str, np.ndarray]  # (worlds,), under each condition
    random: np.ndarray  # (worlds,), the returns of random play
    latents: np.ndarray
    measures: dict[str, Any]
    overlap: dict[str, float | None]  # the shares that training saw, of `starts` and of held-out `frames` and `targets`


def summarise(runs: Mapping[str, Sequence[Run]], seeds: Sequence[int]) -> dict[str, Any]:
    """Each arm's runs are in the order of `seeds`."""
    disturbances = [name for name in next(iter(runs.values()))[0].returns if "/" in name]  # those of frames
    returns = {arm: _returns(own, disturbances) for arm, own in runs.items()}
    pairs = [(arm, UNALIGNED) for arm in runs if arm != UNALIGNED]
    pairs += [(arm, control_of(arm)) for arm in runs if arm.startswith(LAMBDA)]

    def differences(measure: str) -> dict[str, Any]:
        return {
            f"{arm} - {other}": difference_of_tables(
                getattr(returns[arm], measure), getattr(returns[other], measure)
            ).as_json()
            for arm, other in pairs
            if other in runs
        }

    word, explanation = judge(returns)
    random = next(iter(returns.values())).random  # the same for every arm
    seen = np.mean([run.overlap["starts"] or 0 for own in runs.values() for run in own])
    return {
        "study": CLIP,
        "verdict": word,
        "explanation": explanation,
        "scope": _scope(len(seeds), random.shape[1], len(disturbances), float(seen)),
        "arms": {arm: _of_arm(own, returns[arm]) | {"seeds": list(seeds)} for arm, own in runs.items()},
        "references": {"random": mean_of_table(random).as_json()},
        "differences": differences("disturbed"),
        "clean_differences": differences("clean"),
        "drop_differences": differences("drop"),
        "similarity": {arm: {other: _similarity(runs[arm], runs[other]) for other in runs} for arm in runs},
    }


def _returns(runs: Sequence[Run], conditions: Sequence[str]) -> Returns:
    """A world's disturbed return is its mean over `conditions`."""
    return Returns(
        clean=np.array([run.returns[CLEAN] for run in runs]),
        disturbed=np.array([[run.returns[name] for name in conditions] for run in runs]).mean(axis=1),
        random=np.array([run.random for run in runs]),
    )


def _scope(seeds: int, worlds: int, disturbances: int, seen: float) -> str:
    def counted(number: int, noun: str) -> str:
        return f"{number} {noun}{'s' * (number > 1)}"

    share = "All" if seen == 1 else "None" if not seen else f"On average, {np.clip(seen, 0.01, 0.99):.0%}"
    return (
        f"This covers the luck of {counted(seeds, 'training seed')} and {counted(worlds, 'world')}, for one game, "
        f"encoder and length of training, and the mean of {counted(disturbances, 'disturbance')} of frames. "
        f"{share} of the worlds start on a frame that also started a training episode"
        + (", so this is not a test on unseen worlds." if seen else ".")
    )


def _of_arm(runs: Sequence[Run], returns: Returns) -> dict[str, Any]:
    first = runs[0]
    under = {name: _returns(runs, [name]) for name in first.returns}
    trained = under.get(TRAINING_LEVELS)
    shares = {name: over_seeds([run.overlap[name] for run in runs]) for name in first.overlap}
    return {
        "clean": mean_of_table(returns.clean).as_json(),
        "disturbed": mean_of_table(returns.disturbed).as_json(),
        "absolute_drop": difference_of_tables(returns.clean, returns.disturbed).as_json(),
        "drop": relative_drop(returns),
        "generalisation_gap": difference_of_tables(trained.disturbed, returns.clean).as_json() if trained else None,
        "retrieval": over_seeds([run.measures["retrieval"] for run in runs]),
        "returns": {name: mean_of_table(own.disturbed).as_json() for name, own in under.items()},
        "drops": {name: relative_drop(own) for name, own in under.items() if name != CLEAN},
        "probes": {
            name: over_seeds([run.measures["probes"][name] for run in runs]) for name in first.measures["probes"]
        },
        "overlap": {name: share["mean"] if share else None for name, share in shares.items()},
        "curve": _learning_curve(runs),
    }


def _learning_curve(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The mean return of the training episodes that ended in each stretch, where every seed has some.

    Each seed trains on worlds of its own, so the seeds' spread already holds the luck of worlds.
    """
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
