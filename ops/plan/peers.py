"""Naming, for each shard of prompts or labels, others that it will be used with, so that its op can check itself."""

from dataclasses import replace

from ops.plan.graph import GRAPH
from ops.plan.planner import Plan, make_plan
from ops.plan.selection import Selection
from resources.models.revisions import ModelResolver
from resources.store.store import ArtifactStore


def with_peers(plan: Plan, models: ModelResolver, store: ArtifactStore) -> Plan:
    """A peer is the first shard that is built, or else the first that will be. Kept labels have one of their own."""
    assets = list(dict.fromkeys(slot.asset for slot in plan.steps if GRAPH[slot.asset].checks_peers))
    is_whole = all(
        (asset, partition) in plan.steps for asset in assets for partition in GRAPH[asset].partitions(plan.experiment)
    )
    whole = plan if is_whole else make_plan(plan.experiment, models, selection=Selection(assets))
    steps = dict(plan.steps)
    for asset in assets:
        shards = [step for step in whole.steps.values() if step.asset == asset]
        built = {step.slot for step in shards if store.path(asset, step.fingerprint).is_dir()}
        ordered = sorted(shards, key=lambda step: (step.slot not in built, step.slot not in steps))
        firsts = {"kept" in step.settings: step for step in reversed(ordered)}.values()
        for step in shards:
            if step.slot in steps and step.slot not in built:
                peers = tuple(first.fingerprint for first in firsts if first is not step)
                steps[step.slot] = replace(step, peers=peers)
    return replace(plan, steps=steps)
