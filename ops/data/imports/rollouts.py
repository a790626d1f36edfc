"""One `trajectories_batch_N.npz` file is read and checked here, whichever of its forms it has.

Observations may be plain rows or frames (`obs`). Craftax's symbolic ones may instead be split into a map (`obs_map`,
or `obs_map_bits` if it is packed) and the other values (`obs_aux`). `next_obs` has the same forms.

Craftax_Baselines writes such files, and `craftline import` takes them in. A *label* is a model's hidden state for one
step. Observations are *packed* by a *codec*, which keeps their 0/1 columns as `bits` and the rest as `values`.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ops.data.imports.archive import Archive, BadFile, open_archive
from ops.data.imports.settings import TEXT_KEYS, UNKNOWN_GAME, OtherGame, codec_of
from ops.envs.settings import CRAFTAX_GAMES, FULL
from resources.store.observations import ObservationCodec, PackedObservations, is_frame

Columns = dict[str, np.ndarray]
"""These are arrays with a row for each step.

There are always `bits` and `values` (the packed observation), `reward`, `done`, `is_truncated`, `action` and
`log_prob`. There may be `hidden_state`, and the texts that `TEXT_KEYS` names.
"""

_MAX_ACTIONS = 1 << 16  # for a game whose actions are unknown
_OTHER_NAMES_OF_TRUNCATED = ("truncation", "truncations", "truncateds", "timeout", "timeouts")
_CRAFTAX_GAMES_BY_SHAPE = {game.shape: name for name, game in CRAFTAX_GAMES.items()}


@dataclass(frozen=True)
class NpzRollout:
    """A rollout holds one file's steps, time-major: row `t * num_envs + e` is environment `e` at step `t`."""

    environment: str
    columns: Columns
    next_observations: PackedObservations | None
    left_out: tuple[str, ...]  # the file's arrays that are not imported
    other_game: OtherGame | None  # None for Craftax

    def __len__(self) -> int:
        return len(self.columns["action"])

    @property
    def observations(self) -> PackedObservations:
        """There is one observation for each row, from before its action."""
        return PackedObservations(self.columns["bits"], self.columns["values"])

    def keeps_last_observations(self, num_envs: int) -> bool:
        """Say whether `next_obs` holds an episode's own last observation where it is `done`, as Gymnasium's does.

        Craftax_Baselines puts the next episode's first observation there instead.
        """
        if self.next_observations is None or self.other_game is None:
            return False
        done_rows = np.flatnonzero(self.columns["done"][:-num_envs])
        if len(done_rows) == 0:
            return True

        with np.errstate(over="ignore"):  # the two arrays may have been saved in different precisions
            next_obs = np.float16(self.next_observations.values[done_rows])
            first_obs_of_next_episode = np.float16(self.columns["values"][done_rows + num_envs])
        return bool((next_obs != first_obs_of_next_episode).any())

    def has_reset_steps(self, num_envs: int) -> bool:
        """Say whether the step after each ending only resets the game, as with Gymnasium's next-step autoreset.

        The sign of that is that those steps, and no others, have no reward.
        """
        follows_an_ending = self.columns["done"][:-num_envs]
        if self.other_game is None or not follows_an_ending.any() or self.keeps_last_observations(num_envs):
            return False
        has_no_reward = self.columns["reward"][num_envs:] == 0
        return np.array_equal(follows_an_ending, has_no_reward)


def read_rollout(path: Path, with_labels: bool) -> NpzRollout:
    """Read an NPZ file of steps, or raise `BadFile`. Its hidden states are read only if `with_labels` is set."""
    with open_archive(path) as archive:
        environment, observations = _read_observations(archive, "obs")
        columns = {"bits": observations.bits, "values": observations.values}
        columns |= _read_step_columns(archive, environment)
        other_game = None if environment in CRAFTAX_GAMES else _describe_other_game(archive, columns["action"])

        if with_labels and "hidden_state" in archive:
            columns["hidden_state"] = _read_hidden_states(archive)
        columns |= _read_texts(archive)
        next_observations = _read_next_observations(archive, environment)
        left_out = tuple(key for key in (*TEXT_KEYS, "return_to_go") if key in archive and key not in columns)

    row_counts = {key: len(column) for key, column in columns.items()}
    if next_observations:
        row_counts["next_obs"] = len(next_observations.bits)
    for key, row_count in row_counts.items():
        if row_count != len(observations.bits):
            raise BadFile(path, f"{key} has {row_count} rows, but obs has {len(observations.bits)}")
    return NpzRollout(environment, columns, next_observations, left_out, other_game)


def _describe_other_game(archive: Archive, actions: np.ndarray) -> OtherGame:
    shape = archive.shape("obs")[1:]
    return OtherGame.of(
        _other_games_codec(shape), shape, actions=int(actions.max()) + 1, tells_truncation="truncated" in archive
    )


def _other_games_codec(shape: tuple[int, ...]) -> ObservationCodec:
    return ObservationCodec(math.prod(shape), 0, shape if is_frame(shape) else None)


def _read_observations(archive: Archive, key: str) -> tuple[str, PackedObservations]:
    """Return the name of the game, which the observations' shape tells, and `obs` or `next_obs` in packed form."""
    if key not in archive and _has_split_form(archive, key):
        return _read_split_observations(archive, key)

    shape = archive.shape(key)[1:]
    if shape in _CRAFTAX_GAMES_BY_SHAPE:
        environment = _CRAFTAX_GAMES_BY_SHAPE[shape]
        codec = codec_of(environment)
    else:
        environment = f"{UNKNOWN_GAME} with observations of shape {shape}"
        codec = _other_games_codec(shape)
    return environment, _read_and_pack(archive, key, codec)


def _read_next_observations(archive: Archive, environment: str) -> PackedObservations | None:
    if "next_obs" not in archive and not _has_split_form(archive, "next_obs"):
        return None
    next_environment, next_observations = _read_observations(archive, "next_obs")
    if next_environment != environment:
        raise BadFile(archive.path, "next_obs has another shape than obs")
    return next_observations


def _has_split_form(archive: Archive, key: str) -> bool:
    return f"{key}_map_bits" in archive or f"{key}_map" in archive


def _read_split_observations(archive: Archive, key: str) -> tuple[str, PackedObservations]:
    """Read Craftax observations whose map is saved apart from their other values, and return their game too."""
    values = _read_matrix(archive, f"{key}_aux").astype(np.float32)
    if f"{key}_map_bits" in archive:
        bits, map_size = _read_packed_map(archive, f"{key}_map_bits")
    else:
        map_size = math.prod(archive.shape(f"{key}_map")[1:])
        bits = _read_and_pack(archive, f"{key}_map", ObservationCodec(map_size, map_size)).bits

    shape = (map_size + values.shape[1],)
    if shape not in _CRAFTAX_GAMES_BY_SHAPE:
        known = ", ".join(map(str, _CRAFTAX_GAMES_BY_SHAPE))
        raise BadFile(archive.path, f"{key} has an unknown layout, with rows of shape {shape}. Craftax's are {known}")

    environment = _CRAFTAX_GAMES_BY_SHAPE[shape]
    expected_size = CRAFTAX_GAMES[environment].map_size
    if map_size != expected_size:
        raise BadFile(archive.path, f"{key}'s map has {map_size} values, but {environment}'s has {expected_size}")
    if len(bits) != len(values):
        raise BadFile(archive.path, f"{key}_aux has {len(values)} rows, but the map has {len(bits)}")
    return environment, PackedObservations(bits, values)


def _read_packed_map(archive: Archive, key: str) -> tuple[np.ndarray, int]:
    """Return a map that is saved as bits, as (rows, bytes) uint8, and how many bits of each row are in use."""
    bits = _read_matrix(archive, key)
    map_size = (
        int(archive.read_all("obs_map_dim").flat[0]) if "obs_map_dim" in archive else CRAFTAX_GAMES[FULL].map_size
    )

    padding_bits = -map_size % 8
    if bits.dtype != np.uint8 or bits.shape[1] * 8 != map_size + padding_bits:
        problem = f"{key} is {bits.dtype} {bits.shape}, which can't be {map_size} bits in each row"
        raise BadFile(archive.path, f"{problem}. Check obs_map_dim")
    bits[:, -1] &= 0xFF >> padding_bits  # so that equal maps have equal bytes
    return bits, map_size


def _read_and_pack(archive: Archive, key: str, codec: ObservationCodec) -> PackedObservations:
    """Read an array of plain observations, packing each block as it comes, so that all of it fits in memory."""
    packed = PackedObservations.join(
        [_pack_block(archive.path, key, block, codec) for block in archive.number_blocks(key)]
    )
    if not codec.frame_shape:
        return packed

    low = packed.values.min()
    high = packed.values.max()
    if low < -0.01 or high > 255.5:
        raise BadFile(archive.path, f"the frames in {key} run from {low:g} to {high:g}, not from 0 to 1 or 255")

    # Floats that go to 255 can't be mistaken for dark frames, since Craftax's inventory bar is bright even at night.
    is_integer = archive.headers[key].dtype.kind in "iu"
    if is_integer or high > 1.01:
        np.divide(packed.values, 255, out=packed.values)
    return packed


def _pack_block(path: Path, key: str, block: np.ndarray, codec: ObservationCodec) -> PackedObservations:
    rows = block.reshape(len(block), -1)
    map_columns = rows[:, : codec.binary_size]
    is_one = map_columns == 1
    if np.count_nonzero(is_one) != np.count_nonzero(map_columns):
        raise BadFile(path, f"the map in {key} holds a value other than 0 and 1")
    return PackedObservations(
        np.packbits(is_one, axis=1, bitorder="little"), rows[:, codec.binary_size :].astype(np.float32)
    )


def _read_step_columns(archive: Archive, environment: str) -> Columns:
    """Read each step's reward, ending, action and log-probability. Only Craftax's files must have the last."""
    craftax_game = CRAFTAX_GAMES.get(environment)
    rewards = _read_scalars(archive, "reward")
    done, is_truncated = _read_endings(archive)
    actions = _read_actions(archive, craftax_game.actions if craftax_game else _MAX_ACTIONS)
    if craftax_game or "log_prob" in archive:
        log_probs = _read_scalars(archive, "log_prob")
    else:
        log_probs = np.full_like(rewards, np.nan)
    return {"reward": rewards, "done": done, "is_truncated": is_truncated, "action": actions, "log_prob": log_probs}


def _read_endings(archive: Archive) -> tuple[np.ndarray, np.ndarray]:
    """Return (rows,) masks of the steps that end an episode, and of those that end it only by a time limit.

    The file has `done`, or Gymnasium's `terminated`, and either may come with `truncated`.
    """
    for name in _OTHER_NAMES_OF_TRUNCATED:
        if name in archive and "truncated" not in archive:
            raise BadFile(archive.path, f"episodes would be joined across its time-outs. Rename {name} to truncated")

    key = "terminated" if "terminated" in archive else "done"
    ended = _read_scalars(archive, key) != 0
    if "truncated" not in archive:
        return ended, np.zeros_like(ended)

    truncated = _read_scalars(archive, "truncated") != 0
    if len(truncated) != len(ended):
        raise BadFile(archive.path, f"truncated has {len(truncated)} rows, but {key} has {len(ended)}")
    if key == "terminated":  # which counts, where a step has both marks
        return ended | truncated, truncated & ~ended
    return ended | truncated, truncated


def _read_actions(archive: Archive, action_count: int) -> np.ndarray:
    if math.prod(archive.shape("action")[1:]) != 1:
        raise _wrong_shape(archive, "action", "(rows,). Actions must be discrete")
    actions = _read_scalars(archive, "action")

    bad_rows = np.flatnonzero(~np.isin(actions, np.arange(action_count)))
    if len(bad_rows):
        if action_count == _MAX_ACTIONS:
            rule = "actions must be whole numbers from 0"
        else:
            rule = f"the game has 0 to {action_count - 1}"
        raise BadFile(archive.path, f"action is {actions[bad_rows[0]]:g} in row {bad_rows[0]}, but {rule}")
    return actions.astype(np.int32)


def _read_hidden_states(archive: Archive) -> np.ndarray:
    """Return (rows, width) float32, averaged over the tokens if the file has a state for each token."""
    if len(archive.shape("hidden_state")) not in (2, 3):
        raise _wrong_shape(archive, "hidden_state", "(rows, width) or (rows, tokens, width)")
    blocks = archive.number_blocks("hidden_state")
    return np.concatenate([block.mean(axis=1) if block.ndim == 3 else block for block in blocks], dtype=np.float32)


def _read_texts(archive: Archive) -> Columns:
    """Read those of `TEXT_KEYS` that hold one string for each row, and so need no pickle."""
    columns = {}
    for key in TEXT_KEYS:
        if key in archive and archive.headers[key].dtype.kind in "US" and len(archive.shape(key)) == 1:
            columns[key] = np.concatenate([_to_python_strings(block) for block in archive.blocks(key)])
    return columns


def _to_python_strings(block: np.ndarray) -> np.ndarray:
    """Return an object array, whose strings aren't padded to the longest. What is not valid UTF-8 is replaced."""
    texts = []
    for text in block.tolist():
        encoded = text if isinstance(text, bytes) else text.encode(errors="replace")
        texts.append(encoded.decode(errors="replace"))
    return np.array(texts, object)


def _read_matrix(archive: Archive, key: str) -> np.ndarray:
    if len(archive.shape(key)) != 2:
        raise _wrong_shape(archive, key, "(rows, values)")
    return archive.read_all(key)


def _read_scalars(archive: Archive, key: str) -> np.ndarray:
    """Return an array that is saved as (rows,) or (rows, 1), as (rows,) float32."""
    shape = archive.shape(key)
    if len(shape) != 1 and shape[1:] != (1,):
        raise _wrong_shape(archive, key, "(rows,)")
    return archive.read_all(key).ravel().astype(np.float32)


def _wrong_shape(archive: Archive, key: str, expected: str) -> BadFile:
    return BadFile(archive.path, f"{key} has shape {archive.shape(key)}, not {expected}")
