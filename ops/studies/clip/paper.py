"""A paper shows the CLIP-PPO study with this table, and describes it with these paragraphs.

An *arm* is one agent of the comparison. Its *drop* is its return on clean frames minus that on disturbed ones.
"""

from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.display.text import typeset_estimate
from ops.studies.clip.results import ClipSummary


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

    notes = [f"Verdict: {summary['verdict']}.", "Brackets are 95% intervals, over training seeds and worlds."]
    return TextTable(["arm", "clean return", "disturbed return", "drop"], rows, "lrrr", notes=notes)
