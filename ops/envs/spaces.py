"""A Gymnasium observation as one row of float32, and back. Live games and imported datasets both come through here."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces.utils import flatdim, flatten, unflatten

from resources.store.observations import LEVELS, ObservationCodec, is_frame

# Each word of a text starts a slot, so that a long word doesn't shift the bits of those after it.
TEXT_SLOTS, SLOT_BYTES = 96, 8
_WORD = re.compile(rb" ?[^ ]{1,%d}| " % (SLOT_BYTES - 1))
_TEXT = spaces.MultiBinary(TEXT_SLOTS * SLOT_BYTES * 8)
_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGEST_FLOAT = np.finfo(np.float32).max
_MINIGRID_CELL = (11, 6, 4)  # kinds of object, colours, and states of a door or headings of the agent


class Flattener:
    """Numbers stay as they are, choices become one-hot, a text becomes its bits, and a frame runs from 0 to 1."""

    def __init__(self, space: Any) -> None:
        self._numeric = space
        self._texts: list[str] = []
        self.is_minigrid = _is_minigrid(space)
        if isinstance(space, spaces.Dict):
            self._texts = [key for key, part in space.items() if part.dtype is not None and part.dtype.kind == "U"]
            parts: dict[str, Any] = dict(space) | dict.fromkeys(self._texts, _TEXT)
            if self.is_minigrid:
                parts["image"] = spaces.MultiDiscrete(np.broadcast_to(_MINIGRID_CELL, parts["image"].shape))
            self._numeric = spaces.Dict(sorted(parts.items()))
        if not (leaves := _leaves(self._numeric)):
            raise ValueError(f"its observations are {space}, and only numbers, choices and a Dict's texts can be used")
        size = flatdim(self._numeric)
        is_choices = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or (
            isinstance(space, spaces.Tuple) and all(isinstance(part, spaces.Discrete) for part in space)
        )
        self.choice_count = sum(math.prod(leaf.shape) for leaf in leaves) if is_choices else None
        if isinstance(space, spaces.Box) and space.dtype == np.uint8 and is_frame(space.shape):
            self.codec = ObservationCodec(size, 0, space.shape, is_bytes=True)
        else:
            self.codec = ObservationCodec(size, size * all(not isinstance(leaf, spaces.Box) for leaf in leaves))

    def flatten(self, observation: Any) -> np.ndarray:
        """Raises `ValueError` for an observation that its space can't hold."""
        if self._texts and isinstance(observation, Mapping):
            bits = {key: _bits_of(text) for key, text in observation.items() if key in self._texts}
            observation = dict(observation) | bits
        observation = fitted_to(self._numeric, observation)
        if self.codec.frame_shape:
            return LEVELS[np.ravel(observation)]
        return np.asarray(flatten(self._numeric, observation), np.float32)

    def flatten_choices(self, row: np.ndarray) -> np.ndarray:
        """From a number for each choice, as files hold them."""
        if (row % 1).any():
            raise ValueError(f"{row} are not whole numbers")
        shape = (-1,) if isinstance(self._numeric, spaces.Tuple) else self._numeric.shape
        if (choices := row.astype(int).reshape(shape)) not in self._numeric:
            raise ValueError(f"{choices} is not in {self._numeric}")
        return self.flatten(choices[()])

    def unflatten(self, row: np.ndarray) -> Any:
        observation = unflatten(self._numeric, np.round(row * 255) if self.codec.frame_shape else row)
        return observation | {key: _text_of(observation[key]) for key in self._texts} if self._texts else observation


def fitted_to(space: Any, value: Any, name: str = "an observation") -> Any:
    """Give `value` the shapes and types of its space, or raise `ValueError` if that would change what it says.

    A number outside a `Box`'s bounds is kept as it is, since many games state their bounds loosely.
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not space.keys() <= value.keys():
            raise ValueError(f"{name} is {_shown(value)}, but its space has the keys {', '.join(map(str, space))}")
        return {key: fitted_to(part, value[key], f"{name}'s {key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise ValueError(f"{name} is {_shown(value)}, but its space is a tuple of {len(space)}")
        return tuple(fitted_to(part, value[n], f"{name}'s part {n}") for n, part in enumerate(space))
    if not isinstance(space, _FIXED_SIZE):
        return value
    array = _with_shape(space, value, name)
    is_held = _is_held(space, array)
    if not is_held.all():
        raise ValueError(f"{name} has the value {array[~is_held][0]}, which is not in its space, {space}")
    return array.astype(space.dtype, copy=False)[()]


def _with_shape(space: Any, value: Any, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is {_shown(value)}, but its space, {space}, has numbers")
    if array.shape == space.shape:
        return array
    # Sides of length 1 don't change the order of the values, and neither does a flat row.
    sides = tuple(side for side in space.shape if side != 1)
    if array.squeeze().shape not in (sides, (math.prod(sides),)):
        raise ValueError(f"{name} has the shape {array.shape}, but its space has {space.shape}")
    return array.reshape(space.shape)


def _is_held(space: Any, array: np.ndarray) -> np.ndarray:
    """Say of each value whether it would be stored as it is."""
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
        return np.abs(array) <= _LARGEST_FLOAT  # which NaN is not
    if isinstance(space, spaces.Box):
        with np.errstate(invalid="ignore"):
            return array.astype(space.dtype, copy=False) == array
    if isinstance(space, spaces.MultiBinary):
        return (array == 0) | (array == 1)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    is_in_range = (array >= space.start) & (array < space.start + counts)
    return is_in_range & (array % 1 == 0) if array.dtype.kind == "f" else is_in_range


def _shown(value: Any) -> str:
    return f"a dictionary of {', '.join(map(str, value))}" if isinstance(value, Mapping) else f"{value!r:.60}"


def space_of(codec: ObservationCodec) -> spaces.Box:
    """Of observations as they are stored."""
    low, high = (0, 1) if codec.frame_shape else (-np.inf, np.inf)
    return spaces.Box(low, high, codec.shape, np.float32)


def action_count_of(space: Any) -> int:
    if not isinstance(space, spaces.Discrete) or space.start:
        raise ValueError(f"its actions are {space}, and the main study needs Discrete ones that start at 0")
    return int(space.n)


def _is_minigrid(space: Any) -> bool:
    """Wrappers can put pixels, or coordinates, in the place of the grid."""
    if not (isinstance(space, spaces.Dict) and {"image", "direction", "mission"} <= set(space.keys())):
        return False
    image: Any = space["image"]
    return image.shape[2:] == (3,) and not is_frame(image.shape) and bool((image.high == 255).all())


def _leaves(space: Any) -> list[Any]:
    """None at all, if any is of a kind that has no fixed size."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = list(map(_leaves, space.values() if isinstance(space, spaces.Dict) else space))
        return [leaf for own in inner for leaf in own] if all(inner) else []
    return [space] if isinstance(space, _FIXED_SIZE) else []


def _bits_of(text: str) -> np.ndarray:
    if not isinstance(text, str):
        raise ValueError(f"an observation has {_shown(text)} where its space has a text")
    if len(words := _WORD.findall(text.encode())) > TEXT_SLOTS:
        raise ValueError(f"an observation's text is longer than {TEXT_SLOTS} short words: {text[:60]}…")
    padded = b"".join(word.ljust(SLOT_BYTES, b"\0") for word in words).ljust(TEXT_SLOTS * SLOT_BYTES, b"\0")
    return np.unpackbits(np.frombuffer(padded, np.uint8))


def _text_of(bits: np.ndarray) -> str:
    return np.packbits(bits).tobytes().replace(b"\0", b"").decode()
