"""The `skills_report` asset."""

from typing import Any

from scipy.stats import binomtest

from ops.evaluation.results import Results
from ops.job import Job
from ops.policies.card import CURVES
from ops.report.settings import ReportRecipe
from ops.report.writing import write_report
from ops.skills.plots import graph_plot, success_plot
from ops.skills.record import SkillRecord
from ops.skills.settings import ATTEMPTS, SKILLS
from resources.store.manifest import Summary
from resources.store.tables import read_table


def build(job: Job[ReportRecipe]) -> Summary:
    skills = job.all("skill")
    records = list(map(SkillRecord.read, job.all("skill")))
    evaluated = [evaluation.read_json(ATTEMPTS) for evaluation in job.all("skill_evaluation")]
    by_ppo = next((Results.read(evaluation).achievement_rates for evaluation in job.all("evaluation")), {})
    rows = [_row(record, found, by_ppo) for record, found in zip(records, evaluated, strict=True)]
    learned = [record for record in records if record.status == "learned"]
    deepest = max(reversed(learned), key=lambda record: len(record.uses), default=None)
    steps = sum(record.steps for record in records)
    tokens = sum(record.tokens for record in records)
    summary = {
        "study": SKILLS,
        "explanation": f"{len(learned)} of {len(records)} skills learned, in {steps:,} steps and {tokens:,} tokens."
        + (f" The deepest is {deepest.name}." if deepest else ""),
        "deepest": deepest.name if deepest else None,
        "steps": steps,
        "tokens": tokens,
        "skills": rows,
        "ppo_achievements": by_ppo,
    }
    curves = [
        success_plot(record, read_table(skill, CURVES)) if CURVES in skill else None
        for skill, record in zip(skills, records, strict=True)
    ]
    shown = list(zip(records, evaluated, curves, strict=True))
    write_report(job, "skills/page.html.jinja", summary, graph=graph_plot(records), shown=shown)
    return {"learned": len(learned), "deepest": deepest.name if deepest else None, "steps": steps, "tokens": tokens}


def _row(record: SkillRecord, found: dict[str, Any] | None, by_ppo: dict[str, float]) -> dict[str, Any]:
    row = record.model_dump(include={"name", "status", "reason", "tasks", "steps"}) | {"tokens": record.tokens}
    row |= dict.fromkeys(("success", "interval", "task_rates", "achievement_rate", "ppo_achievement_rate"))
    if found:
        episodes = found["episodes"]
        interval = binomtest(sum(one["end"] == "success" for one in episodes), len(episodes)).proportion_ci()
        row |= {"success": found["rates"][-1], "interval": list(interval), "task_rates": found["rates"]}
        row |= {"achievement_rate": found["achievements"].get(record.name)}
    return row | {"ppo_achievement_rate": by_ppo.get(record.name or "")}
