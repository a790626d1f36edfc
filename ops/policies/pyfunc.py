"""`mlflow.pyfunc.load_model` loads a registered policy through this module, so that none needs a pickle."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.policies.policy import Policy


@dataclass(frozen=True)
class PolicyModel:
    """A `PolicyModel` gives a policy the `predict` method that MLflow expects."""

    policy: Policy

    def predict(self, model_input: Any, params: Any = None) -> np.ndarray:
        """Return the logits of observations, or of `{"observations": ..., "hidden_states": ...}`."""
        if isinstance(model_input, dict):
            return self.policy.logits(**model_input)
        return self.policy.logits(model_input)


def _load_pyfunc(data_path: str) -> PolicyModel:
    """Load the checkpoint in a folder. MLflow calls this function by its name."""
    # Registered models hold this module's name, which makes it an entry point: it may call the API above it.
    load_policy = pkgutil.resolve_name("pipeline:load_policy")
    return PolicyModel(load_policy(data_path))
