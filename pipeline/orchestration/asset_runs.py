"""When the UI materialises assets, its choice of assets and partitions becomes the planner's steps here.

A `Step` builds one partition of an asset, which is its *node*, and is *pending* until it is built and reported. The
run's *session* has the steps built, and an asset's body only waits for its own. A *variant* is one combination of the
values that a sweep tries. A *shard* is one piece of the dataset, with a number of episodes. An asset is a *chain* if
its partitions build on each other, and the *references* are agents that only give returns their scale, such as random
play. A *preflight* tries out the game and the model before the long work starts.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import dagster as dg

from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState, dependants_among
from assets.registry import GRAPH, downstream_assets
from assets.to_dagster import RESOURCE_KEY, partition_key
from pipeline.orchestration import dagster_internals
from pipeline.orchestration.dagster_instance import latest_run
from pipeline.orchestration.session import BuildRequest, PlanVariant, SessionResource
from resources.errors import CraftlineError

# Dagster's tags for what a run was asked to do.
_BACKFILL_TAG = "dagster/backfill"
_PARTITION_TAG = "dagster/partition"
_FIRST_PARTITION_TAG = "dagster/asset_partition_range_start"
_LAST_PARTITION_TAG = "dagster/asset_partition_range_end"

_SHARD_SOURCES = ("trajectories", "imported")  # the assets where a choice of shards starts

AssetEvent = dg.AssetMaterialization | dg.MaterializeResult[None] | dg.AssetCheckResult | dg.AssetCheckEvaluation


def materialise_asset(context: dg.AssetExecutionContext) -> Iterator[AssetEvent]:
    """Wait for the chosen partitions of the context's asset, and report its checks. This is every asset's body."""
    resource: SessionResource = getattr(context.resources, RESOURCE_KEY)
    session = resource.begun_session(lambda plan_variant: _requests_of_run(context, plan_variant))

    variant_name, asset = context.asset_key.path
    variant = session.variants[variant_name]
    later_assets = downstream_assets(asset)
    nodes = [step.node for step in variant.steps if step.asset == asset]
    nodes_behind = [step.node for step in variant.steps if step.asset in later_assets]
    yield from session.build(context.op_execution_context, variant, nodes, nodes_behind)

    selected_checks = {key.name for key in context.selected_asset_check_keys}
    for outcome in variant.reporter.check_outcomes(asset):
        if outcome.name in selected_checks:
            yield dg.AssetCheckResult(check_name=outcome.name, passed=outcome.passed, description=outcome.description)

    failure = variant.failure_among(nodes)
    if failure:
        # Dagster won't start the later assets' steps, so their checks are reported from this one.
        yield from variant.reporter.check_evaluations(context.instance, nodes_behind)
        raise failure
    yield dagster_internals.result_without_materialisations()


def _requests_of_run(context: dg.AssetExecutionContext, plan_variant: PlanVariant) -> list[BuildRequest]:
    """Return a request for each variant that has assets among the run's selection."""
    assets_by_variant: dict[str, list[str]] = defaultdict(list)
    for key in context.run.asset_selection or [context.asset_key]:
        variant_name, asset = key.path
        assets_by_variant[variant_name].append(asset)

    requests = []
    for variant_name, assets in sorted(assets_by_variant.items()):
        run_state = plan_variant(variant_name)
        steps = _steps_to_run(run_state, assets, context.run.tags)
        requests.append(
            BuildRequest(run_state, steps, context.run.run_id, _steps_of_whole_backfill(context, run_state))
        )
    return requests


def _steps_to_run(run_state: RunState, assets: Sequence[str], tags: Mapping[str, str]) -> list[Step]:
    """Return the chosen partitions of these assets, with the few pending inputs that are built without being chosen.

    Those are a chain's earlier links and, in a backfill, what no choice of shards leads to, such as the references.
    """
    chosen = [node for asset in assets for node in _chosen_partitions(run_state, asset, tags)]

    planned = run_state.plan.steps
    from_shards = {node for node in planned if node.asset in _SHARD_SOURCES}
    from_shards |= dependants_among(planned.values()).behind(from_shards)
    is_backfill_of_shards = _BACKFILL_TAG in tags and bool(from_shards)

    def is_built_unasked(step: Step) -> bool:
        if GRAPH[step.asset].is_chained and step.asset in assets:
            return True
        return is_backfill_of_shards and step.node not in from_shards

    return run_state.with_pending_inputs(chosen, is_built_unasked)


def _chosen_partitions(run_state: RunState, asset: str, tags: Mapping[str, str]) -> list[AssetPartition]:
    """Return the asset's partitions that a run's tags name, as one key or as a range."""
    nodes = [node for node in run_state.plan.steps if node.asset == asset]
    keys = [partition_key(*node) for node in nodes]
    if keys == [None]:
        return nodes

    first = tags.get(_FIRST_PARTITION_TAG, tags.get(_PARTITION_TAG))
    last = tags.get(_LAST_PARTITION_TAG, tags.get(_PARTITION_TAG))
    for key in (first, last):
        if key not in keys:
            name = AssetPartition(asset, key).name
            raise CraftlineError(f"With these settings there is no {name}. Reload the definitions.")
    return nodes[keys.index(first) : keys.index(last) + 1]


def _steps_of_whole_backfill(context: dg.AssetExecutionContext, run_state: RunState) -> list[Step]:
    """Return all that this run's backfill has to build, for the preflight, or nothing once a run has succeeded."""
    backfill_id = context.run.tags.get(_BACKFILL_TAG)
    if backfill_id is None:
        return []
    succeeded = dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS], tags={_BACKFILL_TAG: backfill_id})
    if latest_run(context.instance, succeeded):
        return []

    keys = dagster_internals.assets_of_backfill(context.instance, backfill_id)
    assets = {key.path[1] for key in keys if key.path[0] == run_state.plan.experiment.name}
    return [step for step in run_state.to_build if step.asset in assets]
