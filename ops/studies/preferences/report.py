"""The `preferences_report` asset says how near each method came to learning on the true reward.

Its `summary.json` is a `PreferencesSummary`. Its page also shows how well the learned reward matches the true one.

A *method* is a *learner*, PPO or SAC, on the game's *true* reward or on one that is learned from a *teacher*. In each
*round* of training, the teacher says which clip of each pair is better, and the reward model is fitted to those
*labels*. The *gap* is how much more the learner earns on the true reward than random play does. A *world* is one seeded
evaluation episode.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import brentq

from ops.display.plot import Plot
from ops.display.text import format_share
from ops.evaluation.comparison import (
    EstimateJson,
    Returns,
    difference_of,
    difference_of_tables,
    mean_of,
    mean_of_table,
    mean_over_seeds,
)
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.arms import player_of, seed_of
from ops.policies.card import CURVES
from ops.report.plots import bands_plot, interval_plot
from ops.report.writing import InputsByAsset, write_report
from ops.studies.preferences.results import (
    Agreement,
    MethodResult,
    PreferencesSummary,
    RoundRecord,
    TeacherCounts,
    TrainingPoint,
)
from ops.studies.preferences.settings import (
    DECIDED,
    ON_TRUE_REWARD,
    PREFERENCES,
    QUERIES,
    ROUNDS,
    Reporting,
    learner_of,
)
from ops.studies.preferences.teachers import (
    agreement,
    agreement_in_words,
    answers_by_sign,
    first_round,
    true_advantages,
    why_unfittable,
)
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table

_SCOPE = (
    "Intervals are 95%. Those of returns cover training seeds and evaluation worlds. That of the gap closed also "
    "covers the luck of random play and of the learner on the true reward."
)
_SCOPE_OF_ONE_SEED = "One training seed gives a method no interval. Add seeds to preferences.seeds."
_FURTHEST_END = 2.0**20  # in gaps from the estimate; an interval's end beyond that is taken to be at infinity


class _TrainedPolicy(NamedTuple):
    """A `_TrainedPolicy` is what the report reads about one method with one training seed."""

    partition: str | None
    returns: np.ndarray  # (worlds,), the true returns of its evaluation
    rounds: list[RoundRecord]  # empty if it has no teacher
    queries: pl.DataFrame | None
    curves: pl.DataFrame


def build(job: Job[Reporting]) -> Summary:
    """Write the report's summary and its page, and return each method's mean true return."""
    returns_by_partition = {
        evaluation.manifest.partition: read_table(evaluation, EPISODES)["return"].to_numpy()
        for evaluation in job.all("preference_evaluation")
    }
    policies = [
        _read_policy(policy, returns_by_partition[policy.manifest.partition]) for policy in job.all("preference_policy")
    ]
    summary = _summarise(policies, returns_by_partition["random/0"], job.recipe.agreement_gap)

    write_report(job, "studies/preferences/page.html.jinja", summary, figures=plots_of(summary, job.all))
    return {method: result["mean"] for method, result in summary["arms"].items()}


def _read_policy(policy: Artifact, returns: np.ndarray) -> _TrainedPolicy:
    rounds: list[RoundRecord] = policy.read_json(ROUNDS) if ROUNDS in policy else []
    queries = read_table(policy, QUERIES) if QUERIES in policy else None

    # An older run may have recorded a fit to ties alone. So the answers say whether a round was a fit, and the curve
    # keeps its measures of the reward model only where one was.
    for record in rounds:
        if not record["problem"]:
            answers = [] if queries is None else queries.filter(round=record["round"])["answer"].to_list()
            record["problem"] = why_unfittable(answers)
    is_fit = pl.col("step").is_in([record["step"] for record in rounds if not record["problem"]])
    curves = read_table(policy, CURVES).with_columns(pl.when(is_fit).then(pl.col("^reward_model/.*$")))
    return _TrainedPolicy(policy.manifest.partition, returns, rounds, queries, curves)


def _summarise(
    policies: Sequence[_TrainedPolicy], random_returns: np.ndarray, agreement_gap: float
) -> PreferencesSummary:
    policies_by_method = defaultdict(list)
    for policy in policies:
        policies_by_method[player_of(policy.partition)].append(policy)
    tables = {method: _returns_table(seeds) for method, seeds in policies_by_method.items()}

    gaps = {}
    differences = {}
    for method, table in tables.items():
        learner = learner_of(method)
        if method not in ON_TRUE_REWARD and learner in tables:
            gaps[method] = gap_closed(table, tables[learner], random_returns)
            differences[f"{method} - {learner}"] = difference_of_tables(table, tables[learner]).as_json()
    random_play = Returns.of_policy(random_returns)
    for method, table in tables.items():
        differences[f"{method} - random"] = difference_of(Returns.of_seeds(table), random_play).as_json()

    explanation = gaps_in_words(gaps)
    first_agreement = _agreement_before_training(policies, agreement_gap)
    if first_agreement:
        explanation += f" {agreement_in_words(first_agreement)}"
    seed_count = len(next(iter(tables.values())))

    return PreferencesSummary(
        study=PREFERENCES,
        explanation=explanation,
        teacher_agreement=first_agreement["mean"] if first_agreement else None,
        teacher_sample=first_agreement,
        scope=_SCOPE if seed_count > 1 else _SCOPE_OF_ONE_SEED,
        arms={method: _method_result(seeds, gaps.get(method)) for method, seeds in policies_by_method.items()},
        references={"random": mean_of(random_play).as_json()},
        differences=differences,
        problems=_problems(policies),
    )


def _returns_table(policies: Sequence[_TrainedPolicy]) -> np.ndarray:
    """Return one method's (seeds, worlds) true returns."""
    return np.stack([policy.returns for policy in policies])


def gap_closed(returns: np.ndarray, true_reward_returns: np.ndarray, random_returns: np.ndarray) -> EstimateJson | None:
    """Return the share that a method closes of the gap from random play to its learner on the true reward.

    The first two arguments are (seeds, worlds), and random play's is (worlds,). The result is None unless the gap is
    measurable, and it has no interval with one seed.
    """
    gain = returns - random_returns
    gap = true_reward_returns - random_returns
    gap_as_returns = Returns.of_seeds(gap) if len(gap) > 1 else Returns.of_policy(gap[0])
    if mean_of(gap_as_returns).sign <= 0:
        return None

    mean_share = float(gain.mean() / gap.mean())
    return {
        "mean": mean_share,
        "interval": _fieller_interval(gain, gap, mean_share) if len(gain) > 1 else None,
        "seed_means": (gain.mean(axis=1) / gap.mean()).tolist(),
    }


def _fieller_interval(gain: np.ndarray, gap: np.ndarray, mean_share: float) -> tuple[float, float] | None:
    """Return Fieller's interval for the ratio of two (seeds, worlds) tables' means, or None if it is unbounded.

    It holds each share s for which `gain` can't be told from s times `gap`. That difference is a (seeds, worlds) table
    too, so it carries the luck of all three players.
    """

    def room_around_zero(candidate_share: float) -> float:
        """Return how far zero lies inside the difference's interval. It is negative for a share that is ruled out."""
        interval = difference_of_tables(gain, candidate_share * gap).interval
        if interval is None:
            return 0
        low, high = interval
        return min(-low, high)

    def find_end(direction: int) -> float | None:
        reach = direction
        while room_around_zero(mean_share + reach) > 0:
            reach *= 2
            if abs(reach) > _FURTHEST_END:
                return None
        return float(brentq(room_around_zero, mean_share, mean_share + reach))

    low = find_end(-1)
    high = find_end(1)
    if low is None or high is None:
        return None
    return low, high


def gaps_in_words(gaps: Mapping[str, EstimateJson | None]) -> str:
    """Say how much of its gap each method closed, and which learners had no gap to close."""
    if not gaps:
        return "A gap needs a method and its learner on the true reward, ppo or sac, in preferences.methods."

    sentences = []
    closed = [f"{method} {format_share(gap)}" for method, gap in gaps.items() if gap]
    if closed:
        sentences.append(f"Gap closed, from random play to the same learner on the true reward: {', '.join(closed)}.")
    learners_without_gap = [learner_of(method) for method, gap in gaps.items() if not gap]
    for learner in dict.fromkeys(learners_without_gap):
        sentences.append(
            f"On the true reward, {learner} did not measurably beat random play, so there is no gap to close. "
            "Raise ppo.total_steps, or add seeds or episodes."
        )
    return " ".join(sentences)


def _agreement_before_training(policies: Sequence[_TrainedPolicy], gap: float) -> Agreement | None:
    first_rounds = [first_round(policy.queries) for policy in policies if policy.queries is not None]
    if not first_rounds:
        return None
    # Methods with one learner and one seed start with the very same pairs, which must count once.
    distinct_rounds = {queries.write_json(): queries for queries in first_rounds}
    return agreement(pl.concat(distinct_rounds.values()), gap)


def _problems(policies: Sequence[_TrainedPolicy]) -> list[str]:
    problems = []
    for policy in policies:
        for record in policy.rounds:
            if record["problem"]:
                problems.append(f"{policy.partition}, round {record['round']}: {record['problem']}.")
    return problems


def _method_result(policies: Sequence[_TrainedPolicy], gap: EstimateJson | None) -> MethodResult:
    """Sum up one method over its training seeds."""
    true_return = mean_of_table(_returns_table(policies)).as_json()
    last_fits = [_last_fit(policy) for policy in policies]
    label_counts = [policy.rounds[-1]["labels"] if policy.rounds else None for policy in policies]
    curves = [policy.curves for policy in policies]
    return MethodResult(
        mean=true_return["mean"],
        interval=true_return["interval"],
        seed_means=true_return["seed_means"],
        seeds=[seed_of(policy.partition) for policy in policies],
        labels=_over_seeds_without_interval(label_counts),
        held_out_accuracy=mean_over_seeds([fit["held_out/accuracy"] if fit else None for fit in last_fits]),
        correlation=mean_over_seeds([fit["correlation"] if fit else None for fit in last_fits]),
        teacher=_teacher_counts([policy.queries for policy in policies if policy.queries is not None]),
        curve=_along_training(curves, "eval/mean_reward", _over_seeds_without_interval),
        accuracy_curve=_along_training(curves, "reward_model/held_out/accuracy", mean_over_seeds),
        correlation_curve=_along_training(curves, "reward_model/correlation", mean_over_seeds),
        gap_closed=gap,
    )


def _last_fit(policy: _TrainedPolicy) -> RoundRecord | None:
    fits = [record for record in policy.rounds if not record["problem"]]
    return fits[-1] if fits else None


def _over_seeds_without_interval(values: Sequence[float | None]) -> EstimateJson | None:
    """Sum up a count, or returns whose worlds were not kept, neither of which can have an interval."""
    estimate = mean_over_seeds(values)
    if estimate:
        estimate["interval"] = None
    return estimate


def _along_training(
    curves_by_seed: Sequence[pl.DataFrame],
    column: str,
    summarise_seeds: Callable[[Sequence[float | None]], EstimateJson | None],
) -> list[TrainingPoint]:
    """Return a point for each step at which every seed has a value in `column`."""
    first = curves_by_seed[0]
    if column not in first:
        return []

    points = []
    for row in first[column].is_not_null().arg_true():
        estimate = summarise_seeds([curves[column][row] for curves in curves_by_seed])
        if not estimate:
            continue
        labels_row = row
        if column.startswith("reward_model"):  # the labels of the round that it measures count from the next update
            labels_row = min(row + 1, len(first) - 1)
        point = TrainingPoint(
            step=first["step"][row],
            labels=_mean_label_count(curves_by_seed, labels_row),
            mean=estimate["mean"],
            interval=estimate["interval"],
            seed_means=estimate["seed_means"],
        )
        points.append(point)
    return points


def _mean_label_count(curves_by_seed: Sequence[pl.DataFrame], row: int) -> float | None:
    if "pref/num_feed" not in curves_by_seed[0]:
        return None
    return fmean(curves["pref/num_feed"][row] for curves in curves_by_seed)


def _teacher_counts(queries_by_seed: Sequence[pl.DataFrame]) -> TeacherCounts | None:
    if not queries_by_seed:
        return None
    queries = pl.concat(queries_by_seed)
    answers = queries["answer"].to_numpy()
    oracle_answers = answers_by_sign(true_advantages(queries).to_numpy())
    is_decided = np.isin(answers, DECIDED) & (oracle_answers != "equal")
    return TeacherCounts(
        source=queries["source"][0],
        queries=len(answers),
        ties=int((answers == "equal").sum()),
        skipped=int((answers == "skip").sum()),
        decided=int(is_decided.sum()),
        agreed=int((answers == oracle_answers)[is_decided].sum()),
    )


def plots_of(summary: PreferencesSummary, inputs: InputsByAsset) -> dict[str, Plot]:
    """Return the report's plots by name. Those against labels are left out if no method has a teacher."""
    methods = summary["arms"]
    by_steps = {name: _with_range_of_seeds(method["curve"]) for name, method in methods.items()}
    plots = {
        "returns": interval_plot({**methods, **summary["references"]}, "true return"),
        "by_steps": bands_plot(by_steps, "step", "environment steps", "true return"),
    }
    if not any(method["labels"] for method in methods.values()):
        return plots

    # A method without labels keeps its place, so that every method keeps its colour.
    by_labels = {}
    for name, method in methods.items():
        by_labels[name] = _last_at_each_label_count(by_steps[name]) if method["labels"] else []
    accuracies = {name: method["accuracy_curve"] for name, method in methods.items()}
    correlations = {name: method["correlation_curve"] for name, method in methods.items()}
    plots["by_labels"] = bands_plot(by_labels, "labels", "labels used", "true return")
    plots["accuracy"] = bands_plot(accuracies, "labels", "labels used", "accuracy on held-out pairs")
    plots["correlation"] = bands_plot(correlations, "labels", "labels used", "correlation with the true reward")
    return plots


def _with_range_of_seeds(points: Sequence[TrainingPoint]) -> list[TrainingPoint]:
    """Give each point the range from its worst seed to its best, in the place of an interval, to draw as a band."""
    return [{**point, "interval": (min(point["seed_means"]), max(point["seed_means"]))} for point in points]


def _last_at_each_label_count(points: Sequence[TrainingPoint]) -> list[TrainingPoint]:
    return list({point["labels"]: point for point in points}.values())
