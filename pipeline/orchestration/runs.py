"""From a Dagster run, with its choice of ops, assets and partitions, to the planner's steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import dagster as dg

from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.registry import GRAPH, assets_after
from assets.to_dagster import partition_key
from pipeline.orchestration.events import ALREADY_REPORTED, check_evaluations, check_outcomes
from pipeline.orchestration.jobs import OTHERS, PREPARE, op_name
from pipeline.orchestration.session import Request, Session, Variant
from resources.errors import CraftlineError

_BACKFILL, _PARTITION = "dagster/backfill", "dagster/partition"
_RANGE = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


class Run:
    """The resource of every op and asset. The first to ask has the run planned, unless the session has begun."""

    def __init__(self, session: Session, plan: Callable[[str], RunState] | None = None) -> None:
        self.session, self._plan = session, plan
        self._refusal: Exception | None = None

    def _begin(self, requests: Callable[[Callable[[str], RunState]], list[Request]]) -> None:
        """What is refused once is refused to every step, or the next would go on without its preflight."""
        if plan := self._plan:
            self._plan = None
            try:
                with explained():
                    self.session.begin(requests(plan))
            except Exception as error:  # noqa: BLE001 - it is raised below
                self._refusal = error
        if self._refusal:
            raise self._refusal

    def begin_job(self, context: dg.OpExecutionContext, name: str) -> Variant:
        def requests(plan: Callable[[str], RunState]) -> list[Request]:
            run_state = plan(name)
            return [Request(run_state, steps_of_job(run_state, _chosen_ops(context.run)), context.run.run_id)]

        self._begin(requests)
        return self.session.variants[name]

    def materialise(
        self, context: dg.AssetExecutionContext
    ) -> Iterator[dg.AssetMaterialization | dg.MaterializeResult[None] | dg.AssetCheckResult | dg.AssetCheckEvaluation]:
        """The body of every Dagster asset."""
        chosen: dict[str, list[str]] = defaultdict(list)
        for key in context.run.asset_selection or [context.asset_key]:
            chosen[key.path[0]].append(key.path[1])
        self._begin(lambda plan: [_request(context, plan(name), own) for name, own in sorted(chosen.items())])
        name, asset = context.asset_key.path
        variant, later = self.session.variants[name], assets_after(asset)
        own = [step.node for step in variant.steps if step.asset == asset]
        after = [step.node for step in variant.steps if step.asset in later]
        yield from self.session.build(context.op_execution_context, name, own, after)
        selected = {key.name for key in context.selected_asset_check_keys}
        for check, passed, description in check_outcomes(variant.reporter.checks[asset]):
            if check in selected:
                yield dg.AssetCheckResult(check_name=check, passed=passed, description=description)
        if failure := self.session.failure_of(name, own):
            yield from check_evaluations(context.instance, name, variant.reporter.checks, after)
            raise failure
        yield dg.MaterializeResult(metadata=ALREADY_REPORTED)


@contextmanager
def explained() -> Iterator[None]:
    """A mistake fails the step or the tick with the message that the command line would give."""
    try:
        yield
    except CraftlineError as error:
        raise dg.Failure(error.message) from None


def steps_of_job(run_state: RunState, ops: Sequence[str] = ()) -> list[Step]:
    """With what has failed already, so that its op does too."""
    nodes = [node for node in (*run_state.pending, *run_state.errors) if not ops or op_name(*node) in ops]
    return run_state.with_pending_inputs(nodes)


def _chosen_ops(run: dg.DagsterRun) -> list[str]:
    """Empty for all. A re-execution has only some."""
    ops = list(run.step_keys_to_execute or ())
    return [] if OTHERS in ops or ops == [PREPARE] else ops


def _request(context: dg.AssetExecutionContext, run_state: RunState, assets: Sequence[str]) -> Request:
    tags, steps = context.run.tags, run_state.plan.steps
    nodes = [node for asset in assets for node in _chosen_nodes(run_state, asset, tags)]
    from_shards = {"trajectories", "imported"}
    reached: set[AssetPartition] = set()
    for node, step in steps.items():
        if node.asset in from_shards or any(own in reached for own, _ in step.inputs):
            reached.add(node)

    def comes_too(step: Step) -> bool:
        """A chain's earlier links, and what no choice of shards in a backfill leads to, such as the references."""
        is_link = GRAPH[step.asset].is_chained and step.asset in assets
        return is_link or (_BACKFILL in tags and bool(reached) and step.node not in reached)

    later = _later_in_backfill(context, run_state)
    return Request(run_state, run_state.with_pending_inputs(nodes, comes_too), context.run.run_id, later)


def _chosen_nodes(run_state: RunState, asset: str, tags: Mapping[str, str]) -> list[AssetPartition]:
    nodes = [node for node in run_state.plan.steps if node.asset == asset]
    keys = [partition_key(*node) for node in nodes]
    if keys == [None]:
        return nodes
    first, last = (tags.get(tag, tags.get(_PARTITION)) for tag in _RANGE)
    if missing := [key for key in (first, last) if key not in keys]:
        name = AssetPartition(asset, missing[0]).name
        raise CraftlineError(f"With these settings there is no {name}. Reload the definitions.")
    return nodes[keys.index(first) : keys.index(last) + 1]


def _later_in_backfill(context: dg.AssetExecutionContext, run_state: RunState) -> list[Step]:
    """The first run of a backfill has the preflight for all."""
    if (backfill_id := context.run.tags.get(_BACKFILL)) is None:
        return []
    finished = dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS], tags={_BACKFILL: backfill_id})
    if context.instance.get_runs_count(finished) or not (backfill := context.instance.get_backfill(backfill_id)):
        return []
    assets = {key.path[1] for key in backfill.asset_selection or () if key.path[0] == run_state.plan.experiment.name}
    return [step for step in run_state.to_build if step.asset in assets]
