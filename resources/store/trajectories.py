"""The trajectory format: episode-major Zarr arrays with a Parquet index."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import zarr

from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.artifact import Artifact
from resources.store.observations import ObservationCodec, Packed
from resources.store.tables import read_table, write_table

End = Literal["terminated", "truncated", "cut"]

GROUP, INDEX = "steps.zarr", "episodes.parquet"
OBSERVATION_CHUNK, SCALAR_CHUNK = 4096, 65_536
_INDEX_SCHEMA: dict[str, Any] = {
    "episode": pl.Int64,
    "first_step": pl.Int64,
    "length": pl.Int64,
    "end": pl.String,
    "return": pl.Float64,
    "key": pl.List(pl.UInt32),
}


def ending(terminated: bool, truncated: bool) -> End:
    """How an episode that has stopped is recorded: `cut` if the game itself would have gone on."""
    return "terminated" if terminated else "truncated" if truncated else "cut"


@dataclass(frozen=True)
class Episode:
    observations: np.ndarray  # (T + 1, size) float32
    actions: np.ndarray  # (T,) int32
    rewards: np.ndarray  # (T,) float32
    log_probs: np.ndarray  # (T,) float32, of each action under the policy that chose it
    end: End
    key: np.ndarray  # (2,) uint32; with the actions, it replays the episode

    def __len__(self) -> int:
        return len(self.actions)


class TrajectoryWriter:
    def __init__(self, folder: Path, environment: str, codec: ObservationCodec, action_count: int) -> None:
        group = folder / GROUP
        observation = {
            "type": "symbolic" if codec.binary_size else "vector",
            "shape": [codec.size],
            "dtype": "float32",
            "binary_size": codec.binary_size,
        }
        action = {"type": "discrete", "count": action_count}
        zarr.create_group(group, attributes={"environment": environment, "observation": observation, "action": action})

        def columns(name: str, width: int, dtype: type) -> ArrayWriter:
            # From one step to the next most columns repeat, so they compress far better than rows.
            return ArrayWriter(group / name, (width,), dtype, OBSERVATION_CHUNK, by_column=True)

        self._bits = columns("observation_bits", codec.bytes_of_bits, np.uint8)
        self._values = columns("observation_values", codec.size - codec.binary_size, np.float32)
        self._actions = ArrayWriter(group / "actions", (), np.int32, SCALAR_CHUNK)
        self._rewards = ArrayWriter(group / "rewards", (), np.float32, SCALAR_CHUNK)
        self._log_probs = ArrayWriter(group / "log_probs", (), np.float32, SCALAR_CHUNK)
        self._folder, self._codec = folder, codec
        self._index: list[tuple[Any, ...]] = []
        self._steps = 0

    def add(self, episode: Episode) -> None:
        packed = self._codec.pack(episode.observations)
        self._bits.append(packed.bits)
        self._values.append(packed.values)
        self._actions.append(episode.actions)
        self._rewards.append(episode.rewards)
        self._log_probs.append(episode.log_probs)
        total = float(episode.rewards.sum(dtype=np.float64))
        self._index.append((len(self._index), self._steps, len(episode), episode.end, total, episode.key.tolist()))
        self._steps += len(episode)

    def close(self) -> pl.DataFrame:
        """Finish the store, and return its index."""
        for array in (self._bits, self._values, self._actions, self._rewards, self._log_probs):
            array.close()
        index = pl.DataFrame(self._index, schema=_INDEX_SCHEMA, orient="row")
        write_table(self._folder / INDEX, index)
        return index


class Trajectories:
    """One shard. `index` has a row for each episode; ranges of episodes map to ranges of array rows."""

    def __init__(self, artifact: Artifact) -> None:
        declared = artifact.read_json(f"{GROUP}/zarr.json")["attributes"]
        self.environment: str = declared["environment"]
        self.action_count: int = declared["action"]["count"]
        self.codec = ObservationCodec(declared["observation"]["shape"][0], declared["observation"]["binary_size"])
        self.index = read_table(artifact, INDEX)
        self.lengths: np.ndarray = self.index["length"].to_numpy()
        self.bits = StoredArray(artifact, f"{GROUP}/observation_bits")
        self.values = StoredArray(artifact, f"{GROUP}/observation_values")
        self.actions = StoredArray(artifact, f"{GROUP}/actions")
        self.rewards = StoredArray(artifact, f"{GROUP}/rewards")
        self.log_probs = StoredArray(artifact, f"{GROUP}/log_probs")
        self._first_step = np.concatenate([[0], np.cumsum(self.lengths)])

    def __len__(self) -> int:
        return len(self.index)

    @property
    def steps(self) -> int:
        return int(self._first_step[-1])

    def step_rows(self, episodes: range) -> slice:
        return slice(int(self._first_step[episodes.start]), int(self._first_step[episodes.stop]))

    def packed(self, episodes: range) -> Packed:
        """The episodes' observations, T + 1 rows for each."""
        steps = self.step_rows(episodes)
        rows = slice(steps.start + episodes.start, steps.stop + episodes.stop)
        return Packed(self.bits[rows], self.values[rows])

    def observations_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = self._first_step[episodes] + episodes + steps
        return self.codec.unpack(Packed(self.bits[rows], self.values[rows]))

    def blocks(self, steps: int = OBSERVATION_CHUNK) -> list[range]:
        """Runs of whole episodes, about `steps` long: the unit that is cheap to read."""
        starts = np.flatnonzero(np.diff(self._first_step[:-1] // steps, prepend=-1))
        return [range(a, b) for a, b in itertools.pairwise([*starts.tolist(), len(self)])]

    def episodes(self) -> Iterator[Episode]:
        for block in self.blocks():
            packed, rows = self.packed(block), self.step_rows(block)
            actions, rewards, log_probs = self.actions[rows], self.rewards[rows], self.log_probs[rows]
            for offset, entry in enumerate(self.index[block.start : block.stop].iter_rows(named=True)):
                start = entry["first_step"] - rows.start
                stop = start + entry["length"]
                yield Episode(
                    observations=self.codec.unpack(packed.take(slice(start + offset, stop + offset + 1))),
                    actions=actions[start:stop],
                    rewards=rewards[start:stop],
                    log_probs=log_probs[start:stop],
                    end=entry["end"],
                    key=np.array(entry["key"], np.uint32),
                )


def open_trajectories(path: Path | str) -> Trajectories:
    """Open the `trajectories` artifact at `path`. A damaged file raises an error when it is read."""
    return Trajectories(Artifact.open(path, "trajectories"))
