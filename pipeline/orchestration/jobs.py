"""One Dagster job builds an experiment's whole graph. `craftline run` runs it in this process, and the UI launches it.

An asset job can't mix partition definitions, so this job is made of ops. Its first op plans the run. Then it has an op
for each asset, and for each player among an asset's partitions, so that a baseline need not wait for labels. An op
with nothing to do is skipped.

A `Step` builds one partition of an asset, which is its *node*, and a `RunState` says which steps a run has to build.
The run's *session* has them built, and each op only waits for its own. A *player* is the agent in a partition's key, as
`real` is in `real/0`. *Labels* are a model's hidden states, which are slow to make, and which only some players read. A
*variant* is one combination of the values that a sweep tries.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import dagster as dg

from assets.planner.plan import AssetPartition, Step, inputs_of
from assets.planner.run_state import Dependants, RunState
from assets.registry import GRAPH
from assets.settings import Experiment
from assets.to_dagster import RESOURCE_KEY, as_identifier
from pipeline.executors.local import Workers
from pipeline.orchestration.dagster_instance import EXPERIMENT_TAG, PROCESS_TAG, open_instance
from pipeline.orchestration.launcher import interrupted_by_terminate
from pipeline.orchestration.session import BuildRequest, PlanVariant, Session, SessionResource, VariantRun
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.home.layout import Home
from resources.models import spending
from resources.runtime.processes import this_process
from resources.runtime.progress import say

_PREPARE_OP = "prepare"
_OTHERS_OP = "build_others"
_NEARLY_FULL_BYTES = 1 << 20
_QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_in_process(run_states: Sequence[RunState], workers: Workers | None) -> None:
    """Run the job once for each variant, on the home's Dagster instance. Outcomes are left in each `RunState`."""
    home = run_states[0].home
    requests = [BuildRequest(run_state, _steps_to_run(run_state), str(uuid.uuid4())) for run_state in run_states]
    with spending.one_command():
        for request in requests:
            if request.run_state.plan.experiment.execution.token_cap:
                spending.share_the_commands_cap(home.store.spending, request.dagster_run_id)

    with _explaining_database_errors(home), closing(Session(home, workers)) as session:
        session.begin(requests)  # before the runs, so that bad input leaves no failed run behind
        with open_instance(home) as instance:
            for request in requests:
                if len(requests) > 1:
                    say(f"{request.run_state.plan.experiment.name}:")
                with interrupted_by_terminate(instance, request.dagster_run_id):
                    _execute_job(request, session, instance)


def _execute_job(request: BuildRequest, session: Session, instance: dg.DagsterInstance) -> None:
    """Run one variant's job. A step's failure raises nothing, but an interruption or a crash does."""
    resource = dg.ResourceDefinition.hardcoded_resource(SessionResource(session))
    job = build_job(request.run_state.plan.experiment, {RESOURCE_KEY: resource})
    try:
        result = job.execute_in_process(
            _QUIET_RUN_CONFIG,
            instance,
            raise_on_error=False,  # raising would also stop the steps that don't depend on the one that failed
            run_id=request.dagster_run_id,
            tags={PROCESS_TAG: this_process()},
        )
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    if session.crash:
        raise session.crash

    errors = []
    for event in result.all_events:
        error = getattr(event.event_specific_data, "error", None)
        if error:
            errors.append(error)

    was_cancelled = result.dagster_run.status is dg.DagsterRunStatus.CANCELED
    if was_cancelled or any("Interrupt" in error.cls_name for error in errors):
        raise KeyboardInterrupt

    unexpected = [error for error in errors if error.cls_name != dg.Failure.__name__]
    if unexpected:
        message = unexpected[0].to_string()
        if is_disk_full(Exception(message)):
            raise DiskFull
        raise CraftlineError(f"Dagster's run broke off. {message}")


@contextmanager
def _explaining_database_errors(home: Home) -> Iterator[None]:
    from sqlalchemy.exc import DatabaseError  # the UI's code server loads this module, and is quicker without it

    try:
        yield
    except DatabaseError as error:
        # On a full disk, SQLite often says only "disk I/O error".
        if is_disk_full(error) or shutil.disk_usage(home.root).free < _NEARLY_FULL_BYTES:
            raise DiskFull from error
        problem = f"Dagster's database can't be used ({one_line(error)}). Run `craftline reindex --fresh`."
        raise CraftlineError(problem, file=home.dagster) from error


class _OpLayout(NamedTuple):
    """An `_OpLayout` names the ops that build an experiment. Its dictionaries have them in order, inputs first."""

    upstream: dict[str, set[str]]  # the ops that each waits for
    descriptions: dict[str, str]
    dependants: Dependants[str]


def build_job(experiment: Experiment, resources: Mapping[str, object] | None = None) -> dg.JobDefinition:
    """Return the job that builds whatever the experiment lacks."""
    layout = _lay_out_ops(experiment)

    @dg.job(
        name=_job_name(experiment),
        description="Builds whatever the experiment lacks, as `craftline run` does.",
        executor_def=dg.in_process_executor,  # its ops wait, and the workers build
        tags={EXPERIMENT_TAG: experiment.name},
        resource_defs=resources,
    )
    def whole_graph() -> None:
        # Each op has one input, which fans in its own output of `prepare` and the outputs of the ops that it waits
        # for. Those ops never emit theirs. Dagster skips an op when nothing comes to a fan-in, so the op runs just if
        # `prepare` has work for it. But behind a failure, Dagster abandons it, with work or without. That matters:
        # if an op is left to be skipped behind an abandoned one, Dagster's in-process executor spins for ever.
        prepare = _define_prepare_op(experiment, layout).alias(_PREPARE_OP)
        has_work = prepare()._asdict()
        op_outputs: dict[str, Any] = {}
        for position, (name, upstream) in enumerate(layout.upstream.items()):
            op = _define_build_op(experiment, name, layout, priority=-position).alias(name)
            op_outputs[name] = op(after=[has_work[name], *(op_outputs[earlier] for earlier in sorted(upstream))])

    return whole_graph


def _lay_out_ops(experiment: Experiment) -> _OpLayout:
    kinds = [kind for kind in GRAPH.values() if kind.is_used(experiment)]
    nodes = [AssetPartition(kind.name, partition) for kind in kinds for partition in kind.partitions(experiment)]
    op_of: dict[tuple[str, str | None], str] = {node: _op_name(node) for node in nodes}

    upstream: dict[str, set[str]] = {}
    descriptions = {}
    for node, inputs in inputs_of(experiment, nodes):
        name = op_of[node]
        upstream.setdefault(name, set()).update(op_of[source] for source in inputs)
        upstream[name].discard(name)  # the links of a chain share an op
        descriptions[name] = GRAPH[node.asset].description
    upstream[_OTHERS_OP] = set()
    descriptions[_OTHERS_OP] = "What the launchpad's overrides add to the experiment."

    dependants = Dependants[str]()
    for name, earlier_ops in upstream.items():
        dependants.add(name, earlier_ops)
    return _OpLayout(upstream, descriptions, dependants)


def _define_prepare_op(experiment: Experiment, layout: _OpLayout) -> dg.OpDefinition:
    """Return the job's first op. It has an output for each other op, and emits those of the ops that have work."""

    @dg.op(
        name=f"{_job_name(experiment)}__{_PREPARE_OP}",
        description="Plans the run, and tries the environment, the template, the model and MLflow.",
        out={name: dg.Out(dg.Nothing, is_required=False) for name in layout.upstream},
        required_resource_keys={RESOURCE_KEY},
    )
    def prepare(context: dg.OpExecutionContext) -> Iterator[Any]:
        session = yield from _begun_session(context, experiment.name)
        for name in _nodes_by_op(session.variants[experiment.name], layout):
            yield dg.Output(None, name)

    return prepare


def _define_build_op(experiment: Experiment, name: str, layout: _OpLayout, priority: int) -> dg.OpDefinition:
    """Return an op that waits for its own partitions to be built, reports their checks, and fails if any failed."""

    @dg.op(
        name=f"{_job_name(experiment)}__{name}",
        description=layout.descriptions[name],
        ins={"after": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing, is_required=False),  # it only orders the ops, and is never emitted
        required_resource_keys={RESOURCE_KEY},
        tags={"dagster/priority": str(priority)},
    )
    def build(context: dg.OpExecutionContext) -> Iterator[Any]:
        session = yield from _begun_session(context, experiment.name)
        variant = session.variants[experiment.name]
        nodes_by_op = _nodes_by_op(variant, layout)
        nodes = nodes_by_op[name]
        # If this op fails, Dagster won't start those behind it, so it then answers for their partitions too.
        ops_from_here = sorted({name, *layout.dependants.behind([name])})
        nodes_from_here = [node for op in ops_from_here for node in nodes_by_op[op]]

        yield from session.build(context, variant, nodes, nodes_from_here)
        has_failed = variant.failure_among(nodes) is not None

        # A re-execution also builds the inputs that an edit has made stale, though their ops are not in it.
        selected_ops = _selected_ops(context.run) or layout.upstream
        extra_nodes = [node for op in nodes_by_op if op not in selected_ops for node in nodes_by_op[op]]
        checked_nodes = nodes_from_here if has_failed else nodes
        yield from variant.reporter.check_evaluations(context.instance, [*extra_nodes, *checked_nodes])

        failed_extras = [node for node in extra_nodes if node in variant.run_state.errors]
        failure = variant.failure_among([*failed_extras, *nodes])
        if has_failed and failure:
            raise failure

    return build


def _begun_session(context: dg.OpExecutionContext, experiment_name: str) -> Generator[Any, None, Session]:
    """Return the run's session. A run from the UI is planned by the first op that asks."""

    def make_requests(plan_variant: PlanVariant) -> list[BuildRequest]:
        run_state = plan_variant(experiment_name)
        steps = _steps_to_run(run_state, _selected_ops(context.run))
        return [BuildRequest(run_state, steps, context.run.run_id)]

    resource: SessionResource = getattr(context.resources, RESOURCE_KEY)
    return resource.begun_session(context, make_requests)


def _selected_ops(run: dg.DagsterRun) -> list[str] | None:
    """Return the ops that a re-execution is limited to, or None if the run is to build everything."""
    ops = list(run.step_keys_to_execute or ())
    if not ops or _OTHERS_OP in ops or ops == [_PREPARE_OP]:
        return None
    return ops


def _steps_to_run(run_state: RunState, selected_ops: Collection[str] | None = None) -> list[Step]:
    """Return the pending steps of these ops or of all, with their pending inputs.

    Steps that failed as the run was planned are among them, so that their ops fail too.
    """
    nodes = [*run_state.pending, *run_state.errors]
    if selected_ops is not None:
        nodes = [node for node in nodes if _op_name(node) in selected_ops]
    return run_state.with_pending_inputs(nodes)


def _nodes_by_op(variant: VariantRun, layout: _OpLayout) -> defaultdict[str, list[AssetPartition]]:
    """Group the run's steps by their op. A step that the launchpad's overrides added may have none of its own."""
    nodes_by_op = defaultdict(list)
    for step in variant.steps:
        name = _op_name(step.node)
        nodes_by_op[name if name in layout.upstream else _OTHERS_OP].append(step.node)
    return nodes_by_op


def _op_name(node: AssetPartition) -> str:
    """Return the name of the op that builds a partition, as `build_awr_policy_real` is for `awr_policy[real/0]`."""
    player = (node.partition or "").rpartition("/")[0]
    return as_identifier(f"build_{node.asset}_{player}" if player else f"build_{node.asset}")


def _job_name(experiment: Experiment) -> str:
    return as_identifier(f"run_{experiment.name}")
