"""Advantage-weighted regression. Behaviour cloning is the same with every weight 1."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ops.offline.buffer import Batch, Inputs
from ops.offline.diagnostics import Assessment
from ops.offline.network import OfflineNetwork
from ops.offline.settings import TrainingSettings


class AwrLearner:
    def __init__(
        self, network: OfflineNetwork, settings: TrainingSettings, weighted: bool, device: torch.device
    ) -> None:
        self.network = network.to(device)
        self._settings, self._weighted, self._device = settings, weighted, device
        self._optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)

    def learn(self, batch: Batch) -> Assessment:
        assessment = self.assess(batch)
        actor_loss = -(assessment.weights * assessment.log_probs).mean()
        critic_loss = 0.5 * assessment.advantages.square().mean()
        self._optimiser.zero_grad()
        (actor_loss + critic_loss).backward()
        self._optimiser.step()
        return assessment

    def assess(self, batch: Batch) -> Assessment:
        inputs, targets = self._on_device(batch.inputs), self._targets(batch)
        advantages = targets - self.network.values(*inputs)
        log_probs = self.network.logits(*inputs).log_softmax(dim=1).gather(1, self._tensor(batch.actions)[:, None])
        weights, is_clipped = self._weights(advantages.detach())
        return Assessment(log_probs[:, 0], targets, advantages, weights, is_clipped)

    @torch.no_grad()
    def _targets(self, batch: Batch) -> Tensor:
        targets, discounts = self._tensor(batch.return_to_go).clone(), self._tensor(batch.bootstrap_discount)
        last_values = self.network.values(*self._on_device(batch.last_inputs))
        unfinished = discounts > 0
        targets[unfinished] += discounts[unfinished] * last_values[self._tensor(batch.last_index)]
        return targets

    def _weights(self, advantages: Tensor) -> tuple[Tensor, Tensor]:
        if not self._weighted:
            return torch.ones_like(advantages), torch.zeros_like(advantages)
        exponents, limit = advantages / self._settings.beta, math.log(self._settings.max_weight)
        return exponents.clamp(max=limit).exp(), (exponents > limit).float()

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    def arrays(self) -> dict[str, np.ndarray]:
        """Everything that `restore` needs."""
        moments = self._optimiser.state_dict()["state"]
        return self.weights() | {
            f"adam/{number}/{name}": tensor.cpu().numpy()
            for number in moments
            for name, tensor in moments[number].items()
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.network.load_state_dict({name: torch.tensor(arrays[name]) for name in self.network.state_dict()})
        state = self._optimiser.state_dict()
        for key, array in arrays.items():
            if key.startswith("adam/"):
                _, number, name = key.split("/")
                state["state"].setdefault(int(number), {})[name] = torch.tensor(array)
        self._optimiser.load_state_dict(state)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _on_device(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return self._tensor(inputs.observations), None if inputs.labels is None else self._tensor(inputs.labels)
