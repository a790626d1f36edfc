"""One `trajectories_batch_N.npz`, in any of its forms, as checked columns with a row for each step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ops.data.imports.archive import Archive, BadFile, open_archive
from ops.data.imports.settings import TEXT_KEYS, UNKNOWN_GAME, OtherGame, codec_of
from ops.envs.settings import FULL, GAMES
from resources.store.observations import ObservationCodec, Packed, is_frame

Columns = dict[str, np.ndarray]

MOST_ACTIONS = 1 << 16
_OTHER_NAMES_OF_TRUNCATED = ("truncation", "truncations", "truncateds", "timeout", "timeouts")


@dataclass(frozen=True)
class Rollout:
    """Time-major: row `t * num_envs + e` is environment `e` at step `t`."""

    environment: str
    columns: Columns  # bits, values, action, reward, done, is_late, log_prob; maybe hidden_state and texts
    following: Packed | None  # `next_obs`
    left_out: tuple[str, ...]
    other_game: OtherGame | None

    def __len__(self) -> int:
        return len(self.columns["action"])

    @property
    def observations(self) -> Packed:
        return Packed(self.columns["bits"], self.columns["values"])

    def keeps_last_observations(self, num_envs: int) -> bool:
        """As Gymnasium's `next_obs` does. After `done`, Craftax_Baselines' is from the next episode."""
        if not (self.following and self.other_game):
            return False
        rows = np.flatnonzero(self.columns["done"][:-num_envs])
        with np.errstate(over="ignore"):
            last, first = np.float16(self.following.values[rows]), np.float16(self.columns["values"][rows + num_envs])
        return not len(rows) or bool((last != first).any())

    def has_reset_steps(self, num_envs: int) -> bool:
        """Whether the steps after endings, and no others, have no reward, as with Gymnasium's next-step autoreset."""
        is_after_end, is_unpaid = self.columns["done"][:-num_envs], self.columns["reward"][num_envs:] == 0
        is_suspect = self.other_game and is_after_end.any() and not self.keeps_last_observations(num_envs)
        return bool(is_suspect) and np.array_equal(is_after_end, is_unpaid)


def read_rollout(path: Path, with_labels: bool) -> Rollout:
    with open_archive(path) as archive:
        environment, observations = _observations(archive, "obs")
        game, other = GAMES.get(environment), None
        columns = observations._asdict() | {"reward": _scalars(archive, "reward")} | _endings(archive)
        columns["action"] = _actions(archive, game.actions if game else MOST_ACTIONS)
        is_known = game or "log_prob" in archive
        columns["log_prob"] = _scalars(archive, "log_prob") if is_known else np.full_like(columns["reward"], np.nan)
        if not game:
            shape = archive.shape("obs")[1:]
            about = {"actions": int(columns["action"].max()) + 1, "tells_truncation": "truncated" in archive}
            other = OtherGame.of(_other_codec(shape), shape, **about)
        if with_labels and "hidden_state" in archive:
            columns["hidden_state"] = _hidden_states(archive)
        for key in TEXT_KEYS:
            if key in archive and archive.headers[key].dtype.kind in "US" and len(archive.shape(key)) == 1:
                columns[key] = np.concatenate([_texts(block) for block in archive.blocks(key)])
        following = None
        if any(f"next_obs{form}" in archive for form in ("", "_map_bits", "_map")):
            same, following = _observations(archive, "next_obs")
            if same != environment:
                raise BadFile(path, "next_obs has another shape than obs")
    lengths = {key: len(column) for key, column in columns.items()}
    for key, length in (lengths | ({"next_obs": len(following.bits)} if following else {})).items():
        if length != lengths["bits"]:
            raise BadFile(path, f"{key} has {length} rows, but obs has {lengths['bits']}")
    left_out = [key for key in (*TEXT_KEYS, "return_to_go") if key in archive and key not in columns]
    return Rollout(environment, columns, following, tuple(left_out), other)


def _observations(archive: Archive, key: str) -> tuple[str, Packed]:
    if key in archive or not (f"{key}_map_bits" in archive or f"{key}_map" in archive):
        if (shape := archive.shape(key)[1:]) not in (game.shape for game in GAMES.values()):
            return f"{UNKNOWN_GAME} with observations of shape {shape}", _dense(archive, key, _other_codec(shape))
        environment = _environment(archive, key, shape)
        return environment, _dense(archive, key, codec_of(environment))

    values = _matrix(archive, f"{key}_aux").astype(np.float32)
    if f"{key}_map_bits" in archive:
        bits = _matrix(archive, f"{key}_map_bits")
        size = int(archive.whole("obs_map_dim").flat[0]) if "obs_map_dim" in archive else GAMES[FULL].map_size
        if bits.dtype != np.uint8 or bits.shape[1] != -(-size // 8):
            problem = f"{key}_map_bits is {bits.dtype} {bits.shape}, which can't be {size} bits in each row"
            raise BadFile(archive.path, f"{problem}. Check obs_map_dim")
        bits[:, -1] &= 0xFF >> (-size % 8)
    else:
        size = math.prod(archive.shape(f"{key}_map")[1:])
        bits = _dense(archive, f"{key}_map", ObservationCodec(size, size)).bits
    environment = _environment(archive, key, (size + values.shape[1],))
    if size != GAMES[environment].map_size:
        raise BadFile(
            archive.path, f"{key}'s map has {size} values, but {environment}'s has {GAMES[environment].map_size}"
        )
    if len(bits) != len(values):
        raise BadFile(archive.path, f"{key}_aux has {len(values)} rows, but the map has {len(bits)}")
    return environment, Packed(bits, values)


def _other_codec(shape: tuple[int, ...]) -> ObservationCodec:
    return ObservationCodec(math.prod(shape), 0, shape if is_frame(shape) else None)


def _endings(archive: Archive) -> Columns:
    """From `done`, or Gymnasium's `terminated`, each with or without `truncated`."""
    for name in _OTHER_NAMES_OF_TRUNCATED:
        if name in archive and "truncated" not in archive:
            raise BadFile(archive.path, f"episodes would be joined across its time-outs. Rename {name} to truncated")
    key = "terminated" if "terminated" in archive else "done"
    flags = _scalars(archive, key) != 0
    truncated = _scalars(archive, "truncated") != 0 if "truncated" in archive else np.zeros_like(flags)
    if len(truncated) != len(flags):
        raise BadFile(archive.path, f"truncated has {len(truncated)} rows, but {key} has {len(flags)}")
    return {"done": flags | truncated, "is_late": truncated & ~flags if key == "terminated" else truncated}


def _environment(archive: Archive, key: str, shape: tuple[int, ...]) -> str:
    by_shape = {game.shape: name for name, game in GAMES.items()}
    if shape not in by_shape:
        known = ", ".join(map(str, by_shape))
        raise BadFile(archive.path, f"{key} has an unknown layout, with rows of shape {shape}. Craftax's are {known}")
    return by_shape[shape]


def _dense(archive: Archive, key: str, codec: ObservationCodec) -> Packed:
    def parts() -> Iterator[Packed]:
        for block in archive.numbers(key):
            rows = block.reshape(len(block), -1)
            ones = rows[:, : codec.binary_size] == 1
            if np.count_nonzero(ones) != np.count_nonzero(rows[:, : codec.binary_size]):
                raise BadFile(archive.path, f"the map in {key} holds a value other than 0 and 1")
            yield Packed(np.packbits(ones, axis=1, bitorder="little"), rows[:, codec.binary_size :].astype(np.float32))

    packed = Packed.join(list(parts()))
    if codec.frame_shape:
        low, high = packed.values.min(), packed.values.max()
        if low < -0.01 or high > 255.5:
            raise BadFile(archive.path, f"the frames in {key} run from {low:g} to {high:g}, not from 0 to 1 or 255")
        is_bytes = archive.headers[key].dtype.kind in "iu"
        if is_bytes or high > 1.01:  # Craftax's inventory bar is bright even at night
            np.divide(packed.values, 255, out=packed.values)
    return packed


def _require_shape(archive: Archive, key: str, is_right: Callable[[tuple[int, ...]], bool], wanted: str) -> None:
    if not is_right(shape := archive.shape(key)):
        raise BadFile(archive.path, f"{key} has shape {shape}, not {wanted}")


def _matrix(archive: Archive, key: str) -> np.ndarray:
    _require_shape(archive, key, lambda shape: len(shape) == 2, "(rows, values)")
    return archive.whole(key)


def _scalars(archive: Archive, key: str) -> np.ndarray:
    _require_shape(archive, key, lambda shape: len(shape) == 1 or shape[1:] == (1,), "(rows,)")
    return archive.whole(key).ravel().astype(np.float32)


def _actions(archive: Archive, count: int) -> np.ndarray:
    _require_shape(archive, "action", lambda shape: math.prod(shape[1:]) == 1, "(rows,). Actions must be discrete")
    actions = _scalars(archive, "action")
    if len(bad := np.flatnonzero(~np.isin(actions, np.arange(count)))):
        rule = "actions must be whole numbers from 0" if count == MOST_ACTIONS else f"the game has 0 to {count - 1}"
        raise BadFile(archive.path, f"action is {actions[bad[0]]:g} in row {bad[0]}, but {rule}")
    return actions.astype(np.int32)


def _hidden_states(archive: Archive) -> np.ndarray:
    _require_shape(
        archive, "hidden_state", lambda shape: len(shape) in (2, 3), "(rows, width) or (rows, tokens, width)"
    )
    blocks = archive.numbers("hidden_state")
    return np.concatenate([block.mean(axis=1) if block.ndim == 3 else block for block in blocks], dtype=np.float32)


def _texts(block: np.ndarray) -> np.ndarray:
    """As Python strings, which aren't padded to the longest."""
    encoded = (text if isinstance(text, bytes) else text.encode(errors="replace") for text in block.tolist())
    return np.array([text.decode(errors="replace") for text in encoded], object)
