"""The one replay buffer keeps the latest rows of experience. A subclass draws by priority (Schaul et al., 2016)."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Rows = TypeVar("Rows", bound=tuple[Any, ...])  # a named tuple of arrays that share their first axis

MIN_LOSS = 1e-6  # so that a row with no loss can still be drawn


class Transition(NamedTuple):
    """A `Transition` holds what SAC and Rainbow learn from, with a row for each step. Arrays are NumPy's or JAX's."""

    observations: Any
    actions: Any
    rewards: Any  # discounted and summed, if it spans several steps
    discounts: Any  # of the next observation's value; 0 after a termination
    next_observations: Any  # the episode's last one, where it ended


class ReplayBuffer(Generic[Rows]):
    """A `ReplayBuffer` keeps the last `capacity` rows, with the types and shapes of the `example` batch."""

    def __init__(self, capacity: int, example: Rows) -> None:
        self.capacity = capacity
        self.added = 0  # rows so far, including those that have been overwritten
        self._rows_type: Any = type(example)
        empty_columns = [np.zeros((capacity, *column.shape[1:]), column.dtype) for column in example]
        self.columns: Rows = self._rows_type(*empty_columns)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, rows: np.ndarray | slice) -> Rows:
        """Return these rows of every column. As in NumPy, a slice gives views, which can be written to."""
        return self._rows_type(*(column[rows] for column in self.columns))

    def add(self, batch: Rows) -> np.ndarray:
        """Write a batch over the oldest rows, and return the numbers of the rows that it took."""
        rows = (self.added + np.arange(len(batch[0]))) % self.capacity
        self.added += len(rows)
        for column, new_values in zip(self.columns, batch, strict=True):
            column[rows] = new_values
        return rows

    def clear(self) -> None:
        """Forget every row, so that the next batch is written at the start."""
        self.added = 0


class PrioritisedReplayBuffer(ReplayBuffer[Rows]):
    """A `PrioritisedReplayBuffer` draws a row in proportion to its priority: its last loss, raised to `exponent`."""

    def __init__(self, capacity: int, example: Rows, exponent: float) -> None:
        super().__init__(capacity, example)
        self._exponent = exponent
        self.priorities = np.zeros(capacity)
        self.highest_priority = 1.0  # so far

    def add(self, batch: Rows) -> np.ndarray:
        """Add a batch with the highest priority so far, so that it is soon drawn, and return its rows' numbers."""
        rows = super().add(batch)
        self.priorities[rows] = self.highest_priority
        return rows

    def sample(self, size: int, generator: np.random.Generator, importance: float) -> tuple[np.ndarray, np.ndarray]:
        """Draw (size,) row numbers, and return them with the (size,) weights that make up for their odds.

        `importance` is the paper's β. At 0 every weight is 1, and at 1 the weights undo the priorities.
        """
        # The total priority is cut into `size` equal parts, and one row is drawn from each.
        cumulative = np.cumsum(self.priorities[: len(self)])
        draws = (np.arange(size) + generator.random(size)) / size * cumulative[-1]
        rows = np.searchsorted(cumulative, draws)

        priorities = self.priorities[rows]
        weights = (priorities / priorities.min()) ** -importance
        return rows, weights.astype(np.float32)

    def prioritise(self, rows: np.ndarray, losses: np.ndarray) -> None:
        """Set the priorities of these rows from their latest losses."""
        self.priorities[rows] = (losses.astype(float) + MIN_LOSS) ** self._exponent
        self.highest_priority = max(self.highest_priority, self.priorities[rows].max())
