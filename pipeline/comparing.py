"""What `craftline compare` is pointed at: experiments, the variants of a sweep, and checkpoints."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ops.comparison.comparison import Entry
from ops.evaluation.results import Results, by_player
from ops.evaluation.settings import EvaluationSettings
from ops.plan.experiment import Experiment
from ops.plan.sweeps import variants_of
from ops.report.summary import mean_curves
from ops.settings import flatten
from pipeline.datasets import is_artifact
from pipeline.experiments import load_experiment
from pipeline.running import survey_of
from resources.errors import BadInput
from resources.home import Home
from resources.store.artifact import Artifact


def find_entries(
    sources: Sequence[str], home: Home, overrides: Sequence[str], settings_from: str | None
) -> list[Entry]:
    """Checkpoints are evaluated as `settings_from` says, or else as the first experiment among `sources` does."""
    experiments = {source: load_experiment(source, overrides) for source in sources if not is_artifact(source)}
    found = {source: [_of_experiment(v, source, home) for v in variants_of(e)] for source, e in experiments.items()}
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
    return [replace(e, name=f"{e.name} ({n})") if repeats[e.name] > 1 else e for n, e in enumerate(entries, start=1)]


def _of_experiment(experiment: Experiment, source: str, home: Home) -> Entry:
    experiment.require_main_study("Its own report compares its agents.")
    survey = survey_of(experiment, home)
    fresh: dict[str, list[Artifact]] = defaultdict(list)
    for slot, state in survey.states.items():
        if not slot.asset.startswith("evaluation") or slot.partition == "random/0":
            continue
        if state.state != "fresh" or not (artifact := survey.present[slot]):
            raise BadInput(f"{experiment.name}: {slot.name} is {state.state}. Run `craftline run {source}` first.")
        fresh[slot.asset].append(artifact)
    stated = flatten(experiment.model_dump(mode="json", exclude={"name", "execution", "schedule", "sweep"}))
    return Entry(experiment.name, stated, by_player(fresh["evaluation"]), curves=mean_curves(fresh["evaluation_curve"]))


def _of_checkpoint(path: Path, home: Home, overrides: Sequence[str], settings_from: str | None) -> Entry:
    from pipeline.evaluating import evaluate

    evaluation = evaluate(path, home, overrides, settings_from)
    manifest = Artifact.open(path).manifest
    played = evaluation.manifest.settings
    settings = flatten({learner: manifest.settings.get(learner, {}) for learner in ("awr", "ppo", "online")})
    settings |= flatten({key: played[key] for key in ("env", "evaluation")})
    if reference := evaluation.manifest.locations.get(settings["env.name"]):
        settings["env.name"] = reference  # as an experiment file names it
    name = (
        manifest.partition.removesuffix("/0")
        if manifest.asset == "imported_policy" and manifest.partition
        else manifest.name
    )
    return Entry(name, settings, {played["player"]: {0: Results.read(evaluation)}}, is_checkpoint=True)
