"""The one replay buffer, and drawing from it by priority (Schaul et al., 2016)."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Rows = TypeVar("Rows", bound=tuple[Any, ...])


class Transition(NamedTuple):
    observations: Any
    actions: Any
    rewards: Any  # discounted and summed, if it spans several steps
    discounts: Any  # of the next observation's value; 0 after a termination
    next_observations: Any  # the episode's last one, where it ended


class ReplayBuffer(Generic[Rows]):
    """The last `capacity` rows of a named tuple of arrays, with the types and shapes of the `example` batch."""

    def __init__(self, capacity: int, example: Rows) -> None:
        self.capacity, self.added = capacity, 0
        self._tuple: Any = type(example)
        self.columns: Rows = self._tuple(*(np.zeros((capacity, *part.shape[1:]), part.dtype) for part in example))

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, rows: np.ndarray | slice) -> Rows:
        return self._tuple(*(column[rows] for column in self.columns))

    def add(self, batch: Rows) -> np.ndarray:
        """Returns the rows that it took."""
        rows = (self.added + np.arange(len(batch[0]))) % self.capacity
        self.added += len(rows)
        for column, part in zip(self.columns, batch, strict=True):
            column[rows] = part
        return rows


class PrioritisedReplayBuffer(ReplayBuffer[Rows]):
    def __init__(self, capacity: int, example: Rows, exponent: float) -> None:
        super().__init__(capacity, example)
        self._exponent = exponent
        self.priorities, self.highest = np.zeros(capacity), 1.0

    def add(self, batch: Rows) -> np.ndarray:
        self.priorities[rows := super().add(batch)] = self.highest
        return rows

    def sample(self, size: int, generator: np.random.Generator, importance: float) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and the weights that make up for how often they are drawn."""
        cumulative = np.cumsum(self.priorities[: len(self)])
        rows = np.searchsorted(cumulative, (np.arange(size) + generator.random(size)) / size * cumulative[-1])
        return rows, ((self.priorities[rows] / self.priorities[rows].min()) ** -importance).astype(np.float32)

    def prioritise(self, rows: np.ndarray, losses: np.ndarray) -> None:
        self.priorities[rows] = (losses.astype(float) + 1e-6) ** self._exponent
        self.highest = max(self.highest, self.priorities[rows].max())
