"""A finished experiment is read from the store here for a paper, and `paper_table` makes its table.

An *artifact* is the folder of one built partition of an asset, and is *fresh* if it is up to date. The *home* is the
folder that holds them. A *variant* is one combination of the values that a sweep tries, and a *seed group* is the
variants that differ only in `seed`. A *player* is an agent that was evaluated.
"""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from assets.experiment.sweeps import variants_of
from assets.planner.status import AssetState, status_of
from assets.registry import GRAPH, MAIN_STUDY, STUDIES
from assets.settings import Experiment
from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.policies.arms import ARMS, ONLINE
from ops.report.paper_table import paper_tables
from ops.report.settings import SUMMARY
from ops.report.sweep import SeedGroup
from pipeline.commands.entries import entry_of, seed_groups_in
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact


@dataclass(frozen=True)
class FinishedVariant:
    """A `FinishedVariant` is a plain experiment or one variant of a sweep, with the state of each of its steps."""

    experiment: Experiment
    states: Sequence[AssetState]

    @property
    def report(self) -> Artifact:
        """The report must be fresh."""
        [state] = [state for state in self.states if GRAPH[state.asset].is_report]
        return Artifact.open(fresh_folder(state, self.experiment))


@dataclass(frozen=True)
class PaperTable:
    """A `PaperTable` is the table of one experiment, or a table for each part of a sweep."""

    parts: Sequence[TextTable]

    @property
    def markdown(self) -> str:
        """The Markdown has the notes as a paragraph under each table."""
        return "\n".join(part.as_markdown() for part in self.parts)

    @property
    def latex(self) -> str:
        """The LaTeX has a `tabular` for each part, and needs the package booktabs."""
        return "\n\\bigskip\n".join(part.as_latex() for part in self.parts)

    def __str__(self) -> str:
        return "\n".join(part.as_text() for part in self.parts)

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        return self.markdown


def paper_table(
    experiment: Experiment, home: Path | str | None = None, *, names: Mapping[str, str] | None = None
) -> PaperTable:
    """Return a finished experiment's table: each player's return, `real` minus each control, and the verdict.

    `names` are what to call arms and conditions, as in `{"real": "Ours"}`.
    """
    return table_of([experiment], Home.at(home), display_names(names, [experiment]))


def table_of(experiments: Sequence[Experiment], home: Home, names: DisplayNames) -> PaperTable:
    """Make the table of one or more experiments. Its parts have titles only if there are several."""
    parts = []
    for experiment in experiments:
        variants = read_variants(experiment, home)
        if is_main_study(variants):
            parts += paper_tables(finished_seed_groups(experiment, variants), names)
        else:
            parts += [_table_of_report(variant, names) for variant in variants]
    if len(parts) == 1:
        parts = [replace(parts[0], title="")]
    return PaperTable(parts)


def _table_of_report(variant: FinishedVariant, names: DisplayNames) -> TextTable:
    experiment = variant.experiment
    module = STUDIES[experiment.study].paper
    if module is None:
        problem = f"{experiment.name} is a {experiment.study} study, which declares no table for a paper."
        raise BadInput(problem, field="study")
    table = pkgutil.resolve_name(module).paper_table(variant.report.read_json(SUMMARY), names)
    return replace(table, title=experiment.name)


def has_paper_table(experiment: Experiment) -> bool:
    """Say whether an experiment's study has a table for a paper, as all that come with Craftline do."""
    return experiment.study == MAIN_STUDY.name or STUDIES[experiment.study].paper is not None


def is_main_study(variants: Sequence[FinishedVariant]) -> bool:
    """Say whether the variants are of the main study, and refuse a sweep over several studies."""
    studies = {variant.experiment.study for variant in variants}
    if len(studies) > 1:
        raise BadInput("This sweep has several studies, which no one table fits. Name one of them.", field="study")
    return studies == {MAIN_STUDY.name}


def read_variants(experiment: Experiment, home: Home) -> list[FinishedVariant]:
    """Plan each variant, and compare it with the store."""
    home.require_present()
    variants = variants_of(experiment)
    return [FinishedVariant(variant, list(status_of(variant, home).states.values())) for variant in variants]


def finished_seed_groups(experiment: Experiment, variants: Sequence[FinishedVariant]) -> list[SeedGroup]:
    """Read the evaluations that the verdicts are about, and refuse an experiment that lacks any."""
    entries = {}
    for variant in variants:
        entry = entry_of(variant.experiment, variant.states, with_random=True)
        if entry.missing:
            raise BadInput(f"{entry.name}: {entry.missing[0]}. Run it first.")
        entries[entry.name] = entry
    return seed_groups_in(experiment, entries)


def fresh_folder(state: AssetState, experiment: Experiment) -> Path:
    """Return the folder of a step's artifact, and refuse one that is missing or stale."""
    if state.state != "fresh" or state.path is None:
        raise BadInput(f"{experiment.name}: {state.name} is {state.state}. Run it first.")
    return state.path


def display_names(
    names: Mapping[str, str] | None, experiments: Iterable[Experiment], more_known: Iterable[str] = ()
) -> DisplayNames:
    """Check display names against the players and conditions of these experiments.

    Any arm of the main study may be named, whether it ran or not, so that one set of names serves a whole paper.
    """
    known = {*ARMS, *(ONLINE + arm for arm in ARMS), *REFERENCES, UNCHANGED, *more_known}
    for experiment in experiments:
        for variant in variants_of(experiment):
            known |= _names_in_partitions(variant)
    return DisplayNames.checked(names, sorted(known))


def _names_in_partitions(experiment: Experiment) -> set[str]:
    """Return the players and conditions that are in keys such as `real/zeroed/0`."""
    names = set()
    for kind in GRAPH.values():
        if kind.episodes_file or kind.is_checkpoint:
            partitions = kind.partitions(experiment) if kind.is_used(experiment) else ()
            for partition in partitions:
                names.update(str(partition).split("/")[:-1])
    return names
