"""A shard of trajectories can be read as a torch dataset. That is kept apart so that only it imports torch.

A *shard* is one partition of a dataset. An episode in it ends as terminated or truncated, as in Gymnasium, or as *cut*,
if the recording stopped while the game would have gone on.
"""

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset

from resources.store.observations import ObservationCodec, PackedObservations


class TransitionDataset(Dataset[dict[str, torch.Tensor]]):
    """A `TransitionDataset` has an item for each step: its observation, the next one, and its scalars.

    `packed` holds the T + 1 observations of every episode, and `steps` is what `Trajectories.to_polars` returns.
    """

    def __init__(self, codec: ObservationCodec, packed: PackedObservations, steps: pl.DataFrame) -> None:
        self._codec = codec
        self._packed = packed
        self._columns = {name: steps[name].to_numpy() for name in ("episode", "step", "reward", "log_prob")}
        self._columns["action"] = steps["action"].to_numpy().astype(np.int64)
        for end in ("terminated", "truncated", "cut"):
            self._columns[end] = steps["end"].eq_missing(end).to_numpy()

    def __len__(self) -> int:
        return len(self._columns["step"])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        step = range(len(self))[index]  # this takes a negative index, and refuses one that is out of range
        row = step + self._columns["episode"][step]  # each earlier episode has one more observation than steps
        observation, next_observation = torch.from_numpy(self._codec.unpack(self._packed.take(slice(row, row + 2))))

        transition = {
            "observation": observation.reshape(self._codec.shape),
            "next_observation": next_observation.reshape(self._codec.shape),
        }
        for name, column in self._columns.items():
            transition[name] = torch.tensor(column[step])
        return transition
