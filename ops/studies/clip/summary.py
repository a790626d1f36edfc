"""Every number in the CLIP-PPO report is worked out here, and so is its verdict on robustness.

An *arm* is one agent of the comparison. An *aligned* arm, such as `lambda_0.1`, has an extra loss that pulls its latent
towards a *target*, a frozen encoder's embedding of the true state. Its controls are plain PPO, and a *permuted* arm
with other states' targets. A *condition* names one disturbance, and a *world* is one seeded evaluation episode.

An arm's *drop* is its return on clean frames minus that on disturbed frames. Either the drop or the disturbed return
misleads alone: an arm that learned faster earns more on disturbed frames, and one that learned less has less to lose.
So the more robust arm must both lose less and earn more.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ops.display.text import format_small_number
from ops.evaluation.comparison import EstimateJson, difference_of_tables, mean_of_table, mean_over_seeds
from ops.report.verdict import Verdict
from ops.studies.clip.results import ArmComparison, ClipArmResult, LatentMeasures, LearningPoint
from ops.studies.clip.settings import CLEAN, CLIP, LAMBDA, TRAINING_LEVELS, UNALIGNED, control_of, weight_of

_USUAL_WEIGHT = 0.1  # the verdict is about the aligned arm whose weight is nearest to this
_MAX_CURVE_POINTS = 24


class PolicyResults(NamedTuple):
    """`PolicyResults` are what the report reads about one arm with one training seed."""

    curves: pl.DataFrame  # of its training, with a row for each update
    returns: dict[str, np.ndarray]  # (worlds,), under each condition
    random_returns: np.ndarray  # (worlds,), of random play
    latents: np.ndarray  # (states, width)
    measures: LatentMeasures
    overlap: dict[
        str, float | None
    ]  # the shares that training saw, of `starts`, and of held-out `frames` and `targets`


class _ArmReturns(NamedTuple):
    """`_ArmReturns` are one arm's returns, as (seeds, worlds) tables."""

    clean: np.ndarray
    disturbed: np.ndarray
    random: np.ndarray  # of random actions, which no disturbance of frames can change

    @property
    def drop(self) -> np.ndarray:
        """The drop is what the disturbance costs, for each seed in each world."""
        return self.clean - self.disturbed

    @property
    def has_learned(self) -> bool:
        """An arm has learned if it measurably beats random play on clean frames."""
        return _sign_of_difference(self.clean, self.random) > 0


def compare_arms(policies_by_arm: Mapping[str, Sequence[PolicyResults]], seeds: Sequence[int]) -> ArmComparison:
    """Return each arm's numbers, their differences and the verdict. An arm's policies are in the order of `seeds`."""
    all_policies = [policy for policies in policies_by_arm.values() for policy in policies]
    frame_conditions = [condition for condition in all_policies[0].returns if "/" in condition]  # as in `noise/mild`
    returns = {arm: _arm_returns(policies, frame_conditions) for arm, policies in policies_by_arm.items()}
    random_returns = next(iter(returns.values())).random  # the same for every arm

    verdict = _verdict(returns)
    share_of_starts_seen = float(np.mean([policy.overlap["starts"] or 0 for policy in all_policies]))
    return ArmComparison(
        study=CLIP,
        verdict=verdict.word,
        explanation=verdict.explanation,
        scope=_scope(len(seeds), random_returns.shape[1], len(frame_conditions), share_of_starts_seen),
        arms={arm: _arm_result(policies, returns[arm], seeds) for arm, policies in policies_by_arm.items()},
        references={"random": mean_of_table(random_returns).as_json()},
        differences=_differences({arm: tables.disturbed for arm, tables in returns.items()}),
        clean_differences=_differences({arm: tables.clean for arm, tables in returns.items()}),
        drop_differences=_differences({arm: tables.drop for arm, tables in returns.items()}),
        similarity=_similarity_table(policies_by_arm),
    )


def _arm_returns(policies: Sequence[PolicyResults], conditions: Sequence[str]) -> _ArmReturns:
    """Return an arm's tables, in which a world's disturbed return is its mean over `conditions`."""
    by_seed_and_condition = []
    for policy in policies:
        by_seed_and_condition.append([policy.returns[condition] for condition in conditions])
    return _ArmReturns(
        clean=np.array([policy.returns[CLEAN] for policy in policies]),
        disturbed=np.array(by_seed_and_condition).mean(axis=1),
        random=np.array([policy.random_returns for policy in policies]),
    )


def _differences(tables: Mapping[str, np.ndarray]) -> dict[str, EstimateJson]:
    """Compare each arm's (seeds, worlds) table with plain PPO's, and each aligned arm's with its permuted control's."""
    pairs = [(arm, UNALIGNED) for arm in tables if arm != UNALIGNED]
    pairs += [(arm, control_of(arm)) for arm in tables if arm.startswith(LAMBDA)]
    return {
        f"{arm} - {control}": difference_of_tables(tables[arm], tables[control]).as_json()
        for arm, control in pairs
        if control in tables
    }


def _arm_result(policies: Sequence[PolicyResults], returns: _ArmReturns, seeds: Sequence[int]) -> ClipArmResult:
    first = policies[0]
    by_condition = {condition: _arm_returns(policies, [condition]) for condition in first.returns}
    generalisation_gap = None
    if TRAINING_LEVELS in by_condition:
        generalisation_gap = difference_of_tables(by_condition[TRAINING_LEVELS].disturbed, returns.clean).as_json()

    probes = {}
    for name in first.measures["probes"]:
        probes[name] = mean_over_seeds([policy.measures["probes"][name] for policy in policies])
    overlap = {}
    for name in first.overlap:
        overlap[name] = _mean_if_all_known([policy.overlap[name] for policy in policies])

    return ClipArmResult(
        clean=mean_of_table(returns.clean).as_json(),
        disturbed=mean_of_table(returns.disturbed).as_json(),
        absolute_drop=difference_of_tables(returns.clean, returns.disturbed).as_json(),
        drop=_relative_drop(returns),
        generalisation_gap=generalisation_gap,
        retrieval=mean_over_seeds([policy.measures["retrieval"] for policy in policies]),
        returns={condition: mean_of_table(tables.disturbed).as_json() for condition, tables in by_condition.items()},
        drops={condition: _relative_drop(tables) for condition, tables in by_condition.items() if condition != CLEAN},
        probes=probes,
        overlap=overlap,
        curve=_learning_curve([policy.curves for policy in policies]),
        seeds=list(seeds),
    )


def _relative_drop(returns: _ArmReturns) -> EstimateJson | None:
    """Return the drop as a share of what the arm earns above random play, which no shift or scale of rewards changes.

    It is a ratio of means. Its interval and `seed_means` are those of the ratio's linear part: the delta method.
    """
    if not returns.has_learned:
        return None
    above_random = returns.clean - returns.random
    ratio = returns.drop.mean() / above_random.mean()
    linearised = ratio + (returns.drop - ratio * above_random) / above_random.mean()
    return mean_of_table(linearised).as_json()


def _learning_curve(curves_by_seed: Sequence[pl.DataFrame]) -> list[LearningPoint]:
    """Return a point for each stretch of training in which every seed finished some episodes.

    Each seed trains on worlds of its own, so the seeds' spread already holds the luck of worlds.
    """
    steps = curves_by_seed[0]["step"]
    points = []
    for rows in np.array_split(np.arange(len(steps)), min(_MAX_CURVE_POINTS, len(steps))):
        estimate = mean_over_seeds([_mean_episode_return(curves[rows]) for curves in curves_by_seed])
        if estimate:
            point = LearningPoint(
                step=steps[int(rows[-1])],
                mean=estimate["mean"],
                interval=estimate["interval"],
                seed_means=estimate["seed_means"],
            )
            points.append(point)
    return points


def _mean_episode_return(updates: pl.DataFrame) -> float | None:
    """Return the mean return of the episodes that ended in these rows of a training curve, or None if none did."""
    updates = updates.drop_nulls("episode_return")
    if updates.is_empty():
        return None
    return float(np.average(updates["episode_return"], weights=updates["episodes"]))


def _similarity_table(policies_by_arm: Mapping[str, Sequence[PolicyResults]]) -> dict[str, dict[str, float | None]]:
    table = {}
    for arm, policies in policies_by_arm.items():
        table[arm] = {other_arm: _mean_similarity(policies, others) for other_arm, others in policies_by_arm.items()}
    return table


def _mean_similarity(first_arm: Sequence[PolicyResults], second_arm: Sequence[PolicyResults]) -> float | None:
    """Average over pairs of different seeds, since two arms with one seed start from the same weights."""
    similarities = []
    for first_seed, first in enumerate(first_arm):
        for second_seed, second in enumerate(second_arm):
            if first_seed != second_seed:
                similarities.append(similarity(first.latents, second.latents))
    return _mean_if_all_known(similarities) if similarities else None


def similarity(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the linear centred kernel alignment (Kornblith et al., 2019) of two (states, width) arrays of latents.

    It runs from 0 to 1, and is None if either array is constant.
    """
    first = first - first.mean(axis=0, dtype=float)
    second = second - second.mean(axis=0, dtype=float)
    scale = np.linalg.norm(first.T @ first) * np.linalg.norm(second.T @ second)
    if not scale:
        return None
    return float(np.linalg.norm(first.T @ second) ** 2 / scale)


def _mean_if_all_known(values: Sequence[float | None]) -> float | None:
    estimate = mean_over_seeds(values)
    return estimate["mean"] if estimate else None


def _scope(seed_count: int, world_count: int, disturbance_count: int, share_of_starts_seen: float) -> str:
    """Say which luck the verdict covers, and whether training had seen the worlds that it rests on."""
    if share_of_starts_seen == 0:
        share = "None"
    elif share_of_starts_seen == 1:
        share = "All"
    else:
        share = f"On average, {np.clip(share_of_starts_seen, 0.01, 0.99):.0%}"  # never rounded to none or all
    ending = ", so this is not a test on unseen worlds." if share_of_starts_seen else "."
    return (
        f"This covers the luck of {_counted(seed_count, 'training seed')} and {_counted(world_count, 'world')}, "
        "for one game, encoder and length of training, "
        f"and the mean of {_counted(disturbance_count, 'disturbance')} of frames. "
        f"{share} of the worlds start on a frame that also started a training episode{ending}"
    )


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}s" if number > 1 else f"{number} {noun}"


def _verdict(returns: Mapping[str, _ArmReturns]) -> Verdict:
    """Judge one aligned arm, which is chosen by its weight and never by its result."""
    aligned_arm = judged_arm(returns)
    if aligned_arm is None or UNALIGNED not in returns:
        wanted_arm = aligned_arm or f"{LAMBDA}{_USUAL_WEIGHT}"
        missing = " and ".join(arm for arm in (UNALIGNED, wanted_arm, control_of(wanted_arm)) if arm not in returns)
        return Verdict("no verdict", f"A verdict needs an aligned arm and its controls. Add {missing} to clip.arms.")

    obstacle = _why_no_verdict(aligned_arm, returns)
    if obstacle:
        return Verdict("no verdict", obstacle)

    verdict = _against_plain_ppo(aligned_arm, returns)
    if verdict.word == "gain":
        verdict = _against_permuted(aligned_arm, returns)
    drops = (
        f"From clean to disturbed frames, the return dropped by {returns[aligned_arm].drop.mean():z.2f} "
        f"for {aligned_arm} and by {returns[UNALIGNED].drop.mean():z.2f} for {UNALIGNED}."
    )
    return Verdict(verdict.word, f"{drops} {verdict.explanation} {_largest_possible_gain(aligned_arm, returns)}")


def judged_arm(arms: Iterable[str]) -> str | None:
    """Return the aligned arm that the verdict is about, if there is any."""
    aligned_arms = [arm for arm in arms if arm.startswith(LAMBDA) and weight_of(arm)]
    return min(aligned_arms, key=_distance_from_usual_weight, default=None)


def _distance_from_usual_weight(arm: str) -> float:
    return abs(math.log(weight_of(arm) / _USUAL_WEIGHT))


def _why_no_verdict(aligned_arm: str, returns: Mapping[str, _ArmReturns]) -> str | None:
    """Say why the aligned arm can't be compared with plain PPO, or return None if it can."""
    seed_count, world_count = returns[aligned_arm].clean.shape
    if seed_count < 2:
        return "One training seed can't show how much of a difference is chance. Add to clip.seeds."
    if world_count < 2:
        return "One world can't show how much of a difference is chance. Add to evaluation.episodes."

    unlearned_arms = [arm for arm in (aligned_arm, UNALIGNED) if not returns[arm].has_learned]
    if unlearned_arms:
        return _nothing_to_lose(" and ".join(unlearned_arms))
    return None


def _against_plain_ppo(aligned_arm: str, returns: Mapping[str, _ArmReturns]) -> Verdict:
    aligned = returns[aligned_arm]
    plain = returns[UNALIGNED]
    drop_sign = _sign_of_difference(aligned.drop, plain.drop)
    return_sign = _sign_of_difference(aligned.disturbed, plain.disturbed)

    if drop_sign == 0:
        words = "The interval for the difference includes zero. That doesn't show that the arms are equal."
        if return_sign > 0:
            words += f" {aligned_arm} did earn more on disturbed frames, as it would by merely learning faster."
        elif return_sign < 0:
            words += f" {aligned_arm} did earn less on disturbed frames, as it would by merely learning more slowly."
        return Verdict("no measurable difference", words)

    if drop_sign > 0:
        if return_sign < 0:
            return Verdict("loss", f"{aligned_arm} lost more, and earned less on disturbed frames.")
        return _only_the_drop_differs(aligned_arm, lost="more", did_not_earn="less")

    if return_sign <= 0:
        return _only_the_drop_differs(aligned_arm, lost="less", did_not_earn="more")
    if _sign_of_difference(aligned.disturbed, aligned.random) <= 0:
        words = f"{aligned_arm} lost less, but on disturbed frames didn't measurably beat random play."
        return Verdict("inconclusive", words)
    return Verdict("gain", f"{aligned_arm} lost less, and earned more on disturbed frames.")


def _only_the_drop_differs(aligned_arm: str, lost: str, did_not_earn: str) -> Verdict:
    return Verdict(
        "inconclusive",
        f"{aligned_arm} lost {lost}, but didn't earn measurably {did_not_earn} on disturbed frames, "
        f"so it may only have had {lost} to lose.",
    )


def _against_permuted(aligned_arm: str, returns: Mapping[str, _ArmReturns]) -> Verdict:
    """Judge whether an arm that beat plain PPO owes that to its targets, and not to having any extra loss."""
    control_arm = control_of(aligned_arm)
    opening = f"{aligned_arm} was more robust than {UNALIGNED}"
    if control_arm not in returns:
        return Verdict(
            "inconclusive",
            f"{opening}, but any extra loss might do that. Add {control_arm} to clip.arms: "
            "it has the same loss, with other states' targets.",
        )

    aligned = returns[aligned_arm]
    permuted = returns[control_arm]
    if not permuted.has_learned:
        return Verdict("inconclusive", f"{opening}. But {_nothing_to_lose(control_arm)}")

    lost_less = _sign_of_difference(aligned.drop, permuted.drop) < 0
    earned_more = _sign_of_difference(aligned.disturbed, permuted.disturbed) > 0
    if lost_less and earned_more:
        return Verdict(
            "gain",
            f"{aligned_arm} lost less and earned more on disturbed frames than both {UNALIGNED} and {control_arm}, "
            "which has the same loss with other states' targets. So the targets mattered, though any code for the "
            "state might serve as well as the encoder's.",
        )

    if _sign_of_difference(aligned.clean, permuted.clean) > 0:
        cause = f"{control_arm} also earned less on clean frames, so it had less to lose. Train for longer."
    else:
        cause = "So the extra loss may explain the difference, whatever its targets say."
    return Verdict(
        "inconclusive",
        f"{opening}, but not measurably more than {control_arm}, which has the same loss with other states' "
        f"targets. {cause}",
    )


def _largest_possible_gain(aligned_arm: str, returns: Mapping[str, _ArmReturns]) -> str:
    """Say how much smaller than plain PPO's the aligned arm's drop could be, by the end of its interval."""
    interval = difference_of_tables(returns[UNALIGNED].drop, returns[aligned_arm].drop).interval
    assert interval
    _, largest_gain = interval
    if largest_gain <= 0:
        return f"The data allows no smaller drop than that of {UNALIGNED}."
    return f"The data allows a drop at most {format_small_number(largest_gain)} smaller than that of {UNALIGNED}."


def _nothing_to_lose(arm_names: str) -> str:
    return (
        f"{arm_names} didn't measurably beat random play on clean frames, and an agent that learned nothing has "
        "nothing to lose. Raise ppo.total_steps, or add to clip.seeds."
    )


def _sign_of_difference(new: np.ndarray, old: np.ndarray) -> int:
    """Return the sign of `new - old`, for two (seeds, worlds) tables, or 0 if its interval includes zero."""
    return difference_of_tables(new, old).sign
