"""A shard of trajectories as a torch dataset."""

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset

from resources.store.observations import ObservationCodec, Packed


class Transitions(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, codec: ObservationCodec, packed: Packed, steps: pl.DataFrame) -> None:
        self._codec, self._packed = codec, packed
        self._columns = {name: steps[name].to_numpy() for name in ("episode", "step", "reward", "log_prob")}
        self._columns["action"] = steps["action"].to_numpy().astype(np.int64)
        for end in ("terminated", "truncated", "cut"):
            self._columns[end] = steps["end"].eq_missing(end).to_numpy()

    def __len__(self) -> int:
        return len(self._columns["step"])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        step = range(len(self))[index]
        row = step + self._columns["episode"][step]  # each earlier episode has one more observation than steps
        now, after = torch.from_numpy(self._codec.unpack(self._packed.take(slice(row, row + 2))))
        seen = {"observation": now.reshape(self._codec.shape), "next_observation": after.reshape(self._codec.shape)}
        return seen | {name: torch.tensor(column[step]) for name, column in self._columns.items()}
