"""Every number in the study's report. Intervals on returns cover the luck of both training seeds and worlds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ops.display.text import figure
from ops.evaluation.comparison import difference_of_tables, mean_of_table, over_seeds
from ops.report.verdict import Verdict
from ops.studies.clip.clip_latents import similarity
from ops.studies.clip.settings import CLEAN, CLIP, LAMBDA, TRAINING_LEVELS, UNALIGNED, control_of, weight_of

# The drop from clean to disturbed frames, and the verdict on it.
# Either measure misleads alone. An arm that learned faster earns more on disturbed frames, and one that learned less
# has less to lose. So the more robust arm must both lose less and earn more.


USUAL_WEIGHT = 0.1


class Returns(NamedTuple):
    """One arm's, each (seeds, worlds)."""

    clean: np.ndarray
    disturbed: np.ndarray
    random: np.ndarray  # of random actions, which no disturbance of frames can change

    @property
    def drop(self) -> np.ndarray:
        return self.clean - self.disturbed

    @property
    def has_learned(self) -> bool:
        return _sign(self.clean, self.random) > 0


def relative_drop(returns: Returns) -> dict[str, Any] | None:
    """The share that is lost of what the arm earns above random play, so that no shift or scale of rewards changes it.

    It is a ratio of means. Its interval and `seed_means` are those of the ratio's linear part: the delta method.
    """
    if not returns.has_learned:
        return None
    learned = returns.clean - returns.random
    ratio = returns.drop.mean() / learned.mean()
    return mean_of_table(ratio + (returns.drop - ratio * learned) / learned.mean()).as_json()


def judge(arms: Mapping[str, Returns]) -> Verdict:
    """About one arm, chosen by its weight and never by its result."""
    weighted = [arm for arm in arms if arm.startswith(LAMBDA) and weight_of(arm)]
    aligned = min(weighted, key=lambda arm: abs(math.log(weight_of(arm) / USUAL_WEIGHT)), default=None)
    if aligned is None or UNALIGNED not in arms:
        usual = aligned or f"{LAMBDA}{USUAL_WEIGHT}"
        missing = " and ".join(arm for arm in (UNALIGNED, usual, control_of(usual)) if arm not in arms)
        return Verdict("no verdict", f"A verdict needs an aligned arm and its controls. Add {missing} to clip.arms.")
    seeds, worlds = arms[aligned].clean.shape
    if min(seeds, worlds) < 2:
        one, field = ("training seed", "clip.seeds") if seeds < 2 else ("world", "evaluation.episodes")
        return Verdict("no verdict", f"One {one} can't show how much of a difference is chance. Add to {field}.")
    if idle := [arm for arm in (aligned, UNALIGNED) if not arms[arm].has_learned]:
        return Verdict("no verdict", _nothing_to_lose(" and ".join(idle)))
    word, explanation = _against_plain_ppo(aligned, arms)
    if word == "gain":
        word, explanation = _against_permuted(aligned, arms)
    drops = (f"{arms[arm].drop.mean():z.2f} for {arm}" for arm in (aligned, UNALIGNED))
    dropped = f"From clean to disturbed frames, the return dropped by {' and by '.join(drops)}."
    return Verdict(word, f"{dropped} {explanation} {_largest_gain(aligned, arms)}")


def _largest_gain(aligned: str, arms: Mapping[str, Returns]) -> str:
    interval = difference_of_tables(arms[UNALIGNED].drop, arms[aligned].drop).interval
    assert interval
    if interval[1] <= 0:
        return f"The data allows no smaller drop than that of {UNALIGNED}."
    return f"The data allows a drop at most {figure(interval[1])} smaller than that of {UNALIGNED}."


def _against_plain_ppo(aligned: str, arms: Mapping[str, Returns]) -> Verdict:
    ours, plain = arms[aligned], arms[UNALIGNED]
    lost, earned = _sign(ours.drop, plain.drop), _sign(ours.disturbed, plain.disturbed)
    if not lost:
        words = "The interval for the difference includes zero. That doesn't show that the arms are equal."
        if earned:
            amount, speed = ("more", "faster") if earned > 0 else ("less", "more slowly")
            words += f" {aligned} did earn {amount} on disturbed frames, as it would by merely learning {speed}."
        return Verdict("no measurable difference", words)
    amount, opposite = ("more", "less") if lost > 0 else ("less", "more")
    if earned != -lost:
        return Verdict(
            "inconclusive",
            f"{aligned} lost {amount}, but didn't earn measurably {opposite} on disturbed frames, "
            f"so it may only have had {amount} to lose.",
        )
    if lost < 0 and _sign(ours.disturbed, ours.random) <= 0:
        return Verdict(
            "inconclusive", f"{aligned} lost less, but on disturbed frames didn't measurably beat random play."
        )
    return Verdict(
        "loss" if lost > 0 else "gain", f"{aligned} lost {amount}, and earned {opposite} on disturbed frames."
    )


def _against_permuted(aligned: str, arms: Mapping[str, Returns]) -> Verdict:
    control, so_far = control_of(aligned), f"{aligned} was more robust than {UNALIGNED}"
    if control not in arms:
        return Verdict(
            "inconclusive",
            f"{so_far}, but any extra loss might do that. Add {control} to clip.arms: "
            "it has the same loss, with other states' targets.",
        )
    ours, permuted = arms[aligned], arms[control]
    if not permuted.has_learned:
        return Verdict("inconclusive", f"{so_far}. But {_nothing_to_lose(control)}")
    if _sign(ours.drop, permuted.drop) < 0 < _sign(ours.disturbed, permuted.disturbed):
        return Verdict(
            "gain",
            f"{aligned} lost less and earned more on disturbed frames than both {UNALIGNED} and {control}, which has "
            "the same loss with other states' targets. So the targets mattered, though any code for the state might "
            "serve as well as the encoder's.",
        )
    cause = (
        f"{control} also earned less on clean frames, so it had less to lose. Train for longer."
        if _sign(ours.clean, permuted.clean) > 0
        else "So the extra loss may explain the difference, whatever its targets say."
    )
    return Verdict(
        "inconclusive",
        f"{so_far}, but not measurably more than {control}, which has the same loss with other states' "
        f"targets. {cause}",
    )


def _nothing_to_lose(arms: str) -> str:
    return (
        f"{arms} didn't measurably beat random play on clean frames, and an agent that learned nothing has nothing to "
        "lose. Raise ppo.total_steps, or add to clip.seeds."
    )


def _sign(new: np.ndarray, old: np.ndarray) -> int:
    """Of their difference, or 0 if its interval includes zero."""
    return difference_of_tables(new, old).sign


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
