"""The loader that `mlflow.pyfunc.load_model` calls, so that registered models need no pickle."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.policies.policy import Policy


@dataclass(frozen=True)
class PolicyModel:
    policy: Policy

    def predict(self, model_input: Any, params: Any = None) -> np.ndarray:
        """Logits, from observations or from `{"observations": ..., "hidden_states": ...}`."""
        if isinstance(model_input, dict):
            return self.policy.logits(**model_input)
        return self.policy.logits(model_input)


def _load_pyfunc(data_path: str) -> PolicyModel:
    # Registered models hold this module's name, which makes it an entry point: it may call the API above it.
    return PolicyModel(pkgutil.resolve_name("pipeline:load_policy")(data_path))
