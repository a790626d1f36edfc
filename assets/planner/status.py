"""A plan is compared here with the store, to say which steps are fresh, missing or stale, and what made them stale.

A *plan* lists an experiment's *steps*. Each builds one partition of an asset, which is its *node*. Its output in the
store is an *artifact*, which is named by a hash of the step's settings and inputs, its *fingerprint*. The artifact's
*manifest* records those, and a *digest* of its bytes.

A step is *fresh* if its artifact is up to date, *stale* if it has only an outdated or damaged one, and else *missing*.
The *home*, which is the folder that holds the store, records each experiment's last plan, so that earlier builds can be
found.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from assets.pinning import PinnedCode
from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection, used_assets
from assets.planner.sources import with_imports
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.settings import changed_settings
from resources.errors import Damage
from resources.home.last_plan import LastPlan, PlannedStep, PlanOwner
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest, changed_libraries, step_name
from resources.store.store import CachedStore

StepState = Literal["fresh", "missing", "stale", "built", "reused", "failed", "blocked", "queued", "running"]
"""The planner finds a step fresh, missing or stale. A run, or a look at its jobs, gives it one of the other states."""

_MAX_CAUSES_SHOWN = 3
_ASSETS_BY_POLICY = (
    "awr_policy",
    "online_policy",
    "evaluation",
    "evaluation_condition",
    "evaluation_curve",
    "steering",
    "video",
)


@dataclass(frozen=True)
class AssetState:
    """An `AssetState` says where one partition of an asset stands. It is a row of `status`, or of a run's result."""

    asset: str
    partition: str | None
    state: StepState
    fingerprint: str | None  # None if it depends on a model that can't be resolved offline
    path: Path | None  # its folder, if it is in the store
    reason: str | None  # why it is not fresh, or why it was built or failed
    built_with: dict[str, str] = field(default_factory=dict)  # libraries that have changed since, as they were then

    @property
    def name(self) -> str:
        """The name is what users see, as in `awr_policy[real/0]` or `report`."""
        return step_name(self.asset, self.partition)


class PlanStatus:
    """A `PlanStatus` holds the state of every step of a plan, which it works out from manifests alone.

    `artifacts` has each step's artifact, or None if the store lacks it, and `states` has each node's `AssetState`. The
    assets that `rebuild` names count as absent and stale. The variants of a sweep may share a `store`.
    """

    def __init__(
        self, plan: Plan, home: Home, rebuild: Collection[str] = (), *, store: CachedStore | None = None
    ) -> None:
        self.plan = plan
        self._home = home
        self._store = store or home.store
        self._rebuild = rebuild
        self._last_plan = LastPlan(home.last_plan(plan.experiment.name))

        # Answers are cached, since every policy asks about every shard.
        self._artifacts_by_fingerprint: dict[str, Artifact | None] = {}
        self._damage_by_fingerprint: dict[str, Damage] = {}
        self._causes_by_build: dict[tuple[AssetPartition, str], list[str]] = {}

        self.artifacts: dict[AssetPartition, Artifact | None] = {}
        for node, step in plan.steps.items():
            self.artifacts[node] = None if node.asset in rebuild else self._find(node.asset, step.fingerprint)

        self.states: dict[AssetPartition, AssetState] = {}
        for node in plan.nodes:  # inputs come first, and a node's state depends on theirs
            self.states[node] = self._state_of(node)

    def mark_changes_since_its_run(self) -> None:
        """For a kept run, mark each step that it didn't plan as stale, so that its name never shows another result.

        Equal settings plan other steps once an import has grown, a model's folder has changed, or Craftline has.
        """
        source = self.plan.experiment.source
        planned = source.planned.get(0, {})
        for node, step in self.plan.steps.items():
            if planned.get(node.name, step.fingerprint) != step.fingerprint:
                reason = f"its data, model or code is no longer what {source.name} had"
                self.states[node] = AssetState(*node, "stale", step.fingerprint, None, reason)
                self.artifacts[node] = None

    def record_plan(self) -> None:
        """Record the plan in the home, both for the experiment's name and for the file that it came from.

        A later `status` explains from the record what has become stale, and `gc` keeps what the record names.
        """
        experiment = self.plan.experiment
        all_step_names = set()
        for asset in used_assets(experiment):
            all_step_names |= {step_name(asset, partition) for partition in GRAPH[asset].partitions(experiment)}

        owner = PlanOwner.of(self._home, experiment.name, experiment.source.name)
        owner.remember(step.fingerprint for step in self.plan.steps.values())

        records = [self._last_plan, owner.latest]
        if not experiment.source.overrides:
            records.append(owner.without_overrides)
        for record in records:
            entries = {node.name: self._entry_for(step, record) for node, step in self.plan.steps.items()}
            record.update(entries, all_step_names)

    def _entry_for(self, step: Step, record: LastPlan) -> PlannedStep:
        """Return a step's new entry. Until the step is built, that also keeps its last build, to explain the change."""
        earlier = None if self.artifacts[step.node] else self._last_build(step.node, record)
        fingerprints = (step.fingerprint, earlier.fingerprint) if earlier else (step.fingerprint,)
        return PlannedStep(step.asset, fingerprints, tuple(step.starts))

    def _find(self, asset: str, fingerprint: str) -> Artifact | None:
        """Return an artifact, or None if it is absent or its manifest is damaged."""
        if fingerprint not in self._artifacts_by_fingerprint:
            try:
                self._artifacts_by_fingerprint[fingerprint] = self._store.find(asset, fingerprint)
            except Damage as damage:
                self._artifacts_by_fingerprint[fingerprint] = None
                self._damage_by_fingerprint[fingerprint] = damage
        return self._artifacts_by_fingerprint[fingerprint]

    def _last_build(self, node: AssetPartition, record: LastPlan) -> Manifest | None:
        """Return the manifest of the latest build of a node that `record` names and the store still has."""
        entry = record.entries.get(node.name)
        if entry is None:
            return None
        for fingerprint in entry.fingerprints:
            artifact = self._find(node.asset, fingerprint)
            if artifact:
                return artifact.manifest
        return None

    def _state_of(self, node: AssetPartition) -> AssetState:
        step = self.plan.steps.get(node)
        if step is None:
            state: StepState = "stale" if self._last_build(node, self._last_plan) else "missing"
            models = " or ".join(self.plan.unresolved)
            return AssetState(*node, state, None, None, f"{models} has not been resolved on this machine")

        artifact = self.artifacts[node]
        if artifact is None:
            state, reason = self._judge_absent(step)
            return AssetState(*node, state, step.fingerprint, None, reason)

        state, reason = self._judge_present(artifact)
        built_with = changed_libraries(artifact.manifest.provenance)
        return AssetState(*node, state, step.fingerprint, artifact.path, reason, built_with)

    def _judge_absent(self, step: Step) -> tuple[StepState, str | None]:
        """Return the state of a step that has no usable artifact, and the reason for it."""
        if step.asset in self._rebuild:
            return "stale", "--rebuild names it"
        if step.fingerprint in self._damage_by_fingerprint:
            return "stale", self._damage_by_fingerprint[step.fingerprint].message

        earlier = self._last_build(step.node, self._last_plan)
        if earlier:
            return "stale", _summarise(self._causes(step, earlier))
        return "missing", "not in the store"

    def _judge_present(self, artifact: Artifact) -> tuple[StepState, str | None]:
        """Return an artifact's state and the reason for it. It is stale if an input is, or has other bytes now."""
        for ref in artifact.manifest.inputs:
            input_node = AssetPartition(ref.asset, ref.partition)
            current_input = self.artifacts[input_node]
            if current_input is None:
                continue  # if the input comes back with the same bytes, this artifact still holds
            if current_input.manifest.digest != ref.digest:
                return "stale", f"{ref.name} was rebuilt with other bytes"
            if self.states[input_node].state == "stale":
                return "stale", self.states[input_node].reason
        return "fresh", None

    def _causes(self, step: Step, earlier: Manifest) -> list[str]:
        """Put into words the root changes that separate `step` from an earlier build of the same partition."""
        build = (step.node, earlier.fingerprint)
        if build not in self._causes_by_build:
            causes = list(changed_settings(earlier.settings, step.settings).values())
            causes += self._causes_in_inputs(step, earlier)
            if earlier.code_version != GRAPH[step.asset].code_version:
                causes.append(f"the code of {step.asset} changed")
            self._causes_by_build[build] = list(dict.fromkeys(causes)) or ["the order of its inputs changed"]
        return self._causes_by_build[build]

    def _causes_in_inputs(self, step: Step, earlier: Manifest) -> list[str]:
        """Say which inputs were added or dropped since an earlier build, and what changed in the others."""
        old_refs = {AssetPartition(ref.asset, ref.partition): ref for ref in earlier.inputs}
        old_partitions = {node.partition for node in old_refs}
        new_partitions = {address.node.partition for address in step.inputs}

        causes = []
        for node, fingerprint in step.inputs:
            old_ref = old_refs.get(node)
            if old_ref is None:
                if node.partition not in old_partitions:
                    causes.append(f"{_describe_partition(node)} was added")
            elif old_ref.fingerprint != fingerprint:
                old_input = self._find(node.asset, old_ref.fingerprint) or self._store.find_build(old_ref)
                if old_input:
                    causes += self._causes(self.plan.steps[node], old_input.manifest)
                else:
                    causes.append(f"{node.name} changed")

        dropped = [node for node in old_refs if node.partition not in new_partitions]
        return causes + [f"{_describe_partition(node)} was dropped" for node in dropped]


def _describe_partition(node: AssetPartition) -> str:
    """Name a node as `shard 3` or `policy real/0`, so that all the assets of one partition give one cause."""
    if node.partition is None:
        return node.asset
    if GRAPH[node.asset].study_name != "main":
        return node.name
    return f"policy {node.partition}" if node.asset in _ASSETS_BY_POLICY else f"shard {node.partition}"


def _summarise(causes: list[str]) -> str:
    summary = "; ".join(causes[:_MAX_CAUSES_SHOWN])
    if len(causes) > _MAX_CAUSES_SHOWN:
        summary += f"; and {len(causes) - _MAX_CAUSES_SHOWN} more"
    return summary


def status_of(
    experiment: Experiment,
    home: Home,
    selection: Selection | None = None,
    *,
    online: bool = False,
    with_unread: bool = False,
) -> PlanStatus:
    """Plan an experiment, and compare the plan with the home's store. Only if `online` is the hub asked about models.

    `with_unread` adds the assets that a run leaves out since nothing reads them, which may be stored all the same.
    """
    experiment = with_imports(experiment, home)
    if with_unread:
        selection = Selection(used_assets(experiment))
    plan = make_plan(experiment, ModelResolver(home.models, online=online), selection=selection)
    status = PlanStatus(plan, home)
    status.mark_changes_since_its_run()
    return status


def statuses_of(variants: Iterable[Experiment], home: Home) -> Iterator[PlanStatus]:
    """Yield what `status_of` gives for each variant. The code and the manifests that they share are read once."""
    pinned_code: PinnedCode = {}
    store = CachedStore(home.root)
    for variant in variants:
        models = ModelResolver(home.models, online=False)
        plan = make_plan(with_imports(variant, home), models, pinned_code=pinned_code)
        status = PlanStatus(plan, home, store=store)
        status.mark_changes_since_its_run()
        yield status
