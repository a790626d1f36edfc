"""Every study's assets, as Dagster sees them. `assets.registry` declares them, and names the op of each."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import dagster as dg

from assets.keys import asset_key, partitions_of
from assets.planner.plan import Slot
from assets.registry import GRAPH, partitions_along
from assets.settings import Experiment
from assets.spec import AssetKind, Edge
from ops.validation.checks import CHECKS, ChecksFailed
from pipeline.orchestration.session import SESSION, Session
from resources.errors import CraftlineError
from resources.store.manifest import CheckResult
from resources.tracking.dagster_instance import THIS_MACHINE


def build_assets(experiment: Experiment) -> list[dg.AssetsDefinition]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)  # checks with partitions
        return [_asset(experiment, kind) for kind in GRAPH.values() if kind.is_used(experiment)]


def _asset(experiment: Experiment, kind: AssetKind) -> dg.AssetsDefinition:
    key = asset_key(experiment, kind.name)
    partitions = partitions_of(experiment, kind.name)
    checks = [
        dg.AssetCheckSpec(
            check.name, asset=key, description=check.description, blocking=True, partitions_def=partitions
        )
        for check in CHECKS.get(kind.name, ())
    ]

    @dg.asset(
        key=key,
        description=kind.description,
        group_name=kind.group,
        partitions_def=partitions,
        deps=[dependency for edge in kind.inputs if (dependency := _dependency(experiment, kind, edge))],
        check_specs=checks,
        required_resource_keys={SESSION},
        output_required=False,
        pool=THIS_MACHINE if experiment.execution.place_of(kind.name) == "here" else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        session: Session = getattr(context.resources, SESSION)(experiment.name)
        slot = Slot(kind.name, context.partition_key if partitions else None)
        if (step := session.agenda.plan.steps.get(slot)) is None:
            raise dg.Failure(f"With these settings there is no {slot.name}. Reload the definitions.")
        # Dagster starts a chain's partitions in any order, so each sees to those before it. It comes last itself.
        earlier = [session.agenda.plan.steps[own] for own, _ in step.inputs if own.asset == kind.name]
        try:
            for settled in session.dispatch([*earlier, step], context.run.run_id, context.log):
                realised = session.realise(settled, context.run.run_id)
        except ChecksFailed as error:
            yield from _check_results(error.results)
            raise dg.Failure(error.message) from None
        except CraftlineError as error:
            raise dg.Failure(f"{slot.name}: {error.message}") from None
        yield dg.MaterializeResult(
            metadata=realised.metadata,
            data_version=dg.DataVersion(step.fingerprint),
            check_results=_check_results(realised.artifact.manifest.checks),
        )
        session.acknowledge(realised)

    return materialise


def _check_results(results: Sequence[CheckResult]) -> list[dg.AssetCheckResult]:
    return [dg.AssetCheckResult(check_name=r.name, passed=not r.problem, description=r.problem) for r in results]


def _dependency(experiment: Experiment, kind: AssetKind, edge: Edge) -> dg.AssetDep | None:
    feeds: dict[str | None, list[str | None]] = defaultdict(list)
    for downstream in kind.partitions(experiment):
        for upstream in partitions_along(edge, experiment, downstream):
            feeds[upstream].append(downstream)
    if not feeds or edge.asset == kind.name:  # Dagster lets only time windows depend on their own asset
        return None
    mapping = None
    if partitions_of(experiment, kind.name) and partitions_of(experiment, edge.asset):
        mapping = dg.StaticPartitionMapping({str(up): list(map(str, down)) for up, down in feeds.items()})
    return dg.AssetDep(asset_key(experiment, edge.asset), partition_mapping=mapping)
