"""The job that builds the whole graph.

An asset job can't mix partition definitions, so this one asks the planner what is pending and runs a step for
each. With SLURM or the queue, one step sends them all out and follows them. A failure blocks only what depends on
it, and fails the run at the end.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import dagster as dg

from assets.registry import GRAPH
from assets.settings import Experiment
from assets.to_dagster import SESSION
from ops.checks import ChecksFailed
from pipeline.executors.executor import StepResult
from pipeline.orchestration.events import check_events, materialisation_events
from pipeline.orchestration.session import Session
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.runtime.processes import this_process
from resources.runtime.progress import say
from resources.tracking.dagster_instance import EXPERIMENT_TAG, PROCESS_TAG


def build_job(experiment: Experiment, session: dg.ResourceDefinition) -> dg.JobDefinition:
    @dg.job(
        name="run_" + re.sub(r"\W", "_", experiment.name),
        description="Builds whatever the experiment lacks, as `craftline run` does.",
        # In one process, the game is compiled once and the model is loaded once.
        executor_def=dg.in_process_executor,
        tags={EXPERIMENT_TAG: experiment.name},
        resource_defs={SESSION: session, "io_manager": dg.mem_io_manager},
    )
    def whole_graph() -> None:
        ready = dispatch(prepare())
        finished = dict.fromkeys(GRAPH, ready)
        for position, kind in enumerate(GRAPH.values()):
            if kind.name in _assets_with_ops(experiment):
                pending, build = _ops_for(kind.name, priority=-position)
                upstream = {asset: finished[asset] for asset in _waits_for(kind.name)}
                finished[kind.name] = pending(**upstream or {"ready": ready}).map(build).collect()
        finish(**finished)

    return whole_graph


def _assets_with_ops(experiment: Experiment) -> list[str]:
    """Those of the studies that it uses. An op costs time even when it has nothing to do."""
    studies = {kind.group for kind in GRAPH.values() if kind.is_used(experiment)}
    return [asset for asset, kind in GRAPH.items() if kind.group in studies]


def _waits_for(asset: str) -> list[str]:
    return [edge.asset for edge in GRAPH[asset].inputs if edge.asset != asset]


def _session(context: dg.OpExecutionContext) -> Session:
    return getattr(context.resources, SESSION)(context.job_def.tags[EXPERIMENT_TAG])


@dg.op(required_resource_keys={SESSION}, description="Tries the environment, the template, the model and MLflow.")
def prepare(context: dg.OpExecutionContext) -> int:
    session = _session(context)
    context.instance.add_run_tags(context.run.run_id, {PROCESS_TAG: this_process()})
    try:
        session.prepare(session.run_state.to_build)
    except CraftlineError as error:
        raise dg.Failure(error.message) from None
    return len(session.run_state.pending)


@dg.op(required_resource_keys={SESSION}, out=dg.Out(int), description="Sends steps to SLURM or the queue, if asked to.")
def dispatch(context: dg.OpExecutionContext, pending: int) -> Iterator[Any]:
    session = _session(context)
    execution = session.experiment.execution
    # An override in the launchpad can bring in a study that the job has no ops for.
    lacks_ops = any(not context.job_def.has_node_named(f"plan_{node.asset}") for node in session.run_state.pending)
    if execution.executor != "local" or execution.queue.enabled or lacks_ops:
        for settled in session.dispatch(list(session.run_state.pending.values()), context.run.run_id, context.log):
            yield from _build_step(context, session, settled)
    yield dg.Output(pending)


@functools.cache  # jobs in one location must share their ops
def _ops_for(asset: str, priority: int) -> tuple[dg.OpDefinition, dg.OpDefinition]:
    shared: dict[str, Any] = {"required_resource_keys": {SESSION}, "tags": {"dagster/priority": str(priority)}}
    waits_for = _waits_for(asset) or ["ready"]

    @dg.op(name=f"plan_{asset}", ins={name: dg.In() for name in waits_for}, out=dg.DynamicOut(), **shared)
    def pending(context: dg.OpExecutionContext, **_: Any) -> Iterator[dg.DynamicOutput[Any]]:
        run_state = _session(context).run_state
        steps = [
            step for node, step in run_state.pending.items() if node.asset == asset and node not in run_state.states
        ]
        if GRAPH[asset].is_chained and steps:  # mapped ops run in no set order
            yield dg.DynamicOutput(steps, mapping_key="all")
            return
        for step in steps:
            yield dg.DynamicOutput([step], mapping_key=re.sub(r"\W", "_", step.node.partition or "all"))

    @dg.op(name=f"build_{asset}", description=GRAPH[asset].description, out=dg.Out(int), **shared)
    def build(context: dg.OpExecutionContext, steps: Any) -> Iterator[Any]:
        for step in steps:
            yield from _build_step(context, _session(context), StepResult(step))
        yield dg.Output(len(steps))

    return pending, build


def _build_step(context: dg.OpExecutionContext, session: Session, settled: StepResult) -> Iterator[Any]:
    run_state, step = session.run_state, settled.step
    if blocker := run_state.blocker_of(step):
        run_state.mark_blocked(step, blocker)
        context.log.warning(f"{step.name} is blocked: {blocker}.")
        return
    try:
        materialised = session.build_and_track(settled, context.run.run_id)
    except Exception as error:
        context.log.exception(f"{step.name} failed: {error}")
        run_state.mark_failed(step, _explained(error))
        say(f"failed  {step.name}")
        if isinstance(error, ChecksFailed):
            yield from check_events(session.experiment, step, error.results)
        return
    run_state.mark_done(step, materialised.artifact, materialised.was_built)
    yield from materialisation_events(context.instance, session.experiment, step, materialised)
    session.acknowledge(materialised)
    if materialised.was_built:
        say(f"built   {step.name} in {materialised.artifact.manifest.timings.seconds:.1f} s")


def _explained(error: Exception) -> CraftlineError:
    if isinstance(error, CraftlineError):
        return error
    if is_disk_full(error):
        return DiskFull()
    file = error.filename if isinstance(error, OSError) else None
    return CraftlineError(f"{one_line(error)}. The traceback is in the run's log, in `craftline ui`.", file=file)


@dg.op(required_resource_keys={SESSION}, ins={asset: dg.In() for asset in GRAPH}, description="Fails if a step did.")
def finish(context: dg.OpExecutionContext, **_: Any) -> None:
    if errors := _session(context).run_state.errors:
        raise dg.Failure("\n".join(f"{node.name}: {error.message}" for node, error in errors.items()))
