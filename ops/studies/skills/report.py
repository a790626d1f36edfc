"""The `skills_report` asset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ops.evaluation.comparison import Returns, difference_of
from ops.evaluation.results import Results
from ops.job import Job
from ops.report.writing import write_report
from ops.settings import Settings
from ops.studies.skills.plots import plots_of
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.settings import ATTEMPTS, CONTROLS, SKILLS
from resources.store.manifest import Summary

SCOPE = (
    "Intervals cover the luck of the evaluation worlds, and not that of training: each policy was trained once. "
    "Repeat the study with other values of seed before you trust a small difference."
)

Found = dict[str, Any]  # an `attempts.json`


def build(job: Job[Settings]) -> Summary:
    records = list(map(SkillRecord.read, job.all("skill")))
    evaluated = [evaluation.read_json(ATTEMPTS) for evaluation in job.all("skill_evaluation")]
    controls = {own.manifest.partition: own.read_json(ATTEMPTS) for own in job.all("skill_control_evaluation")}
    by_ppo = next((Results.read(evaluation).achievement_rates for evaluation in job.all("evaluation")), {})
    rows = []
    steps = 0
    for number, (record, found) in enumerate(zip(records, evaluated, strict=True)):
        steps += record.steps
        own = {name: control for name in CONTROLS if (control := controls.get(f"{name}/{number}"))}
        rows.append(_row(record, found, by_ppo) | {"steps_in_all": steps} | against_controls(record.name, found, own))
    learned = [number for number, record in enumerate(records) if record.status == "learned"]
    by_depth = sorted(learned, key=lambda number: len(records[number].uses))
    deepest = records[by_depth[-1]].name if learned else None
    tokens = sum(record.tokens for record in records)
    at_random = [
        _row(SkillRecord.read(skill), evaluation.read_json(ATTEMPTS), by_ppo)
        for skill, evaluation in zip(job.all("random_skill"), job.all("random_skill_evaluation"), strict=True)
    ]
    summary = {
        "study": SKILLS,
        "explanation": f"{len(learned)} of {len(records)} skills learned, in {steps:,} steps and {tokens:,} tokens."
        + (f" The deepest is {deepest}." if deepest else "")
        + (f" {against_random(rows[-len(at_random) :], at_random)}" if at_random else ""),
        "comparison": in_words([rows[number] for number in by_depth]),
        "scope": SCOPE,
        "deepest": deepest,
        "steps": steps,
        "tokens": tokens,
        "skills": rows,
        "random_skills": at_random,
        "ppo_achievements": by_ppo,
    }
    plots = plots_of(summary, job.all)
    shown = [(record, evaluated[number], plots.get(f"skill-{number}")) for number, record in enumerate(records)]
    write_report(
        job, "studies/skills/page.html.jinja", summary, graph=plots.get("graph"), shown=shown, controls=CONTROLS
    )
    return {"learned": len(learned), "deepest": deepest, "steps": steps, "tokens": tokens}


def _row(record: SkillRecord, found: Found | None, by_ppo: dict[str, float]) -> dict[str, Any]:
    row = record.model_dump(include={"name", "status", "reason", "tasks", "steps"}) | {"tokens": record.tokens}
    row |= dict.fromkeys(("success", "interval", "task_rates", "achievement_rate", "ppo_achievement_rate"))
    if found:
        episodes = found["episodes"]
        interval = binomtest(sum(one["end"] == "success" for one in episodes), len(episodes)).proportion_ci()
        row |= {"success": found["rates"][-1], "interval": list(interval), "task_rates": found["rates"]}
        row |= {"achievement_rate": found["achievements"].get(record.name)}
    return row | {"ppo_achievement_rate": by_ppo.get(record.name or "")}


def against_random(written: Sequence[dict[str, Any]], drawn: Sequence[dict[str, Any]]) -> str:
    by_model, by_chance = (sum(row["status"] == "learned" for row in rows) for rows in (written, drawn))
    return f"Of {len(drawn)} proposals each, the model got {by_model} learned, and random choices got {by_chance}."


def goals_met(found: Found) -> np.ndarray:
    """(worlds,) of 0 and 1."""
    return np.array([one["met_goal"] for one in found["episodes"]], float)


def against_controls(name: str | None, found: Found | None, controls: Mapping[Any, Found]) -> dict[str, Any]:
    """A skill's `goal_rate`, and its lead over each control, paired by world."""
    if not found:
        return {"goal_rate": None, "controls": {}}
    ours, compared = goals_met(found), {}
    for control, own in controls.items():
        theirs = goals_met(own)
        interval = difference_of(Returns.of_policy(ours), Returns.of_policy(theirs)).interval
        compared[control] = {
            "goal_rate": float(theirs.mean()),
            "achievement_rate": own["achievements"].get(name),
            "difference": {
                "mean": float(ours.mean() - theirs.mean()),
                "interval": interval and np.clip(interval, -1, 1).tolist(),
            },
        }
    return {"goal_rate": float(ours.mean()), "controls": compared}


def in_words(learned: Sequence[dict[str, Any]]) -> str:
    """Of the last of these rows that has controls."""
    if (row := next((row for row in reversed(learned) if row["controls"]), None)) is None:
        return "No learned skill was compared with PPO paid for the same goal. See skills.controls and skills.compared."
    parts = [f"{row['name']} meets its goal in {row['goal_rate']:.0%} of worlds, after {row['steps_in_all']:,} steps."]
    for control, words in CONTROLS.items():
        if own := row["controls"].get(control):
            low, high = own["difference"]["interval"] or (0, 0)
            outcome = "the skill leads" if low > 0 else "the skill trails" if high < 0 else "no measurable difference"
            parts.append(f"With as many, {words} meets it in {own['goal_rate']:.0%}: {outcome}.")
    return " ".join(parts)
