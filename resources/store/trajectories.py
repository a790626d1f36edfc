"""The trajectory format: episode-major Zarr arrays with a Parquet index."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
import polars as pl
import zarr

from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.artifact import Artifact
from resources.store.chunks import SCALAR_ROWS
from resources.store.manifest import Summary
from resources.store.observations import ObservationCodec, Packed
from resources.store.tables import read_table, write_table

if TYPE_CHECKING:
    from resources.store.transitions import Transitions

End = Literal["terminated", "truncated", "cut"]

GROUP, INDEX = "steps.zarr", "episodes.parquet"
SHARD_ASSETS = ("trajectories", "imported")
_INDEX_SCHEMA: dict[str, Any] = {
    "episode": pl.Int64,
    "first_step": pl.Int64,
    "length": pl.Int64,
    "end": pl.String,
    "return": pl.Float64,
    "key": pl.List(pl.UInt32),
}
_REPEATED = "last_is_repeated"  # a column of the index only where it is ever true


def ending(terminated: bool, truncated: bool) -> End:
    """How an episode that has stopped is recorded: `cut` if the game itself would have gone on."""
    return "terminated" if terminated else "truncated" if truncated else "cut"


Observations = TypeVar("Observations")


@dataclass(frozen=True)
class _Episode(Generic[Observations]):
    observations: Observations  # T + 1 of them
    actions: np.ndarray  # (T,) int32
    rewards: np.ndarray  # (T,) float32
    log_probs: np.ndarray  # (T,) float32, of each action under the policy that chose it; NaN for a person or a model
    end: End
    key: np.ndarray | None  # (2,) uint32; with the actions, it replays the episode. Imported ones have none
    last_is_repeated: bool = False  # the source lacked the last observation, so it is a copy of the one before

    def __len__(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class Episode(_Episode[np.ndarray]):
    """Its observations are (T + 1, size) float32, or (T + 1, H, W, 3) from 0 to 1."""


@dataclass(frozen=True)
class PackedEpisode(_Episode[Packed]):
    """For writing. Unpacked, the full game's longest episode would take over 3 GB."""


class TrajectoryWriter:
    def __init__(self, folder: Path, environment: str, codec: ObservationCodec, action_count: int) -> None:
        group = folder / GROUP
        observation = {
            "type": "frames" if codec.frame_shape else "symbolic" if codec.binary_size else "vector",
            "shape": list(codec.shape),
            "dtype": "float32",
            "binary_size": codec.binary_size,
        }
        action = {"type": "discrete", "count": action_count}
        zarr.create_group(group, attributes={"environment": environment, "observation": observation, "action": action})

        level = 3 if codec.frame_shape else 9  # a fifth smaller, and still far quicker than the game

        # When the player moves, the map's bits and pixels shift, and zstd finds them again in the rows before. The
        # other values stay in their columns and mostly repeat.
        rows, values = codec.chunk_rows, codec.size - codec.binary_size
        self._bits = ArrayWriter(group / "observation_bits", (codec.bytes_of_bits,), np.uint8, rows, level=level)
        self._values = ArrayWriter(
            group / "observation_values", (values,), codec.value_type, rows, by_column=not codec.is_bytes, level=level
        )
        self._actions = ArrayWriter(group / "actions", (), np.int32, SCALAR_ROWS, level=level)
        self._rewards = ArrayWriter(group / "rewards", (), np.float32, SCALAR_ROWS)
        self._log_probs = ArrayWriter(group / "log_probs", (), np.float32, SCALAR_ROWS)
        self._folder, self._codec = folder, codec
        self._index: list[tuple[Any, ...]] = []
        self._repeated: list[bool] = []
        self._steps = 0

    def add(self, episode: Episode | PackedEpisode) -> None:
        seen = episode.observations
        packed = seen if isinstance(seen, Packed) else self._codec.pack(seen.reshape(len(episode) + 1, -1))
        self._bits.append(packed.bits)
        self._values.append(packed.values)
        self._actions.append(episode.actions)
        self._rewards.append(episode.rewards)
        self._log_probs.append(episode.log_probs)
        total = float(episode.rewards.sum(dtype=np.float64))
        key = None if episode.key is None else episode.key.tolist()
        self._index.append((len(self._index), self._steps, len(episode), episode.end, total, key))
        self._repeated.append(episode.last_is_repeated)
        self._steps += len(episode)

    def close(self) -> pl.DataFrame:
        """Finish the store, and return its index."""
        for array in (self._bits, self._values, self._actions, self._rewards, self._log_probs):
            array.close()
        index = pl.DataFrame(self._index, schema=_INDEX_SCHEMA, orient="row")
        if any(self._repeated):
            index = index.with_columns(pl.Series(_REPEATED, self._repeated))
        write_table(self._folder / INDEX, index)
        return index


def summary_of(index: pl.DataFrame) -> Summary:
    finished = index.filter(index["end"] != "cut")["return"].to_numpy()
    return {
        "steps": int(index["length"].sum()),
        "episodes": len(index),
        "cut_episodes": len(index) - len(finished),
        "mean_finished_return": float(finished.mean()) if len(finished) else None,
    }


class Trajectories:
    """One shard. `index` has a row for each episode; ranges of episodes map to ranges of array rows."""

    def __init__(self, artifact: Artifact) -> None:
        declared = artifact.read_json(f"{GROUP}/zarr.json")["attributes"]
        self.environment: str = declared["environment"]
        self.action_count: int = declared["action"]["count"]
        shape = tuple(declared["observation"]["shape"])
        binary_size = declared["observation"]["binary_size"]
        self.index = read_table(artifact, INDEX)
        self.lengths: np.ndarray = self.index["length"].to_numpy()
        self.bits = StoredArray(artifact, f"{GROUP}/observation_bits")
        self.values = StoredArray(artifact, f"{GROUP}/observation_values")
        is_bytes = self.values.dtype == np.uint8
        self.codec = ObservationCodec(math.prod(shape), binary_size, shape if len(shape) > 1 else None, is_bytes)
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

    def rows_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """In the arrays that have a row for each step."""
        return self._first_step[episodes] + steps

    def observations_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = self.rows_at(episodes, steps) + episodes
        return self.codec.unpack(Packed(self.bits[rows], self.values[rows]))

    @property
    def repeated_endings(self) -> int:
        return int(self.index[_REPEATED].sum()) if _REPEATED in self.index else 0

    def blocks(self, steps: int | None = None) -> list[range]:
        """Runs of whole episodes, about `steps` long: the unit that is cheap to read."""
        starts = np.flatnonzero(np.diff(self._first_step[:-1] // (steps or self.codec.chunk_rows), prepend=-1))
        return [range(a, b) for a, b in itertools.pairwise([*starts.tolist(), len(self)])]

    def episodes(self, numbers: range | None = None) -> Iterator[Episode]:
        for block in self.blocks() if numbers is None else [numbers]:
            packed, rows = self.packed(block), self.step_rows(block)
            actions = self.actions[rows]
            rewards = self.rewards[rows]
            log_probs = self.log_probs[rows]
            for offset, entry in enumerate(self.index[block.start : block.stop].iter_rows(named=True)):
                start = entry["first_step"] - rows.start
                stop = start + entry["length"]
                observations = self.codec.unpack(packed.take(slice(start + offset, stop + offset + 1)))
                yield Episode(
                    observations=observations.reshape(-1, *self.codec.shape),
                    actions=actions[start:stop],
                    rewards=rewards[start:stop],
                    log_probs=log_probs[start:stop],
                    end=entry["end"],
                    key=None if entry["key"] is None else np.array(entry["key"], np.uint32),
                    last_is_repeated=entry.get(_REPEATED, False),
                )

    def to_polars(self, *, observations: bool = False) -> pl.DataFrame:
        """A row for each step. `observations` adds the one before each action, which takes far more memory."""
        episodes = np.repeat(np.arange(len(self)), self.lengths)
        steps = np.arange(self.steps) - self._first_step[episodes]
        columns = {
            "episode": episodes,
            "step": steps,
            "action": self.actions[:],
            "reward": self.rewards[:],
            "log_prob": self.log_probs[:],
            "end": self.index["end"].gather(episodes).set(pl.Series(steps + 1 < self.lengths[episodes]), None),
        }
        seen = {"observation": self.observations_at(episodes, steps)} if observations else {}
        return pl.DataFrame(columns | seen)

    def to_torch(self) -> "Transitions":
        """A map-style torch dataset of steps. It holds the shard in memory, packed."""
        from resources.store.transitions import Transitions

        return Transitions(self.codec, self.packed(range(len(self))), self.to_polars())


def open_trajectories(path: Path | str) -> Trajectories:
    """Open the `trajectories` or `imported` artifact at `path`. A damaged file raises an error when it is read."""
    return Trajectories(Artifact.open(path, *SHARD_ASSETS))
