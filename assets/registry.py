"""The whole graph, declared once: each asset's partitions, inputs, settings and op, from each study's module.

Raise an asset's `code_version` when its op starts to write something else for the same recipe and inputs.
"""

from collections.abc import Sequence

from assets import clip as clip_study
from assets import preferences as preferences_study
from assets import skills as skills_study
from assets.main import graph as main_study
from assets.main.partitions import Partition
from assets.settings import Experiment
from assets.spec import AssetKind, Edge

_KINDS = sorted(
    (*skills_study.KINDS, *clip_study.KINDS, *preferences_study.KINDS, *main_study.KINDS),
    key=lambda kind: kind.is_report,
)

GRAPH: dict[str, AssetKind] = {kind.name: kind for kind in _KINDS}
"""In an order that puts every asset after its inputs."""

OPS = {kind.name: (kind.op, kind.code_version) for kind in _KINDS} | {"imported_policy": ("ops.data.imports.policy", 1)}
"""Each asset's op and code version. An imported checkpoint is an artifact too, though no experiment plans it."""


def partitions_along(edge: Edge, experiment: Experiment, downstream: Partition) -> Sequence[Partition]:
    """Those of `edge.asset` that one partition of its dependant reads."""
    kind = GRAPH[edge.asset]
    if not edge.only_for(experiment, downstream) or not kind.is_used(experiment):
        return ()
    if edge.same_partition:
        return (edge.renamed(experiment, downstream),)
    return [upstream for upstream in kind.partitions(experiment) if edge.keeps(upstream, downstream)]


def report_of(experiment: Experiment) -> str:
    return next(kind.name for kind in _KINDS if kind.is_report and kind.group == experiment.study)
