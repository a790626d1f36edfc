"""The `report` asset is the main study's result: one self-contained page, and its numbers as `summary.json`.

The study asks whether an agent gains from *labels*: a model's hidden states, which it reads beside the observation. The
*verdict* is the answer. A *player* is whatever chose the actions: an *arm*, which is one of the agents that the study
compares, or a *reference* such as random play, which gives the returns a scale. A *condition* is a change that trained
policies meet only in evaluation, such as another game. *Probes* measure what a linear model can read from the labels,
and *swaps* how much a policy's actions change with another episode's labels.

`build` is the entry point. The *job* holds the inputs, the output folder and the *recipe*, which is the settings that
shape the output.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import polars as pl

from ops.display.pages import data_uri
from ops.display.plot import Plot
from ops.display.text import PERCENT_OF_BEST
from ops.evaluation.comparison import ONE_CLAIM, Claims
from ops.evaluation.results import Results, ResultsByPlayer, condition_of, group_by_player
from ops.evaluation.settings import BEHAVIOUR_COUNTS, STEERING, UNCHANGED, VIDEO
from ops.evaluation.trials import trials_by_arm
from ops.job import Job
from ops.llm.labels.settings import BUILT_IN_BACKENDS
from ops.policies.arms import ARMS, MODEL, labels_of
from ops.policies.card import CURVES
from ops.policies.loading import PolicyLoader
from ops.probes.settings import PROBES
from ops.probes.swaps import SwapEffect, swap_effect
from ops.report import plots
from ops.report.conditions import conditions_in_words
from ops.report.settings import ReportRecipe
from ops.report.steering import LEAST_EPISODES, summarise_steering
from ops.report.summary import (
    LUCK_OF_ONE_DATASET,
    ConditionsSummary,
    ReportSummary,
    ReturnsSummary,
    SteeringSummary,
    conclude_on_steering,
    conclusion_in,
    summarise_conditions,
    summarise_curves,
    summarise_returns,
)
from ops.report.table import power_sentence
from ops.report.verdict import judged_family
from ops.report.writing import InputsByAsset, write_report
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table


def build(job: Job[ReportRecipe]) -> Summary:
    """Write `summary.json` and the page. Return the verdict and each arm's mean return, for the manifest."""
    evaluations = [*job.all("evaluation"), *job.all("evaluation_condition")]
    condition_names = dict.fromkeys(condition_of(evaluation) for evaluation in evaluations)
    by_condition = {name: group_by_player(evaluations, name) for name in condition_names}
    judged_results = by_condition[job.recipe.verdict_under or UNCHANGED]

    conditions = ConditionsSummary()
    if len(by_condition) > 1:
        conditions["verdict_under"] = job.recipe.verdict_under
        conditions["conditions"] = summarise_conditions(by_condition)

    probes = job.one("probes") if job.all("probes") else None
    returns, steering = _summarise_returns_and_steering(job, judged_results)
    summary: ReportSummary = {
        **returns,
        **steering,
        **conditions,
        "curves": summarise_curves(job.all("evaluation_curve")),
        "probes": probes.read_json(PROBES) if probes else None,
        "swaps": _mean_swap_effects(job.all("awr_policy"), probes, job.locations) if probes else {},
    }
    _write_summary_and_page(job, summary, judged_results)

    return {
        "verdict": summary["verdict"],
        "largest_gain": summary["largest_gain"],
        "detectable_effect": summary["detectable_effect"],
        **{arm: result["mean"] for arm, result in summary["arms"].items()},
    }


def _summarise_returns_and_steering(
    job: Job[ReportRecipe], results: ResultsByPlayer
) -> tuple[ReturnsSummary, SteeringSummary]:
    """Sum up the returns. If the study tests steering, the verdict is on that, and the one on returns comes second."""
    arms = trials_by_arm(job.all(STEERING))
    if not arms:
        return summarise_returns(results, job.recipe), {}

    on_returns = summarise_returns(results, job.recipe.without("margin"))  # which is then in units of lift
    scores = {player: arm.scores() for player, arm in arms.items()}
    rows, details = summarise_steering(arms, job.one("behaviours").read_json(BEHAVIOUR_COUNTS), job.recipe.stage)
    on_steering = conclude_on_steering(scores, job.recipe, Claims(stage=job.recipe.stage), LUCK_OF_ONE_DATASET)
    steering = SteeringSummary(steering=rows, steering_details=details, on_returns=conclusion_in(on_returns))
    return {**on_returns, **on_steering}, steering


def _mean_swap_effects(
    checkpoints: Sequence[Artifact], probes: Artifact, locations: Locations
) -> dict[str, SwapEffect]:
    """Swap the labels of each policy that was trained on the model's, and average the effect over each arm's seeds."""
    effects_by_arm: dict[str, list[SwapEffect]] = defaultdict(list)
    for checkpoint in checkpoints:
        arm = checkpoint.manifest.settings["arm"]
        if labels_of(arm) is not MODEL:
            continue
        effect = swap_effect(PolicyLoader(checkpoint, locations).policy("cpu"), probes)
        if effect:
            effects_by_arm[arm].append(effect)

    means = {}
    for arm, effects in effects_by_arm.items():
        means[arm] = SwapEffect(
            changed_actions=fmean(effect["changed_actions"] for effect in effects),
            total_variation=fmean(effect["total_variation"] for effect in effects),
        )
    return means


def _write_summary_and_page(job: Job[ReportRecipe], summary: ReportSummary, results: ResultsByPlayer) -> None:
    players = summary["arms"] | summary["references"]
    all_results = [seed_results for by_seed in results.values() for seed_results in by_seed.values()]
    rates = Results.pool(all_results).achievement_rates
    earned = [name for name, rate in rates.items() if rate > 0]
    video = next(iter(job.all("video")), None)
    write_report(
        job,
        "report/page.html.jinja",
        summary,
        players=players,
        arms=ARMS,
        built_in_backends=BUILT_IN_BACKENDS,
        family=judged_family(players),
        least_episodes=LEAST_EPISODES,
        power=power_sentence(summary),
        percent_of_best=PERCENT_OF_BEST,
        earned=sorted(earned, key=lambda name: -rates[name]),
        never_earned=[name for name in rates if name not in earned],
        condition_changes=conditions_in_words(artifact.manifest for artifact in job.inputs),
        figures=plots_of(summary, job.all),
        gif=data_uri(video.read_bytes(VIDEO), "gif") if video else None,
        video=video.manifest.summary if video else None,
    )


def plots_of(summary: ReportSummary, inputs: InputsByAsset) -> dict[str, Plot]:
    """Draw the report's plots, by name, from its summary and from the training curves of its input checkpoints."""
    changes = conditions_in_words(evaluation.manifest for evaluation in inputs("evaluation_condition"))
    figures = _plots_of_evaluations(summary, changes)
    figures["awr"] = plots.awr_plot(_training_curves_by_arm(inputs("awr_policy")))
    for teacher in inputs("ppo_policy"):
        if CURVES not in teacher:  # it was imported
            continue
        curves = read_table(teacher, CURVES)
        figures["ppo"] = plots.ppo_plot({"ppo": [curves]})
        floors = plots.floors_plot(curves)
        if floors:
            figures["floors"] = floors

    online_policies = inputs("online_policy")
    if online_policies:
        figures["online"] = plots.ppo_plot(_training_curves_by_arm(online_policies))
    return figures


def _plots_of_evaluations(summary: ReportSummary, condition_changes: Mapping[str, str]) -> dict[str, Plot]:
    """Draw the plots of returns and lifts. If the study has conditions, each plot of returns names its own."""
    figures = {"returns": plots.interval_plot(summary["arms"] | summary["references"], "mean return")}
    if summary["curves"]:
        figures["curves"] = plots.curves_plot(summary["curves"])
    if summary["differences"]:
        label = "difference in mean lift" if "steering" in summary else "difference in mean return"
        confidence = summary.get("confidence", ONE_CLAIM.confidence)  # which an older report lacks
        figures["differences"] = plots.interval_plot(
            summary["differences"], label, mark_zero=True, confidence=confidence
        )
    if "steering" in summary:
        details = summary["steering_details"]
        lifts = {name: {**row["lift"], "player": details["player"]} for name, row in summary["steering"].items()}
        label = "lift: how much more likely asking makes it"
        figure = plots.interval_plot(lifts, label, mark_zero=True, confidence=details["confidence"])
        figures["steering"] = figure.titled(lambda names: f"When {names.of(details['player'])} is asked")
    if "conditions" not in summary:
        return figures

    judged = summary.get("verdict_under")
    judged_title = plots.condition_title(judged, condition_changes.get(judged or "", ""))
    titles = {"returns": judged_title, "curves": plots.condition_title(None)}
    if "steering" not in summary:  # whose differences are in lift, which no condition touches
        titles["differences"] = judged_title
    for name in titles.keys() & figures.keys():
        figures[name] = figures[name].titled(titles[name])
    return {**figures, "conditions": plots.conditions_plot(summary["conditions"])}


def _training_curves_by_arm(checkpoints: Sequence[Artifact]) -> dict[str, list[pl.DataFrame]]:
    curves = defaultdict(list)
    for checkpoint in checkpoints:
        curves[checkpoint.manifest.settings["arm"]].append(read_table(checkpoint, CURVES))
    return curves
