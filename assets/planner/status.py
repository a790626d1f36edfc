"""Comparing a plan with the store: what is fresh, missing or stale, and which change made it so."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.settings import changed_settings
from resources.errors import Damage
from resources.home.last_plan import Entry, LastPlan
from resources.home.layout import Home
from resources.home.owners import Owner
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest, step_name
from resources.store.provenance import changed_libraries

State = Literal["fresh", "missing", "stale", "built", "reused", "failed", "blocked"]

MAX_CAUSES = 3
_POLICY_ASSETS = ("awr_policy", "online_policy", "evaluation", "evaluation_curve", "video")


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
            slot: None if slot.asset in rebuild else self._find(slot.asset, step.fingerprint)
            for slot, step in plan.steps.items()
        }
        self.states: dict[AssetPartition, AssetState] = {}
        for slot in plan.slots:
            step, artifact = plan.steps.get(slot), self.present.get(slot)
            state, reason = self._judge(step, artifact) if step else self._judge_unresolved(slot)
            fingerprint = step.fingerprint if step else None
            path = artifact.path if artifact else None
            built_with = changed_libraries(artifact.manifest.provenance) if artifact else {}
            self.states[slot] = AssetState(*slot, state, fingerprint, path, reason, built_with)

    def remember(self) -> None:
        """Record the plan, for its name and for its file."""
        experiment, steps = self.plan.experiment, self.plan.steps
        used = [kind for kind in GRAPH.values() if kind.is_used(experiment)]
        names = {step_name(kind.name, partition) for kind in used for partition in kind.partitions(experiment)}
        owner = Owner.of(self._home, experiment.name, experiment.source.name)
        owner.remember(step.fingerprint for step in steps.values())
        for record in (self._last_plan, owner.latest, *([] if experiment.source.is_overridden else [owner.own])):
            record.update({slot.name: self._entry(step, record) for slot, step in steps.items()}, names)

    def _entry(self, step: Step, record: LastPlan) -> Entry:
        """Until a step is built, its last build is kept too, to explain why it is stale."""
        earlier = None if self.present[step.slot] else self._last_build(step.slot, record)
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
            if earlier := self._last_build(step.slot):
                return "stale", _listed(self._causes(step, earlier))
            return "missing", "not in the store"
        for ref in artifact.manifest.inputs:
            slot = AssetPartition(ref.asset, ref.partition)
            if (source := self.present[slot]) is None:
                continue  # if it comes back with the same bytes, this still holds
            if source.manifest.digest != ref.digest:
                return "stale", f"{ref.name} was rebuilt with other bytes"
            if self.states[slot].state == "stale":
                return "stale", self.states[slot].reason
        return "fresh", None

    def _judge_unresolved(self, slot: AssetPartition) -> tuple[State, str]:
        reason = f"{' or '.join(self.plan.unresolved)} has not been resolved on this machine"
        return "stale" if self._last_build(slot) else "missing", reason

    def _last_build(self, slot: AssetPartition, record: LastPlan | None = None) -> Manifest | None:
        entry = (record or self._last_plan).entries.get(slot.name)
        builds = (self._find(slot.asset, fingerprint) for fingerprint in (entry.fingerprints if entry else ()))
        return next((build.manifest for build in builds if build), None)

    def _causes(self, step: Step, earlier: Manifest) -> list[str]:
        """The root changes that separate `step` from an earlier build in its slot."""
        key = (step.slot, earlier.fingerprint)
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
        partitions_before, partitions_now = ({slot.partition for slot in slots} for slots in (before, now))
        causes = []
        for slot, fingerprint in now.items():
            if slot not in before:
                causes += [] if slot.partition in partitions_before else [f"{_partition_words(slot)} was added"]
            elif before[slot].fingerprint != fingerprint:
                old = self._find(slot.asset, before[slot].fingerprint) or self._store.find_build(before[slot])
                causes += self._causes(self.plan.steps[slot], old.manifest) if old else [f"{slot.name} changed"]
        return causes + [
            f"{_partition_words(slot)} was dropped" for slot in before if slot.partition not in partitions_now
        ]


def _partition_words(slot: AssetPartition) -> str:
    if slot.partition is None:
        return slot.asset
    if GRAPH[slot.asset].group != "main":
        return slot.name
    return f"shard {slot.partition}" if slot.asset not in _POLICY_ASSETS else f"policy {slot.partition}"


def _listed(causes: list[str]) -> str:
    more = len(causes) - MAX_CAUSES
    return "; ".join(causes[:MAX_CAUSES]) + (f"; and {more} more" if more > 0 else "")


def survey_of(
    experiment: Experiment, home: Home, selection: Selection | None = None, *, online: bool = False
) -> PlanStatus:
    plan = make_plan(with_imports(experiment, home), ModelResolver(home.models, online=online), selection=selection)
    return PlanStatus(plan, home)
