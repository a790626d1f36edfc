"""The offline training loop: gradient steps, held-out checks, snapshots, and progress that survives a stop."""

import math
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from ops.algorithms.loop import keep_snapshot, recover_snapshots
from ops.algorithms.offline.batches import Batch, EpisodeBuffer
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.offline.stream import EpisodeStream
from ops.evaluation.statistics import t_interval
from ops.job import Job
from ops.policies.card import PolicyCard, snapshot_file
from resources.errors import CraftlineError

# Stopping before AWR overfits, by one rule for every arm: the actor's loss on the held-out episodes.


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


CURVE_POINTS = 20
PROGRESS = "training"  # the name of its checkpoint


class Training(Protocol):
    """AWR, or a user's learner."""

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None: ...

    def check(self, step: int, validation: EpisodeBuffer) -> dict[str, float | None]:
        """A point of the curve: the metrics since the last, and those on the held-out episodes."""

    def should_stop(self, step: int) -> bool: ...

    def kept(self, step: int) -> tuple[int, Weights]:
        """The weights that it would publish at this step, after the step that they are from."""

    def state_dict(self) -> dict[str, np.ndarray]: ...

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None: ...


class Trained(NamedTuple):
    kept_step: int  # the one that `weights` are from
    weights: Weights
    curves: pl.DataFrame
    resumed_at: int


def train(
    job: Job[AwrRecipe],
    card: PolicyCard,
    learner: Training,
    training: EpisodeStream,
    validation: EpisodeBuffer,
    more_checks: Set[int],
) -> Trained:
    settings = job.recipe.awr
    log_every = -(-settings.steps // CURVE_POINTS)
    checks = {*range(log_every, settings.steps, log_every), settings.steps, *more_checks}
    snapshots = {step: snapshot_file(card, number) for number, step in enumerate(card.snapshot_steps[:-1])}

    done, curve = 0, []
    saved = job.checkpoints.load(PROGRESS)
    if saved and recover_snapshots(job, [file for step, file in snapshots.items() if step <= saved.notes["step"]]):
        learner.load_state_dict(saved.arrays)
        done, curve = saved.notes["step"], saved.notes["curve"]

    batches = training.batches(settings.batch_size, job.recipe.training_seed, skip=done)
    with job.progress(settings.steps, "steps", done, lambda: curve) as advance:
        for step, batch in zip(range(done + 1, settings.steps + 1), batches, strict=False):
            learner.learn(batch, step, step in checks)
            if step in checks:
                curve.append({"step": step, **learner.check(step, validation)})
                _require_finite(curve[-1])
                if learner.should_stop(step):
                    break
            if step in snapshots:
                keep_snapshot(job, snapshots[step], learner.kept(step)[1])
            if job.checkpoints.due():
                job.checkpoints.save(PROGRESS, learner.state_dict(), step=step, curve=curve)
            advance(1)

    kept_step, weights = learner.kept(last_step := curve[-1]["step"])
    for file in (file for step, file in snapshots.items() if step >= last_step):  # they come after an early stop
        keep_snapshot(job, file, weights)
    schema = {name: pl.Int64 if name == "step" else pl.Float64 for point in curve for name in point}
    return Trained(kept_step, weights, pl.DataFrame(curve, schema=schema), done)


def _require_finite(point: dict[str, float | None]) -> None:
    if not all(value is None or math.isfinite(value) for value in point.values()):
        raise CraftlineError(
            f"The loss is not finite at step {point['step']}. Lower awr.learning_rate.", field="awr.learning_rate"
        )
