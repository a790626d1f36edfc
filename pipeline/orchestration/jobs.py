"""The job that builds the whole graph.

An asset job can't mix partition definitions, so this one has an op for each asset, and for each player among its
partitions: a baseline need not wait for labels. An op with nothing to do is skipped.
"""

import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from typing import Any

import dagster as dg
import sqlalchemy.exc

from assets.planner.plan import AssetPartition, Step, inputs_of
from assets.planner.run_state import RunState
from assets.registry import GRAPH, assets_after
from assets.settings import Experiment
from assets.to_dagster import SESSION, partition_key
from pipeline.orchestration.dagster_instance import EXPERIMENT_TAG, PROCESS_TAG, open_instance
from pipeline.orchestration.launcher import obeying_terminate
from pipeline.orchestration.reporter import ALREADY_REPORTED, check_evaluations, check_outcomes
from pipeline.orchestration.session import Request, Session, Variant
from pipeline.orchestration.skipping import skip_after_abandoning
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.home.layout import Home
from resources.runtime.processes import this_process
from resources.runtime.progress import say

PREPARE, OTHERS = "prepare", "build_others"
_READY = "ready"


def op_name(asset: str, partition: str | None) -> str:
    player = (partition or "").rpartition("/")[0]
    return _as_name("_".join(filter(None, ["build", asset, player])))


def job_name(experiment: Experiment) -> str:
    return _as_name(f"run_{experiment.name}")


def _as_name(text: str) -> str:
    return re.sub(r"\W", "_", text)


def build_job(experiment: Experiment, resources: Mapping[str, object] | None = None) -> dg.JobDefinition:
    skip_after_abandoning()
    upstream, descriptions = _ops_of(experiment)

    @dg.job(
        name=job_name(experiment),
        description="Builds whatever the experiment lacks, as `craftline run` does.",
        executor_def=dg.in_process_executor,  # its ops wait, and the workers build
        tags={EXPERIMENT_TAG: experiment.name},
        resource_defs=resources,
    )
    def whole_graph() -> None:
        outputs = _prepare_op(experiment, upstream.keys()).alias(PREPARE)()._asdict()
        done: dict[str, Any] = {}
        for position, name in enumerate(upstream):
            op = _build_op(experiment, name, descriptions[name], upstream, priority=-position)
            # As one input, or a step that had nothing to do would have all after it skipped.
            after = [outputs[_READY], *(done[before] for before in sorted(upstream[name]))]
            done[name] = op.alias(name)(is_pending=outputs[name], after=after)

    return whole_graph


def _ops_of(experiment: Experiment) -> tuple[dict[str, set[str]], dict[str, str]]:
    """In order, each with those that it waits for, and then each with its description."""
    kinds = [kind for kind in GRAPH.values() if kind.is_used(experiment)]
    nodes = [AssetPartition(kind.name, partition) for kind in kinds for partition in kind.partitions(experiment)]
    names: dict[tuple[str, str | None], str] = {node: op_name(*node) for node in nodes}
    upstream: dict[str, set[str]] = defaultdict(set)
    for node, inputs in inputs_of(experiment, nodes):
        upstream[names[node]] |= set(map(names.__getitem__, inputs)) - {names[node]}
    descriptions = {name: GRAPH[asset].description for (asset, _), name in names.items()}
    return {**upstream, OTHERS: set()}, descriptions | {OTHERS: "What the launchpad's overrides add to the experiment."}


def _steps_by_op(context: dg.OpExecutionContext, name: str, ops: Set[str]) -> dict[str, list[AssetPartition]]:
    nodes = defaultdict(list)
    for step in getattr(context.resources, SESSION).begin_job(context, name).steps:
        nodes[own if (own := op_name(*step.node)) in ops else OTHERS].append(step.node)
    return nodes


def _prepare_op(experiment: Experiment, ops: Set[str]) -> dg.OpDefinition:
    @dg.op(
        name=f"{job_name(experiment)}__{PREPARE}",
        description="Plans the run, and tries the environment, the template, the model and MLflow.",
        out={name: dg.Out(dg.Nothing, is_required=False) for name in (_READY, *ops)},
        required_resource_keys={SESSION},
    )
    def prepare(context: dg.OpExecutionContext) -> Iterator[dg.Output[None]]:
        for name in (_READY, *_steps_by_op(context, experiment.name, ops)):
            yield dg.Output(None, name)

    return prepare


def _build_op(
    experiment: Experiment, name: str, description: str, upstream: Mapping[str, Set[str]], priority: int
) -> dg.OpDefinition:
    @dg.op(
        name=f"{job_name(experiment)}__{name}",
        description=description,
        ins={"is_pending": dg.In(dg.Nothing), "after": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing),
        required_resource_keys={SESSION},
        tags={"dagster/priority": str(priority)},
    )
    def build(context: dg.OpExecutionContext) -> Iterator[Any]:
        nodes, behind = _steps_by_op(context, experiment.name, upstream.keys()), {name}
        for later, waits_for in upstream.items():
            behind |= {later} if waits_for & behind else set()
        session: Session = getattr(context.resources, SESSION).session
        after = [node for later in sorted(behind) for node in nodes[later]]
        yield from session.build(context, experiment.name, nodes[name], after)
        failure = session.failure_of(experiment.name, nodes[name])
        checks = session.variants[experiment.name].reporter.checks
        yield from check_evaluations(context.instance, experiment.name, checks, after if failure else nodes[name])
        if failure:
            raise failure
        yield dg.Output(None)

    return build


# From a Dagster run, with its choice of ops, assets and partitions, to the planner's steps.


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


# Running the whole-graph job in this process, on the home's Dagster instance.


NEARLY_FULL_BYTES = 1 << 20
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_in_process(run_states: Sequence[RunState]) -> None:
    """A run for each variant. Outcomes are recorded in its `RunState`."""
    home = run_states[0].home
    requests = [Request(run_state, steps_of_job(run_state), str(uuid.uuid4())) for run_state in run_states]
    with _explaining_the_database(home), closing(Session(home)) as session:
        session.begin(requests)  # before the runs, so that bad input leaves no failed run behind
        with open_instance(home) as instance:
            for request in requests:
                if len(requests) > 1:
                    say(f"{request.run_state.plan.experiment.name}:")
                with obeying_terminate(instance, request.run_id):
                    _execute(request, session, instance)


def _execute(request: Request, session: Session, instance: dg.DagsterInstance) -> None:
    resource = dg.ResourceDefinition.hardcoded_resource(Run(session))
    job, tags = build_job(request.run_state.plan.experiment, {SESSION: resource}), {PROCESS_TAG: this_process()}
    try:
        # Raising on an error would also stop the steps that don't depend on it.
        result = job.execute_in_process(_QUIET, instance, raise_on_error=False, run_id=request.run_id, tags=tags)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    errors = [error for event in result.all_events if (error := getattr(event.event_specific_data, "error", None))]
    if session.crash:
        raise session.crash
    if result.dagster_run.status is dg.DagsterRunStatus.CANCELED or any("Interrupt" in e.cls_name for e in errors):
        raise KeyboardInterrupt
    if unexpected := [error for error in errors if error.cls_name != dg.Failure.__name__]:
        message = unexpected[0].to_string()
        raise DiskFull() if is_disk_full(Exception(message)) else CraftlineError(f"Dagster's run broke off. {message}")


@contextmanager
def _explaining_the_database(home: Home) -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.DatabaseError as error:
        # SQLite often says only "disk I/O error".
        if is_disk_full(error) or shutil.disk_usage(home.root).free < NEARLY_FULL_BYTES:
            raise DiskFull from error
        problem = f"Dagster's database can't be used ({one_line(error)}). Run `craftline reindex --fresh`."
        raise CraftlineError(problem, file=home.dagster) from error
