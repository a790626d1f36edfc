"""The one planner: an experiment becomes ordered steps, each with its fingerprint, before anything runs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from assets.pinning import Pinned, Unresolved
from assets.planner.selection import Selection
from assets.registry import GRAPH, KINDS, partitions_along, report_of
from assets.settings import Experiment
from assets.spec import Partition
from ops.settings import Settings, nearest
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.models.revisions import ModelResolver
from resources.plugins import Locations
from resources.store.manifest import step_name
from resources.store.starts import starts_of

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
    if until and until not in wanted:
        log.warning("%s has no asset %s. It goes as far as %s.", experiment.name, until, wanted[-1])
    nodes = tuple(AssetPartition(asset, part) for asset in wanted for part in GRAPH[asset].partitions(experiment))
    if selection and (selection.assets or selection.partitions is not None):
        nodes = tuple(filter(selection.nodes(experiment).__contains__, nodes))
    steps: dict[AssetPartition, Step] = {}
    unresolved: set[str] = set()
    for node in nodes:
        kind = GRAPH[node.asset]
        inputs = [
            AssetPartition(e.asset, part)
            for e in kind.inputs
            for part in partitions_along(e, experiment, node.partition)
        ]
        if not all(needed in steps for needed in inputs):
            continue
        try:
            recipe = kind.recipe(pinned, node.partition)
        except Unresolved as model:
            unresolved.add(str(model))
            continue
        addresses = tuple(Address(needed, steps[needed].fingerprint) for needed in inputs)
        steps[node] = Step(node, recipe, addresses, kind.locations(pinned, node.partition))
    return Plan(experiment, nodes, steps, tuple(sorted(unresolved)))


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
