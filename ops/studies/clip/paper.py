"""A paper shows the CLIP-PPO study with this table, and describes it with these paragraphs.

An *arm* is one agent of the comparison. Its *drop* is its return on clean frames minus that on disturbed ones.
"""

from ops.display.names import DisplayNames
from ops.display.prose import Paragraph
from ops.display.table_files import TextTable
from ops.display.text import counted, typeset_estimate
from ops.report.citations import PPO
from ops.report.methods import Facts, intervals_sentence
from ops.studies.clip.results import ClipSummary
from ops.studies.clip.settings import PERMUTED, UNALIGNED, weight_of
from ops.studies.clip.summary import judged_arm

_OTHER_ARMS_IN_WORDS = {
    UNALIGNED: "plain PPO",
    "frozen_clip": "on the frozen encoder's features",
    "frozen_random": "on frozen random features",
    "ppg": "phasic policy gradient",
    "rainbow": "Rainbow",
}


def paper_table(summary: ClipSummary, names: DisplayNames) -> TextTable:
    """Make a table of each arm's returns and drop, of their differences from the controls, and of the verdict."""
    rows = []
    for arm, result in summary["arms"].items():
        estimates = (result["clean"], result["disturbed"], result["absolute_drop"])
        rows.append([names.of(arm), *map(typeset_estimate, estimates)])
    for player, clean_return in summary["references"].items():
        rows.append([names.of(player), typeset_estimate(clean_return), "", ""])

    for pair, in_disturbed in summary["differences"].items():
        differences = (summary["clean_differences"][pair], in_disturbed, summary["drop_differences"][pair])
        rows.append([names.within(pair), *(typeset_estimate(each, is_difference=True) for each in differences)])

    judged = judged_arm(summary["arms"])
    about = f", on {names.of(judged)}" if judged else ""
    notes = [f"Verdict: {summary['verdict']}{about}.", "Brackets are 95% intervals, over training seeds and worlds."]
    return TextTable(["arm", "clean return", "disturbed return", "drop"], rows, "lrrr", notes=notes)


def paragraphs(facts: Facts, names: DisplayNames) -> list[Paragraph]:
    """Describe the study's agents, its evaluation and its statistics."""
    settings = facts.settings
    arms = "; ".join(f"{names.of(arm)}, {_arm_in_words(arm)}" for arm in settings["clip.arms"])
    agents = [
        *facts.game(),
        f"Agents saw its frames, and were trained for {facts.steps_played('ppo')}, with "
        f"{counted(len(settings['clip.seeds']), 'seed')}. The arms are variants of PPO",
        PPO,
        f", or rivals to it: {arms}. The encoder is {facts.model('clip.encoder')}. ",
    ]
    if "clip.loss" in settings:
        state = "description" if settings["clip.target"] == "text" else "clean frame"
        agents.append(
            f"The {settings['clip.loss']} alignment loss pulls a latent towards its state's {state}, embedded."
        )

    evaluation = (
        f"Each policy played the same {counted(settings['evaluation.episodes'], 'world')} with clean frames, and with "
        f"each disturbance ({facts.text('clip.robustness.kinds')}) at each severity "
        f"({facts.text('clip.robustness.severities')}). Its drop is its clean return minus the mean of those."
    )
    statistics = _statistics(facts, names)
    return [Paragraph("Agents", agents), Paragraph("Evaluation", [evaluation]), Paragraph("Statistics", [statistics])]


def _statistics(facts: Facts, names: DisplayNames) -> str:
    if len(facts.settings["clip.seeds"]) < 2:
        return "With one training seed, the arms have no intervals, and there is no verdict."

    intervals = intervals_sentence("95%", "training seeds and worlds")
    judged = judged_arm(facts.settings["clip.arms"])
    if judged is None:
        return intervals
    return (
        f"{intervals}A gain needs {names.of(judged)}, which was chosen by its weight, to both drop less and earn more "
        "on disturbed frames than plain PPO, and to beat its permuted control."
    )


def _arm_in_words(arm: str) -> str:
    if arm in _OTHER_ARMS_IN_WORDS:
        return _OTHER_ARMS_IN_WORDS[arm]
    targets = " and other states' targets" if arm.startswith(PERMUTED) else ""
    return f"with an alignment loss of weight {weight_of(arm):g}{targets}"
