"""The `preferences_report` asset."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ops.evaluation.results import EPISODES
from ops.evaluation.statistics import over_seeds, t_interval
from ops.job import Job
from ops.plan.partitions import player_of, seed_of
from ops.policies.card import CURVES
from ops.preferences.settings import ON_TRUE_REWARD, PREFERENCES, QUERIES, ROUNDS, learner_of
from ops.preferences.teachers import by_advantage
from ops.report.plots import bands_plot, interval_plot
from ops.report.settings import ReportRecipe
from ops.report.writing import write_report
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table


class _Run(NamedTuple):
    policy: Artifact
    mean: float

    @property
    def rounds(self) -> list[dict[str, Any]]:
        return self.policy.read_json(ROUNDS) if ROUNDS in self.policy else []


def build(job: Job[ReportRecipe]) -> Summary:
    returns = {
        e.manifest.partition: read_table(e, EPISODES)["return"].to_numpy() for e in job.all("preference_evaluation")
    }
    runs: defaultdict[str, list[_Run]] = defaultdict(list)
    chance = float(returns["random/0"].mean())
    for policy in job.all("preference_policy"):
        runs[player_of(policy.manifest.partition)].append(
            _Run(policy, float(returns[policy.manifest.partition].mean()))
        )
    arms = {method: _of_method(own, runs.get(learner_of(method)), chance) for method, own in runs.items()}
    compared = {
        method: runs[learner_of(method)]
        for method in arms
        if method not in ON_TRUE_REWARD and learner_of(method) in arms
    }
    closed = [f"{method} {arms[method]['gap_closed']['mean']:.0%}" for method in compared if arms[method]["gap_closed"]]
    summary: dict[str, Any] = {
        "study": PREFERENCES,
        "explanation": f"Gap closed, from random play to the same learner on the true reward: {', '.join(closed)}."
        if closed
        else "A gap needs a method and its learner on the true reward, which must beat random play.",
        "arms": arms,
        "references": {"random": {"mean": chance, "interval": t_interval(returns["random/0"])}},
        "differences": {
            f"{method} - {learner_of(method)}": over_seeds(
                [a.mean - b.mean for a, b in zip(runs[method], true, strict=True)]
            )
            for method, true in compared.items()
        },
        "problems": [
            f"{run.policy.manifest.partition}, round {record['round']}: {record['problem']}."
            for own in runs.values()
            for run in own
            for record in run.rounds
            if record["problem"]
        ],
    }
    write_report(job, "preferences/page.html.jinja", summary, figures=_figures(summary))
    return {method: arm["mean"] for method, arm in arms.items()}


def _of_method(runs: Sequence[_Run], on_true_reward: Sequence[_Run] | None, chance: float) -> dict[str, Any]:
    gap = np.mean([run.mean for run in on_true_reward]) - chance if on_true_reward and on_true_reward is not runs else 0
    fitted = [[record for record in run.rounds if not record["problem"]] for run in runs]
    last = {
        key: over_seeds([own[-1][key] if own else None for own in fitted])
        for key in ("held_out/accuracy", "correlation")
    }
    return (over_seeds([run.mean for run in runs]) or {}) | {
        "seeds": [seed_of(run.policy.manifest.partition) for run in runs],
        "gap_closed": over_seeds([float((run.mean - chance) / gap) for run in runs]) if gap > 0 else None,
        "labels": over_seeds([run.rounds[-1]["labels"] if run.rounds else None for run in runs]),
        "held_out_accuracy": last["held_out/accuracy"],
        "correlation": last["correlation"],
        "teacher": _of_teacher([read_table(run.policy, QUERIES) for run in runs if QUERIES in run.policy]),
        "curve": _along([read_table(run.policy, CURVES) for run in runs], "eval/mean_reward"),
        "accuracy_curve": _along([read_table(run.policy, CURVES) for run in runs], "reward_model/held_out/accuracy"),
        "correlation_curve": _along([read_table(run.policy, CURVES) for run in runs], "reward_model/correlation"),
    }


def _along(curves: Sequence[pl.DataFrame], column: str) -> list[dict[str, Any]]:
    """At the steps where every seed has it, with the labels given by then."""
    if column not in curves[0]:
        return []
    points = []
    for row in curves[0][column].is_not_null().arg_true():
        after = min(
            row + column.startswith("reward_model"), len(curves[0]) - 1
        )  # a round's labels count from the next update
        labels = (
            float(np.mean([own["pref/num_feed"][after] for own in curves])) if "pref/num_feed" in curves[0] else None
        )
        if found := over_seeds([own[column][row] for own in curves]):
            points.append({"step": curves[0]["step"][row], "labels": labels, **found})
    return points


def _of_teacher(tables: Sequence[pl.DataFrame]) -> dict[str, Any] | None:
    if not tables:
        return None
    queries = pl.concat(tables)
    answers = queries["answer"].to_numpy()
    oracle = by_advantage((queries["right_true_return"] - queries["left_true_return"]).to_numpy())
    decided = np.isin(answers, ("left", "right")) & (oracle != "equal")
    return {
        "source": queries["source"][0],
        "queries": len(answers),
        **{name: int((answers == answer).sum()) for name, answer in (("ties", "equal"), ("skipped", "skip"))},
        "decided": int(decided.sum()),
        "agreed": int((answers == oracle)[decided].sum()),
    }


def _figures(summary: dict[str, Any]) -> dict[str, str]:
    arms = summary["arms"]
    figures = {
        "returns": interval_plot(arms | summary["references"], "true return"),
        "by_steps": bands_plot(
            {name: arm["curve"] for name, arm in arms.items()}, "step", "environment steps", "true return"
        ),
    }
    if any(arm["labels"] for arm in arms.values()):
        # The last evaluation at each number of labels. Every method keeps its place, and so its colour.
        by_labels = {
            name: list({p["labels"]: p for p in arm["curve"] if arm["labels"]}.values()) for name, arm in arms.items()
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
