"""What `craftline compare` is pointed at: experiments, the variants of a sweep, and checkpoints."""

import pkgutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from assets.experiment.sweeps import mixes_of, variants_of
from assets.games import GameCheck
from assets.main.partitions import condition_in, policy_of
from assets.planner.status import PlanStatus, status_of
from assets.registry import GRAPH, KINDS, MAIN, STUDIES
from assets.settings import Experiment
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES, EvaluationSettings
from ops.policies.arms import player_of, seed_of
from ops.report.comparison import Entry, compare
from ops.report.summary import mean_curves
from ops.report.sweep_curves import sweep_curves
from ops.settings import flatten
from pipeline.commands.pooling import pooled_verdicts
from pipeline.commands.shards import is_artifact
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact


def comparison_of(
    sources: Sequence[str], home: Home, overrides: Sequence[str], settings_from: str | None
) -> dict[str, Any]:
    """Checkpoints are evaluated as `settings_from` says, or else as the first experiment among `sources` does."""
    experiments = {source: load_experiment(source, overrides) for source in sources if not is_artifact(source)}
    found = {source: _of_variants(experiment, source, home) for source, experiment in experiments.items()}
    if sum(len(found.get(source, [source])) for source in sources) < 2:
        raise BadInput("There is only one thing to compare. Give a sweep, or two or more experiments or checkpoints.")
    if experiments and not settings_from:
        worlds = EvaluationSettings.part_of(next(iter(experiments.values())).evaluation)
        own = [override for override in overrides if override.startswith(("labeller.", "execution."))]
        overrides = [*own, *(f"evaluation.{key}={value}" for key, value in worlds)]
    entries = [
        entry
        for source in sources
        for entry in found.get(source) or [_of_checkpoint(Path(source), home, overrides, settings_from)]
    ]
    repeats = Counter(entry.name for entry in entries)
    entries = [replace(e, name=f"{e.name} ({n})") if repeats[e.name] > 1 else e for n, e in enumerate(entries, start=1)]
    pooled: dict[str, Any] = {}
    sweeps: dict[str, Any] = {}
    for source, experiment in experiments.items():
        sweeps = sweep_curves(mixes_of(experiment), found[source]) | sweeps
        pooled |= pooled_verdicts(experiment, {e.name: e.results for e in found[source] if not e.missing})
    conditions = dict.fromkeys(filter(None, (entry.settings.get("evaluation.verdict_under") for entry in entries)))
    return compare(entries) | {"pooled": pooled, "sweeps": sweeps, "conditions": list(conditions)}


def _of_variants(experiment: Experiment, source: str, home: Home) -> list[Entry]:
    """A sweep takes long, so it is shown as far as it has come."""
    variants = variants_of(experiment)
    statuses = [status_of(variant, home) for variant in variants]
    entries = [_of_experiment(variant, status) for variant, status in zip(variants, statuses, strict=True)]
    GameCheck.of_plans(statuses)()
    if entries[0].missing and not (experiment.sweep and any(entry.results for entry in entries)):
        raise BadInput(f"{entries[0].name}: {entries[0].missing[0]}. Run `craftline run {source}` first.")
    return entries


def _of_experiment(experiment: Experiment, status: PlanStatus) -> Entry:
    if not (study := STUDIES[experiment.study]).has_results:
        problem = f"{experiment.name} is a {experiment.study} study, whose report has no returns. Give its checkpoints."
        raise BadInput(problem, field="study")
    missing, curves = [], []
    results: dict[str, dict[int, Results]] = defaultdict(dict)
    for node, state in status.states.items():
        read = GRAPH[node.asset].results
        if not (read or node.asset == "evaluation_curve") or policy_of(node.partition) == "random/0":
            continue
        if read and condition_in(node.partition) != experiment.evaluation.verdict_under:
            continue
        if state.state != "fresh" or not (artifact := status.present[node]):
            missing.append(f"{node.name} is {state.state}")
        elif read:
            results[player_of(node.partition)][seed_of(node.partition)] = pkgutil.resolve_name(read)(artifact)
        else:
            curves.append(artifact)
    stated = flatten(experiment.model_dump(mode="json", exclude={"name", "execution", "schedule", "sweep"}))
    references = REFERENCES if study is MAIN else ()
    return Entry(
        experiment.name, stated, results, False, mean_curves(curves), missing, references, study.has_jax_worlds
    )


def _of_checkpoint(path: Path, home: Home, overrides: Sequence[str], settings_from: str | None) -> Entry:
    from pipeline.commands.evaluate import evaluate_checkpoint

    unchanged = [*overrides, "evaluation.conditions=[]", "evaluation.verdict_under="]
    [evaluation] = evaluate_checkpoint(path, home, unchanged, settings_from)
    manifest = Artifact.open(path).manifest
    played = evaluation.manifest.settings
    settings = flatten({learner: manifest.settings.get(learner, {}) for learner in ("awr", "ppo", "online")})
    settings |= flatten({key: played[key] for key in ("env", "evaluation")})
    if reference := evaluation.manifest.locations.get(settings["env.name"]):
        settings["env.name"] = reference  # as an experiment file names it
    name = str(manifest.partition).removesuffix("/0") if manifest.asset == "imported_policy" else manifest.name
    results, study = {played["player"]: {0: Results.read(evaluation)}}, STUDIES[KINDS[manifest.asset].group]
    return Entry(name, settings, results, is_checkpoint=True, has_jax_worlds=study.has_jax_worlds)
