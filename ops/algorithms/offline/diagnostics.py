"""What is logged of the offline learner, summed over many batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Assessment(NamedTuple):
    """One value for each step of a batch."""

    log_probs: Tensor
    targets: Tensor
    advantages: Tensor  # targets minus the critic's values
    weights: Tensor
    is_clipped: Tensor


class RunningMetrics:
    """Sums of an assessment's fields and of their squares. They stay on the device until they are read."""

    def __init__(self, device: torch.device, *, with_beta: bool = False) -> None:
        """`with_beta` also gives the temperature that `auto` chose."""
        self._with_beta = with_beta
        self.sums = torch.zeros(2, 1 + len(Assessment._fields), dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, assessment: Assessment) -> None:
        columns = torch.stack([torch.ones_like(assessment.weights), *assessment], dim=1).double()
        self.sums += torch.stack([columns.sum(dim=0), columns.square().sum(dim=0)])

    def take(self) -> dict[str, float | None]:
        """The metrics since the last call. One that is undefined is None."""
        sums = self.sums.cpu().numpy()
        means, squares = (dict(zip(Assessment._fields, row[1:] / sums[0, 0], strict=True)) for row in sums)
        self.sums.zero_()
        target_variance, error_variance = (squares[name] - means[name] ** 2 for name in ("targets", "advantages"))
        has_spread = target_variance > np.finfo(np.float32).eps * squares["targets"]
        return {
            "negative_log_likelihood": float(-means["log_probs"]),
            "critic_loss": float(squares["advantages"]),
            "explained_variance": float(1 - error_variance / target_variance) if has_spread else None,
            "effective_sample_share": float(means["weights"] ** 2 / squares["weights"]) if squares["weights"] else None,
            "clipped_share": float(means["is_clipped"]),
            **({"beta": float(np.sqrt(max(error_variance, 0)))} if self._with_beta else {}),
        }
