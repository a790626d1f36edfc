"""The job that builds the whole graph.

An asset job can't mix partition definitions, so this one has an op for each asset, and for each player among its
partitions: a baseline need not wait for labels. An op with nothing to do is skipped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any

import dagster as dg

from assets.planner.plan import AssetPartition, inputs_of
from assets.registry import GRAPH
from assets.settings import Experiment
from assets.to_dagster import SESSION
from pipeline.orchestration.events import check_evaluations
from pipeline.orchestration.session import Session
from pipeline.orchestration.skipping import skip_after_abandoning
from resources.tracking.dagster_instance import EXPERIMENT_TAG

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
