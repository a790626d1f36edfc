"""A shard of trajectories is stored as Zarr arrays, one episode after another, with a Parquet index of the episodes.

A *shard* is one partition of a dataset, and is stored as an *artifact*: a folder whose files are checked against their
checksums as they are read. A *step* here is always one step of the game.

An episode of T steps has T rows of actions, rewards and log-probabilities, and T + 1 rows of observations. So a step's
row among the observations is its row in the other arrays plus the number of its episode.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import polars as pl
import zarr

from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.artifact import Artifact
from resources.store.chunks import SCALAR_ROWS
from resources.store.manifest import Summary
from resources.store.observations import ObservationCodec, PackedObservations
from resources.store.tables import read_table, write_table

if TYPE_CHECKING:
    from resources.store.transitions import TransitionDataset

End = Literal["terminated", "truncated", "cut"]
"""An episode is terminated or truncated by the game, as in Gymnasium, or cut while the game would have gone on."""

Observations = TypeVar("Observations")

GROUP = "steps.zarr"
INDEX = "episodes.parquet"
SHARD_ASSETS = ("trajectories", "imported")

_INDEX_SCHEMA: dict[str, Any] = {
    "episode": pl.Int64,
    "first_step": pl.Int64,
    "length": pl.Int64,
    "end": pl.String,
    "return": pl.Float64,
    "key": pl.List(pl.UInt32),
}
_LAST_IS_REPEATED = "last_is_repeated"  # a column of the index only where it is ever true


class _IndexRow(NamedTuple):
    """An `_IndexRow` holds one episode's values for the columns of `_INDEX_SCHEMA`, in their order."""

    episode: int
    first_step: int
    length: int
    end: End
    episode_return: float
    key: list[int] | None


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
    """An `Episode` has T steps. Its observations are (T + 1, size) float32, or (T + 1, H, W, 3) from 0 to 1."""


@dataclass(frozen=True)
class PackedEpisode(_Episode[PackedObservations]):
    """A `PackedEpisode` is an episode to be written, whose observations are packed already.

    Unpacked, the full game's longest episode would take over 3 GB.
    """


def episode_end(terminated: bool, truncated: bool) -> End:
    """Return how an episode that has stopped is recorded, from the flags of its last step."""
    if terminated:
        return "terminated"
    if truncated:
        return "truncated"
    return "cut"


class TrajectoryWriter:
    """A `TrajectoryWriter` writes a shard into a folder, one episode at a time."""

    def __init__(self, folder: Path, environment: str, codec: ObservationCodec, action_count: int) -> None:
        self._folder = folder
        self._codec = codec
        self._index_rows: list[_IndexRow] = []
        self._last_is_repeated: list[bool] = []
        self._steps_written = 0

        group = folder / GROUP
        _create_group(group, environment, codec, action_count)

        level = 3 if codec.frame_shape else 9  # a fifth smaller, and still far quicker than the game
        # When the player moves, the map's bits and pixels shift, and zstd finds them again in the rows before. The
        # other values stay in their columns and mostly repeat.
        self._bits = ArrayWriter(
            group / "observation_bits", (codec.packed_bits_size,), np.uint8, codec.chunk_rows, level=level
        )
        self._values = ArrayWriter(
            group / "observation_values",
            (codec.size - codec.binary_size,),
            codec.value_type,
            codec.chunk_rows,
            by_column=not codec.is_bytes,
            level=level,
        )
        self._actions = ArrayWriter(group / "actions", (), np.int32, SCALAR_ROWS, level=level)
        self._rewards = ArrayWriter(group / "rewards", (), np.float32, SCALAR_ROWS)
        self._log_probs = ArrayWriter(group / "log_probs", (), np.float32, SCALAR_ROWS)

    def add(self, episode: Episode | PackedEpisode) -> None:
        """Append an episode to the shard."""
        if isinstance(episode.observations, PackedObservations):
            packed = episode.observations
        else:
            packed = self._codec.pack(episode.observations.reshape(len(episode) + 1, -1))
        self._bits.append(packed.bits)
        self._values.append(packed.values)
        self._actions.append(episode.actions)
        self._rewards.append(episode.rewards)
        self._log_probs.append(episode.log_probs)

        row = _IndexRow(
            episode=len(self._index_rows),
            first_step=self._steps_written,
            length=len(episode),
            end=episode.end,
            episode_return=float(episode.rewards.sum(dtype=np.float64)),
            key=None if episode.key is None else episode.key.tolist(),
        )
        self._index_rows.append(row)
        self._last_is_repeated.append(episode.last_is_repeated)
        self._steps_written += len(episode)

    def close(self) -> pl.DataFrame:
        """Finish the shard, and return its index, which has a row for each episode."""
        for array in (self._bits, self._values, self._actions, self._rewards, self._log_probs):
            array.close()

        index = pl.DataFrame([tuple(row) for row in self._index_rows], schema=_INDEX_SCHEMA, orient="row")
        if any(self._last_is_repeated):
            index = index.with_columns(pl.Series(_LAST_IS_REPEATED, self._last_is_repeated))
        write_table(self._folder / INDEX, index)
        return index


def _create_group(path: Path, environment: str, codec: ObservationCodec, action_count: int) -> None:
    """Create the Zarr group, whose attributes describe the game's observations and actions."""
    if codec.frame_shape:
        observation_type = "frames"
    elif codec.binary_size:
        observation_type = "symbolic"
    else:
        observation_type = "vector"

    observation = {
        "type": observation_type,
        "shape": list(codec.shape),
        "dtype": "float32",
        "binary_size": codec.binary_size,
    }
    action = {"type": "discrete", "count": action_count}
    zarr.create_group(path, attributes={"environment": environment, "observation": observation, "action": action})


def summarise_shard(index: pl.DataFrame) -> Summary:
    """Summarise a shard from its index. The mean return leaves out the episodes that were cut."""
    finished_returns = index.filter(index["end"] != "cut")["return"].to_numpy()
    return {
        "steps": int(index["length"].sum()),
        "episodes": len(index),
        "cut_episodes": len(index) - len(finished_returns),
        "mean_finished_return": float(finished_returns.mean()) if len(finished_returns) else None,
    }


class Trajectories:
    """`Trajectories` reads one shard, and its length is the number of episodes.

    `index` has a row for each episode. `actions`, `rewards` and `log_probs` have a row for each step. `bits` and
    `values` hold the packed observations, which `codec` unpacks.
    """

    def __init__(self, artifact: Artifact) -> None:
        attributes = artifact.read_json(f"{GROUP}/zarr.json")["attributes"]
        self.environment: str = attributes["environment"]
        self.action_count: int = attributes["action"]["count"]

        self.index = read_table(artifact, INDEX)
        self.lengths: np.ndarray = self.index["length"].to_numpy()
        self._first_steps = np.concatenate([[0], np.cumsum(self.lengths)])  # (episodes + 1,), ending in the total

        self.bits = StoredArray(artifact, f"{GROUP}/observation_bits")
        self.values = StoredArray(artifact, f"{GROUP}/observation_values")
        self.actions = StoredArray(artifact, f"{GROUP}/actions")
        self.rewards = StoredArray(artifact, f"{GROUP}/rewards")
        self.log_probs = StoredArray(artifact, f"{GROUP}/log_probs")

        shape = tuple(attributes["observation"]["shape"])
        self.codec = ObservationCodec(
            size=math.prod(shape),
            binary_size=attributes["observation"]["binary_size"],
            frame_shape=shape if len(shape) > 1 else None,
            is_bytes=self.values.dtype == np.uint8,
        )

    def __len__(self) -> int:
        return len(self.index)

    @property
    def steps(self) -> int:
        """The shard's episodes have so many steps in all."""
        return int(self._first_steps[-1])

    @property
    def repeated_endings(self) -> int:
        """So many episodes lacked their last observation at the source, and repeat the one before."""
        return int(self.index[_LAST_IS_REPEATED].sum()) if _LAST_IS_REPEATED in self.index else 0

    def step_rows(self, episodes: range) -> slice:
        """Return the rows that a range of episodes takes in the arrays that have a row for each step."""
        return slice(int(self._first_steps[episodes.start]), int(self._first_steps[episodes.stop]))

    def rows_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the rows of (N,) steps, each counted within its episode, in the arrays with a row for each step."""
        return self._first_steps[episodes] + steps

    def packed(self, episodes: range) -> PackedObservations:
        """Read the packed observations of a range of episodes, T + 1 rows for each."""
        step_rows = self.step_rows(episodes)
        rows = slice(step_rows.start + episodes.start, step_rows.stop + episodes.stop)
        return PackedObservations(self.bits[rows], self.values[rows])

    def observations_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Read the (N, size) float32 observations before (N,) steps, each counted within its episode."""
        rows = self.rows_at(episodes, steps) + episodes
        return self.codec.unpack(PackedObservations(self.bits[rows], self.values[rows]))

    def blocks(self, steps: int | None = None) -> list[range]:
        """Split the episodes into ranges of about `steps` steps. By default that is a chunk, which is cheap to read."""
        block_steps = steps or self.codec.chunk_rows
        block_of_episode = self._first_steps[:-1] // block_steps
        first_episodes = np.flatnonzero(np.diff(block_of_episode, prepend=-1)).tolist()
        return [range(start, stop) for start, stop in itertools.pairwise([*first_episodes, len(self)])]

    def episodes(self, numbers: range | None = None) -> Iterator[Episode]:
        """Yield the episodes in order: all of them, or those in a range, which is read at once."""
        blocks = self.blocks() if numbers is None else [numbers]
        for block in blocks:
            yield from self._read_block(block)

    def _read_block(self, block: range) -> Iterator[Episode]:
        packed = self.packed(block)
        rows = self.step_rows(block)
        actions = self.actions[rows]
        rewards = self.rewards[rows]
        log_probs = self.log_probs[rows]

        index_rows = self.index[block.start : block.stop].iter_rows(named=True)
        for earlier_episodes, index_row in enumerate(index_rows):
            start = index_row["first_step"] - rows.start
            stop = start + index_row["length"]
            observation_rows = slice(start + earlier_episodes, stop + earlier_episodes + 1)
            observations = self.codec.unpack(packed.take(observation_rows))
            yield Episode(
                observations=observations.reshape(-1, *self.codec.shape),
                actions=actions[start:stop],
                rewards=rewards[start:stop],
                log_probs=log_probs[start:stop],
                end=index_row["end"],
                key=None if index_row["key"] is None else np.array(index_row["key"], np.uint32),
                last_is_repeated=index_row.get(_LAST_IS_REPEATED, False),
            )

    def to_polars(self, *, observations: bool = False) -> pl.DataFrame:
        """Return a table with a row for each step. `end` is null but at an episode's last step.

        `observations` adds the observation before each action, which takes far more memory.
        """
        episodes = np.repeat(np.arange(len(self)), self.lengths)
        steps = np.arange(self.steps) - self._first_steps[episodes]
        episode_goes_on = pl.Series(steps + 1 < self.lengths[episodes])
        columns = {
            "episode": episodes,
            "step": steps,
            "action": self.actions[:],
            "reward": self.rewards[:],
            "log_prob": self.log_probs[:],
            "end": self.index["end"].gather(episodes).set(episode_goes_on, None),
        }
        if observations:
            columns["observation"] = self.observations_at(episodes, steps)
        return pl.DataFrame(columns)

    def to_torch(self) -> "TransitionDataset":
        """Return a map-style torch dataset of the steps. It holds the shard in memory, packed."""
        from resources.store.transitions import TransitionDataset

        return TransitionDataset(self.codec, self.packed(range(len(self))), self.to_polars())


def open_trajectories(path: Path | str) -> Trajectories:
    """Open the `trajectories` or `imported` artifact at `path`. A damaged file raises an error when it is read."""
    return Trajectories(Artifact.open(path, *SHARD_ASSETS))
