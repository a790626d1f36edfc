"""`craftline compare` reads the evaluations of experiments, sweeps and checkpoints here, and has them compared.

An *entry* is one of the things compared, with its settings and its evaluations: an experiment, a checkpoint, or a
*variant*, which is one combination of a sweep's values. A *seed group* is the variants that differ only in `seed`, and
its *pooled* verdict takes them together. A *condition* is a change that a policy meets only in evaluation, such as
zeroed labels. The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from assets.experiment.sweeps import variants_of
from assets.games import GameCheck
from assets.planner.status import status_of
from assets.registry import KINDS, STUDIES
from assets.settings import Experiment
from ops.evaluation.results import Results
from ops.evaluation.settings import EvaluationSettings
from ops.report.entries import ComparedEntry, compare_entries
from ops.report.sweep import PooledVerdict, SweepAnswer, SweepCurves, pooled_verdicts, sweep_answers, sweep_curves
from ops.settings import flatten
from pipeline.commands.entries import entry_of, seed_groups_in
from pipeline.commands.shards import is_artifact_folder
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact

if TYPE_CHECKING:  # it imports matplotlib
    from ops.report.comparison_page import Comparison


def compare_sources(
    sources: Sequence[str],
    home: Home,
    overrides: Sequence[str],
    settings_from: str | None,
    experiments: Mapping[str, Experiment] | None = None,
) -> "Comparison":
    """Compare `sources`, each of which names an experiment, a sweep or a checkpoint's folder.

    Checkpoints are evaluated as the experiment `settings_from` says, or else as the first among `sources` does.
    `experiments` has those among `sources`, if they have been loaded already.
    """
    if experiments is None:
        experiments = {name: load_experiment(name, overrides) for name in sources if not is_artifact_folder(name)}
    variant_entries = {source: _variant_entries(experiment, source, home) for source, experiment in experiments.items()}
    entry_count = sum(len(variant_entries[source]) if source in experiments else 1 for source in sources)
    if entry_count < 2:
        raise BadInput("There is only one thing to compare. Give a sweep, or two or more experiments or checkpoints.")

    checkpoint_overrides = overrides
    if experiments and not settings_from:
        checkpoint_overrides = _overrides_to_evaluate_like(next(iter(experiments.values())), overrides)
    entries = []
    for source in sources:
        if source in experiments:
            entries += variant_entries[source]
        else:
            entries.append(_checkpoint_entry(Path(source), home, checkpoint_overrides, settings_from))

    answers: list[SweepAnswer] = []
    pooled: dict[str, PooledVerdict] = {}
    curves: dict[str, SweepCurves] = {}
    for source, experiment in experiments.items():
        finished = {entry.name: entry for entry in variant_entries[source] if not entry.missing}
        seed_groups = seed_groups_in(experiment, finished)
        answers += sweep_answers(seed_groups)
        pooled |= pooled_verdicts(seed_groups)
        curves = sweep_curves(seed_groups) | curves  # where two sweeps share a key, the first one's curves are kept

    return {
        "answers": answers,
        **compare_entries(_with_distinct_names(entries)),
        "pooled": pooled,
        "sweeps": curves,
        "conditions": _judged_conditions(entries),
    }


def _variant_entries(experiment: Experiment, source: str, home: Home) -> list[ComparedEntry]:
    """Read each variant of a sweep, or a plain experiment as its one variant.

    A plain experiment must be finished. A sweep takes long, so it is shown as far as it has come.
    """
    variants = variants_of(experiment)
    for variant in variants:
        if not STUDIES[variant.study].has_results:
            problem = f"{variant.name} is a {variant.study} study, whose report has no returns. Give its checkpoints."
            raise BadInput(problem, field="study")

    statuses = [status_of(variant, home) for variant in variants]
    entries = [entry_of(variant, status.states.values()) for variant, status in zip(variants, statuses, strict=True)]
    require_same_games = GameCheck.of_plans(statuses)
    require_same_games()

    first = entries[0]
    is_a_started_sweep = bool(experiment.sweep) and any(entry.results for entry in entries)
    if first.missing and not is_a_started_sweep:
        raise BadInput(f"{first.name}: {first.missing[0]}. Run `craftline run {source}` first.")
    return entries


def _overrides_to_evaluate_like(experiment: Experiment, overrides: Sequence[str]) -> list[str]:
    """Return overrides that evaluate a checkpoint as the experiment would, with the user's that still apply."""
    applicable = [override for override in overrides if override.startswith(("labeller.", "execution."))]
    evaluation = EvaluationSettings.part_of(experiment.evaluation)
    return [*applicable, *(f"evaluation.{key}={value}" for key, value in evaluation)]


def _checkpoint_entry(path: Path, home: Home, overrides: Sequence[str], settings_from: str | None) -> ComparedEntry:
    """Evaluate a checkpoint under no condition, unless the store has that already, and read the result."""
    from pipeline.commands.evaluate import evaluate_checkpoint  # slow to import

    without_conditions = [*overrides, "evaluation.conditions=[]", "evaluation.verdict_under="]
    [evaluation] = evaluate_checkpoint(path, home, without_conditions, settings_from)
    checkpoint = Artifact.open(path).manifest
    recipe = evaluation.manifest.settings

    settings = flatten({learner: checkpoint.settings.get(learner, {}) for learner in ("awr", "ppo", "online")})
    settings |= flatten({"env": recipe["env"], "evaluation": recipe["evaluation"]})
    game_location = evaluation.manifest.locations.get(settings["env.name"])
    if game_location:  # a recipe names a user's game by its content, and an experiment file by where it is
        settings["env.name"] = game_location

    is_imported = checkpoint.asset == "imported_policy"
    study = STUDIES[KINDS[checkpoint.asset].study_name]
    return ComparedEntry(
        name=str(checkpoint.partition).removesuffix("/0") if is_imported else checkpoint.name,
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
