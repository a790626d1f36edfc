"""Advantage-weighted regression (Peng et al., 2019), on a fixed dataset.

`AwrLearner.learn` is one pass of the paper's Algorithm 1: the value network regresses on the critic's targets, and the
actor copies the dataset's actions with weights exp(advantage / beta). Behaviour cloning is the same with every weight
1. `training` repeats it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ops.algorithms.offline.batches import Batch, Inputs
from ops.algorithms.offline.critics import CRITICS
from ops.algorithms.offline.diagnostics import Assessment
from ops.algorithms.offline.seen_columns import MOMENTS, SeenColumns
from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.torch_network import OfflineNetwork

MIN_BETA = 1e-8
_HELPERS = "helpers"  # the critic's own towers, in the network


class AwrLearner:
    def __init__(
        self,
        network: OfflineNetwork,
        settings: TrainingSettings,
        weighted: bool,
        device: torch.device,
        *,
        sparse: bool = False,
    ) -> None:
        """`sparse` says that observations will come as `SparseRows`."""
        self.network = network.to(device)
        self._settings, self._weighted, self.device = settings, weighted, device
        self._critic = CRITICS[settings.critic](network, settings, self._on_device).to(device)
        network.add_module(_HELPERS, self._critic)
        self._seen = SeenColumns(network) if sparse else None
        self._optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)

    def learn(self, batch: Batch) -> Assessment:
        with torch.no_grad():
            self._critic.prepare(batch)
        assessment = self.assess(batch)
        actor_loss = -(assessment.weights * assessment.log_probs).mean()
        self._descend(actor_loss + self._critic.loss(batch, assessment.advantages))
        return assessment

    def clone(self, batch: Batch) -> None:
        """A step of the actor alone, with every weight 1."""
        self._descend(-self._log_probs(self._on_device(batch.inputs), batch).mean())

    def assess(self, batch: Batch) -> Assessment:
        with torch.no_grad():
            targets = self._critic.targets(batch)  # first, since it may admit columns
        inputs = self._on_device(batch.inputs)
        advantages = targets - self.network.values(*inputs)
        return Assessment(self._log_probs(inputs, batch), targets, advantages, *self.weigh(advantages.detach()))

    def weigh(self, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's weight, and whether it was clipped."""
        if not self._weighted:
            return torch.ones_like(advantages), torch.zeros_like(advantages)
        if (beta := self._settings.beta) == "auto":
            # Centred as well, or a critic that has yet to reach the returns' level would clip every weight.
            spread, mean = torch.std_mean(advantages, correction=0)
            exponents = (advantages - mean) / (spread + MIN_BETA)
        else:
            exponents = advantages / beta
        limit = math.log(self._settings.max_weight)
        return exponents.clamp(max=limit).exp(), (exponents > limit).float()

    def weights(self) -> dict[str, np.ndarray]:
        """Those of the dense network."""
        return {name: self._dense(name, t) for name, t in self.network.state_dict().items() if _HELPERS not in name}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Everything that `load_state_dict` needs."""
        return {name: self._dense(name, tensor) for name, tensor in self.network.state_dict().items()} | {
            f"adam/{number}/{kind}": self._dense(name, tensor, kind)
            for number, (name, parameter) in enumerate(self.network.named_parameters())
            for kind, tensor in self._optimiser.state.get(parameter, {}).items()
        }

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        names = [name for name, _ in self.network.named_parameters()]
        if self._seen:
            for name, layer in self._seen.layers.items():
                layer.start = torch.tensor(arrays[name], device=self.device)
            keys = [f"adam/{names.index(name)}/{kind}" for name in self._seen.layers for kind in MOMENTS]
            moments = [arrays[key] for key in keys if key in arrays]  # a frozen copy has none
            self._seen.admit(np.flatnonzero(np.any(moments, axis=(0, 1))), self._optimiser)
        self.network.load_state_dict({name: self._held(name, arrays[name]) for name in self.network.state_dict()})
        state = self._optimiser.state_dict()
        for key, array in arrays.items():
            if key.startswith("adam/"):
                _, number, kind = key.split("/")
                state["state"].setdefault(int(number), {})[kind] = self._held(names[int(number)], array)
        self._optimiser.load_state_dict(state)

    def _log_probs(self, inputs: tuple[Any, Tensor | None], batch: Batch) -> Tensor:
        return self.network.logits(*inputs).log_softmax(dim=1).gather(1, self._tensor(batch.actions)[:, None])[:, 0]

    def _descend(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    def _dense(self, name: str, tensor: Tensor, moment: str | None = None) -> np.ndarray:
        if self._seen and name in self._seen.layers and tensor.ndim:
            start = self._seen.layers[name].start
            tensor = self._seen.widen(tensor, torch.zeros_like(start) if moment else start)
        return tensor.cpu().numpy()

    def _held(self, name: str, array: np.ndarray) -> Tensor:
        """The reverse of `_dense`."""
        tensor = torch.tensor(array)
        return self._seen.narrow(tensor) if self._seen and name in self._seen.layers and tensor.ndim else tensor

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _on_device(self, inputs: Inputs) -> tuple[Any, Tensor | None]:
        labels = None if inputs.labels is None else self._tensor(inputs.labels)
        if isinstance(inputs.observations, np.ndarray):
            return self._tensor(inputs.observations), labels
        assert self._seen, "sparse observations need a sparse learner"
        self._seen.admit(inputs.observations.columns, self._optimiser)
        return self._seen.bags(inputs.observations), labels
