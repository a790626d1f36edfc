"""Reading an experiment's evaluations, and a sweep's, for a comparison."""

import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Mapping

from assets.experiment.sweeps import mixes_of, name_of, variants_of
from assets.main.partitions import condition_in, policy_of
from assets.planner.status import AssetState
from assets.registry import GRAPH, MAIN, STUDIES
from assets.settings import Experiment
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES
from ops.policies.arms import player_of, seed_of
from ops.report.entries import Entry
from ops.report.summary import mean_curves
from ops.report.sweep import SEED, Mix
from ops.settings import flatten
from resources.store.artifact import Artifact


def entry_of(experiment: Experiment, states: Iterable[AssetState]) -> Entry:
    """Read those of its evaluations that the verdict is about, and its curves."""
    study = STUDIES[experiment.study]
    missing, curves = [], []
    results: dict[str, dict[int, Results]] = defaultdict(dict)
    for state in states:
        reader = GRAPH[state.asset].results
        is_judged = reader and condition_in(state.partition) == experiment.evaluation.verdict_under
        if not (is_judged or state.asset == "evaluation_curve") or policy_of(state.partition) == "random/0":
            continue
        if state.state not in ("fresh", "built", "reused") or state.path is None:
            missing.append(f"{state.name} is {state.state}")
        elif reader:
            evaluation = pkgutil.resolve_name(reader)(Artifact.open(state.path))
            results[player_of(state.partition)][seed_of(state.partition)] = evaluation
        else:
            curves.append(Artifact.open(state.path))
    return Entry(
        name=experiment.name,
        settings=flatten(experiment.model_dump(mode="json", exclude={"name", "execution", "schedule", "sweep"})),
        results=results,
        curves=mean_curves(curves),
        missing=missing,
        references=REFERENCES if study is MAIN else (),
        has_jax_worlds=study.has_jax_worlds,
    )


def mixes_in(sweep: Experiment, finished: Mapping[str, Entry]) -> list[Mix]:
    """Group a sweep's variants by all keys but `seed`. `finished` has the entries of some, by name."""
    mixes: dict[str, Mix] = {}
    by_seed: dict[str, dict[int, Entry]] = defaultdict(dict)
    for values, variant in zip(mixes_of(sweep), variants_of(sweep), strict=True):
        others = {key: value for key, value in values.items() if key != SEED}
        name = name_of(sweep.name, others)
        mixes[name] = Mix(name, others, by_seed[name], _redrawn_by_seed(variant))
        if variant.name in finished:
            by_seed[name][values.get(SEED, 0)] = finished[variant.name]
    return list(mixes.values())


def _redrawn_by_seed(experiment: Experiment) -> list[str]:
    """Imported data is the same whatever the seed."""
    if experiment.study != MAIN.name or not experiment.dataset.is_played:
        return []
    if experiment.dataset.played_by == "player" or experiment.ppo.checkpoint:
        return ["the dataset"]
    return ["the teacher", "the dataset"]
