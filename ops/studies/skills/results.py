"""The skills study stores its results in `attempts.json` and `summary.json`, whose keys are declared here.

A *skill* is a *chain* of tasks that are done in order, and the last is its *goal*. A *control* is a plain PPO agent
that is trained for the same goal. A *world* is one seeded evaluation episode, and tokens are those of the model that
writes skills.

`results_table` shows a summary in the terminal. A run with nothing to do calls it, so this file imports nothing slow.
"""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from ops.display.text import format_share, number, table
from ops.studies.skills.settings import CONTROLS, Control


class StoredAttempt(TypedDict):
    """A `StoredAttempt` is one episode of an evaluation."""

    end: str  # `success`, `death` or `timeout`
    length: int  # in steps
    tasks_done: int
    met_goal: bool  # whether the last task's test held at any step, even with earlier tasks undone


class StoredAttempts(TypedDict):
    """`StoredAttempts` is an evaluation's `attempts.json`. That file holds null if the policy never trained."""

    rates: list[float]  # for each task, the share of episodes that got past it
    achievements: dict[str, float]  # for each of the game's achievements, the share of episodes that earned it
    words: str  # how the episodes went
    episodes: list[StoredAttempt]  # in the order of the worlds


class Lead(TypedDict):
    """A `Lead` is a skill's goal rate minus a control's, paired by world."""

    mean: float
    interval: list[float] | None  # 95%, over worlds


class SkillControlResult(TypedDict):
    """A `SkillControlResult` says how one control did on its skill's worlds."""

    goal_rate: float  # the share of worlds in which it met the skill's goal
    achievement_rate: float | None  # of the game's achievement of the skill's name, if there is one
    difference: Lead


class GoalComparison(TypedDict):
    """A `GoalComparison` sets a skill beside its controls."""

    goal_rate: float | None  # the share of worlds in which the skill met its goal; None if it never trained
    controls: dict[Control, SkillControlResult]


class SkillResult(TypedDict):
    """A `SkillResult` says what came of one skill. Its own rates are None if it never trained."""

    status: str  # `learned`, `failed` or `not tried`
    reason: str  # why it was not learned
    name: str | None
    tasks: list[str]  # the chain's labels
    steps: int  # of its own training
    tokens: int
    success: float | None  # the share of evaluation episodes that finished the chain
    interval: list[float] | None  # of `success`: 95%, over worlds
    task_rates: list[float] | None  # for each task, the share of episodes that got past it
    achievement_rate: float | None  # of the game's achievement of the skill's name, if there is one
    ppo_achievement_rate: float | None  # the same for PPO on the game's own reward, if that was trained


class ComparedSkillResult(SkillResult, GoalComparison):
    """A `ComparedSkillResult` is a skill's result, with those of its controls."""

    steps_in_all: int  # of this skill and all before it, which is what each control gets


class SkillsSummary(TypedDict):
    """A `SkillsSummary` is the `summary.json` of a `skills_report`."""

    study: str
    explanation: str  # how many skills were learned, and at what cost
    comparison: str  # of the deepest learned skill that has controls
    scope: str  # which luck the intervals cover
    deepest: str | None  # the learned skill that builds on the most earlier tasks
    steps: int  # of all the skills
    tokens: int
    skills: list[ComparedSkillResult]
    random_skills: NotRequired[list[SkillResult]]  # one for each proposed skill; older reports lack the key
    ppo_achievements: dict[str, float]  # PPO's rate of each achievement, on the game's own reward


_SKILL_COLUMNS = ("name", "status", "steps", "success", "achievement", "by plain PPO", "reason")
_LEAD_COLUMNS = ("name", "steps each", "goal met", "control", "by it", "skill's lead")


def results_table(summary: SkillsSummary) -> str:
    """Return the report as text: tables of the skills, any random ones and any controls, and then its sentences."""
    skills = summary["skills"]
    parts = [table(("skill", *_SKILL_COLUMNS), _skill_rows(skills, first_number=0))]

    random_skills = summary.get("random_skills")
    if random_skills:
        first_proposed = len(skills) - len(random_skills)
        parts.append(table(("at random", *_SKILL_COLUMNS), _skill_rows(random_skills, first_proposed)))

    lead_rows = _lead_rows(skills)
    if lead_rows:
        parts.append(table(_LEAD_COLUMNS, lead_rows))

    parts.append("\n".join([summary["explanation"], summary["comparison"], summary["scope"]]))
    return "\n\n".join(parts)


def _skill_rows(skills: Sequence[SkillResult], first_number: int) -> list[tuple[str, ...]]:
    return [
        (
            str(skill_number),
            skill["name"] or "-",
            skill["status"],
            f"{skill['steps']:,}",
            number(skill["success"], ".0%"),
            number(skill["achievement_rate"], ".0%"),
            number(skill["ppo_achievement_rate"], ".0%"),
            skill["reason"],
        )
        for skill_number, skill in enumerate(skills, first_number)
    ]


def _lead_rows(skills: Sequence[ComparedSkillResult]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for skill in skills:
        for control, result in skill["controls"].items():
            row = (
                str(skill["name"]),
                f"{skill['steps_in_all']:,}",
                f"{skill['goal_rate']:.0%}",
                CONTROLS[control],
                f"{result['goal_rate']:.0%}",
                format_share(result["difference"]),
            )
            rows.append(row)
    return rows
