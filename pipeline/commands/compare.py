"""`craftline compare` reads the evaluations of experiments, sweeps and checkpoints here, and has them compared.

An *entry* is one of the things compared, with its settings and its evaluations: an experiment, a checkpoint, or a
*variant*, which is one combination of a sweep's values. A *seed group* is the variants that differ only in `seed`, and
its *pooled* verdict takes them together. A *condition* is a change that a policy meets only in evaluation, such as
zeroed labels. The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from assets.experiment.sweeps import variants_of
from assets.games import GameCheck
from assets.planner.status import statuses_of
from assets.registry import KINDS, STUDIES
from assets.settings import Experiment
from ops.display.pages import render_page
from ops.evaluation.results import Results
from ops.evaluation.settings import EvaluationSettings
from ops.report.comparison_page import Comparison, comparison_page
from ops.report.comparison_text import comparison_table
from ops.report.entries import ComparedEntry, compare_entries
from ops.report.sweep import PooledVerdict, SweepAnswer, SweepCurves, pooled_verdicts, sweep_answers, sweep_curves
from ops.settings import flatten
from pipeline.addresses import find_artifact, is_address, names_an_artifact
from pipeline.commands.entries import entry_of, seed_groups_in
from pipeline.experiments import ExperimentLike, load_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact


class ComparisonResult(dict[str, Any]):
    """A `ComparisonResult` is the document that `craftline compare --json` prints. It also shows itself."""

    @property
    def page(self) -> str:
        """The page is self-contained HTML."""
        return comparison_page(cast(Comparison, self))

    def __repr__(self) -> str:
        return comparison_table(cast(Comparison, self))

    def _repr_html_(self) -> str:
        heading = f"Compared with {self['reference']}"
        return render_page("display/notebook.html.jinja", heading=heading, texts=[repr(self)], page=self.page)


def compare(
    *sources: ExperimentLike, home: Path | str | None = None, settings_from: str | None = None
) -> ComparisonResult:
    """Compare each source with the first. A source is an experiment, a sweep, a run's name or a checkpoint.

    Checkpoints are evaluated as the experiment `settings_from` says, or else as the first among `sources` does.
    """
    return ComparisonResult(compare_sources(sources, Home.at(home), overrides=(), settings_from=settings_from))


def compare_sources(
    sources: Sequence[ExperimentLike], home: Home, overrides: Sequence[str], settings_from: str | None
) -> Comparison:
    """Do what `compare` does, with `overrides` for the experiments that are yet to be loaded."""
    loaded = [_load(source, home, overrides) for source in sources]
    experiments = [source for source in loaded if isinstance(source, Experiment)]
    variant_entries = [_variant_entries(experiment, home) for experiment in experiments]
    checkpoint_count = len(loaded) - len(experiments)
    if checkpoint_count + sum(map(len, variant_entries)) < 2:
        raise BadInput("There is only one thing to compare. Give a sweep, or two or more experiments or checkpoints.")

    checkpoint_overrides = overrides
    if experiments and not settings_from:
        checkpoint_overrides = _overrides_to_evaluate_like(experiments[0], overrides)
    entries = []
    remaining_entries = iter(variant_entries)
    for source in loaded:
        if isinstance(source, Experiment):
            entries += [_with_run_number(entry, source) for entry in next(remaining_entries)]
        else:
            entries.append(_checkpoint_entry(source, home, checkpoint_overrides, settings_from))

    answers: list[SweepAnswer] = []
    pooled: dict[str, PooledVerdict] = {}
    curves: dict[str, SweepCurves] = {}
    for experiment, entries_of_experiment in zip(experiments, variant_entries, strict=True):
        finished = {entry.name: entry for entry in entries_of_experiment if not entry.missing}
        seed_groups = seed_groups_in(experiment, finished)
        answers += sweep_answers(seed_groups)
        for name, verdict in pooled_verdicts(seed_groups).items():
            pooled[name + experiment.source.run_number] = verdict
        curves = sweep_curves(seed_groups) | curves  # where two sweeps share a key, the first one's curves are kept

    return {
        "answers": answers,
        **compare_entries(_with_distinct_names(entries)),
        "pooled": pooled,
        "sweeps": curves,
        "conditions": _judged_conditions(entries),
    }


class _Checkpoint(NamedTuple):
    """A `_Checkpoint` is a source that is a stored policy."""

    path: Path
    address: str | None  # if it was given as `NAME:real/0`


def _load(source: ExperimentLike, home: Home, overrides: Sequence[str]) -> Experiment | _Checkpoint:
    if isinstance(source, Experiment):
        return source
    if isinstance(source, str | Path) and names_an_artifact(source):
        return _Checkpoint(find_artifact(source, home), str(source) if is_address(source) else None)
    return load_experiment(source, overrides, home=home.root)


def _with_run_number(entry: ComparedEntry, experiment: Experiment) -> ComparedEntry:
    return replace(entry, name=entry.name + experiment.source.run_number)


def _variant_entries(experiment: Experiment, home: Home) -> list[ComparedEntry]:
    """Read each variant of a sweep, or a plain experiment as its one variant.

    A plain experiment must be finished. A sweep takes long, so it is shown as far as it has come.
    """
    variants = variants_of(experiment)
    for variant in variants:
        if not STUDIES[variant.study].has_results:
            problem = f"{variant.name} is a {variant.study} study, whose report has no returns. Give its checkpoints."
            raise BadInput(problem, field="study")

    statuses = list(statuses_of(variants, home))
    entries = [entry_of(variant, status.states.values()) for variant, status in zip(variants, statuses, strict=True)]
    require_same_games = GameCheck.of_plans(statuses)
    require_same_games()

    first = entries[0]
    is_a_started_sweep = bool(experiment.sweep) and any(entry.results for entry in entries)
    if first.missing and not is_a_started_sweep:
        raise BadInput(f"{first.name}: {first.missing[0]}. {experiment.source.advice_to_run}")
    return entries


def _overrides_to_evaluate_like(experiment: Experiment, overrides: Sequence[str]) -> list[str]:
    """Return overrides that evaluate a checkpoint as the experiment would, with the user's that still apply."""
    applicable = [override for override in overrides if override.startswith(("labeller.", "execution."))]
    evaluation = EvaluationSettings.part_of(experiment.evaluation)
    return [*applicable, *(f"evaluation.{key}={value}" for key, value in evaluation)]


def _checkpoint_entry(
    source: _Checkpoint, home: Home, overrides: Sequence[str], settings_from: str | None
) -> ComparedEntry:
    """Evaluate a checkpoint under no condition, unless the store has that already, and read the result."""
    from pipeline.commands.evaluate import evaluate_checkpoint  # slow to import

    without_conditions = [*overrides, "evaluation.conditions=[]", "evaluation.verdict_under="]
    [evaluation] = evaluate_checkpoint(source.path, home, without_conditions, settings_from)
    checkpoint = Artifact.open(source.path).manifest
    recipe = evaluation.manifest.settings

    settings = flatten({learner: checkpoint.settings.get(learner, {}) for learner in ("awr", "ppo", "online")})
    settings |= flatten({"env": recipe["env"], "evaluation": recipe["evaluation"]})
    game_location = evaluation.manifest.locations.get(settings["env.name"])
    if game_location:  # a recipe names a user's game by its content, and an experiment file by where it is
        settings["env.name"] = game_location

    is_imported = checkpoint.asset == "imported_policy"
    stored_name = str(checkpoint.partition).removesuffix("/0") if is_imported else checkpoint.name
    study = STUDIES[KINDS[checkpoint.asset].study_name]
    return ComparedEntry(
        name=source.address or stored_name,
        settings=settings,
        results={recipe["player"]: {0: Results.read(evaluation)}},
        is_checkpoint=True,
        has_jax_worlds=study.has_jax_worlds,
    )


def _with_distinct_names(entries: Sequence[ComparedEntry]) -> list[ComparedEntry]:
    """Add its position to the name of each entry that shares it with another."""
    name_counts = Counter(entry.name for entry in entries)
    return [
        replace(entry, name=f"{entry.name} ({position})") if name_counts[entry.name] > 1 else entry
        for position, entry in enumerate(entries, start=1)
    ]


def _judged_conditions(entries: Sequence[ComparedEntry]) -> list[str]:
    """Return each condition that any entry's verdict is about."""
    conditions = dict.fromkeys(entry.verdict_settings.verdict_under for entry in entries)
    return [condition for condition in conditions if condition]
