"""Offline training takes gradient steps on a dataset, and now and then checks the policy on held-out episodes.

An `OfflineTrainer` is AWR or a user's learner, and `train` runs one in the loop of `ops/algorithms/loop.py`.
`EarlyStopping` is the rule by which AWR stops before it overfits.

A *snapshot* is a copy of the weights from along the way, and the policy's *card* lists the steps at which one is kept.
The *job* holds the output folder, the saved progress and the *recipe*, which is the settings of this training.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from ops.algorithms.loop import CurvePoint, TrainingRun, keep_snapshot, resume, train_to_the_end
from ops.algorithms.offline.batches import Batch, EpisodeBuffer
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.offline.stream import EpisodeStream
from ops.evaluation.statistics import t_interval
from ops.job import Job
from ops.policies.card import PolicyCard, snapshot_file
from resources.errors import CraftlineError
from resources.store.checkpoints import SavedProgress

CURVE_POINTS = 20  # evenly spaced checks. Early stopping adds more

# These are for early stopping.
MIN_HELD_OUT_STEPS = 256  # with fewer it is off: a tiny dataset has to be memorised, which looks like overfitting
MIN_PATIENCE = 1000  # gradient steps
FIRST_CHECK = 16
CHECK_GROWTH = 1.25

Weights = dict[str, np.ndarray]


class KeptWeights(NamedTuple):
    """`KeptWeights` holds the weights to publish, and the gradient step that they are from."""

    step: int
    weights: Weights


class OfflineTrainer(Protocol):
    """An `OfflineTrainer` learns from batches of a dataset. Its gradient steps are numbered from 1."""

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        """Take one gradient step. `is_checked` says that `check` will be called right after it."""

    def check(self, step: int, validation: EpisodeBuffer) -> CurvePoint:
        """Return the metrics of training since the last check, and those on the held-out episodes."""

    def should_stop(self, step: int) -> bool:
        """Say whether to stop early, after the check at this step."""

    def weights_to_keep(self, step: int) -> KeptWeights:
        """Return the weights to publish if training ends at this step: the latest, or better ones from earlier."""

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return all that `load_state_dict` needs."""

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Bring a new trainer to the state of the one that gave these arrays."""


class TrainingResult(NamedTuple):
    """A `TrainingResult` holds what offline training ends with."""

    kept_step: int  # the one that `weights` are from
    weights: Weights
    curves: pl.DataFrame  # a row for each check
    resumed_at: int  # 0 unless it was interrupted


def train(
    job: Job[AwrRecipe],
    card: PolicyCard,
    trainer: OfflineTrainer,
    training: EpisodeStream,
    validation: EpisodeBuffer,
    more_checks: Set[int],
) -> TrainingResult:
    """Train for the recipe's steps or until an early stop, and write every snapshot but the final weights.

    `more_checks` are the steps at which to check beside the evenly spaced ones.
    """
    run = _OfflineRun(job.recipe, card, trainer, training, validation, more_checks)
    resume(job, run)
    resumed_at = run.steps
    train_to_the_end(job, run)

    kept = trainer.weights_to_keep(run.steps)
    for step, [file] in run.snapshot_files.items():
        if step >= run.steps:  # an early stop came first
            keep_snapshot(job, file, kept.weights)

    schema = {name: pl.Int64 if name == "step" else pl.Float64 for point in run.curve for name in point}
    return TrainingResult(kept.step, kept.weights, pl.DataFrame(run.curve, schema=schema), resumed_at)


class _OfflineRun(TrainingRun):
    """An `_OfflineRun` feeds an `OfflineTrainer` one batch at a time, and adds a point to the curve at each check."""

    def __init__(
        self,
        recipe: AwrRecipe,
        card: PolicyCard,
        trainer: OfflineTrainer,
        training: EpisodeStream,
        validation: EpisodeBuffer,
        more_checks: Set[int],
    ) -> None:
        self._recipe = recipe
        self._trainer = trainer
        self._training = training
        self._validation = validation

        self.total_steps = recipe.awr.steps
        earlier_snapshots = card.snapshot_steps[:-1]  # the last is the final weights
        self.snapshot_files = {step: [snapshot_file(card, number)] for number, step in enumerate(earlier_snapshots)}
        spacing = math.ceil(self.total_steps / CURVE_POINTS)
        self._checked_steps = {*range(spacing, self.total_steps, spacing), self.total_steps, *more_checks}

        self._steps = 0
        self._curve: list[CurvePoint] = []
        self._batches = self._remaining_batches()

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def curve(self) -> list[CurvePoint]:
        return self._curve

    def train_once(self) -> None:
        self._steps += 1
        step = self._steps
        is_checked = step in self._checked_steps
        self._trainer.learn(next(self._batches), step, is_checked)
        if is_checked:
            point = {"step": step, **self._trainer.check(step, self._validation)}
            self._curve.append(point)
            _require_finite(point)
            self.has_stopped_early = self._trainer.should_stop(step)

    def snapshot(self, file: str) -> Weights:
        return self._trainer.weights_to_keep(self._steps).weights

    def progress(self) -> SavedProgress:
        return SavedProgress(self._trainer.state_dict(), {"step": self._steps, "curve": self._curve})

    def restore(self, saved: SavedProgress) -> None:
        self._trainer.load_state_dict(saved.arrays)
        self._steps = saved.notes["step"]
        self._curve = saved.notes["curve"]
        self._batches = self._remaining_batches()

    def steps_in(self, saved: SavedProgress) -> int:
        return saved.notes["step"]

    def _remaining_batches(self) -> Iterator[Batch]:
        return self._training.batches(self._recipe.awr.batch_size, self._recipe.training_seed, skip=self._steps)


def _require_finite(point: CurvePoint) -> None:
    if not all(value is None or math.isfinite(value) for value in point.values()):
        raise CraftlineError(
            f"The loss is not finite at step {point['step']}. Lower awr.learning_rate.", field="awr.learning_rate"
        )


def early_stopping_checks(total_steps: int) -> set[int]:
    """Return the steps at which early stopping needs a check.

    They are ever further apart, since the best step is as likely to be the 100th as the 10,000th.
    """
    steps = set()
    step = FIRST_CHECK
    while step < total_steps:
        steps.add(step)
        step = round(step * CHECK_GROWTH)
    return steps


class EarlyStopping:
    """`EarlyStopping` keeps the best weights so far, and prefers them only if the latest are measurably worse.

    The measure is the same for every agent: the actor's loss on the held-out episodes.
    """

    def __init__(self, episodes: np.ndarray) -> None:
        """Prepare for held-out steps whose episodes have these (steps,) numbers."""
        _, self._episode_of_step = np.unique(episodes, return_inverse=True)
        self.is_overfit = False  # whether the latest weights are measurably worse than the best
        self.best_step = 0  # 0 before the first check
        self.best_weights: Weights = {}
        self._best_log_probs = np.full(len(episodes), -np.inf, np.float32)

    def check(
        self, step: int, log_probs: np.ndarray, importance: np.ndarray, current_weights: Callable[[], Weights]
    ) -> None:
        """Compare the latest actor with the best so far, by its (steps,) `log_probs` of the held-out actions.

        `importance` is each step's weight in the loss. It moves with the critic, so both actors get the latest.
        """
        if self.best_step:
            extra_loss_by_episode = np.bincount(self._episode_of_step, importance * (self._best_log_probs - log_probs))
            if extra_loss_by_episode.sum() > 0:
                interval = t_interval(extra_loss_by_episode)  # over episodes, since the steps of one are alike
                self.is_overfit = interval is not None and interval[0] > 0
                return

        self.is_overfit = False
        self.best_step = step
        self.best_weights = {name: array.copy() for name, array in current_weights().items()}
        self._best_log_probs = log_probs

    def should_stop(self, step: int) -> bool:
        """Say whether it is overfit, and has gone as long without a new best as it took to reach the last."""
        patience = max(self.best_step, MIN_PATIENCE)
        return self.is_overfit and step - self.best_step >= patience

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the rule's state, under names that start with `best/` or `stopping/`."""
        arrays = {f"best/{name}": array for name, array in self.best_weights.items()}
        arrays["stopping/log_probs"] = self._best_log_probs
        arrays["stopping/state"] = np.array([self.best_step, self.is_overfit])
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` gave, and ignore any other arrays."""
        self.best_weights = {
            name.removeprefix("best/"): array for name, array in arrays.items() if name.startswith("best/")
        }
        self._best_log_probs = arrays["stopping/log_probs"]
        best_step, is_overfit = arrays["stopping/state"]
        self.best_step = int(best_step)
        self.is_overfit = bool(is_overfit)
