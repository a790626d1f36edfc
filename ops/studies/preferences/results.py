"""The preferences study stores its results in `rounds.json` and `summary.json`, whose keys are declared here.

A *method* is a *learner*, PPO or SAC, on the game's *true* reward or on a learned one. In each *round* of training, a
*teacher* says which of two *segments* of play is better in each of several pairs, and the reward model is fitted to
those answers, or *labels*.

`results_table` shows a summary in the terminal. A run with nothing to do calls it, so this file imports nothing slow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, TypedDict

from ops.display.text import format_estimate, format_share, number, table

if TYPE_CHECKING:
    from ops.evaluation.comparison import EstimateJson

RoundRecord = TypedDict(
    "RoundRecord",
    {
        "round": int,  # counted from 0
        "step": int,  # of training, when it was held
        "problem": str | None,  # why it fitted nothing; the three measures are then None
        "train/accuracy": float | None,  # on the teacher's labels so far
        "held_out/accuracy": float | None,  # on fresh pairs, ranked by their true returns
        "correlation": float | None,  # with the true reward, over those pairs' steps
        "asked": int,  # pairs, in this round and all before it
        "labels": int,  # those of them that were not skipped
    },
)
"""A `RoundRecord` is one entry of a policy's `rounds.json`."""

FIT_MEASURES: Final = ("train/accuracy", "held_out/accuracy", "correlation")
"""These keys of a `RoundRecord` are also columns of the training curve, after `reward_model/`."""


class Agreement(TypedDict):
    """An `Agreement` says how often a teacher chose the segment with the higher true return."""

    mean: float
    interval: list[float]  # exact binomial, 95%
    pairs: int  # that were counted
    gap: float  # the least difference in true return of a pair that was counted


class TeacherCounts(TypedDict):
    """`TeacherCounts` count a teacher's answers, over all of one method's rounds and seeds."""

    source: str  # `scripted`, `model-labelled` or `person`
    queries: int
    ties: int
    skipped: int
    decided: int  # the pairs in which both the teacher and the true return chose a side
    agreed: int  # those of them in which they chose the same


class TrainingPoint(TypedDict):
    """A `TrainingPoint` is one measure at one step of training, over a method's seeds."""

    step: int
    labels: float | None  # the mean number given by then; None for a method on the true reward
    mean: float
    interval: tuple[float, float] | None
    seed_means: list[float]


class MethodResult(TypedDict):
    """A `MethodResult` holds one method's numbers. Those about its teacher are None or empty if it has none."""

    mean: float  # its true return
    interval: tuple[float, float] | None  # 95%, over training seeds and worlds
    seed_means: list[float]
    seeds: list[int]
    labels: EstimateJson | None  # how many it was given in all
    held_out_accuracy: EstimateJson | None  # after the last fit
    correlation: EstimateJson | None  # of its learned reward with the true one, after the last fit
    teacher: TeacherCounts | None
    curve: list[TrainingPoint]  # of its true return in greedy episodes
    accuracy_curve: list[TrainingPoint]
    correlation_curve: list[TrainingPoint]
    gap_closed: EstimateJson | None  # its share of the way from random play to its learner on the true reward


class PreferencesSummary(TypedDict):
    """A `PreferencesSummary` is the `summary.json` of a `preferences_report`."""

    study: str
    explanation: str  # the gaps that were closed, and the teacher's agreement
    teacher_agreement: float | None  # the mean of `teacher_sample`
    teacher_sample: Agreement | None  # over the first rounds, which come before any training on answers
    scope: str  # which luck the intervals cover
    arms: dict[str, MethodResult]
    references: dict[str, EstimateJson]  # the true return of `random` play
    differences: dict[str, EstimateJson]  # in true return, named as in "pebble - sac" and "pebble - random"
    problems: list[str]  # a sentence for each round that fitted nothing


_COLUMNS = ("method", "true return", "gap closed", "held-out accuracy", "correlation")


def results_table(summary: PreferencesSummary) -> str:
    """Return the report as text: a row for each method and for random play, and then its sentences."""
    rows = [
        (
            name,
            format_estimate(method),
            format_share(method.get("gap_closed")),
            _mean_in_words(method.get("held_out_accuracy")),
            _mean_in_words(method.get("correlation")),
        )
        for name, method in summary["arms"].items()
    ]
    for name, true_return in summary["references"].items():
        rows.append((name, format_estimate(true_return), "-", "-", "-"))
    return "\n".join([table(_COLUMNS, rows), "", *summary["problems"], summary["explanation"], summary["scope"]])


def _mean_in_words(estimate: EstimateJson | None) -> str:
    return number(estimate["mean"]) if estimate else "-"
