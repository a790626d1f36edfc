"""Craftline's Python API is the names in `__all__`. Each is imported on first use, so that commands start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.commands.deciding import run_until_decided
    from pipeline.commands.results import results
    from pipeline.commands.run import RunFailed, materialize, status
    from pipeline.experiments import load_experiment
    from pipeline.policies import load_labeller, load_policy
    from resources.errors import BadInput, CraftlineError, Damage
    from resources.store.trajectories import open_trajectories

__all__ = [
    "BadInput",
    "CraftlineError",
    "Damage",
    "RunFailed",
    "load_experiment",
    "load_labeller",
    "load_policy",
    "materialize",
    "open_trajectories",
    "results",
    "run_until_decided",
    "status",
]

_MODULE_BY_NAME = {
    "BadInput": "resources.errors",
    "CraftlineError": "resources.errors",
    "Damage": "resources.errors",
    "RunFailed": "pipeline.commands.run",
    "load_experiment": "pipeline.experiments",
    "load_labeller": "pipeline.policies",
    "load_policy": "pipeline.policies",
    "materialize": "pipeline.commands.run",
    "open_trajectories": "resources.store.trajectories",
    "results": "pipeline.commands.results",
    "run_until_decided": "pipeline.commands.deciding",
    "status": "pipeline.commands.run",
}


def __getattr__(name: str) -> Any:
    """Import one of the API's names from the module that defines it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
