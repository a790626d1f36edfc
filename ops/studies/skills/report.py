"""The `skills_report` asset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.stats import binomtest

from ops.display.plot import Plot
from ops.evaluation.comparison import Returns, difference_of
from ops.evaluation.results import Results
from ops.job import Job
from ops.policies.card import CURVES
from ops.report.plots import draw_curve, plain
from ops.report.previews import Preview, as_image, as_verbatim
from ops.report.writing import Inputs, write_report
from ops.settings import Settings
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.settings import ATTEMPTS, CONTROLS, SKILLS
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table

# The skills report's figures.


FILLS = {"learned": "#bfe6db", "failed": "#f7d9c4"}


def plots_of(summary: dict[str, Any], inputs: Inputs) -> dict[str, Plot]:
    records = list(map(SkillRecord.read, skills := inputs("skill")))
    curves = {
        f"skill-{number}": success_plot(records[number], read_table(skill, CURVES))
        for number, skill in enumerate(skills)
        if CURVES in skill
    }
    return curves | ({"graph": graph} if (graph := graph_plot(records)) else {})


def graph_plot(records: Sequence[SkillRecord]) -> Plot | None:
    """A row for each depth, with an arrow from each skill that another builds on directly."""
    owners: dict[str, int] = {}
    needs: dict[int, set[int]] = {}
    depths: dict[int, int] = {}
    ancestors: dict[int, set[int]] = {}
    for number, record in enumerate(records):
        if record.name:
            used = {owners[task] for task in record.uses}
            implied = {older for one in used for older in ancestors[one]}
            ancestors[number] = used | implied
            needs[number] = used - implied
            depths[number] = max((depths[one] + 1 for one in used), default=0)
            owners |= dict.fromkeys(record.defines if record.status == "learned" else (), number)
    if not depths:
        return None
    widths = Counter(depths.values())
    placed: Counter[int] = Counter()
    places = {}
    for number, depth in depths.items():
        placed[depth] += 1
        places[number] = (placed[depth] / (widths[depth] + 1), depth)

    figure = Figure((max(8.5, 2 * max(widths.values())), 0.62 * len(widths)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, 1), ylim=(len(widths) - 0.5, -0.5))
    axes.set_axis_off()
    boxes = {}
    for number, place in places.items():
        record = records[number]
        style = {"boxstyle": "round,pad=0.35", "facecolor": FILLS[record.status], "edgecolor": "#555555"}
        label = f"{number}  {record.name}" + (" (failed)" if record.status == "failed" else "")
        boxes[number] = axes.text(*place, label, ha="center", va="center", fontsize=9, bbox=style).get_bbox_patch()
    for number, used in needs.items():
        for one in sorted(used):
            arrow = {"arrowstyle": "-|>", "color": "#555555", "patchA": boxes[one], "patchB": boxes[number]}
            axes.annotate("", places[number], places[one], arrowprops=arrow, zorder=4)
    edges = [(number, records[number].name, one) for number, used in needs.items() for one in sorted(used)]
    return Plot(figure, pl.DataFrame(edges, ["skill", "name", "builds_on"], orient="row"))


def success_plot(record: SkillRecord, curves: pl.DataFrame) -> Plot:
    """Lines are for the last version of the module, whose tasks `record` names. Tests are of every version."""
    figure = Figure((8.5, max(2.4, 0.5 + 0.2 * len(record.tasks))), layout="constrained")
    axes = plain(figure.subplots())
    last = curves.filter(pl.col("version") == pl.col("version").max())
    for position, label in enumerate(record.tasks):
        colour = colormaps["viridis"](0.85 * (1 - (position + 1) / len(record.tasks)))
        draw_curve(axes, last, f"past_task_{position}", colour).set_label(label)
    axes.plot([t.step for t in record.tests], [t.success for t in record.tests], "D", color="#d55e00", label="test")
    axes.set(xlabel="environment steps", ylabel="episodes past the task", ylim=(-0.03, 1.03), xlim=(0, None))
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    tests = pl.DataFrame({"step": [t.step for t in record.tests], "test": [t.success for t in record.tests]})
    return Plot(figure, pl.concat([last.select("step", "^past_task_.*$"), tests], how="diagonal_relaxed"))


def preview(artifact: Artifact) -> Preview:
    record = SkillRecord.read(artifact)
    shown: Preview = {"code": as_verbatim(record.validations[-1].code)} if record.validations else {}
    if CURVES in artifact:
        shown["curves"] = as_image(success_plot(record, read_table(artifact, CURVES)))
    return shown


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
