"""Craftline's Python API."""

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

_MODULES = {
    **dict.fromkeys(("BadInput", "CraftlineError", "Damage"), "resources.errors"),
    **dict.fromkeys(("RunFailed", "materialize", "status"), "pipeline.commands.run"),
    "load_experiment": "pipeline.experiments",
    **dict.fromkeys(("load_labeller", "load_policy"), "pipeline.policies"),
    "results": "pipeline.commands.results",
    "run_until_decided": "pipeline.commands.deciding",
    "open_trajectories": "resources.store.trajectories",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
