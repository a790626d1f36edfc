"""Rainbow's multi-step transitions. Frames are kept compressed: 100,000 stacks of four would otherwise take 8 GB."""

import zlib
from collections import deque
from typing import Any

import numpy as np

from ops.algorithms.replay import Transition
from ops.envs.vector import Stepped


class MultiStep:
    def __init__(self, steps: int, gamma: float, observations: np.ndarray) -> None:
        self._steps, self._gamma, self._shape = steps, gamma, observations.shape[1:]
        self._open: list[deque[tuple[bytes, int, float]]] = [deque() for _ in observations]

    def push(self, observations: np.ndarray, actions: np.ndarray, stepped: Stepped) -> Transition:
        """The transitions that this step completes."""
        complete = []
        for slot, steps in enumerate(self._open):
            steps.append((zlib.compress(observations[slot].tobytes(), 1), actions[slot], float(stepped.rewards[slot])))
            reached = zlib.compress(stepped.observations[slot].tobytes(), 1)
            while steps and (stepped.ended[slot] or len(steps) == self._steps):
                total = sum(self._gamma**later * reward for later, (_, _, reward) in enumerate(steps))
                discount = 0.0 if stepped.terminated[slot] else self._gamma ** len(steps)
                complete.append((*steps.popleft()[:2], total, discount, reached))
        return as_columns(complete)

    def decompressed(self, batch: Transition) -> Transition:
        def frames(column: np.ndarray) -> np.ndarray:
            return np.frombuffer(b"".join(map(zlib.decompress, column)), np.uint8).reshape(-1, *self._shape)

        return batch._replace(
            observations=frames(batch.observations), next_observations=frames(batch.next_observations)
        )


def as_columns(rows: list[tuple[Any, ...]]) -> Transition:
    return Transition(
        *(np.array([row[n] for row in rows], kind) for n, kind in enumerate(("O", "i4", "f4", "f4", "O")))
    )
