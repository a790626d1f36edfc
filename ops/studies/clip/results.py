"""The CLIP-PPO study stores its results in `measures.json` and `summary.json`, whose keys are declared here.

An *arm* is one agent of the comparison. A *condition* is a way of disturbing its evaluation, such as noise on the
frames. A *target* is a frozen encoder's embedding of a state, which some arms train their *latent*, or last hidden
layer, to match. A *permuted* control is trained on other states' targets. A *world* is one evaluation episode.

`results_table` shows a summary in the terminal. A run with nothing to do calls it, so this file imports nothing slow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from ops.display.text import format_estimate, table

if TYPE_CHECKING:
    from ops.evaluation.comparison import EstimateJson
    from resources.store.manifest import Summary


class LatentMeasures(TypedDict):
    """`LatentMeasures` are the `measures.json` of one policy's `clip_latents`."""

    retrieval: float | None  # the share of held-out states whose latent is nearest to their own target
    probes: dict[str, float | None]  # a linear probe's score, for `embedding` and for each of the game's facts


class LearningPoint(TypedDict):
    """A `LearningPoint` is the mean return of the training episodes that ended in one stretch of training."""

    step: int  # the stretch's last
    mean: float
    interval: tuple[float, float] | None  # 95%, over seeds
    seed_means: list[float]


class ClipArmResult(TypedDict):
    """A `ClipArmResult` holds one arm's numbers. Intervals cover training seeds, and those on returns worlds too."""

    clean: EstimateJson  # its return on undisturbed frames
    disturbed: EstimateJson  # its return, as a mean over every disturbance of frames
    absolute_drop: EstimateJson  # `clean` minus `disturbed`
    drop: EstimateJson | None  # that, as a share of what it earns above random play; None if it earns no more
    generalisation_gap: EstimateJson | None  # on Procgen, how much more it earns on its training levels
    retrieval: EstimateJson | None
    returns: dict[str, EstimateJson]  # under each condition
    drops: dict[str, EstimateJson | None]  # like `drop`, under each condition but the clean one
    probes: dict[str, EstimateJson | None]
    overlap: dict[
        str, float | None
    ]  # the shares that training saw, of `starts`, and of held-out `frames` and `targets`
    curve: list[LearningPoint]
    seeds: list[int]


class ArmComparison(TypedDict):
    """An `ArmComparison` holds the verdict, and the numbers behind it. A difference is named as in "a - b"."""

    study: str
    verdict: str  # in a few words
    explanation: str
    scope: str  # which luck the intervals cover, and whether training had seen the worlds
    arms: dict[str, ClipArmResult]
    references: dict[str, EstimateJson]  # the return of `random` play
    differences: dict[str, EstimateJson]  # in disturbed return, against plain PPO and against the permuted control
    clean_differences: dict[str, EstimateJson]
    drop_differences: dict[str, EstimateJson]  # in absolute drop
    similarity: dict[str, dict[str, float | None]]  # of the latents of each two arms, from 0 to 1


class ClipSummary(ArmComparison):
    """A `ClipSummary` is the `summary.json` of a `clip_report`."""

    states: Summary  # of `clip_states`: how many `states`, `held_out` states and distinct `targets` it has
    distinct_starts: int  # first frames, among the evaluation worlds


_ARM_COLUMNS = ("arm", "clean return", "disturbed return", "drop", "relative drop", "retrieval")
_DIFFERENCE_COLUMNS = ("difference", "in drop", "in disturbed return")


def results_table(summary: ClipSummary) -> str:
    """Return the report as text: a table of the arms, one of their differences, and the verdict.

    An older report lacks some keys, so those are read with `get`.
    """
    arm_rows = []
    for name, arm in summary["arms"].items():
        estimates = (arm["clean"], arm["disturbed"], arm.get("absolute_drop"), arm["drop"], arm["retrieval"])
        arm_rows.append([name, *(format_estimate(estimate) for estimate in estimates)])
    for name, clean_return in summary.get("references", {}).items():
        arm_rows.append([name, format_estimate(clean_return), "-", "-", "-", "-"])
    parts = [table(_ARM_COLUMNS, arm_rows)]

    drop_differences = summary.get("drop_differences", {})
    difference_rows = [
        (name, format_estimate(drop_differences.get(name)), format_estimate(difference))
        for name, difference in summary["differences"].items()
    ]
    if difference_rows:
        parts.append(table(_DIFFERENCE_COLUMNS, difference_rows))

    verdict = f"Verdict: {summary['verdict']}. {summary['explanation']}\n{summary.get('scope', '')}"
    parts.append(verdict.rstrip())
    return "\n\n".join(parts)
