"""The registry lists the studies, and derives from them the whole graph and the whole schema of an experiment file.

A *study* is a research question, with the assets that answer it and its settings. An `AssetKind` declares one asset,
and an `Edge` one of its inputs. A *step* builds one partition of an asset. A *checkpoint* is an asset that holds a
trained policy.
"""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from assets import clip, preferences, skills
from assets.main import graph
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition
from ops.envs.settings import BUILT_IN_GAMES, FORAGE, INSTRUCTION_GAMES, OBSERVATION_SIZES, PIXEL_GAMES
from ops.execution.settings import ExecutionSettings, Place
from ops.settings import AnyCase, closest_match
from resources import plugins

STUDIES = {study.name: study for study in (graph.STUDY, skills.STUDY, clip.STUDY, preferences.STUDY)}
MAIN_STUDY = graph.STUDY
_OTHER_STUDIES = [study for study in STUDIES.values() if study is not MAIN_STUDY]


def _sorted_graph() -> dict[str, AssetKind]:
    """Return every study's assets in the order declared, except that each follows its inputs and reports come last."""
    kinds = {kind.name: kind for study in (*_OTHER_STUDIES, MAIN_STUDY) for kind in study.kinds}
    declared_order = list(kinds)

    sorter: TopologicalSorter[str] = TopologicalSorter()
    for name, kind in kinds.items():
        sorter.add(name, *(edge.asset for edge in kind.inputs if edge.asset != name))
    sorter.prepare()

    sorted_kinds = {}
    ready = list(sorter.get_ready())
    while ready:
        next_name = min(ready, key=lambda name: (kinds[name].is_report, declared_order.index(name)))
        sorted_kinds[next_name] = kinds[next_name]
        ready.remove(next_name)
        sorter.done(next_name)
        ready.extend(sorter.get_ready())
    return sorted_kinds


GRAPH = _sorted_graph()
"""The graph has every asset that an experiment can plan, by name. Each comes after its inputs."""

KINDS = GRAPH | {graph.IMPORTED_POLICY.name: graph.IMPORTED_POLICY}
"""The store holds these assets: the graph's, and `imported_policy`, which no experiment plans."""

POLICY_LOADERS = {name: STUDIES[kind.study_name].policy_loader for name, kind in KINDS.items() if kind.is_checkpoint}
"""This maps each asset that is a checkpoint to the `module:name` of the `PolicyLoader` that opens it."""

RECIPE_TYPES = {name: kind.recipe_type for name, kind in KINDS.items()}
"""This maps each asset to the class of its recipes, or to a union of such classes."""


def _full_schema() -> type[Experiment]:
    """Return a subclass of `Experiment` with a section for each other study, and with `study` limited to the names."""
    study_name: Any = Literal.__getitem__(tuple(STUDIES))
    choices = ", ".join(f"`{name}`" for name in STUDIES)
    fields: dict[str, Any] = {
        "study": (
            Annotated[study_name, AnyCase],
            Field(MAIN_STUDY.name, description=f"Which graph to build: {choices}."),
        )
    }
    for study in _OTHER_STUDIES:
        if study.settings:
            fields[study.name] = (study.settings, Field(study.settings(), description=study.description))
    return create_model("FullExperiment", __base__=Experiment, __module__=__name__, **fields)


FullExperiment = _full_schema()
"""A `FullExperiment` is an `Experiment` that also has the section of each study other than the main one."""


def partitions_read(
    edge: Edge, experiment: Experiment, downstreams: Iterable[Partition]
) -> dict[Partition, Sequence[Partition]]:
    """Return the partitions of `edge.asset` that each downstream partition reads.

    A downstream partition that the edge is not for is left out.
    """
    upstream_kind = GRAPH[edge.asset]
    readers = []
    if upstream_kind.is_used(experiment):
        readers = [downstream for downstream in downstreams if edge.only_for(experiment, downstream)]

    if edge.same_partition:
        return {reader: (edge.upstream_partition(experiment, reader),) for reader in readers}

    upstreams = upstream_kind.partitions(experiment)
    read_by: dict[Partition, Sequence[Partition]] = {}
    for reader in readers:
        read_by[reader] = [upstream for upstream in upstreams if edge.reads_partition(experiment, upstream, reader)]
    return read_by


def downstream_assets(asset: str) -> set[str]:
    """Return the assets that can depend on `asset`, directly or through others."""
    reached = {asset}
    for name, kind in GRAPH.items():
        if any(edge.asset in reached for edge in kind.inputs):
            reached.add(name)
    return reached - {asset}


def report_of(experiment: Experiment) -> str:
    """Return the name of the asset that is the report of the experiment's study."""
    return next(name for name, kind in GRAPH.items() if kind.is_report and kind.study_name == experiment.study)


def place_of(asset: str, execution: ExecutionSettings) -> Place:
    """Return where an asset's steps are built: by a queue worker, in a SLURM job, or on this machine."""
    if execution.queue.enabled and GRAPH[asset].is_queued:
        return "queue"
    if execution.executor == "slurm" and asset not in execution.slurm.local_assets:
        return "slurm"
    return "here"


def clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the experiment's settings that can't work together, from every study whose assets it uses."""
    yield from _misspelt_game(experiment.env.name)
    for study in reversed(_OTHER_STUDIES):
        if any(GRAPH[kind.name].is_used(experiment) for kind in study.assets):
            yield from study.clashes(experiment)
    if experiment.study == MAIN_STUDY.name:
        yield from MAIN_STUDY.clashes(experiment)
    else:
        yield from _settings_only_for_main_study(experiment)


def _misspelt_game(game: str) -> Iterator[Clash]:
    """Yield a clash if the name looks like that of a game that comes with Craftline, but is not one."""
    looks_built_in = any(word in game.lower() for word in ("craftax", "forage"))
    if not looks_built_in or game in BUILT_IN_GAMES or plugins.is_reference(game):
        return

    candidates = PIXEL_GAMES if "pix" in game.lower() else (*OBSERVATION_SIZES, *INSTRUCTION_GAMES, FORAGE)
    choices = f"a Craftax game, {FORAGE}, a Gymnasium id, or your own as module:factory"
    problem = f"env.name is {game!r}, but must be {choices}. Did you mean {closest_match(game, candidates)}?"
    yield Clash(problem, ("env.name", "study"))


def _settings_only_for_main_study(experiment: Experiment) -> Iterator[Clash]:
    if experiment.evaluation.conditions:
        problem = f"the {experiment.study} study has no evaluation.conditions. Leave them out."
        yield Clash(problem, ("evaluation.conditions", "study"))

    for key in ("margin", "stage", "guidance"):
        if getattr(experiment.evaluation, key):
            problem = f"the {experiment.study} study has no evaluation.{key}. Leave it out."
            yield Clash(problem, (f"evaluation.{key}", "study"))

    if experiment.steering.behaviours:
        problem = f"the {experiment.study} study has no steering.behaviours. Leave them out."
        yield Clash(problem, ("steering.behaviours", "study"))

    if experiment.env.name in INSTRUCTION_GAMES:
        yield Clash(f"only the main study plays {experiment.env.name}. Choose another.", ("env.name", "study"))

    if experiment.schedule.cron or experiment.schedule.sensor:
        problem = f"a schedule re-labels, and the {experiment.study} study has no labels. Leave out the schedule."
        yield Clash(problem, ("schedule.cron", "schedule.sensor", "study"))
