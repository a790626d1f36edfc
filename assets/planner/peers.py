"""Naming, for each shard of prompts or labels, others that it will be used with, so that its op can check itself."""

from dataclasses import replace

from assets.planner.plan import Plan, make_plan
from assets.planner.selection import Selection
from assets.registry import GRAPH
from resources.models.revisions import ModelResolver
from resources.store.store import ArtifactStore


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
