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
from assets.planner.plan import AssetPartition, Step
from assets.planner.status import PlanStatus, statuses_of
from assets.registry import GRAPH, MAIN_STUDY, STUDIES, report_of
from assets.settings import Experiment
from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.policies.arms import ARMS, ONLINE
from ops.report.paper_table import paper_tables
from ops.report.settings import SUMMARY
from ops.report.sweep import SeedGroup
from ops.settings import Settings
from pipeline.commands.entries import entry_of, seed_groups_in
from pipeline.experiments import ExperimentLike, as_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest


@dataclass(frozen=True)
class FinishedVariant:
    """A `FinishedVariant` is a plain experiment or one variant of a sweep, with the state of each of its steps."""

    experiment: Experiment
    status: PlanStatus

    @property
    def report(self) -> Artifact:
        """The report must be fresh."""
        return self._fresh_artifact(self._report_step.node)

    @property
    def report_recipe(self) -> Settings:
        """The report's recipe is the planned one, so it is known even before the report is built."""
        return self._report_step.recipe

    def manifests_behind_the_report(self) -> list[Manifest]:
        """Return the manifests of all that the report is made from, inputs first. They must be fresh."""
        plan = self.status.plan
        needed = {address.node for address in self._report_step.inputs}
        for node in reversed(plan.nodes):
            if node in needed:
                needed |= {address.node for address in plan.steps[node].inputs}
        return [self._fresh_artifact(node).manifest for node in plan.nodes if node in needed]

    @property
    def _report_step(self) -> Step:
        node = AssetPartition(report_of(self.experiment), None)
        if node not in self.status.plan.steps:  # it depends on a model that this machine has never seen
            raise BadInput(f"{self.experiment.name}: {self.status.states[node].reason}. Run it first.")
        return self.status.plan.steps[node]

    def _fresh_artifact(self, node: AssetPartition) -> Artifact:
        state = self.status.states[node]
        artifact = self.status.artifacts[node]
        if state.state != "fresh" or artifact is None:
            raise BadInput(f"{self.experiment.name}: {state.name} is {state.state}. Run it first.")
        return artifact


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
    experiment: ExperimentLike, home: Path | str | None = None, *, names: Mapping[str, str] | None = None
) -> PaperTable:
    """Return a finished experiment's table: each player's return, `real` minus each control, and the verdict.

    `names` are what to call arms and conditions, as in `{"real": "Ours"}`.
    """
    experiment = as_experiment(experiment, home)
    return table_of([experiment], Home.at(home), display_names(names, [experiment]))


def table_of(experiments: Sequence[Experiment], home: Home, names: DisplayNames) -> PaperTable:
    """Make the table of one or more experiments. Its parts have titles only if there are several."""
    parts = []
    for experiment in experiments:
        variants = read_variants(experiment, home)
        if is_main_study(variants):
            tables = paper_tables(finished_seed_groups(experiment, variants), names)
        else:
            tables = [_table_of_report(variant, names) for variant in variants]
        parts += [replace(table, title=table.title + experiment.source.run_number) for table in tables]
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
    statuses = statuses_of(variants, home)
    return [FinishedVariant(variant, status) for variant, status in zip(variants, statuses, strict=True)]


def finished_seed_groups(experiment: Experiment, variants: Sequence[FinishedVariant]) -> list[SeedGroup]:
    """Read the evaluations that the verdicts are about, and refuse an experiment that lacks any."""
    entries = {}
    for variant in variants:
        entry = entry_of(variant.experiment, variant.status.states.values(), with_random=True)
        if entry.missing:
            raise BadInput(f"{entry.name}: {entry.missing[0]}. Run it first.")
        entries[entry.name] = entry
    return seed_groups_in(experiment, entries)


def display_names(
    names: Mapping[str, str] | None, experiments: Iterable[Experiment], more_known: Iterable[str] = ()
) -> DisplayNames:
    """Check display names against the players and conditions of these experiments.

    Any arm of the main study may be named, whether it ran or not, so that one set of names serves a whole paper.
    """
    if not names:
        return DisplayNames()
    known = {*ARMS, *(ONLINE + arm for arm in ARMS), *REFERENCES, UNCHANGED, *more_known}
    for experiment in experiments:
        for variant in variants_of(experiment):
            for kind in GRAPH.values():
                if (kind.episodes_file or kind.is_checkpoint) and kind.is_used(variant):
                    known |= names_in_partitions(kind.partitions(variant))
    return DisplayNames.checked(names, sorted(known))


def names_in_partitions(partitions: Iterable[str | None]) -> set[str]:
    """Return the players and conditions that are in keys such as `real/zeroed/0`."""
    return {name for partition in partitions for name in str(partition).split("/")[:-1]}
