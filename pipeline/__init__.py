"""Craftline's Python API is the names in `__all__`. Each is imported on first use, so that commands start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.commands.bundles.packing import bundle
    from pipeline.commands.compare import compare
    from pipeline.commands.deciding import run_until_decided
    from pipeline.commands.methods import methods
    from pipeline.commands.paper import paper_table
    from pipeline.commands.plots import plots
    from pipeline.commands.results import results
    from pipeline.commands.run import RunFailed, materialize, status
    from pipeline.commands.runs import runs
    from pipeline.experiments import load_experiment
    from pipeline.policies import load_labeller, load_policy
    from resources.errors import BadInput, CraftlineError, Damage
    from resources.store.trajectories import open_trajectories

__all__ = [
    "BadInput",
    "CraftlineError",
    "Damage",
    "RunFailed",
    "bundle",
    "compare",
    "load_experiment",
    "load_labeller",
    "load_policy",
    "materialize",
    "methods",
    "open_trajectories",
    "paper_table",
    "plots",
    "results",
    "run_until_decided",
    "runs",
    "status",
]

_MODULE_BY_NAME = {
    "BadInput": "resources.errors",
    "CraftlineError": "resources.errors",
    "Damage": "resources.errors",
    "RunFailed": "pipeline.commands.run",
    "bundle": "pipeline.commands.bundles.packing",
    "compare": "pipeline.commands.compare",
    "load_experiment": "pipeline.experiments",
    "load_labeller": "pipeline.policies",
    "load_policy": "pipeline.policies",
    "materialize": "pipeline.commands.run",
    "methods": "pipeline.commands.methods",
    "open_trajectories": "resources.store.trajectories",
    "paper_table": "pipeline.commands.paper",
    "plots": "pipeline.commands.plots",
    "results": "pipeline.commands.results",
    "run_until_decided": "pipeline.commands.deciding",
    "runs": "pipeline.commands.runs",
    "status": "pipeline.commands.run",
}


def __getattr__(name: str) -> Any:
    """Import one of the API's names from the module that defines it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
