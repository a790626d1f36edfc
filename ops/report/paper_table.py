"""The main study's table for a paper has each player's return, the lead of `real` over each control, and the verdict.

A *player* is an agent that was evaluated. `real` reads a model's hidden states, and a *control* gets a stand-in for
them, or nothing. A *family* is the arms that were trained offline, or those trained online. A *seed group* is a plain
experiment, or those variants of a sweep that differ in `seed` alone, and which are pooled. A *condition* is a change
that trained policies meet only in evaluation. Every number is the comparison's, as the report's are.
"""

from collections.abc import Mapping, Sequence

from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.display.text import counted, format_confidence, typeset_estimate
from ops.evaluation.comparison import ONE_CLAIM, Claims, Returns, mean_of
from ops.policies.arms import ONLINE, REAL
from ops.report.sweep import SeedGroup
from ops.report.verdict import OFFLINE, Evidence, judged_family


def paper_tables(seed_groups: Sequence[SeedGroup], names: DisplayNames) -> list[TextTable]:
    """Make a table for each finished seed group. Its leads' intervals are widened for the number of seed groups."""
    return [_table(seed_group, len(seed_groups), names) for seed_group in seed_groups]


def evidence_of(seed_group: SeedGroup, seed_group_count: int, family: str) -> Evidence:
    """Return what one family of a seed group's arms says about the model."""
    settings = seed_group.verdict_settings
    claims = Claims(seed_group_count, settings.stage)
    return Evidence(seed_group.judged_players, family, settings.margin, claims, seed_group.tests_steering)


def _table(seed_group: SeedGroup, seed_group_count: int, names: DisplayNames) -> TextTable:
    families = dict.fromkeys([judged_family(seed_group.judged_players), OFFLINE])  # the verdict's comes first
    evidence_by_family = {family: evidence_of(seed_group, seed_group_count, family) for family in families}

    leads = {}
    for family, evidence in evidence_by_family.items():
        for control, lead in evidence.leads.items():
            leads[family + control] = typeset_estimate(lead.as_json(), is_difference=True)

    columns = {"mean return": _means(seed_group.players)}
    if seed_group.tests_steering:
        columns["mean lift"] = _means(seed_group.judged_players)
    if leads:
        unit = ", in lift" if seed_group.tests_steering else ""
        columns[f"{names.of(REAL.name)} − control{unit}"] = leads

    rows = [[names.of(player), *(cells.get(player, "") for cells in columns.values())] for player in seed_group.players]
    notes = [*_verdict_notes(evidence_by_family), *_design_notes(seed_group, evidence_by_family[OFFLINE].claims, names)]
    return TextTable(["player", *columns], rows, "l" + "r" * len(columns), seed_group.name, notes)


def _means(players: Mapping[str, Returns]) -> dict[str, str]:
    return {player: typeset_estimate(mean_of(returns).as_json()) for player, returns in players.items()}


def _verdict_notes(evidence_by_family: Mapping[str, Evidence]) -> list[str]:
    notes = []
    for family, evidence in evidence_by_family.items():
        subject = "Verdict on steering" if evidence.is_about_steering else "Verdict"
        if ONLINE in evidence_by_family:
            subject += " for the online arms" if family == ONLINE else " for the offline arms"
        margin = "" if evidence.margin is None else f", with a margin of {evidence.margin:g}"
        notes.append(f"{subject}: {evidence.verdict.word}{margin}.")
    return notes


def _design_notes(seed_group: SeedGroup, claims: Claims, names: DisplayNames) -> list[str]:
    """Say which condition the returns are under, how many of them there are, and what the brackets hold."""
    notes = []
    condition = seed_group.verdict_settings.verdict_under
    if condition:
        notes.append(f"Returns are under the condition {names.of(condition)}.")

    datasets, seeds, worlds = next(iter(seed_group.players.values())).table.shape
    design = f"{counted(seeds, 'training seed')}, {counted(worlds, 'world')}"
    if datasets > 1:
        design = f"{datasets} datasets, {design}"
    if seed_group.tests_steering:
        steering_worlds = next(iter(seed_group.judged_players.values())).table.shape[-1]
        design += f" for returns and {steering_worlds:,} for lifts"

    brackets = f"Brackets are {format_confidence(ONE_CLAIM.confidence)} intervals"
    if claims != ONE_CLAIM:
        brackets += f", and {format_confidence(claims.confidence)} for differences"
    return [*notes, f"{design}. {brackets}."]
