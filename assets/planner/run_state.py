"""What a run has to do, and how far it has got."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import AssetState, PlanStatus
from assets.registry import GRAPH
from assets.settings import Experiment
from resources.errors import CraftlineError
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.plugins import keep_code
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore
from resources.tracking.reported import Reported

# Naming, for each shard of prompts or labels, others that it will be used with, so that its op can check itself.


def with_peers(plan: Plan, models: ModelResolver, store: ArtifactStore) -> Plan:
    """A peer is the first other shard that is built, or else the first that will be. Kept labels give a second."""
    assets = list(dict.fromkeys(node.asset for node in plan.steps if GRAPH[node.asset].checks_peers))
    is_whole = all(
        (asset, partition) in plan.steps for asset in assets for partition in GRAPH[asset].partitions(plan.experiment)
    )
    whole = plan if is_whole else make_plan(plan.experiment, models, selection=Selection(assets))
    steps = dict(plan.steps)
    for asset in assets:
        shards = [step for step in whole.steps.values() if step.asset == asset]
        published = store.fingerprints(asset)
        built = {step.node for step in shards if step.fingerprint in published}
        ordered = sorted(shards, key=lambda step: (step.node not in built, step.node not in steps))
        kinds = [[step for step in ordered if ("kept" in step.settings) == is_kept][:2] for is_kept in (False, True)]
        for step in (step for step in shards if step.node in steps):
            others = ([other.fingerprint for other in kind if other is not step] for kind in kinds)
            steps[step.node] = step.with_peers(tuple(own[0] for own in others if own))
    return replace(plan, steps=steps)


class RunState:
    def __init__(
        self, experiment: Experiment, home: Home, until: str | None = None, selection: Selection | None = None
    ) -> None:
        """Plans the run, and records the plan in the home. Until `close`, `gc` leaves its artifacts alone."""
        home.require_writable()
        models = ModelResolver(home.models, online=True)
        plan = make_plan(with_imports(experiment, home), models, until, selection)
        self.plan: Plan = with_peers(plan, models, home.store)
        self.home, self.reported = home, Reported(home, experiment.name)
        home.models.update(models.learned)
        self.model_bytes = max((model.typical_bytes for model in models.resolved), default=0)
        self._claim = Claim(home, self.plan.artifacts)
        self.status = PlanStatus(self.plan, home)
        self.status.remember()

        self.errors: dict[AssetPartition, CraftlineError] = {}
        self.states: dict[AssetPartition, AssetState] = {}
        self.to_build = self.to_build_among(self.plan.steps.values())
        in_doubt = self._in_doubt()
        self.in_doubt = [step for node, step in self.plan.steps.items() if node in in_doubt]
        for step in {step.asset: step for step in self.in_doubt}.values():
            keep_code(step.locations, home.store.code)
        self.pending = {
            node: self.plan.steps[node]
            for node, artifact in self.status.present.items()
            if node in in_doubt or artifact is None or artifact not in self.reported
        }
        for node, artifact in self.status.present.items():
            if artifact and node not in self.pending:
                self.mark_done(self.plan.steps[node], artifact, was_built=False)
            # Other files are checked when an op reads them, but the report's go straight to the user.
            if artifact and GRAPH[node.asset].is_report and node not in in_doubt and (damage := artifact.damage()):
                self.pending.pop(node, None)
                self.mark_failed(self.plan.steps[node], damage[0])

    def close(self) -> None:
        self._claim.close()

    def _in_doubt(self) -> set[AssetPartition]:
        """Steps to build, and steps whose inputs may come back with other bytes."""
        in_doubt = {step.node for step in self.to_build}
        for node, step in self.plan.steps.items():
            if any(address.node in in_doubt for address in step.inputs):
                in_doubt.add(node)
        return in_doubt

    def to_build_among(self, steps: Iterable[Step]) -> list[Step]:
        return [step for step in steps if self.status.states[step.node].state != "fresh"]

    def with_pending_inputs(
        self, nodes: Iterable[AssetPartition], is_allowed: Callable[[Step], bool] = lambda step: True
    ) -> list[Step]:
        """In the plan's order. An input that is not allowed is left out, with all behind it."""
        wanted = set(nodes)
        for node, step in reversed(self.plan.steps.items()):
            if node in wanted:
                wanted |= {own for own, _ in step.inputs if own in self.pending and is_allowed(self.pending[own])}
        return [step for node, step in self.plan.steps.items() if node in wanted]

    def mark_done(self, step: Step, artifact: Artifact, was_built: bool) -> None:
        before = self.status.states[step.node]
        reason = (before.reason or "an input was rebuilt with other bytes") if was_built else None
        done = replace(before, state="built", built_with={}) if was_built else replace(before, state="reused")
        self.states[step.node] = replace(done, path=artifact.path, reason=reason)

    def mark_failed(self, step: Step, error: CraftlineError) -> None:
        self.errors[step.node] = error
        self.states[step.node] = replace(self.status.states[step.node], state="failed", reason=error.message)

    def mark_blocked(self, step: Step, reason: str) -> None:
        self.states[step.node] = replace(self.status.states[step.node], state="blocked", reason=reason)
