"""The `skills_report` asset says which skills were learned, and sets them beside PPO and random choices.

Its `summary.json` is a `SkillsSummary`. Its page also has the skill graph, and each skill's curves, code and prompts.

A *skill* is a *chain* of tasks whose last is its *goal*, and it may reuse the tasks of earlier skills. Its *controls*
are plain PPO agents with as many steps, paid for the goal alone or for each task. A *random skill* is chosen by chance,
in place of a model's proposal. An *attempt* is one evaluation episode, in a seeded *world*.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.stats import binomtest

from ops.display.plot import Plot, PlotStyle
from ops.evaluation.comparison import Returns, difference_of
from ops.evaluation.results import Results
from ops.job import Job
from ops.policies.card import CURVES
from ops.report.plots import draw_curve, style_axes
from ops.report.previews import Preview, as_image, as_verbatim
from ops.report.writing import InputsByAsset, write_report
from ops.settings import Settings
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.results import (
    ComparedSkillResult,
    GoalComparison,
    Lead,
    SkillControlResult,
    SkillResult,
    SkillsSummary,
    StoredAttempts,
)
from ops.studies.skills.settings import ATTEMPTS, CONTROLS, SKILLS, Control
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table

_SCOPE = (
    "Intervals cover the luck of the evaluation worlds, and not that of training: each policy was trained once. "
    "Repeat the study with other values of seed before you trust a small difference."
)
_BOX_COLOURS = {"learned": "#bfe6db", "failed": "#f7d9c4"}
_LINE_COLOUR = "#555555"


class _EvaluatedSkill(NamedTuple):
    record: SkillRecord
    attempts: StoredAttempts | None  # None if it never trained


def build(job: Job[Settings]) -> Summary:
    """Write the report's summary and its page."""
    skills = _read_skills(job, "skill", "skill_evaluation")
    summary = _summarise(job, skills)

    plots = plots_of(summary, job.all)
    write_report(
        job,
        "studies/skills/page.html.jinja",
        summary,
        evaluated_skills=skills,
        plots=plots,
        control_names=CONTROLS,
    )
    return {
        "learned": _count_learned(summary["skills"]),
        "deepest": summary["deepest"],
        "steps": summary["steps"],
        "tokens": summary["tokens"],
    }


def _read_skills(job: Job[Settings], skill_asset: str, evaluation_asset: str) -> list[_EvaluatedSkill]:
    return [
        _EvaluatedSkill(SkillRecord.read(skill), evaluation.read_json(ATTEMPTS))
        for skill, evaluation in zip(job.all(skill_asset), job.all(evaluation_asset), strict=True)
    ]


def _summarise(job: Job[Settings], skills: Sequence[_EvaluatedSkill]) -> SkillsSummary:
    ppo_evaluations = job.all("evaluation")
    ppo_achievements = Results.read(ppo_evaluations[0]).achievement_rates if ppo_evaluations else {}
    results = _compared_results(skills, job.all("skill_control_evaluation"), ppo_achievements)
    random_skills = _read_skills(job, "random_skill", "random_skill_evaluation")
    random_results = [_skill_result(skill, ppo_achievements) for skill in random_skills]

    # A skill's depth is the number of earlier tasks that it builds on.
    learned_numbers = [number for number, skill in enumerate(skills) if skill.record.status == "learned"]
    learned_numbers.sort(key=lambda number: len(skills[number].record.uses))
    learned_by_depth = [results[number] for number in learned_numbers]
    deepest = learned_by_depth[-1]["name"] if learned_by_depth else None

    steps = sum(skill.record.steps for skill in skills)
    tokens = sum(skill.record.tokens for skill in skills)
    explanation = f"{len(learned_numbers)} of {len(skills)} skills learned, in {steps:,} steps and {tokens:,} tokens."
    if deepest:
        explanation += f" The deepest is {deepest}."
    if random_results:
        proposed_results = results[-len(random_results) :]
        explanation += (
            f" Of {len(random_results)} proposals each, the model got {_count_learned(proposed_results)} learned, "
            f"and random choices got {_count_learned(random_results)}."
        )

    return SkillsSummary(
        study=SKILLS,
        explanation=explanation,
        comparison=comparison_in_words(learned_by_depth),
        scope=_SCOPE,
        deepest=deepest,
        steps=steps,
        tokens=tokens,
        skills=results,
        random_skills=random_results,
        ppo_achievements=ppo_achievements,
    )


def _count_learned(results: Sequence[SkillResult]) -> int:
    return [result["status"] for result in results].count("learned")


def _compared_results(
    skills: Sequence[_EvaluatedSkill], control_evaluations: Sequence[Artifact], ppo_achievements: Mapping[str, float]
) -> list[ComparedSkillResult]:
    attempts_by_partition = {
        evaluation.manifest.partition: evaluation.read_json(ATTEMPTS) for evaluation in control_evaluations
    }
    results: list[ComparedSkillResult] = []
    steps_in_all = 0
    for number, skill in enumerate(skills):
        controls = {}
        for control in CONTROLS:
            attempts = attempts_by_partition.get(f"{control}/{number}")
            if attempts:
                controls[control] = attempts

        steps_in_all += skill.record.steps
        result = _skill_result(skill, ppo_achievements)
        comparison = compare_with_controls(skill.record.name, skill.attempts, controls)
        results.append({**result, "steps_in_all": steps_in_all, **comparison})
    return results


def _skill_result(skill: _EvaluatedSkill, ppo_achievements: Mapping[str, float]) -> SkillResult:
    record, attempts = skill
    return SkillResult(
        status=record.status,
        reason=record.reason,
        name=record.name,
        tasks=record.tasks,
        steps=record.steps,
        tokens=record.tokens,
        success=attempts["rates"][-1] if attempts else None,
        interval=_success_interval(attempts) if attempts else None,
        task_rates=attempts["rates"] if attempts else None,
        achievement_rate=_achievement_rate(attempts["achievements"], record.name) if attempts else None,
        ppo_achievement_rate=_achievement_rate(ppo_achievements, record.name),
    )


def _success_interval(attempts: StoredAttempts) -> list[float]:
    """Return the exact binomial 95% interval of the share of episodes that finished the chain."""
    ends = [episode["end"] for episode in attempts["episodes"]]
    return list(binomtest(ends.count("success"), len(ends)).proportion_ci())


def _achievement_rate(rates: Mapping[str, float], skill_name: str | None) -> float | None:
    """Return the rate of the game's achievement that has the skill's name, or None if there is none."""
    return rates.get(skill_name) if skill_name else None


def goals_met(attempts: StoredAttempts) -> np.ndarray:
    """Return a (worlds,) array, with 1 where the skill's goal was met and 0 elsewhere."""
    return np.array([episode["met_goal"] for episode in attempts["episodes"]], float)


def compare_with_controls(
    skill_name: str | None, attempts: StoredAttempts | None, controls: Mapping[Control, StoredAttempts]
) -> GoalComparison:
    """Return how often a skill meets its goal, and its lead over each control, paired by world."""
    if not attempts:
        return GoalComparison(goal_rate=None, controls={})

    skill_goals = goals_met(attempts)
    results = {}
    for control, control_attempts in controls.items():
        control_goals = goals_met(control_attempts)
        results[control] = SkillControlResult(
            goal_rate=float(control_goals.mean()),
            achievement_rate=_achievement_rate(control_attempts["achievements"], skill_name),
            difference=_lead(skill_goals, control_goals),
        )
    return GoalComparison(goal_rate=float(skill_goals.mean()), controls=results)


def _lead(skill_goals: np.ndarray, control_goals: np.ndarray) -> Lead:
    interval = difference_of(Returns.of_policy(skill_goals), Returns.of_policy(control_goals)).interval
    return Lead(
        mean=float(skill_goals.mean() - control_goals.mean()),
        interval=np.clip(interval, -1, 1).tolist() if interval else None,  # two shares can't differ by more
    )


def comparison_in_words(learned: Sequence[ComparedSkillResult]) -> str:
    """Say how the last of these skills that has controls compares with them."""
    compared = [skill for skill in learned if skill["controls"]]
    if not compared:
        return "No learned skill was compared with PPO paid for the same goal. See skills.controls and skills.compared."

    skill = compared[-1]
    sentences = [
        f"{skill['name']} meets its goal in {skill['goal_rate']:.0%} of worlds, after {skill['steps_in_all']:,} steps."
    ]
    for control, control_name in CONTROLS.items():
        if control in skill["controls"]:
            result = skill["controls"][control]
            outcome = _lead_in_words(result["difference"])
            sentences.append(f"With as many, {control_name} meets it in {result['goal_rate']:.0%}: {outcome}.")
    return " ".join(sentences)


def _lead_in_words(lead: Lead) -> str:
    if lead["interval"]:
        low, high = lead["interval"]
        if low > 0:
            return "the skill leads"
        if high < 0:
            return "the skill trails"
    return "no measurable difference"


def plots_of(summary: SkillsSummary, inputs: InputsByAsset) -> dict[str, Plot]:
    """Return the report's plots by name: `skill-N` for each skill that trained, and `graph` if any has a name."""
    skills = inputs("skill")
    records = [SkillRecord.read(skill) for skill in skills]

    plots = {}
    for number, skill in enumerate(skills):
        if CURVES in skill:
            plots[f"skill-{number}"] = _success_plot(records[number], read_table(skill, CURVES))
    nodes = _skill_graph(records)
    if nodes:
        plots["graph"] = _graph_plot(nodes)
    return plots


def preview(artifact: Artifact) -> Preview:
    """Return what Dagster's UI shows beside a skill: its latest code, and its curves."""
    record = SkillRecord.read(artifact)
    entries: Preview = {}
    if record.validations:
        entries["code"] = as_verbatim(record.validations[-1].code)
    if CURVES in artifact:
        entries["curves"] = as_image(_success_plot(record, read_table(artifact, CURVES)))
    return entries


def _success_plot(record: SkillRecord, curves: pl.DataFrame) -> Plot:
    """Plot the share of training episodes that got past each task, and each test's success.

    The lines are for the module's last version, whose tasks `record` names. The tests are of every version.
    """
    last_version = curves.filter(pl.col("version") == pl.col("version").max())
    test_steps = [test.step for test in record.tests]
    test_successes = [test.success for test in record.tests]

    def draw(style: PlotStyle) -> Figure:
        figure = style.figure(14)
        axes = style_axes(figure.subplots())
        handles = {}
        for position, label in enumerate(record.tasks):
            colour = colormaps["viridis"](0.85 * (1 - (position + 1) / len(record.tasks)))
            handles[f"{position + 1}. {label}"] = draw_curve(axes, last_version, f"past_task_{position}", colour)

        [handles["test"]] = axes.plot(test_steps, test_successes, "D", color="#d55e00")
        axes.set(xlabel="environment steps", ylabel="episodes past the task", ylim=(-0.03, 1.03), xlim=(0, None))
        style.add_legend(figure, handles, renames=False)
        return figure

    lines = last_version.select("step", "^past_task_.*$")
    tests = pl.DataFrame({"step": test_steps, "test": test_successes})
    return Plot(draw, pl.concat([lines, tests], how="diagonal_relaxed"))


class _GraphNode(NamedTuple):
    record: SkillRecord
    depth: int  # the length of the longest path to it from a skill that builds on none
    ancestors: set[int]  # the numbers of all the skills that it builds on
    parents: list[int]  # those of them that no other ancestor builds on


def _skill_graph(records: Sequence[SkillRecord]) -> dict[int, _GraphNode]:
    """Return a node for each skill that has a name, by the skill's number."""
    nodes: dict[int, _GraphNode] = {}
    skill_of_task: dict[str, int] = {}  # the learned skill that defines each task
    for number, record in enumerate(records):
        if not record.name:
            continue
        used = {skill_of_task[task] for task in record.uses}
        implied = {ancestor for earlier in used for ancestor in nodes[earlier].ancestors}
        depth = max((nodes[earlier].depth + 1 for earlier in used), default=0)
        nodes[number] = _GraphNode(record, depth, ancestors=used | implied, parents=sorted(used - implied))

        if record.status == "learned":
            skill_of_task.update(dict.fromkeys(record.defines, number))
    return nodes


def _graph_plot(nodes: Mapping[int, _GraphNode]) -> Plot:
    """Plot the skills as boxes, with an arrow to each from those that it builds on directly."""
    edges = [(number, node.record.name, parent) for number, node in nodes.items() for parent in node.parents]
    return Plot(partial(_draw_graph, nodes), pl.DataFrame(edges, ["skill", "name", "builds_on"], orient="row"))


def _draw_graph(nodes: Mapping[int, _GraphNode], style: PlotStyle) -> Figure:
    """Draw a row of boxes for each depth, or several rows if the figure is too narrow for one."""
    across = style.panels_across(len(nodes), most=len(nodes))
    rows = []
    for depth in sorted({node.depth for node in nodes.values()}):
        numbers = [number for number, node in nodes.items() if node.depth == depth]
        rows += [numbers[first : first + across] for first in range(0, len(numbers), across)]

    figure = Figure((style.width, 4 * style.line_height * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.set_axis_off()

    centres = {}
    boxes = {}
    for height, row in enumerate(rows):
        for position, number in enumerate(row):
            record = nodes[number].record
            centres[number] = ((position + 0.5) / len(row), height)
            label = f"{number}  {record.name}"
            if record.status == "failed":
                label += " (failed)"
            box = {"boxstyle": "round,pad=0.35", "facecolor": _BOX_COLOURS[record.status], "edgecolor": _LINE_COLOUR}
            text = axes.text(
                *centres[number], style.wrapped(label, 0.92 / len(row)), ha="center", va="center", bbox=box
            )
            boxes[number] = text.get_bbox_patch()

    for number, node in nodes.items():
        for parent in node.parents:
            arrow = {"arrowstyle": "-|>", "color": _LINE_COLOUR, "patchA": boxes[parent], "patchB": boxes[number]}
            axes.annotate("", centres[number], centres[parent], arrowprops=arrow, zorder=4)
    return figure
