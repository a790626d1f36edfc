"""A paper shows the skills study with this table, and describes it with these paragraphs.

A *skill* is a chain of tasks whose last is its *goal*. Its *controls* are plain PPO agents with as many steps.
"""

from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.display.text import format_share
from ops.studies.skills.results import SkillsSummary
from ops.studies.skills.settings import CONTROLS


def paper_table(summary: SkillsSummary, names: DisplayNames) -> TextTable:
    """Make a table of how often each skill and each of its controls met the goal, with the skill's leads."""
    rows = []
    for number, skill in enumerate(summary["skills"]):
        name = f"{skill['name'] or f'skill {number}'} ({skill['status']})"
        goal_rate = "" if skill["goal_rate"] is None else f"{skill['goal_rate']:.0%}"
        rows.append([name, f"{skill['steps_in_all']:,}", goal_rate, ""])
        for control, result in skill["controls"].items():
            lead = format_share(result["difference"]).replace("-", "−")
            rows.append([names.texts.get(control, CONTROLS[control]), "", f"{result['goal_rate']:.0%}", lead])

    notes = ["Each policy was trained once. Brackets are 95% intervals, over worlds."]
    return TextTable(["policy", "steps", "meets the goal", "skill − control"], rows, "lrrr", notes=notes)
