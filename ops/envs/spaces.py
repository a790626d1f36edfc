"""A `Flattener` turns a Gymnasium observation into one row of float32, and back.

Live games and imported datasets both come through here, so that their rows agree.

A *choice* is one discrete value, as in a `Discrete` space. A *codec* says how rows are packed for storage: as bits, as
the bytes of a frame, or as floats.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces.utils import flatdim, flatten, unflatten

from ops.envs.batches import flatten_batch
from resources.store.observations import LEVELS, ObservationCodec, is_frame

# A text is stored as bits. Each word starts a slot, so that a long word doesn't shift the bits of those after it.
_TEXT_SLOTS = 96
_SLOT_BYTES = 8
_SLOT_CONTENT = re.compile(rb" ?[^ ]{1,%d}| " % (_SLOT_BYTES - 1))  # a word or a piece of one, or a lone space
_TEXT_SPACE = spaces.MultiBinary(_TEXT_SLOTS * _SLOT_BYTES * 8)

_FIXED_SIZE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGEST_FLOAT = np.finfo(np.float32).max
_MINIGRID_CELL = (11, 6, 4)  # kinds of object, colours, and states of a door or headings of the agent


class Flattener:
    """A `Flattener` converts the observations of one Gymnasium space to flat rows, and back.

    Numbers stay as they are, choices become one-hot, a text becomes its bits, and a frame runs from 0 to 1.
    """

    def __init__(self, space: Any) -> None:
        """Work out the rows' size and codec, or raise `ValueError` if the observations have no fixed size."""
        self._space = space
        self._is_float32_box = isinstance(space, spaces.Box) and space.dtype == np.float32
        self.is_minigrid = _is_minigrid(space)
        self._text_keys: list[str] = []
        self._numeric_space = space  # with bits in the place of texts, and choices in the place of MiniGrid's cells
        if isinstance(space, spaces.Dict):
            self._text_keys = [key for key, part in space.items() if part.dtype is not None and part.dtype.kind == "U"]
            self._numeric_space = self._numeric_form_of(space)

        leaves = _fixed_size_leaves(self._numeric_space)
        if not leaves:
            raise ValueError(f"its observations are {space}, and only numbers, choices and a Dict's texts can be used")

        self.choice_count: int | None = None  # how many choices an observation is, if it is nothing else
        if _is_only_choices(space):
            self.choice_count = sum(math.prod(leaf.shape) for leaf in leaves)

        size = flatdim(self._numeric_space)
        if isinstance(space, spaces.Box) and space.dtype == np.uint8 and is_frame(space.shape):
            self.codec = ObservationCodec(size, binary_size=0, frame_shape=space.shape, is_bytes=True)
        elif any(isinstance(leaf, spaces.Box) for leaf in leaves):
            self.codec = ObservationCodec(size, binary_size=0)
        else:
            self.codec = ObservationCodec(size, binary_size=size)

    def flatten(self, observation: Any) -> np.ndarray:
        """Return an observation as (size,) float32, or raise `ValueError` for one that its space can't hold."""
        if self._is_float32_box and _is_finite_float32(observation, self._space.shape):
            return observation.flatten()  # the checks below take longer than a small game's step

        if self._text_keys and isinstance(observation, Mapping):
            bits = {key: _text_to_bits(text) for key, text in observation.items() if key in self._text_keys}
            observation = dict(observation) | bits

        observation = fit_to_space(self._numeric_space, observation)
        if self.codec.frame_shape:
            return LEVELS[np.ravel(observation)]
        return np.asarray(flatten(self._numeric_space, observation), np.float32)

    def flatten_batch(self, observations: Any) -> np.ndarray:
        """Flatten one observation, a list of them, or a vector environment's batch, into (..., size) float32."""
        return flatten_batch(self._space, self.flatten, observations)

    def flatten_choices(self, row: np.ndarray) -> np.ndarray:
        """Flatten an observation that is given as a number for each choice, as imported files hold it."""
        if (row % 1).any():
            raise ValueError(f"{row} are not whole numbers")

        shape = (-1,) if isinstance(self._numeric_space, spaces.Tuple) else self._numeric_space.shape
        choices = row.astype(int).reshape(shape)
        if choices not in self._numeric_space:
            raise ValueError(f"{choices} is not in {self._numeric_space}")
        return self.flatten(_unwrap_scalar(choices))

    def unflatten(self, row: np.ndarray) -> Any:
        """Turn a (size,) row back into an observation of the game's space."""
        if self.codec.frame_shape:
            row = np.round(row * 255)
        observation = unflatten(self._numeric_space, row)
        for key in self._text_keys:
            observation[key] = _bits_to_text(observation[key])
        return observation

    def _numeric_form_of(self, space: spaces.Dict) -> spaces.Dict:
        parts: dict[str, Any] = dict(space)
        for key in self._text_keys:
            parts[key] = _TEXT_SPACE
        if self.is_minigrid:
            parts["image"] = spaces.MultiDiscrete(np.broadcast_to(_MINIGRID_CELL, parts["image"].shape))
        return spaces.Dict(sorted(parts.items()))


def _is_minigrid(space: Any) -> bool:
    """Return whether a space is MiniGrid's, and no wrapper has put pixels or coordinates in the place of its grid."""
    if not (isinstance(space, spaces.Dict) and {"image", "direction", "mission"} <= set(space.keys())):
        return False
    image: Any = space["image"]
    return image.shape[2:] == (3,) and not is_frame(image.shape) and bool((image.high == 255).all())


def _is_finite_float32(value: Any, shape: tuple[int, ...]) -> bool:
    if type(value) is not np.ndarray or value.dtype != np.float32 or value.shape != shape:
        return False
    return np.count_nonzero(np.isfinite(value)) == value.size  # which is quicker than `all` on a few numbers


def _is_only_choices(space: Any) -> bool:
    if isinstance(space, spaces.Tuple):
        return all(isinstance(part, spaces.Discrete) for part in space)
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def _fixed_size_leaves(space: Any) -> list[Any]:
    """Return the innermost spaces of a space, or none at all if any of them has no fixed size."""
    if isinstance(space, _FIXED_SIZE_SPACES):
        return [space]
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return []

    parts = space.values() if isinstance(space, spaces.Dict) else space
    leaves = []
    for part in parts:
        part_leaves = _fixed_size_leaves(part)
        if not part_leaves:
            return []
        leaves.extend(part_leaves)
    return leaves


def _text_to_bits(text: str) -> np.ndarray:
    if not isinstance(text, str):
        raise ValueError(f"an observation has {_quote(text)} where its space has a text")
    words = _SLOT_CONTENT.findall(text.encode())
    if len(words) > _TEXT_SLOTS:
        raise ValueError(f"an observation's text is longer than {_TEXT_SLOTS} short words: {text[:60]}…")

    filled_slots = b"".join(word.ljust(_SLOT_BYTES, b"\0") for word in words)
    all_slots = filled_slots.ljust(_TEXT_SLOTS * _SLOT_BYTES, b"\0")
    return np.unpackbits(np.frombuffer(all_slots, np.uint8))


def _bits_to_text(bits: np.ndarray) -> str:
    return np.packbits(bits).tobytes().replace(b"\0", b"").decode()


def fit_to_space(space: Any, value: Any, name: str = "an observation") -> Any:
    """Give `value` the shapes and types of its space, or raise `ValueError` if that would change what it says.

    A number outside a `Box`'s bounds is kept as it is, since many games state their bounds loosely. `name` is what an
    error calls the value.
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not space.keys() <= value.keys():
            raise ValueError(f"{name} is {_quote(value)}, but its space has the keys {', '.join(map(str, space))}")
        return {key: fit_to_space(part, value[key], f"{name}'s {key}") for key, part in space.items()}

    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise ValueError(f"{name} is {_quote(value)}, but its space is a tuple of {len(space)}")
        return tuple(fit_to_space(part, value[index], f"{name}'s part {index}") for index, part in enumerate(space))

    if not isinstance(space, _FIXED_SIZE_SPACES):
        return value

    array = _reshape_to(space, value, name)
    is_storable = _is_storable(space, array)
    if not is_storable.all():
        raise ValueError(f"{name} has the value {array[~is_storable][0]}, which is not in its space, {space}")
    return _unwrap_scalar(array.astype(space.dtype, copy=False))


def _reshape_to(space: Any, value: Any, name: str) -> np.ndarray:
    """Return `value` as an array of the space's shape, or raise `ValueError` if that would reorder its numbers."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is {_quote(value)}, but its space, {space}, has numbers")
    if array.shape == space.shape:
        return array

    # Axes of length 1 don't change the order of the values, and neither does a flat row.
    squeezed_shape = tuple(length for length in space.shape if length != 1)
    flat_shape = (math.prod(squeezed_shape),)
    if array.squeeze().shape not in (squeezed_shape, flat_shape):
        raise ValueError(f"{name} has the shape {array.shape}, but its space has {space.shape}")
    return array.reshape(space.shape)


def _is_storable(space: Any, array: np.ndarray) -> np.ndarray:
    """Return for each value whether the space would store it as it is."""
    if isinstance(space, spaces.Box):
        if np.dtype(space.dtype).kind == "f":
            return np.abs(array) <= _LARGEST_FLOAT  # which NaN is not
        with np.errstate(invalid="ignore"):
            return array.astype(space.dtype, copy=False) == array

    if isinstance(space, spaces.MultiBinary):
        return (array == 0) | (array == 1)

    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    is_in_range = (array >= space.start) & (array < space.start + counts)
    if array.dtype.kind == "f":
        return is_in_range & (array % 1 == 0)
    return is_in_range


def _unwrap_scalar(array: np.ndarray) -> Any:
    """Return the scalar in an array that has no axes, as `Discrete` needs, and any other array as it is."""
    return array[()]


def _quote(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dictionary of {', '.join(map(str, value))}"
    return f"{value!r:.60}"


def stored_observation_space(codec: ObservationCodec) -> spaces.Box:
    """Return the Gymnasium space of observations as they are stored: frames from 0 to 1, or unbounded rows."""
    if codec.frame_shape:
        return spaces.Box(0, 1, codec.shape, np.float32)
    return spaces.Box(-np.inf, np.inf, codec.shape, np.float32)


def action_count_of(space: Any) -> int:
    """Return how many actions a `Discrete` space has, or raise `ValueError` for one that the main study can't use."""
    if not isinstance(space, spaces.Discrete) or space.start != 0:
        raise ValueError(f"its actions are {space}, and the main study needs Discrete ones that start at 0")
    return int(space.n)
