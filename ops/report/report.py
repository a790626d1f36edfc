"""The `report` asset: one self-contained page, and its numbers as JSON."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from ops.evaluation.results import Results
from ops.job import Job
from ops.plan.graph import GRAPH
from ops.policies.card import CURVES
from ops.report import plots
from ops.report.settings import PAGE, SUMMARY, ReportRecipe
from ops.report.summary import summarise
from ops.settings import flatten
from resources.files import write_json
from resources.store.lineage import Ancestor, lineage
from resources.store.manifest import Summary
from resources.store.tables import read_table

# These name a partition. The other settings are the same throughout an experiment.
_PARTITION_KEYS = ("shard", "arm", "player", "training_seed", "label_width", "labeller")


def build(job: Job[ReportRecipe]) -> Summary:
    results: dict[str, dict[int, Results]] = defaultdict(dict)
    for evaluation in job.all("evaluation"):
        settings = evaluation.manifest.settings
        results[settings["player"]][settings["training_seed"]] = Results.read(evaluation)
    summary = summarise(results)
    write_json(job.output / SUMMARY, summary)

    ancestors = sorted(lineage(job.store, job.inputs), key=lambda ancestor: list(GRAPH).index(ancestor.ref.asset))
    template = jinja2.Template(
        Path(__file__).with_name("page.html.jinja").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    players = summary["arms"] | summary["references"]
    rates = Results.pool([result for by_seed in results.values() for result in by_seed.values()]).achievement_rates
    page = template.render(
        summary=summary,
        players=players,
        earned=sorted((name for name in rates if rates[name]), key=lambda name: -rates[name]),
        never_earned=[name for name in rates if not rates[name]],
        figures=_figures(job, summary),
        ancestors=ancestors,
        settings=_settings(ancestors),
    )
    (job.output / PAGE).write_text(page, "utf-8")
    return {"verdict": summary["verdict"], **{name: arm["mean"] for name, arm in summary["arms"].items()}}


def _figures(job: Job[ReportRecipe], summary: dict[str, Any]) -> dict[str, str]:
    curves = defaultdict(list)
    for policy in job.all("awr_policy"):
        curves[policy.manifest.settings["arm"]].append(read_table(policy, CURVES))
    figures = {
        "returns": plots.interval_plot(summary["arms"] | summary["references"], "mean return"),
        "ppo": plots.ppo_plot(read_table(job.one("ppo_policy"), CURVES)),
        "awr": plots.awr_plot(curves),
    }
    if differences := summary["differences"]:
        figures["differences"] = plots.interval_plot(differences, "difference in mean return", mark_zero=True)
    return figures


def _settings(ancestors: list[Ancestor]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for _, artifact in ancestors:
        settings |= flatten(artifact.manifest.settings) if artifact else {}
    return {key: value for key, value in settings.items() if key not in _PARTITION_KEYS}
