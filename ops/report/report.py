"""The `report` asset: one self-contained page, and its numbers as JSON."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import polars as pl

from ops.display.pages import data_uri
from ops.evaluation.results import Results, by_player
from ops.evaluation.settings import VIDEO
from ops.job import Job
from ops.llm.labels.settings import BUILT_IN_BACKENDS
from ops.policies.arms import ARMS, MODEL, labels_of
from ops.policies.card import CURVES
from ops.policies.loading import PolicyLoader
from ops.probes.settings import PROBES
from ops.probes.swaps import swap_effect
from ops.report import plots
from ops.report.summary import mean_curves, summarise
from ops.report.table import power_sentence
from ops.report.verdict import family_of
from ops.report.writing import write_report
from ops.settings import Settings
from resources.store.manifest import Summary
from resources.store.tables import read_table


def build(job: Job[Settings]) -> Summary:
    results = by_player(job.all("evaluation"))
    summary = summarise(results)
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
        figures=_figures(job, summary),
        video=next((video.manifest.summary for video in job.all("video")), None),
    )
    return {key: summary[key] for key in ("verdict", "detectable_effect")} | {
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


def _figures(job: Job[Settings], summary: dict[str, Any]) -> dict[str, str | None]:
    figures: dict[str, str | None] = {
        "returns": plots.interval_plot(summary["arms"] | summary["references"], "mean return"),
        "awr": plots.awr_plot(_curves_by_arm(job, "awr_policy")),
    }
    for curves in (read_table(ppo, CURVES) for ppo in job.all("ppo_policy") if CURVES in ppo):
        figures |= {"ppo": plots.ppo_plot({"ppo": [curves]}), "floors": plots.floors_plot(curves)}
    if job.all("online_policy"):
        figures["online"] = plots.ppo_plot(_curves_by_arm(job, "online_policy"))
    for video in job.all("video"):
        figures["video"] = data_uri(video.read_bytes(VIDEO), "gif")
    if summary["curves"]:
        figures["curves"] = plots.curves_plot(summary["curves"])
    if differences := summary["differences"]:
        figures["differences"] = plots.interval_plot(differences, "difference in mean return", mark_zero=True)
    return figures


def _curves_by_arm(job: Job[Settings], asset: str) -> dict[str, list[pl.DataFrame]]:
    curves = defaultdict(list)
    for policy in job.all(asset):
        curves[policy.manifest.settings["arm"]].append(read_table(policy, CURVES))
    return curves
