"""A paper shows the preferences study with this table, and describes it with these paragraphs.

A *method* is a *learner*, PPO or SAC, on the game's *true* reward or on one that is learned from a *teacher*. The *gap*
is how much more the learner earns on the true reward than random play does.
"""

from ops.display.names import DisplayNames
from ops.display.prose import Paragraph, Part
from ops.display.table_files import TextTable
from ops.display.text import counted, format_share, typeset_estimate
from ops.report.citations import PPO
from ops.report.methods import Facts, intervals_sentence
from ops.studies.preferences.results import PreferencesSummary
from ops.studies.preferences.settings import ON_TRUE_REWARD, learner_of


def paper_table(summary: PreferencesSummary, names: DisplayNames) -> TextTable:
    """Make a table of each method's true return, its difference from its learner, and the gap that it closed."""
    rows = []
    for method, result in summary["arms"].items():
        difference = typeset_estimate(
            summary["differences"].get(f"{method} - {learner_of(method)}"), is_difference=True
        )
        gap_closed = format_share(result["gap_closed"]).replace("-", "−") if result["gap_closed"] else ""
        rows.append([names.of(method), typeset_estimate(result), difference, gap_closed])
    for player, true_return in summary["references"].items():
        rows.append([names.of(player), typeset_estimate(true_return), "", ""])

    notes = ["A method's control is its learner on the true reward. Brackets are 95% intervals."]
    return TextTable(["method", "true return", "method − control", "gap closed"], rows, "lrrr", notes=notes)


def paragraphs(facts: Facts, names: DisplayNames) -> list[Paragraph]:
    """Describe the study's methods, its teacher, its evaluation and its statistics."""
    settings = facts.settings
    methods = settings["preferences.methods"]
    agents: list[Part] = [
        *facts.game(),
        f"Each method was trained for {facts.steps_played('ppo')}, with "
        f"{counted(len(settings['preferences.seeds']), 'seed')}: ",
        "; ".join(f"{names.of(method)} is {_method_in_words(method)}" for method in methods),
    ]
    if any(learner_of(method) == "ppo" for method in methods):
        agents.append(PPO)
    agents.append(". ")
    if "preferences.teacher" in settings:
        agents.append(
            f"A reward was learned from up to {counted(settings['preferences.budget'], 'comparison')} of two segments "
            f"of {counted(settings['preferences.segment_steps'], 'step')}, which {_teacher_in_words(facts)} judged."
        )

    evaluation = (
        f"Each policy played the same {counted(settings['evaluation.episodes'], 'world')}, with "
        f"{settings['evaluation.actions']} actions, and was scored on the true reward. The gap closed is 0% at random "
        "play, and 100% at the same learner on the true reward."
    )
    statistics = ["With one training seed, the methods have no intervals."]
    if len(settings["preferences.seeds"]) > 1:
        statistics = [intervals_sentence("95%", "training seeds and worlds"), "The gap closed has Fieller's interval."]
    return [Paragraph("Agents", agents), Paragraph("Evaluation", [evaluation]), Paragraph("Statistics", statistics)]


def _method_in_words(method: str) -> str:
    reward = "the true reward" if method in ON_TRUE_REWARD else "a learned reward"
    discriminator = " with DIRECT's discriminator" if method.startswith("direct") else ""
    return f"{learner_of(method).upper()} on {reward}{discriminator}"


def _teacher_in_words(facts: Facts) -> str:
    teacher = facts.settings["preferences.teacher"]
    if teacher == "model":
        return facts.model("preferences.model")
    return "a person" if teacher == "person" else f"a scripted teacher ({teacher})"
