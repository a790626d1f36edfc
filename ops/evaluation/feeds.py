"""Where a policy's hidden states come from while it plays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ops.envs.environment import Environment
from ops.labels.labelling import Labelling
from ops.randomness import generator_for


class Feed(Protocol):
    @property
    def every(self) -> int: ...

    def labels(self, observations: np.ndarray, worlds: Sequence[int], step: int) -> np.ndarray:
        """(N, width), raw."""


@dataclass(frozen=True)
class LiveFeed:
    env: Environment
    labelling: Labelling
    every: int

    def labels(self, observations: np.ndarray, worlds: Sequence[int], step: int) -> np.ndarray:
        return self.labelling.vectors(self.labelling.template.render(self.env.describe(observations)))


@dataclass(frozen=True)
class ShuffledFeed:
    bank: np.ndarray
    seed: int
    every: int

    def labels(self, observations: np.ndarray, worlds: Sequence[int], step: int) -> np.ndarray:
        generators = [generator_for("shuffled evaluation", self.seed, world, step) for world in worlds]
        return self.bank[[generator.integers(len(self.bank)) for generator in generators]]
