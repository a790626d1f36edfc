"""The loader that `mlflow.pyfunc.load_model` calls, so that registered models need no pickle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.policies.policy import Policy, load_policy


@dataclass(frozen=True)
class PolicyModel:
    policy: Policy

    def predict(self, model_input: Any, params: Any = None) -> np.ndarray:
        """Logits, from observations or from `{"observations": ..., "hidden_states": ...}`."""
        if isinstance(model_input, dict):
            return self.policy.logits(**model_input)
        return self.policy.logits(model_input)


def _load_pyfunc(data_path: str) -> PolicyModel:
    return PolicyModel(load_policy(data_path))
