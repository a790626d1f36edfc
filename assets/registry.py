"""The studies, and what follows from them: the whole graph, and the whole schema of an experiment file."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from assets import clip, preferences, skills
from assets.main import graph
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition
from ops.envs.settings import FORAGE, INSTRUCTION_GAMES, OBSERVATION_SIZES, OWN_GAMES, PIXEL_GAMES
from ops.execution.settings import ExecutionSettings, Place
from ops.settings import AnyCase, nearest
from resources import plugins

STUDIES = {study.name: study for study in (graph.STUDY, skills.STUDY, clip.STUDY, preferences.STUDY)}
MAIN, *FURTHER = STUDIES.values()


def _in_order(kinds: dict[str, AssetKind]) -> Iterator[AssetKind]:
    """As declared, except that each comes after its inputs, and reports come last."""
    sorter = TopologicalSorter({name: {e.asset for e in kind.inputs} - {name} for name, kind in kinds.items()})
    sorter.prepare()
    ready: list[str] = []
    while ready := [*ready, *sorter.get_ready()]:
        ready.sort(key=lambda name: (kinds[name].is_report, list(kinds).index(name)))
        sorter.done(first := ready.pop(0))
        yield kinds[first]


GRAPH = {kind.name: kind for kind in _in_order({k.name: k for study in (*FURTHER, MAIN) for k in study.kinds})}

KINDS = GRAPH | {graph.IMPORTED_POLICY.name: graph.IMPORTED_POLICY}
"""With the one that is an artifact too, though no experiment plans it."""

POLICY_LOADERS = {name: STUDIES[kind.group].policy_loader for name, kind in KINDS.items() if kind.is_checkpoint}
"""By the asset of each kind of checkpoint."""


def _schema() -> type[Experiment]:
    names: Any = Literal.__getitem__(tuple(STUDIES))
    description = f"Which graph to build: {', '.join(f'`{name}`' for name in STUDIES)}."
    fields: dict[str, Any] = {"study": (Annotated[names, AnyCase], Field(MAIN.name, description=description))}
    for study in FURTHER:
        if study.settings:
            fields[study.name] = (study.settings, Field(study.settings(), description=study.description))
    return create_model("FullExperiment", __base__=Experiment, __module__=__name__, **fields)


FullExperiment = _schema()
"""`Experiment`, with a section for each further study."""


def partitions_read(
    edge: Edge, experiment: Experiment, downstreams: Iterable[Partition]
) -> dict[Partition, Sequence[Partition]]:
    """For each partition of a dependant that reads `edge.asset`, the partitions that it reads."""
    kind = GRAPH[edge.asset]
    readers = [own for own in downstreams if edge.only_for(experiment, own)] if kind.is_used(experiment) else []
    if edge.same_partition:
        return {own: (edge.renamed(experiment, own),) for own in readers}
    upstreams = kind.partitions(experiment)
    return {own: [upstream for upstream in upstreams if edge.keeps(experiment, upstream, own)] for own in readers}


def assets_after(asset: str) -> set[str]:
    """Those that can depend on it, by any path."""
    found = {asset}
    for name, kind in GRAPH.items():
        found |= {name} if any(edge.asset in found for edge in kind.inputs) else set()
    return found - {asset}


def report_of(experiment: Experiment) -> str:
    return next(name for name, kind in GRAPH.items() if kind.is_report and kind.group == experiment.study)


def place_of(asset: str, execution: ExecutionSettings) -> Place:
    if execution.queue.enabled and GRAPH[asset].is_queued:
        return "queue"
    return "slurm" if execution.executor == "slurm" and asset not in execution.slurm.local_assets else "here"


def clashes(experiment: Experiment) -> Iterator[Clash]:
    game = experiment.env.name
    looks_like_ours = any(word in game.lower() for word in ("craftax", "forage"))
    if looks_like_ours and game not in OWN_GAMES and not plugins.is_reference(game):
        guess = nearest(
            game, PIXEL_GAMES if "pix" in game.lower() else (*OBSERVATION_SIZES, *INSTRUCTION_GAMES, FORAGE)
        )
        choices = f"a Craftax game, {FORAGE}, a Gymnasium id, or your own as module:factory"
        yield Clash(f"env.name is {game!r}, but must be {choices}. Did you mean {guess}?", ("env.name", "study"))
    for study in reversed(FURTHER):
        if any(GRAPH[kind.name].is_used(experiment) for kind in study.assets):
            yield from study.clashes(experiment)
    if experiment.study == MAIN.name:
        yield from MAIN.clashes(experiment)
        return
    if experiment.evaluation.conditions:
        problem = f"the {experiment.study} study has no evaluation.conditions. Leave them out."
        yield Clash(problem, ("evaluation.conditions", "study"))
    for key in ("margin", "stage"):
        if getattr(experiment.evaluation, key) is not None:
            problem = f"the {experiment.study} study has no evaluation.{key}. Leave it out."
            yield Clash(problem, (f"evaluation.{key}", "study"))
    if experiment.env.name in INSTRUCTION_GAMES:
        yield Clash(f"only the main study plays {experiment.env.name}. Choose another.", ("env.name", "study"))
    if experiment.schedule.cron or experiment.schedule.sensor:
        problem = f"a schedule re-labels, and the {experiment.study} study has no labels. Leave out the schedule."
        yield Clash(problem, ("schedule.cron", "schedule.sensor", "study"))
