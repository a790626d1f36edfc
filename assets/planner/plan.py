"""Planning turns an experiment into ordered steps, each with its fingerprint, before anything runs.

A fingerprint is a hash of a step's recipe and of its inputs' fingerprints, so the store is not needed to work it out.

A *step* builds one partition of an asset, its *recipe* is the settings that shape that partition, and its output in the
store is an *artifact*. To *pin* a model or a file is to resolve its name to its content, such as a revision on the
Hugging Face hub. `GRAPH` has every asset's declaration, by name.
"""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from assets.pinning import Pinned, PinnedCode, UnresolvedModel
from assets.planner.selection import Selection
from assets.registry import GRAPH, KINDS, partitions_read, report_of
from assets.settings import Experiment
from assets.spec import Partition
from ops.settings import Settings, closest_match
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.models.revisions import ModelResolver
from resources.plugins import Locations
from resources.store.lineage import starts_of
from resources.store.manifest import step_name

log = logging.getLogger(__name__)

FINGERPRINT_LENGTH = 24


class AssetPartition(NamedTuple):
    """An `AssetPartition` is a node of the graph: one partition of one asset."""

    asset: str
    partition: Partition

    @property
    def name(self) -> str:
        """The name is what users see, as in `awr_policy[real/0]` or `report`."""
        return step_name(self.asset, self.partition)


class Address(NamedTuple):
    """An `Address` names one of a step's inputs: its node, and the fingerprint that finds it in the store."""

    node: AssetPartition
    fingerprint: str


@dataclass(frozen=True)
class Step:
    """A `Step` is all that it takes to build one partition of an asset, given a store that holds its inputs."""

    node: AssetPartition
    recipe: Settings
    inputs: tuple[Address, ...]
    locations: Locations  # where the files are that the recipe names by their content
    peers: tuple[str, ...] = ()  # fingerprints of other shards that it must agree with, which its own doesn't cover

    @property
    def asset(self) -> str:
        """The step builds a partition of this asset."""
        return self.node.asset

    @property
    def name(self) -> str:
        """The name is what users see, as in `awr_policy[real/0]` or `report`."""
        return self.node.name

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings are the recipe as plain JSON, which the fingerprint covers and the manifest records."""
        return self.recipe.identity()

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint is a hash of all that shapes the artifact, and is the name of its folder in the store."""
        identity = {
            "asset": self.asset,
            "partition": self.node.partition,
            "code_version": KINDS[self.asset].code_version,
            "settings": self.settings,
            "inputs": [address.fingerprint for address in self.inputs],
        }
        return sha256_of_json(identity)[:FINGERPRINT_LENGTH]

    @property
    def starts(self) -> list[tuple[str, str]]:
        """The step's training carries on from these checkpoints, each given as an asset and a fingerprint."""
        return [(start.asset, start.fingerprint) for start in starts_of(self.settings, self.locations)]

    def with_peers(self, peers: tuple[str, ...]) -> "Step":
        """Return a copy with other peers. It keeps the cached fingerprint, which `replace` would compute again."""
        step = copy.copy(self)
        object.__setattr__(step, "peers", peers)
        return step


@dataclass(frozen=True)
class Plan:
    """A `Plan` lists the nodes that an experiment needs, with the step that builds each.

    Offline, a model from the hub that this machine has never seen can't be pinned. The nodes that depend on it then
    have no step.
    """

    experiment: Experiment
    nodes: tuple[AssetPartition, ...]  # each comes after its inputs
    steps: dict[AssetPartition, Step]
    unresolved: tuple[str, ...] = ()  # the models that can't be pinned, as in `labeller.model Qwen/Qwen3-4B`
    revisions: dict[str, str] = field(default_factory=dict)  # of the other models from the hub, by section

    @property
    def artifacts(self) -> list[tuple[str, str]]:
        """The plan builds or starts from these artifacts, each given as an asset and a fingerprint."""
        artifacts = []
        for step in self.steps.values():
            artifacts.append((step.asset, step.fingerprint))
            artifacts.extend(step.starts)
        return artifacts


def make_plan(
    experiment: Experiment,
    models: ModelResolver,
    until: str | None = None,
    selection: Selection | None = None,
    *,
    pinned_code: PinnedCode | None = None,
) -> Plan:
    """Plan an experiment, or only what the asset `until` and the `selection` need of it.

    Plans that are given one `pinned_code`, which starts empty, read the user's code only once between them.
    """
    nodes = _wanted_nodes(experiment, until, selection)
    pinned = Pinned(experiment, models, pinned_code)
    steps: dict[AssetPartition, Step] = {}
    unresolved: set[str] = set()
    # Each address is made once and then shared, since every policy names every shard.
    addresses: dict[tuple[str, Partition], Address] = {}

    for node, input_nodes in inputs_of(experiment, nodes):
        if not all(input_node in addresses for input_node in input_nodes):
            continue  # an input depends on an unresolved model
        kind = GRAPH[node.asset]
        try:
            recipe = kind.recipe(pinned, node.partition)
        except UnresolvedModel as error:
            unresolved.add(str(error))
            continue

        inputs = tuple([addresses[input_node] for input_node in input_nodes])
        step = Step(node, recipe, inputs, kind.locations(pinned, node.partition))
        steps[node] = step
        addresses[node] = Address(node, step.fingerprint)

    return Plan(experiment, nodes, steps, tuple(sorted(unresolved)), pinned.revisions)


def inputs_of(
    experiment: Experiment, nodes: Iterable[AssetPartition]
) -> Iterator[tuple[AssetPartition, list[tuple[str, Partition]]]]:
    """Yield each node with its inputs, each of which is an asset and a partition."""
    for asset, nodes_of_asset in itertools.groupby(nodes, lambda node: node.asset):
        partitions = [node.partition for node in nodes_of_asset]
        reads = [(edge.asset, partitions_read(edge, experiment, partitions)) for edge in GRAPH[asset].inputs]
        for partition in partitions:
            inputs = []
            for upstream_asset, read_by in reads:
                if partition in read_by:
                    inputs += [(upstream_asset, upstream) for upstream in read_by[partition]]
            yield AssetPartition(asset, partition), inputs


def _wanted_nodes(experiment: Experiment, until: str | None, selection: Selection | None) -> tuple[AssetPartition, ...]:
    """Return the nodes to plan, each after its inputs."""
    assets = _wanted_assets(experiment, until, selection)
    nodes = [AssetPartition(asset, partition) for asset in assets for partition in GRAPH[asset].partitions(experiment)]
    if selection and (selection.assets or selection.partitions is not None):
        selected = selection.nodes(experiment)
        nodes = [node for node in nodes if node in selected]
    return tuple(nodes)


def _wanted_assets(experiment: Experiment, until: str | None, selection: Selection | None) -> list[str]:
    if until == "report":  # which stands for the report of any study
        until = report_of(experiment)
    assets = [asset for asset in _assets_up_to(until) if GRAPH[asset].is_used(experiment)]
    if not assets:
        raise BadInput(f"--until: {experiment.name} has no asset {until}, nor anything before it.", field="until")

    # Assets that nothing reads are left out, unless the command names one of them.
    selected = selection.assets if selection else ()
    named = [asset for asset in (until, *selected) if asset in GRAPH]
    if all(GRAPH[asset].is_read(experiment) for asset in named):
        assets = [asset for asset in assets if GRAPH[asset].is_read(experiment)]

    if until and until not in assets:
        log.warning("%s has no asset %s. It goes as far as %s.", experiment.name, until, assets[-1])
    return assets


def _assets_up_to(until: str | None) -> list[str]:
    """Return `until` and every asset that it can depend on, in the graph's order. None stands for the whole graph."""
    if until is None:
        return list(GRAPH)
    if until not in GRAPH:
        raise BadInput(
            f"--until: there is no asset {until}. Did you mean {closest_match(until, GRAPH)}?", field="until"
        )

    needed = {until}
    for kind in reversed(GRAPH.values()):
        if kind.name in needed:
            needed |= {edge.asset for edge in kind.inputs}
    return [asset for asset in GRAPH if asset in needed]
