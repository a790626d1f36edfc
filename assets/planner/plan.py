"""The one planner: an experiment becomes ordered steps, each with its fingerprint, before anything runs."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from assets.pinning import Pinned, Unresolved
from assets.planner.selection import Selection
from assets.registry import GRAPH, KINDS, partitions_read, report_of
from assets.settings import Experiment
from assets.spec import Partition
from ops.settings import Settings, nearest
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.models.revisions import ModelResolver
from resources.plugins import Locations
from resources.store.lineage import starts_of
from resources.store.manifest import step_name

log = logging.getLogger(__name__)

FINGERPRINT_LENGTH = 24


class AssetPartition(NamedTuple):
    """A node of the graph."""

    asset: str
    partition: Partition

    @property
    def name(self) -> str:
        return step_name(self.asset, self.partition)


class Address(NamedTuple):
    node: AssetPartition
    fingerprint: str


@dataclass(frozen=True)
class Step:
    """All that it takes to build one artifact, given a store that holds its inputs."""

    node: AssetPartition
    recipe: Settings
    inputs: tuple[Address, ...]
    locations: Locations
    peers: tuple[str, ...] = ()  # fingerprints of other shards that it must agree with; no part of its own

    @property
    def asset(self) -> str:
        return self.node.asset

    @property
    def name(self) -> str:
        return self.node.name

    def with_peers(self, peers: tuple[str, ...]) -> "Step":
        """It keeps the fingerprint, which `replace` would compute again."""
        step = copy.copy(self)
        object.__setattr__(step, "peers", peers)
        return step

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.recipe.identity()

    @property
    def starts(self) -> list[tuple[str, str]]:
        """The asset and fingerprint of each checkpoint that it trains on from."""
        return [(start.asset, start.fingerprint) for start in starts_of(self.settings, self.locations)]

    @cached_property
    def fingerprint(self) -> str:
        identity = {
            "asset": self.asset,
            "partition": self.node.partition,
            "code_version": KINDS[self.asset].code_version,
            "settings": self.settings,
            "inputs": [address.fingerprint for address in self.inputs],
        }
        return sha256_of_json(identity)[:FINGERPRINT_LENGTH]


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    nodes: tuple[AssetPartition, ...]  # inputs first
    steps: dict[AssetPartition, Step]  # lacks a node only offline, where it needs a model that was never resolved
    unresolved: tuple[str, ...] = ()  # those models, each after its key
    revisions: dict[str, str] = field(default_factory=dict)  # of the others that are on the hub, by section

    @property
    def artifacts(self) -> list[tuple[str, str]]:
        """The asset and fingerprint of all that it builds, or starts from."""
        return [key for step in self.steps.values() for key in ((step.asset, step.fingerprint), *step.starts)]


def make_plan(
    experiment: Experiment, models: ModelResolver, until: str | None = None, selection: Selection | None = None
) -> Plan:
    pinned = Pinned(experiment, models)
    until = report_of(experiment) if until == "report" else until
    wanted = [asset for asset in _assets_up_to(until) if GRAPH[asset].is_used(experiment)]
    if not wanted:
        raise BadInput(f"--until: {experiment.name} has no asset {until}, nor anything before it.", field="until")
    named = [asset for asset in (until, *(selection.assets if selection else ())) if asset in GRAPH]
    if all(GRAPH[asset].is_read(experiment) for asset in named):
        wanted = [asset for asset in wanted if GRAPH[asset].is_read(experiment)]
    if until and until not in wanted:
        log.warning("%s has no asset %s. It goes as far as %s.", experiment.name, until, wanted[-1])
    nodes = tuple(AssetPartition(asset, part) for asset in wanted for part in GRAPH[asset].partitions(experiment))
    if selection and (selection.assets or selection.partitions is not None):
        nodes = tuple(filter(selection.nodes(experiment).__contains__, nodes))
    steps: dict[AssetPartition, Step] = {}
    unresolved: set[str] = set()
    addresses: dict[tuple[str, Partition], Address] = {}  # shared, since every policy names every shard
    for node, needed in inputs_of(experiment, nodes):
        if not all(own in addresses for own in needed):
            continue
        kind = GRAPH[node.asset]
        try:
            recipe = kind.recipe(pinned, node.partition)
        except Unresolved as model:
            unresolved.add(str(model))
            continue
        steps[node] = Step(
            node, recipe, tuple(map(addresses.__getitem__, needed)), kind.locations(pinned, node.partition)
        )
        addresses[node] = Address(node, steps[node].fingerprint)
    return Plan(experiment, nodes, steps, tuple(sorted(unresolved)), pinned.revisions)


def inputs_of(
    experiment: Experiment, nodes: Iterable[AssetPartition]
) -> Iterator[tuple[AssetPartition, list[tuple[str, Partition]]]]:
    """Each node, with the asset and partition of each of its inputs."""
    for asset, group in itertools.groupby(nodes, lambda node: node.asset):
        own = [node.partition for node in group]
        edges = [(edge.asset, partitions_read(edge, experiment, own)) for edge in GRAPH[asset].inputs]
        for partition in own:
            needed = [(source, upstream) for source, read in edges for upstream in read.get(partition, ())]
            yield AssetPartition(asset, partition), needed


def _assets_up_to(until: str | None) -> Sequence[str]:
    if until is None:
        return list(GRAPH)
    if until not in GRAPH:
        raise BadInput(f"--until: there is no asset {until}. Did you mean {nearest(until, GRAPH)}?", field="until")
    needed = {until}
    for kind in reversed(GRAPH.values()):
        if kind.name in needed:
            needed |= {edge.asset for edge in kind.inputs}
    return [asset for asset in GRAPH if asset in needed]
