"""Comparing a plan with the store: what is fresh, missing or stale, and which change made it so."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection, used_assets
from assets.planner.sources import with_imports
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.settings import changed_settings
from resources.errors import Damage
from resources.home.last_plan import Entry, LastPlan, Owner
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest, changed_libraries, step_name

State = Literal["fresh", "missing", "stale", "built", "reused", "failed", "blocked", "queued", "running"]

MAX_CAUSES = 3
_POLICY_ASSETS = ("awr_policy", "online_policy", "evaluation", "evaluation_condition", "evaluation_curve", "video")


@dataclass(frozen=True)
class AssetState:
    asset: str
    partition: str | None
    state: State
    fingerprint: str | None
    path: Path | None
    reason: str | None
    built_with: dict[str, str] = field(default_factory=dict)  # libraries that have changed since, as they were then

    @property
    def name(self) -> str:
        return step_name(self.asset, self.partition)


class PlanStatus:
    """The state of every step of a plan, from manifests alone."""

    def __init__(self, plan: Plan, home: Home, rebuild: Collection[str] = ()) -> None:
        self.plan, self._store, self._rebuild = plan, home.store, rebuild
        self._home, self._last_plan = home, LastPlan(home.last_plan(plan.experiment.name))
        self._explained: dict[tuple[AssetPartition, str], list[str]] = {}
        self._found: dict[str, Artifact | None] = {}
        self._damage: dict[str, Damage] = {}
        self.present = {
            node: None if node.asset in rebuild else self._find(node.asset, step.fingerprint)
            for node, step in plan.steps.items()
        }
        self.states: dict[AssetPartition, AssetState] = {}
        for node in plan.nodes:
            step, artifact = plan.steps.get(node), self.present.get(node)
            state, reason = self._judge(step, artifact) if step else self._judge_unresolved(node)
            fingerprint = step.fingerprint if step else None
            path = artifact.path if artifact else None
            built_with = changed_libraries(artifact.manifest.provenance) if artifact else {}
            self.states[node] = AssetState(*node, state, fingerprint, path, reason, built_with)

    def remember(self) -> None:
        """Record the plan, for its name and for its file."""
        experiment, steps = self.plan.experiment, self.plan.steps
        used = [kind for kind in GRAPH.values() if kind.is_used(experiment)]
        names = {step_name(kind.name, partition) for kind in used for partition in kind.partitions(experiment)}
        owner = Owner.of(self._home, experiment.name, experiment.source.name)
        owner.remember(step.fingerprint for step in steps.values())
        for record in (self._last_plan, owner.latest, *([] if experiment.source.is_overridden else [owner.own])):
            record.update({node.name: self._entry(step, record) for node, step in steps.items()}, names)

    def _entry(self, step: Step, record: LastPlan) -> Entry:
        """Until a step is built, its last build is kept too, to explain why it is stale."""
        earlier = None if self.present[step.node] else self._last_build(step.node, record)
        fingerprints = (step.fingerprint, earlier.fingerprint) if earlier else (step.fingerprint,)
        return Entry(step.asset, fingerprints, tuple(step.starts))

    def _find(self, asset: str, fingerprint: str) -> Artifact | None:
        if fingerprint not in self._found:  # every policy asks about every shard
            try:
                self._found[fingerprint] = self._store.find(asset, fingerprint)
            except Damage as damage:
                self._found[fingerprint], self._damage[fingerprint] = None, damage
        return self._found[fingerprint]

    def _judge(self, step: Step, artifact: Artifact | None) -> tuple[State, str | None]:
        if step.asset in self._rebuild:
            return "stale", "--rebuild names it"
        if damage := self._damage.get(step.fingerprint):
            return "stale", damage.message
        if artifact is None:
            if earlier := self._last_build(step.node):
                return "stale", _listed(self._causes(step, earlier))
            return "missing", "not in the store"
        for ref in artifact.manifest.inputs:
            node = AssetPartition(ref.asset, ref.partition)
            if (source := self.present[node]) is None:
                continue  # if it comes back with the same bytes, this still holds
            if source.manifest.digest != ref.digest:
                return "stale", f"{ref.name} was rebuilt with other bytes"
            if self.states[node].state == "stale":
                return "stale", self.states[node].reason
        return "fresh", None

    def _judge_unresolved(self, node: AssetPartition) -> tuple[State, str]:
        reason = f"{' or '.join(self.plan.unresolved)} has not been resolved on this machine"
        return "stale" if self._last_build(node) else "missing", reason

    def _last_build(self, node: AssetPartition, record: LastPlan | None = None) -> Manifest | None:
        entry = (record or self._last_plan).entries.get(node.name)
        builds = (self._find(node.asset, fingerprint) for fingerprint in (entry.fingerprints if entry else ()))
        return next((build.manifest for build in builds if build), None)

    def _causes(self, step: Step, earlier: Manifest) -> list[str]:
        """The root changes that separate `step` from an earlier build of the same partition."""
        key = (step.node, earlier.fingerprint)
        if key not in self._explained:
            causes = list(changed_settings(earlier.settings, step.settings).values())
            causes += self._changed_inputs(step, earlier)
            if earlier.code_version != GRAPH[step.asset].code_version:
                causes.append(f"the code of {step.asset} changed")
            self._explained[key] = list(dict.fromkeys(causes)) or ["the order of its inputs changed"]
        return self._explained[key]

    def _changed_inputs(self, step: Step, earlier: Manifest) -> list[str]:
        before = {AssetPartition(ref.asset, ref.partition): ref for ref in earlier.inputs}
        now = dict(step.inputs)
        partitions_before, partitions_now = ({node.partition for node in nodes} for nodes in (before, now))
        causes = []
        for node, fingerprint in now.items():
            if node not in before:
                causes += [] if node.partition in partitions_before else [f"{_partition_words(node)} was added"]
            elif before[node].fingerprint != fingerprint:
                old = self._find(node.asset, before[node].fingerprint) or self._store.find_build(before[node])
                causes += self._causes(self.plan.steps[node], old.manifest) if old else [f"{node.name} changed"]
        return causes + [
            f"{_partition_words(node)} was dropped" for node in before if node.partition not in partitions_now
        ]


def _partition_words(node: AssetPartition) -> str:
    if node.partition is None:
        return node.asset
    if GRAPH[node.asset].group != "main":
        return node.name
    return f"shard {node.partition}" if node.asset not in _POLICY_ASSETS else f"policy {node.partition}"


def _listed(causes: list[str]) -> str:
    more = len(causes) - MAX_CAUSES
    return "; ".join(causes[:MAX_CAUSES]) + (f"; and {more} more" if more > 0 else "")


def status_of(
    experiment: Experiment,
    home: Home,
    selection: Selection | None = None,
    *,
    online: bool = False,
    with_unread: bool = False,
) -> PlanStatus:
    """`with_unread` adds the assets that a run leaves out since nothing reads them, which may be there all the same."""
    experiment = with_imports(experiment, home)
    selection = Selection(used_assets(experiment)) if with_unread else selection
    plan = make_plan(experiment, ModelResolver(home.models, online=online), selection=selection)
    return PlanStatus(plan, home)
