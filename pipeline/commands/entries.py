"""An experiment's evaluations are read from the store as a `ComparedEntry`, and a sweep's as seed groups.

An *entry* has one experiment's settings and its results, by *player* (the agent evaluated) and training seed. A
*variant* is one combination of the values that a sweep tries. A *seed group* is the variants that differ only in
`seed`. The *verdict* is the report's answer to whether the model helps. It may be about a *condition*, which is a
change that policies meet only in evaluation. `compare`, `run` and `run --until-decided` use these.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Mapping

from assets.experiment.sweeps import mixes_of, name_of, variants_of
from assets.main.partitions import condition_in
from assets.planner.status import AssetState
from assets.registry import GRAPH, MAIN_STUDY, STUDIES
from assets.settings import Experiment
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES, STEERING
from ops.evaluation.trials import trials_by_arm
from ops.policies.arms import player_of, seed_of
from ops.report.entries import ComparedEntry
from ops.report.summary import summarise_curves
from ops.report.sweep import SEED, SeedGroup
from ops.settings import flatten
from resources.store.artifact import Artifact


def entry_of(experiment: Experiment, states: Iterable[AssetState], *, with_random: bool = False) -> ComparedEntry:
    """Read an experiment's curves and the evaluations that its verdict is about, and note those that are missing.

    Random play is left out unless `with_random` asks for it.
    """
    results: dict[str, dict[int, Results]] = defaultdict(dict)
    curves = []
    trials = []
    missing = []
    for state in states:
        if not _is_compared(state, experiment):
            continue
        if player_of(state.partition) == "random" and not with_random:
            continue
        if state.state not in ("fresh", "built", "reused") or state.path is None:
            missing.append(f"{state.name} is {state.state}")
            continue

        artifact = Artifact.open(state.path)
        reader_name = GRAPH[state.asset].results
        if reader_name:
            read_results = pkgutil.resolve_name(reader_name)
            results[player_of(state.partition)][seed_of(state.partition)] = read_results(artifact)
        elif state.asset == STEERING:
            trials.append(artifact)
        else:
            curves.append(artifact)

    study = STUDIES[experiment.study]
    return ComparedEntry(
        name=experiment.name,
        settings=flatten(experiment.model_dump(mode="json", exclude={"name", "execution", "schedule", "sweep"})),
        results=results,
        curves=summarise_curves(curves),
        missing=missing,
        references=REFERENCES if study is MAIN_STUDY else (),
        has_jax_worlds=study.has_jax_worlds,
        trials=trials_by_arm(trials),
    )


def _is_compared(state: AssetState, experiment: Experiment) -> bool:
    """Tell whether a partition is a curve, a steering test, or a judged evaluation."""
    is_evaluation = bool(GRAPH[state.asset].results)
    is_judged = is_evaluation and condition_in(state.partition) == experiment.evaluation.verdict_under
    return is_judged or state.asset in ("evaluation_curve", STEERING)


def seed_groups_in(sweep: Experiment, finished: Mapping[str, ComparedEntry]) -> list[SeedGroup]:
    """Group a sweep's variants by all swept keys but `seed`. `finished` has the entries of some variants, by name."""
    seed_groups: dict[str, SeedGroup] = {}
    finished_by_seed_group: dict[str, dict[int, ComparedEntry]] = defaultdict(dict)
    for swept_values, variant in zip(mixes_of(sweep), variants_of(sweep), strict=True):
        other_values = {key: value for key, value in swept_values.items() if key != SEED}
        name = name_of(sweep.name, other_values)
        if variant.name in finished:
            finished_by_seed_group[name][swept_values.get(SEED, 0)] = finished[variant.name]
        # The seed group's last variant leaves it complete.
        seed_groups[name] = SeedGroup(name, other_values, finished_by_seed_group[name], _redrawn_by_seed(variant))
    return list(seed_groups.values())


def _redrawn_by_seed(experiment: Experiment) -> list[str]:
    """Name what another `seed` draws again. Imported data is the same whatever the seed."""
    if experiment.study != MAIN_STUDY.name or not experiment.dataset.is_played:
        return []
    if experiment.dataset.played_by == "player" or experiment.ppo.checkpoint:
        return ["the dataset"]
    return ["the teacher", "the dataset"]
