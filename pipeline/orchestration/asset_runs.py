"""When the UI materialises assets, its choice of assets and partitions becomes the planner's steps here.

A run also builds the inputs that its choice lacks. Those have no Dagster step of their own, and are its *extra* steps.

A `Step` builds one partition of an asset, which is its *node*, and is *pending* until it is built and reported. The
run's *session* has the steps built, and an asset's body only waits for its own. A *variant* is one combination of the
values that a sweep tries. A *shard* is one piece of the dataset, with a number of episodes. A *preflight* tries out the
game and the model before the long work starts.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import dagster as dg

from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.registry import GRAPH, downstream_assets
from assets.to_dagster import RESOURCE_KEY, asset_key, partition_key
from pipeline.orchestration import dagster_internals
from pipeline.orchestration.backfills import BACKFILL_TAG, continued_by
from pipeline.orchestration.dagster_instance import find_runs
from pipeline.orchestration.session import BuildRequest, PlanVariant, Session, SessionResource, VariantRun
from resources.errors import CraftlineError

# Dagster's tags for what a run was asked to do.
_FIRST_BACKFILL_TAG = "dagster/root_backfill_id"  # of a backfill that re-executes another
_FROM_FAILURE_TAGS = ("dagster/is_resume_retry", "dagster/is_asset_resume_retry")

_TRIED_TAG = "craftline/tried"  # of a backfill's run that has got past its trials, so that later runs need none

_ASSETS_FROM_SHARDS = {"trajectories", *downstream_assets("trajectories")}

AssetEvent = dg.AssetMaterialization | dg.MaterializeResult[None] | dg.AssetCheckResult | dg.AssetCheckEvaluation

_Choice = dict[str, list[tuple[str, str | None]]]
"""A choice lists assets, each with Dagster's key for one of its partitions, by the name of their variant."""


def materialise_asset(context: dg.AssetExecutionContext) -> Iterator[AssetEvent]:
    """Wait for the chosen partitions of the context's asset, and report its checks. This is every asset's body."""
    op_context = context.op_execution_context
    resource: SessionResource = getattr(context.resources, RESOURCE_KEY)
    session = yield from resource.begun_session(op_context, lambda plan: _requests_of_run(context, plan))
    if BACKFILL_TAG in context.run.tags:
        dagster_internals.tag_run(context.instance, context.run.run_id, {_TRIED_TAG: "true"})

    variant_name, asset = context.asset_key.path
    variant = session.variants[variant_name]
    later_assets = downstream_assets(asset)
    nodes = [step.node for step in variant.steps if step.asset == asset]
    nodes_behind = [step.node for step in variant.steps if step.asset in later_assets]
    yield from session.build(op_context, variant, nodes, nodes_behind)
    has_failed = variant.failure_among(nodes) is not None

    variant.reporter.skip_unreached_checks(context.instance, asset)
    selected_checks = {key.name for key in context.selected_asset_check_keys}
    for outcome in variant.reporter.check_outcomes(asset):
        if outcome.name in selected_checks:
            yield dg.AssetCheckResult(check_name=outcome.name, passed=outcome.passed, description=outcome.description)
    if has_failed:
        # Dagster won't start the later assets' steps, so their checks are reported from this one.
        yield from variant.reporter.check_evaluations(context.instance, nodes_behind)

    if has_failed or context.asset_key == _last_asset(session):
        yield from _finish_extra_steps(op_context, session)
        failure = _first_failure(session, variant, nodes)
        if failure:
            raise failure
    yield dagster_internals.result_without_materialisations()


def _last_asset(session: Session) -> dg.AssetKey:
    """Return an asset of the run that none of its others reads. Its Dagster step waits for the extra steps."""
    name, variant = next(item for item in session.variants.items() if item[1].chosen_assets)
    return asset_key(name, max(variant.chosen_assets, key=list(GRAPH).index))


def _extra_nodes(variant: VariantRun) -> list[AssetPartition]:
    return [step.node for step in variant.steps if step.asset not in variant.chosen_assets]


def _finish_extra_steps(context: dg.OpExecutionContext, session: Session) -> Iterator[AssetEvent]:
    for variant in session.variants.values():
        nodes = _extra_nodes(variant)
        yield from session.build(context, variant, nodes, nodes_behind=())
        yield from variant.reporter.check_evaluations(context.instance, nodes)


def _first_failure(session: Session, this_variant: VariantRun, nodes: Collection[AssetPartition]) -> dg.Failure | None:
    """Return the error for an asset's body to raise if one of its `nodes`, or any extra step, has failed."""
    for variant in (this_variant, *session.variants.values()):
        answered_for = [node for node in _extra_nodes(variant) if node in variant.run_state.errors]
        if variant is this_variant:
            answered_for += nodes
        failure = variant.failure_among(answered_for)
        if failure:
            return failure
    return None


def _requests_of_run(context: dg.AssetExecutionContext, plan_variant: PlanVariant) -> list[BuildRequest]:
    """Return a request for each variant that the run has something to build of."""
    run = context.run
    instance = context.instance
    chosen = _by_variant(dagster_internals.planned_partitions(instance, run.run_id))

    # A re-execution loses the tags of its backfill once that has ended.
    first_run = instance.get_run_by_id(run.root_run_id or run.run_id) or run
    backfill_id = first_run.tags.get(BACKFILL_TAG)
    in_backfill = _choice_of_backfill(context, backfill_id)
    first_choice = (
        _choice_of_backfill(context, first_run.tags.get(_FIRST_BACKFILL_TAG))
        or in_backfill
        or _choice_of_run(instance, first_run)
    )

    takes_over_backfill = False
    backfill_runs: list[dg.DagsterRun] = []  # only while the backfill is going
    if backfill_id and dagster_internals.is_backfill_going(instance, backfill_id):
        backfill_runs = find_runs(instance, dg.RunsFilter(tags={BACKFILL_TAG: backfill_id}))
    elif backfill_id and not dagster_internals.is_backfill_cancelled(instance, backfill_id):
        # No run is to come that would build the rest of it, so going on from the failure does.
        takes_over_backfill = any(tag in run.tags for tag in _FROM_FAILURE_TAGS)
    taken_over = in_backfill if takes_over_backfill else {}

    # Until a run of a variant has passed its trials, each one tries out all that the backfill will build of it.
    tried_variants = _variants_tried_by(backfill_runs)
    # A run that the user re-executes gives the backfill a new plan, which those trials did not see.
    has_new_plan = any(continued_by(other) is None for other in (run, *backfill_runs))

    requests = []
    for name in sorted({*chosen, *taken_over}):
        run_state = plan_variant(name)
        chosen_nodes = _chosen_nodes(run_state, chosen.get(name, ()))
        left_in_backfill = _pending_nodes(run_state, in_backfill.get(name, ()))
        shards_left_out = _shards_left_out(run_state, first_choice.get(name, ()))

        nodes = [*chosen_nodes, *left_in_backfill] if takes_over_backfill else chosen_nodes
        steps = _with_inputs(run_state, nodes, shards_left_out)
        tries_whole_backfill = bool(backfill_runs) and name not in tried_variants
        later_steps = _with_inputs(run_state, left_in_backfill, shards_left_out) if tries_whole_backfill else []
        chosen_assets = {node.asset for node in chosen_nodes}
        needs_trials = has_new_plan or name not in tried_variants
        requests.append(BuildRequest(run_state, steps, run.run_id, later_steps, chosen_assets, needs_trials))
    return requests


def _by_variant(partitions: Iterable[tuple[dg.AssetKey, str | None]]) -> _Choice:
    choice: _Choice = defaultdict(list)
    for key, partition in partitions:
        variant_name, asset = key.path
        choice[variant_name].append((asset, partition))
    return dict(choice)


def _choice_of_run(instance: dg.DagsterInstance, run: dg.DagsterRun) -> _Choice:
    """Return what the user chose for a run. It has also planned each extra step that it began."""
    planned = dagster_internals.planned_partitions(instance, run.run_id)
    if run.asset_selection:
        planned = [(key, partition) for key, partition in planned if key in run.asset_selection]
    return _by_variant(planned)


def _choice_of_backfill(context: dg.AssetExecutionContext, backfill_id: str | None) -> _Choice:
    return _by_variant(dagster_internals.partitions_of_backfill(context, backfill_id)) if backfill_id else {}


def _variants_tried_by(runs: Iterable[dg.DagsterRun]) -> set[str]:
    return {key.path[0] for run in runs if _TRIED_TAG in run.tags for key in run.asset_selection or ()}


def _nodes_by_key(run_state: RunState) -> Mapping[tuple[str, str | None], AssetPartition]:
    return {(node.asset, partition_key(*node)): node for node in run_state.plan.steps}


def _chosen_nodes(run_state: RunState, chosen: Iterable[tuple[str, str | None]]) -> list[AssetPartition]:
    """Return the nodes that Dagster's keys stand for, and refuse a key that the plan lacks."""
    nodes_by_key = _nodes_by_key(run_state)
    nodes = []
    for key in chosen:
        if key not in nodes_by_key:
            name = AssetPartition(*key).name
            raise CraftlineError(f"With these settings there is no {name}. Reload the definitions.")
        nodes.append(nodes_by_key[key])
    return nodes


def _pending_nodes(run_state: RunState, chosen: Collection[tuple[str, str | None]]) -> list[AssetPartition]:
    """Return those of the chosen partitions that the plan still has, and that are pending."""
    nodes_by_key = _nodes_by_key(run_state)
    return [nodes_by_key[key] for key in chosen if nodes_by_key.get(key) in run_state.pending]


def _shards_left_out(run_state: RunState, chosen: Iterable[tuple[str, str | None]]) -> set[str | None]:
    """Return the shards that the user passed over. They passed over none if they were offered no choice of shards."""
    shards: set[str | None] = set(run_state.plan.experiment.dataset.partitions)
    chosen_shards = {partition for asset, partition in chosen if asset in _ASSETS_FROM_SHARDS} & shards
    return shards - chosen_shards if chosen_shards else set()


def _with_inputs(
    run_state: RunState, nodes: Iterable[AssetPartition], shards_left_out: Collection[str | None]
) -> list[Step]:
    """Return the steps of `nodes` with the inputs that may need building, other than of the shards left out."""
    in_doubt = {step.node for step in run_state.in_doubt}

    def is_allowed(step: Step) -> bool:
        is_left_out = step.asset in _ASSETS_FROM_SHARDS and step.node.partition in shards_left_out
        return step.node in in_doubt and not is_left_out

    return run_state.with_pending_inputs(nodes, is_allowed)
