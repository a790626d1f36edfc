"""The `report` asset: one self-contained page, and its numbers as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import polars as pl

from ops.display.pages import data_uri
from ops.display.plot import Plot
from ops.evaluation.results import Results, by_player, condition_of
from ops.evaluation.settings import UNCHANGED, VIDEO
from ops.job import Job
from ops.llm.labels.settings import BUILT_IN_BACKENDS
from ops.policies.arms import ARMS, MODEL, labels_of
from ops.policies.card import CURVES
from ops.policies.loading import PolicyLoader
from ops.probes.settings import PROBES
from ops.probes.swaps import swap_effect
from ops.report import plots
from ops.report.plots import conditions_plot
from ops.report.settings import ReportRecipe
from ops.report.summary import mean_curves, side_by_side, summarise
from ops.report.table import power_sentence
from ops.report.verdict import family_of
from ops.report.writing import Inputs, write_report
from ops.settings import Settings, changed_settings
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table


def build(job: Job[ReportRecipe]) -> Summary:
    evaluations, under = [*job.all("evaluation"), *job.all("evaluation_condition")], job.recipe.verdict_under
    by_condition = {name: by_player(evaluations, name) for name in dict.fromkeys(map(condition_of, evaluations))}
    results = by_condition[under or UNCHANGED]
    summary = summarise(results, job.recipe)
    if len(by_condition) > 1:
        summary |= {"verdict_under": under, "conditions": side_by_side(by_condition)}
    curves = mean_curves(job.all("evaluation_curve"))
    summary |= {"curves": curves, **_probing(job)}

    players = summary["arms"] | summary["references"]
    rates = Results.pool([result for by_seed in results.values() for result in by_seed.values()]).achievement_rates
    write_report(
        job,
        "report/page.html.jinja",
        summary,
        players=players,
        arms=ARMS,
        built_in=BUILT_IN_BACKENDS,
        family=family_of(players),
        power=power_sentence(summary),
        earned=sorted((name for name in rates if rates[name]), key=lambda name: -rates[name]),
        never_earned=[name for name in rates if not rates[name]],
        changes=_changes(job.all("evaluation_condition")),
        figures=plots_of(summary, job.all),
        gif=next((data_uri(video.read_bytes(VIDEO), "gif") for video in job.all("video")), None),
        video=next((video.manifest.summary for video in job.all("video")), None),
    )
    return {key: summary[key] for key in ("verdict", "largest_gain", "detectable_effect")} | {
        name: arm["mean"] for name, arm in summary["arms"].items()
    }


def _probing(job: Job[Settings]) -> dict[str, Any]:
    if not job.all("probes"):
        return {"probes": None, "swaps": {}}
    probes, effects = job.one("probes"), defaultdict(list)
    for checkpoint in job.all("awr_policy"):
        arm = checkpoint.manifest.settings["arm"]
        if labels_of(arm) is MODEL and (effect := swap_effect(PolicyLoader(checkpoint).policy("cpu"), probes)):
            effects[arm].append(effect)
    swaps = {arm: {key: fmean(seed[key] for seed in seeds) for key in seeds[0]} for arm, seeds in effects.items()}
    return {"probes": probes.read_json(PROBES), "swaps": swaps}


def _changes(evaluations: Sequence[Artifact]) -> dict[str, str]:
    """Each condition in words. A policy that reads no prompt records only a part of it."""
    changes: dict[str, dict[str, str]] = defaultdict(dict)
    for settings in (evaluation.manifest.settings for evaluation in evaluations):
        own = settings["condition"]
        changed = changed_settings({"env": settings["env"]}, {"env": own["env"]})
        stated = {
            "labels": own["labels"] != "live" and f"{own['labels']} labels",
            "every": own["every"] and f"a label every {own['every']} steps",
            "template": own["template"] and "another template",
            "env.split": "env.split" in changed and f"the {own['env'].get('split', 'train')} wordings",
        }
        changes[own["name"]] |= changed | {key: words for key, words in stated.items() if words}
    return {name: ", and ".join(words.values()) or "no effect on these players" for name, words in changes.items()}


def plots_of(summary: dict[str, Any], inputs: Inputs) -> dict[str, Plot]:
    figures = {
        "returns": plots.interval_plot(summary["arms"] | summary["references"], "mean return"),
        "awr": plots.awr_plot(_curves_by_arm(inputs("awr_policy"))),
    }
    for curves in (read_table(ppo, CURVES) for ppo in inputs("ppo_policy") if CURVES in ppo):
        figures["ppo"] = plots.ppo_plot({"ppo": [curves]})
        figures |= {"floors": floors} if (floors := plots.floors_plot(curves)) else {}
    if online := inputs("online_policy"):
        figures["online"] = plots.ppo_plot(_curves_by_arm(online))
    if summary["curves"]:
        figures["curves"] = plots.curves_plot(summary["curves"])
    if differences := summary["differences"]:
        figures["differences"] = plots.interval_plot(differences, "difference in mean return", mark_zero=True)
    if "conditions" in summary:
        figures["conditions"] = conditions_plot(summary["conditions"])
    return figures


def _curves_by_arm(policies: Sequence[Artifact]) -> dict[str, list[pl.DataFrame]]:
    curves = defaultdict(list)
    for policy in policies:
        curves[policy.manifest.settings["arm"]].append(read_table(policy, CURVES))
    return curves
