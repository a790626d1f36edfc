"""One `trajectories_batch_N.npz`, in any of its forms, as checked columns with a row for each step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ops.data.imports.archive import Archive, BadFile, open_archive
from ops.data.imports.settings import TEXT_KEYS
from ops.envs.settings import FULL, GAMES
from resources.store.observations import ObservationCodec, Packed

Columns = dict[str, np.ndarray]


def codec_of(environment: str) -> ObservationCodec:
    game = GAMES[environment]
    return ObservationCodec(math.prod(game.shape), game.map_size, game.shape if len(game.shape) > 1 else None)


@dataclass(frozen=True)
class Rollout:
    """Time-major: row `t * num_envs + e` is environment `e` at step `t`."""

    environment: str
    columns: Columns  # bits, values, action, reward, done, log_prob; maybe hidden_state and texts
    following: Packed | None  # `next_obs`
    left_out: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.columns["action"])

    @property
    def observations(self) -> Packed:
        return Packed(self.columns["bits"], self.columns["values"])


def read_rollout(path: Path, with_labels: bool) -> Rollout:
    with open_archive(path) as archive:
        environment, observations = _observations(archive, "obs")
        columns = observations._asdict() | {key: _scalars(archive, key) for key in ("reward", "done", "log_prob")}
        columns |= {"done": columns["done"] != 0, "action": _actions(archive, GAMES[environment].actions)}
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
    return Rollout(environment, columns, following, tuple(left_out))


def _observations(archive: Archive, key: str) -> tuple[str, Packed]:
    if key in archive or not (f"{key}_map_bits" in archive or f"{key}_map" in archive):
        environment = _environment(archive, key, archive.shape(key)[1:])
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
        if high > 1.01:  # Craftax's inventory bar is bright even at night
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
    actions = _scalars(archive, "action")
    if len(bad := np.flatnonzero(~np.isin(actions, np.arange(count)))):
        raise BadFile(archive.path, f"action is {actions[bad[0]]:g} in row {bad[0]}, but the game has 0 to {count - 1}")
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
