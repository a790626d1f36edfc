"""AWR as the training loop sees it: with its running metrics, its held-out checks and its early stopping."""

from collections.abc import Mapping

import numpy as np
import torch

from ops.algorithms.offline.awr import AwrLearner
from ops.algorithms.offline.batches import Batch, EpisodeBuffer
from ops.algorithms.offline.diagnostics import Assessment, RunningMetrics
from ops.algorithms.offline.early_stopping import EarlyStopping, Weights
from ops.algorithms.offline.settings import AwrRecipe
from ops.settings import AUTO


class MonitoredAwr:
    def __init__(self, learner: AwrLearner, recipe: AwrRecipe, stopping: EarlyStopping | None) -> None:
        self._learner, self._stopping, self._values_every = learner, stopping, recipe.values_every
        self._tally = RunningMetrics(learner.device, with_beta=recipe.awr.beta == AUTO)

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        if is_checked or (step - 1) % self._values_every == 0:
            self._tally.add(self._learner.learn(batch))
        else:
            self._learner.clone(batch)

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> dict[str, float | None]:
        # As one batch, though it is computed in parts.
        whole = Assessment(*map(torch.cat, zip(*map(self._learner.assess, validation.in_order()), strict=True)))
        weights, is_clipped = self._learner.weigh(whole.advantages)
        (held_out := RunningMetrics(self._learner.device)).add(whole._replace(weights=weights, is_clipped=is_clipped))
        if self._stopping:
            self._stopping.check(step, whole.log_probs.cpu().numpy(), weights.cpu().numpy(), self._learner.weights)
        return self._tally.take() | {f"validation_{name}": value for name, value in held_out.take().items()}

    def should_stop(self, step: int) -> bool:
        return self._stopping is not None and self._stopping.should_stop(step)

    def kept(self, step: int) -> tuple[int, Weights]:
        if self._stopping and self._stopping.is_overfit:
            return self._stopping.best_step, self._stopping.best_weights
        return step, self._learner.weights()

    def state_dict(self) -> dict[str, np.ndarray]:
        stopping = self._stopping.state_dict() if self._stopping else {}
        return self._learner.state_dict() | stopping | {"tally": self._tally.sums.cpu().numpy()}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._learner.load_state_dict(arrays)
        self._tally.sums += torch.tensor(arrays["tally"], device=self._learner.device)
        if self._stopping:
            self._stopping.load_state_dict(arrays)
