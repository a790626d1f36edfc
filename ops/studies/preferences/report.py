"""The `preferences_report` asset."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import brentq

from ops.display.plot import Plot
from ops.display.text import share
from ops.evaluation.comparison import Returns, difference_of, difference_of_tables, mean_of, mean_of_table, over_seeds
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.arms import player_of, seed_of
from ops.policies.card import CURVES
from ops.report.plots import bands_plot, interval_plot
from ops.report.writing import Inputs, write_report
from ops.studies.preferences.settings import (
    DECIDED,
    ON_TRUE_REWARD,
    PREFERENCES,
    QUERIES,
    ROUNDS,
    Reporting,
    learner_of,
)
from ops.studies.preferences.teachers import agreement, by_advantage, first_pairs, in_words, problem_with
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table

# The share of the gap from random play to the true reward that a method closes, with Fieller's interval.


FURTHEST = 2.0**20  # gaps from the estimate; an end beyond that is taken to be at infinity


def gap_closed(method: np.ndarray, on_true_reward: np.ndarray, random: np.ndarray) -> dict[str, Any] | None:
    """From two (seeds, worlds) tables of returns, and random play's (worlds,). None unless the gap is measurable.

    The interval holds each share s for which `method - random` can't be told from s times the gap. That difference is
    a (seeds, worlds) table too, so it carries the luck of all three players. One seed gives no interval.
    """
    gain, gap = method - random, on_true_reward - random
    gaps = Returns.of_seeds(gap) if len(gap) > 1 else Returns.of_policy(gap[0])
    if mean_of(gaps).sign <= 0:
        return None
    share = float(gain.mean() / gap.mean())

    def room(candidate: float) -> float:
        """Positive within the interval."""
        low, high = difference_of_tables(gain, candidate * gap).interval or (0, 0)
        return min(-low, high)

    def end(step: float) -> float | None:
        while room(share + step) > 0:
            if abs(step := 2 * step) > FURTHEST:
                return None
        return float(brentq(room, share, share + step))

    ends = (end(-1), end(1)) if len(method) > 1 else (None, None)
    seed_means = (gain.mean(axis=1) / gap.mean()).tolist()
    return {"mean": share, "interval": None if None in ends else ends, "seed_means": seed_means}


SCOPE = (
    "Intervals are 95%. Those of returns cover training seeds and evaluation worlds. That of the gap closed also "
    "covers the luck of random play and of the learner on the true reward."
)
ONE_SEED = "One training seed gives a method no interval. Add seeds to preferences.seeds."


class _Run(NamedTuple):
    policy: Artifact
    returns: np.ndarray  # (worlds,)

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """The answers say whether a round was a fit, since a stored run may have recorded one on ties alone."""
        records = self.policy.read_json(ROUNDS) if ROUNDS in self.policy else []
        answers = read_table(self.policy, QUERIES).select("round", "answer").rows() if QUERIES in self.policy else []
        for record in records:
            own = [answer for number, answer in answers if number == record["round"]]
            record["problem"] = record["problem"] or problem_with(own)
        return records

    @property
    def curves(self) -> pl.DataFrame:
        curves = read_table(self.policy, CURVES)
        is_fit = pl.col("step").is_in([record["step"] for record in self.rounds if not record["problem"]])
        return curves.with_columns(pl.when(is_fit).then(pl.col("^reward_model/.*$")))


def _table(runs: Sequence[_Run]) -> np.ndarray:
    return np.stack([run.returns for run in runs])


def build(job: Job[Reporting]) -> Summary:
    returns = {
        e.manifest.partition: read_table(e, EPISODES)["return"].to_numpy() for e in job.all("preference_evaluation")
    }
    runs: defaultdict[str, list[_Run]] = defaultdict(list)
    random = returns["random/0"]
    for policy in job.all("preference_policy"):
        runs[player_of(policy.manifest.partition)].append(_Run(policy, returns[policy.manifest.partition]))
    compared = {
        method: (_table(own), _table(runs[learner_of(method)]))
        for method, own in runs.items()
        if method not in ON_TRUE_REWARD and learner_of(method) in runs
    }
    gaps = {method: gap_closed(*tables, random) for method, tables in compared.items()}
    arms: dict[str, Any] = {method: _of_method(own) | {"gap_closed": gaps.get(method)} for method, own in runs.items()}
    sample = _before_training(job.all("preference_policy"), job.recipe.agreement_gap)
    summary: dict[str, Any] = {
        "study": PREFERENCES,
        "explanation": explain(gaps) + (f" {in_words(sample)}" if sample else ""),
        "teacher_agreement": sample and sample["mean"],
        "teacher_sample": sample,
        "scope": SCOPE if len(next(iter(runs.values()))) > 1 else ONE_SEED,
        "arms": arms,
        "references": {"random": mean_of(Returns.of_policy(random)).as_json()},
        "differences": {
            f"{method} - {learner_of(method)}": difference_of_tables(*tables).as_json()
            for method, tables in compared.items()
        }
        | {
            f"{method} - random": difference_of(Returns.of_seeds(_table(own)), Returns.of_policy(random)).as_json()
            for method, own in runs.items()
        },
        "problems": [
            f"{run.policy.manifest.partition}, round {record['round']}: {record['problem']}."
            for own in runs.values()
            for run in own
            for record in run.rounds
            if record["problem"]
        ],
    }
    write_report(job, "studies/preferences/page.html.jinja", summary, figures=plots_of(summary, job.all))
    return {method: arm["mean"] for method, arm in arms.items()}


def _before_training(policies: Sequence[Artifact], gap: float) -> dict[str, Any] | None:
    asked = [first_pairs(read_table(policy, QUERIES)) for policy in policies if QUERIES in policy]
    # Methods with one learner and one seed start with the very same pairs, which must count once.
    distinct = {own.write_json(): own for own in asked}
    return agreement(pl.concat(distinct.values()), gap) if asked else None


def explain(gaps: Mapping[str, dict[str, Any] | None]) -> str:
    if not gaps:
        return "A gap needs a method and its learner on the true reward, ppo or sac, in preferences.methods."
    closed = [f"{method} {share(gap)}" for method, gap in gaps.items() if gap]
    sentence = f"Gap closed, from random play to the same learner on the true reward: {', '.join(closed)}."
    parts = [sentence] if closed else []
    parts += [
        f"On the true reward, {learner} did not measurably beat random play, so there is no gap to close. "
        "Raise ppo.total_steps, or add seeds or episodes."
        for learner in dict.fromkeys(learner_of(method) for method, gap in gaps.items() if not gap)
    ]
    return " ".join(parts)


def _by_seed(values: Sequence[float | None]) -> dict[str, Any] | None:
    """With no interval: for a count, or for returns whose worlds were not kept. None if any seed lacks it."""
    return (summarised := over_seeds(values)) and summarised | {"interval": None}


def _of_method(runs: Sequence[_Run]) -> dict[str, Any]:
    rounds, curves = [run.rounds for run in runs], [run.curves for run in runs]
    fitted = [[record for record in own if not record["problem"]] for own in rounds]
    last = {
        key: over_seeds([own[-1][key] if own else None for own in fitted])
        for key in ("held_out/accuracy", "correlation")
    }
    return mean_of_table(_table(runs)).as_json() | {
        "seeds": [seed_of(run.policy.manifest.partition) for run in runs],
        "labels": _by_seed([own[-1]["labels"] if own else None for own in rounds]),
        "held_out_accuracy": last["held_out/accuracy"],
        "correlation": last["correlation"],
        "teacher": _of_teacher([read_table(run.policy, QUERIES) for run in runs if QUERIES in run.policy]),
        "curve": _along(curves, "eval/mean_reward", _by_seed),
        "accuracy_curve": _along(curves, "reward_model/held_out/accuracy", over_seeds),
        "correlation_curve": _along(curves, "reward_model/correlation", over_seeds),
    }


def _along(
    curves: Sequence[pl.DataFrame], column: str, summarise: Callable[[list[Any]], dict[str, Any] | None]
) -> list[dict[str, Any]]:
    """At the steps where every seed has it, with the labels given by then."""
    if column not in curves[0]:
        return []
    points = []
    for row in curves[0][column].is_not_null().arg_true():
        # A round's labels count from the next update.
        after = min(row + column.startswith("reward_model"), len(curves[0]) - 1)
        labels = fmean(own["pref/num_feed"][after] for own in curves) if "pref/num_feed" in curves[0] else None
        if found := summarise([own[column][row] for own in curves]):
            points.append({"step": curves[0]["step"][row], "labels": labels, **found})
    return points


def _of_teacher(tables: Sequence[pl.DataFrame]) -> dict[str, Any] | None:
    if not tables:
        return None
    queries = pl.concat(tables)
    answers = queries["answer"].to_numpy()
    oracle = by_advantage((queries["right_true_return"] - queries["left_true_return"]).to_numpy())
    decided = np.isin(answers, DECIDED) & (oracle != "equal")
    return {
        "source": queries["source"][0],
        "queries": len(answers),
        **{name: int((answers == answer).sum()) for name, answer in (("ties", "equal"), ("skipped", "skip"))},
        "decided": int(decided.sum()),
        "agreed": int((answers == oracle)[decided].sum()),
    }


def plots_of(summary: dict[str, Any], inputs: Inputs) -> dict[str, Plot]:
    arms = summary["arms"]
    ranges = {
        name: [point | {"interval": (min(point["seed_means"]), max(point["seed_means"]))} for point in arm["curve"]]
        for name, arm in arms.items()
    }
    figures = {
        "returns": interval_plot(arms | summary["references"], "true return"),
        "by_steps": bands_plot(ranges, "step", "environment steps", "true return"),
    }
    if any(arm["labels"] for arm in arms.values()):
        # The last evaluation at each number of labels. Every method keeps its place, and so its colour.
        by_labels = {
            name: list({p["labels"]: p for p in ranges[name] if arm["labels"]}.values()) for name, arm in arms.items()
        }
        figures["by_labels"] = bands_plot(by_labels, "labels", "labels used", "true return")
        for key, label in (
            ("accuracy", "accuracy on held-out pairs"),
            ("correlation", "correlation with the true reward"),
        ):
            figures[key] = bands_plot(
                {name: arm[f"{key}_curve"] for name, arm in arms.items()}, "labels", "labels used", label
            )
    return figures
