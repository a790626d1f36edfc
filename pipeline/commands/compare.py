"""What `craftline compare` is pointed at: experiments, the variants of a sweep, and checkpoints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from assets.experiment.sweeps import variants_of
from assets.games import GameCheck
from assets.planner.status import status_of
from assets.registry import KINDS, STUDIES
from assets.settings import Experiment
from ops.evaluation.results import Results
from ops.evaluation.settings import EvaluationSettings
from ops.report.entries import Entry, compare
from ops.report.sweep import pooled_verdicts, sweep_answers, sweep_curves
from ops.settings import flatten
from pipeline.commands.entries import entry_of, mixes_in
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
    answers: list[dict[str, Any]] = []
    pooled: dict[str, Any] = {}
    curves: dict[str, Any] = {}
    for source, experiment in experiments.items():
        mixes = mixes_in(experiment, {entry.name: entry for entry in found[source] if not entry.missing})
        answers += sweep_answers(mixes)
        pooled |= pooled_verdicts(mixes)
        curves = sweep_curves(mixes) | curves
    conditions = list(dict.fromkeys(filter(None, (entry.judging.verdict_under for entry in entries))))
    return {"answers": answers, **compare(entries), "pooled": pooled, "sweeps": curves, "conditions": conditions}


def _of_variants(experiment: Experiment, source: str, home: Home) -> list[Entry]:
    """A sweep takes long, so it is shown as far as it has come."""
    variants = variants_of(experiment)
    for variant in variants:
        if not STUDIES[variant.study].has_results:
            problem = f"{variant.name} is a {variant.study} study, whose report has no returns. Give its checkpoints."
            raise BadInput(problem, field="study")
    statuses = [status_of(variant, home) for variant in variants]
    entries = [entry_of(variant, status.states.values()) for variant, status in zip(variants, statuses, strict=True)]
    GameCheck.of_plans(statuses)()
    if entries[0].missing and not (experiment.sweep and any(entry.results for entry in entries)):
        raise BadInput(f"{entries[0].name}: {entries[0].missing[0]}. Run `craftline run {source}` first.")
    return entries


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
