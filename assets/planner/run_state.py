"""A run's state says which steps the run has to build, which wait for which, and how each has ended so far.

A *step* builds one partition of an asset, which is its *node* in the graph, and its output in the store is an
*artifact*. A step's *fingerprint* is the hash that identifies that output. The *home* is the folder that holds the
store, with Dagster's and MLflow's records.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import AssetState, PlanStatus
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.llm.labels.settings import WRITER_SECTION
from resources.errors import CraftlineError
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.plugins import keep_code
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore
from resources.tracking.reported import Reported

Node = TypeVar("Node", bound=Hashable)


class Dependants(Generic[Node]):
    """`Dependants` knows which nodes of a graph read which, and so what a failure blocks or a rebuild may change."""

    def __init__(self) -> None:
        self._readers: dict[Node, list[Node]] = defaultdict(list)

    def add(self, node: Node, inputs: Iterable[Node]) -> None:
        """Record that `node` reads each of `inputs`."""
        for source in inputs:
            self._readers[source].append(node)

    def readers_of(self, node: Node) -> Sequence[Node]:
        """Return the nodes that read `node` directly, in the order in which they were added."""
        return self._readers.get(node, ())

    def behind(self, sources: Iterable[Node], only: Callable[[Node], bool] = lambda node: True) -> set[Node]:
        """Return the nodes downstream of `sources`. One for which `only` is false is neither kept nor followed."""
        reached: set[Node] = set()
        to_visit = list(sources)
        while to_visit:
            for reader in self.readers_of(to_visit.pop()):
                if reader not in reached and only(reader):
                    reached.add(reader)
                    to_visit.append(reader)
        return reached


def dependants_among(steps: Iterable[Step]) -> Dependants[AssetPartition]:
    """Return the graph that these steps and their inputs make."""
    dependants = Dependants[AssetPartition]()
    for step in steps:
        dependants.add(step.node, [address.node for address in step.inputs])
    return dependants


class PlannedRun(NamedTuple):
    """A `PlannedRun` is all that a run takes from the experiment's files and from the hub."""

    plan: Plan
    model_bytes: int  # the most memory that the models of one step take together


def plan_run(
    experiment: Experiment, home: Home, until: str | None = None, selection: Selection | None = None
) -> PlannedRun:
    """Plan a run of the experiment, with its files and models as they are now."""
    models = ModelResolver(home.models, online=True)
    plan = make_plan(with_imports(experiment, home), models, until, selection)
    plan = with_peers(plan, models, home.store)
    home.models.update(models.learned)  # so that later plans need not look these models up
    return PlannedRun(plan, _bytes_of_models_held(models))


def _bytes_of_models_held(models: ModelResolver) -> int:
    """Return the most memory that a process holds in models. It has one at a time, or a labeller and its writer."""
    sizes = {field: model.typical_bytes for field, model in models.resolved.items()}
    labeller_and_writer = sizes.get("labeller.model", 0) + sizes.get(f"{WRITER_SECTION}.model", 0)
    return max([labeller_and_writer, *sizes.values()])


class RunState:
    """A `RunState` plans one run of an experiment, records the plan in the home, and collects its steps' outcomes.

    Until it is closed, `craftline gc` leaves the plan's artifacts alone. A run that was `planned` earlier, as a
    backfill's later runs are, is not planned again.

    Attributes:
        status: What the store held for each step when the run was planned.
        reported: The artifacts that Dagster and MLflow have been told of.
        to_build: The steps whose artifacts are missing or stale.
        in_doubt: Those, and the steps downstream of them, which are rebuilt if an input's bytes change.
        pending: The steps in doubt, and those that are built but that Dagster and MLflow have not been told of.
        states: How each step ended, for those that have.
        errors: The error of each step that failed.
        model_bytes: The most memory that the models of one step take together.
    """

    def __init__(
        self,
        experiment: Experiment,
        home: Home,
        until: str | None = None,
        selection: Selection | None = None,
        *,
        planned: PlannedRun | None = None,
    ) -> None:
        home.require_writable()
        self.home = home

        self.plan, self.model_bytes = planned or plan_run(experiment, home, until, selection)
        self.reported = Reported(home, experiment.name)

        self._claim = Claim(home, self.plan.artifacts)  # which keeps `craftline gc` away from them
        self.status = PlanStatus(self.plan, home)
        self.status.record_plan()

        self.to_build = self.to_build_among(self.plan.steps.values())
        nodes_in_doubt = {step.node for step in self.to_build}
        nodes_in_doubt |= dependants_among(self.plan.steps.values()).behind(nodes_in_doubt)
        self.in_doubt = [step for node, step in self.plan.steps.items() if node in nodes_in_doubt]

        # The user's own code is copied, so that editing it during the run doesn't change what the steps load.
        one_step_by_asset = {step.asset: step for step in self.in_doubt}
        for step in one_step_by_asset.values():
            keep_code(step.locations, home.store.kept_code)

        self.pending: dict[AssetPartition, Step] = {}
        self.states: dict[AssetPartition, AssetState] = {}
        self.errors: dict[AssetPartition, CraftlineError] = {}
        for node, artifact in self.status.artifacts.items():
            if artifact is None or node in nodes_in_doubt:
                self.pending[node] = self.plan.steps[node]
            else:
                self._add_fresh(self.plan.steps[node], artifact)

    def _add_fresh(self, step: Step, artifact: Artifact) -> None:
        """Record a step that needs no building as reused, as yet to be reported, or as a damaged report."""
        # Other files are checked when an op reads them, but the report's go straight to the user.
        damage = artifact.damage() if GRAPH[step.asset].is_report else []
        if damage:
            self.mark_failed(step, damage[0])
        elif artifact in self.reported:
            self.mark_done(step, artifact, was_built=False)
        else:
            self.pending[step.node] = step

    def close(self) -> None:
        """Let `craftline gc` remove the plan's artifacts again."""
        self._claim.close()

    def to_build_among(self, steps: Iterable[Step]) -> list[Step]:
        """Return those of `steps` that were missing or stale when the run was planned."""
        return [step for step in steps if self.status.states[step.node].state != "fresh"]

    def with_pending_inputs(
        self, nodes: Iterable[AssetPartition], is_allowed: Callable[[Step], bool] = lambda step: True
    ) -> list[Step]:
        """Return the steps of `nodes` and the pending steps that they need, in the plan's order.

        An input that is not allowed is left out, and so are the steps that only it needs.
        """
        wanted = set(nodes)
        for node, step in reversed(self.plan.steps.items()):
            if node not in wanted:
                continue
            for source, _ in step.inputs:
                if source in self.pending and is_allowed(self.pending[source]):
                    wanted.add(source)
        return [step for node, step in self.plan.steps.items() if node in wanted]

    def mark_done(self, step: Step, artifact: Artifact, was_built: bool) -> None:
        """Record that the step's artifact is in the store, and whether this run built it."""
        planned = self.status.states[step.node]
        if was_built:
            reason = planned.reason or "an input was rebuilt with other bytes"
            self.states[step.node] = replace(planned, state="built", path=artifact.path, reason=reason, built_with={})
        else:
            self.states[step.node] = replace(planned, state="reused", path=artifact.path, reason=None)

    def mark_failed(self, step: Step, error: CraftlineError) -> None:
        """Record that the step failed with this error."""
        self.errors[step.node] = error
        self.states[step.node] = replace(self.status.states[step.node], state="failed", reason=error.message)

    def mark_blocked(self, step: Step, reason: str) -> None:
        """Record that the step won't be built, since a step that it needs has failed."""
        self.states[step.node] = replace(self.status.states[step.node], state="blocked", reason=reason)


def with_peers(plan: Plan, models: ModelResolver, store: ArtifactStore) -> Plan:
    """Return the plan with peers given to each step that checks them.

    A *peer* is another partition of the same asset. The step's op compares itself with it, to catch partitions that
    were made in different ways. The shards of prompts and labels do so, and the policies of a user's learner.

    A step gets up to two peers: one that is computed here, and one whose labels are copied from an import. Of each
    sort, one that is already built is preferred, and then one that this run will build.
    """
    assets = list(dict.fromkeys(step.asset for step in plan.steps.values() if _checks_peers(step)))
    whole_plan = plan
    if not all(_has_every_partition(plan, asset) for asset in assets):
        whole_plan = make_plan(plan.experiment, models, selection=Selection(assets))

    steps = dict(plan.steps)
    for asset in assets:
        peers = [step for step in whole_plan.steps.values() if step.asset == asset and _checks_peers(step)]
        built = store.fingerprints(asset)
        by_preference = sorted(peers, key=lambda peer: (peer.fingerprint not in built, peer.node not in steps))
        # Two of each sort are enough, since only one of them can be the step itself.
        # The setting `kept` is present only where labels are copied from an import.
        computed = [peer for peer in by_preference if "kept" not in peer.settings][:2]
        imported = [peer for peer in by_preference if "kept" in peer.settings][:2]

        for step in peers:
            if step.node in steps:
                steps[step.node] = step.with_peers(_first_other_of_each([computed, imported], step))
    return replace(plan, steps=steps)


def _checks_peers(step: Step) -> bool:
    return GRAPH[step.asset].checks_peers(step.recipe)


def _has_every_partition(plan: Plan, asset: str) -> bool:
    return all((asset, partition) in plan.steps for partition in GRAPH[asset].partitions(plan.experiment))


def _first_other_of_each(groups: Sequence[Sequence[Step]], this_step: Step) -> tuple[str, ...]:
    """Return the fingerprint of the first step in each group that is not `this_step`."""
    fingerprints = []
    for group in groups:
        others = [step for step in group if step is not this_step]
        if others:
            fingerprints.append(others[0].fingerprint)
    return tuple(fingerprints)
