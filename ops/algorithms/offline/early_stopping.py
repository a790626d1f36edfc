"""Stopping before AWR overfits, by one rule for every arm: the actor's loss on the held-out episodes."""

from collections.abc import Callable, Mapping

import numpy as np

from ops.evaluation.statistics import t_interval

Weights = dict[str, np.ndarray]

MIN_HELD_OUT_STEPS = 256  # a tiny dataset has to be learned by heart, which a few steps would call overfitting
MIN_PATIENCE = 1000  # gradient steps
CHECK_GROWTH, FIRST_CHECK = 1.25, 16


def check_steps(total: int) -> set[int]:
    """Ever further apart, since the best step is as likely to be the 100th as the 10,000th."""
    steps, step = set(), FIRST_CHECK
    while step < total:
        steps.add(step)
        step = round(step * CHECK_GROWTH)
    return steps


class EarlyStopping:
    """Keeps the best weights so far, and prefers them to the latest only if those are measurably worse."""

    def __init__(self, episodes: np.ndarray) -> None:
        """`episodes` numbers the episode of each held-out step."""
        _, self._episodes = np.unique(episodes, return_inverse=True)
        self.best_step, self.is_overfit = 0, False
        self.best_weights: Weights = {}
        self._best_log_probs = np.full(len(episodes), -np.inf, np.float32)

    def check(self, step: int, log_probs: np.ndarray, importance: np.ndarray, weights: Callable[[], Weights]) -> None:
        """`importance` is each step's weight in the loss. It moves with the critic, so both actors get today's."""
        if self.best_step:
            excess = np.bincount(self._episodes, importance * (self._best_log_probs - log_probs))
            if excess.sum() > 0:
                interval = t_interval(excess)  # over episodes, whose steps are alike
                self.is_overfit = interval is not None and interval[0] > 0
                return
        self.best_step, self.is_overfit, self._best_log_probs = step, False, log_probs
        self.best_weights = {name: array.copy() for name, array in weights().items()}

    def should_stop(self, step: int) -> bool:
        return self.is_overfit and step - self.best_step >= max(self.best_step, MIN_PATIENCE)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {f"best/{name}": array for name, array in self.best_weights.items()} | {
            "stopping/log_probs": self._best_log_probs,
            "stopping/state": np.array([self.best_step, self.is_overfit]),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.best_weights = {
            key.removeprefix("best/"): array for key, array in state.items() if key.startswith("best/")
        }
        self._best_log_probs = state["stopping/log_probs"]
        self.best_step, self.is_overfit = int(state["stopping/state"][0]), bool(state["stopping/state"][1])
