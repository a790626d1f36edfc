"""A paper shows the skills study with this table, and describes it with these paragraphs.

A *skill* is a chain of tasks whose last is its *goal*. Its *controls* are plain PPO agents with as many steps.
"""

from ops.display.names import DisplayNames
from ops.display.prose import Paragraph
from ops.display.table_files import TextTable
from ops.display.text import counted, format_share, listed
from ops.report.citations import PPO
from ops.report.methods import Facts
from ops.studies.skills.results import SkillsSummary
from ops.studies.skills.settings import CONTROLS, Control


def paper_table(summary: SkillsSummary, names: DisplayNames) -> TextTable:
    """Make a table of how often each skill and each of its controls met the goal, with the skill's leads."""
    rows = []
    for number, skill in enumerate(summary["skills"]):
        name = f"{skill['name'] or f'skill {number}'} ({skill['status']})"
        goal_rate = "" if skill["goal_rate"] is None else f"{skill['goal_rate']:.0%}"
        rows.append([name, f"{skill['steps_in_all']:,}", goal_rate, ""])
        for control, result in skill["controls"].items():
            lead = format_share(result["difference"]).replace("-", "−")
            rows.append([_control_name(control, names), "", f"{result['goal_rate']:.0%}", lead])

    notes = ["Each policy was trained once. Brackets are 95% intervals, over worlds."]
    return TextTable(["policy", "steps", "meets the goal", "skill − control"], rows, "lrrr", notes=notes)


def paragraphs(facts: Facts, names: DisplayNames) -> list[Paragraph]:
    """Describe where the skills came from, how they were trained and evaluated, and the statistics."""
    settings = facts.settings
    skills = [*facts.game(), "A skill is a chain of tasks, each with a coded reward and a test of success. "]
    if "skills.modules" in settings:
        skills.append(f"We took {counted(len(settings['skills.modules']), 'skill')} from files. ")
    if "skills.writer.model" in settings:
        form = "as code" if settings["skills.form"] == "code" else "by choosing from menus"
        proposals = counted(settings["skills.proposals"], "skill")
        skills.append(f"The model {facts.model('skills.writer')} was asked to write {proposals}, {form}. ")
    if facts.has("random_skill"):
        skills.append("The same loop was run again with choices drawn at random. ")
    skills += [
        "Each was trained by PPO",
        PPO,
        f" for up to {counted(settings['skills.steps_per_skill'], 'step')}, "
        f"until {settings['skills.success_state_rate']:.0%} of a test succeeded. ",
    ]
    if "skills.controls" in settings:
        controls = listed(_control_name(control, names) for control in settings["skills.controls"])
        skills.append(f"A skill is compared with {controls}, after as many steps.")

    evaluation = (
        f"Each policy played the same {counted(settings['evaluation.episodes'], 'world')}, for at most "
        f"{counted(settings['evaluation.max_steps'], 'step')}."
    )
    statistics = (
        "Rates of success have exact binomial 95% intervals, and leads have 95% Student intervals, paired by world. "
        "Each policy was trained once, so neither covers the luck of training."
    )
    return [Paragraph("Skills", skills), Paragraph("Evaluation", [evaluation]), Paragraph("Statistics", [statistics])]


def _control_name(control: Control, names: DisplayNames) -> str:
    return names.texts.get(control, CONTROLS[control])
