"""The skills report, as text for the terminal."""

from typing import Any

from ops.display.text import number, share, table
from ops.studies.skills.settings import CONTROLS


def _rows(skills: list[dict[str, Any]], first: int = 0) -> list[tuple[str, ...]]:
    return [
        (
            *(str(position), skill["name"] or "-", skill["status"], f"{skill['steps']:,}"),
            *(number(skill[key], ".0%") for key in ("success", "achievement_rate", "ppo_achievement_rate")),
            skill["reason"],
        )
        for position, skill in enumerate(skills, first)
    ]


def results_table(summary: dict[str, Any]) -> str:
    header = ("skill", "name", "status", "steps", "success", "achievement", "by plain PPO", "reason")
    leads = [
        (
            *(skill["name"], f"{skill['steps_in_all']:,}", f"{skill['goal_rate']:.0%}"),
            *(CONTROLS[name], f"{control['goal_rate']:.0%}", share(control["difference"])),
        )
        for skill in summary["skills"]
        for name, control in skill["controls"].items()
    ]
    parts = [table(header, _rows(summary["skills"]))]
    if drawn := summary.get("random_skills"):
        parts.append(table(("at random", *header[1:]), _rows(drawn, len(summary["skills"]) - len(drawn))))
    parts += [table(("name", "steps each", "goal met", "control", "by it", "skill's lead"), leads)] if leads else []
    return "\n\n".join([*parts, "\n".join(summary[key] for key in ("explanation", "comparison", "scope"))])
