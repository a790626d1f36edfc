"""`flatten_batch` turns a Gymnasium game's observations into rows, whether there is one of them or a batch.

A batch is either a list of observations, or what Gymnasium's vector environments give: one `Dict` or `Tuple` whose
parts each have an entry for every copy of the game.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces


def flatten_batch(space: Any, flatten_one: Callable[[Any], np.ndarray], observations: Any) -> np.ndarray:
    """Return a (size,) row for one observation of `space`, or (..., size) rows for a batch with any leading axes.

    `flatten_one` makes one observation's row. It raises `ValueError` for one that doesn't fit, and so does this.
    """
    entries = _entries_of(space, observations)
    if entries is None:
        return flatten_one(observations)
    return np.array([flatten_batch(space, flatten_one, entry) for entry in entries], np.float32)


def _entries_of(space: Any, value: Any) -> list[Any] | None:
    """Split a batch along its first axis. Return None for one observation, and for what fits the space in no way."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        return _entries_of_dict(space, value)
    if not _is_sequence(value):
        return None
    if isinstance(space, spaces.Tuple):
        return _entries_of_tuple(space, value)
    if space.shape is None:  # a `Dict` or a text, given as a list of them
        return list(value)

    array = np.asarray(value)
    # Floats are no batch of choices, so one-hot rows of the wrong width are not taken for many zeros and ones.
    has_right_type = array.dtype.kind != "f" or isinstance(space, spaces.Box)
    if array.ndim > len(space.shape) and has_right_type:
        return list(array)
    return None


def _entries_of_dict(space: spaces.Dict, value: Mapping[str, Any]) -> list[Any] | None:
    if not space.keys() <= value.keys():
        return None
    entries = _zip_parts(list(space.values()), [value[key] for key in space])
    if entries is None:
        return None
    return [dict(zip(space, parts, strict=True)) for parts in entries]


def _entries_of_tuple(space: Any, value: Any) -> list[Any] | None:
    """Split a tuple of batches, or a list of tuples. One observation may come as a list too."""
    if isinstance(value, tuple):
        return _zip_parts(space.spaces, value) if len(value) == len(space) else None
    if len(value) and not _is_sequence(value[0]):
        return None
    if len(value) and isinstance(value[0], tuple):
        return list(value)

    is_one_observation = len(value) == len(space) and _zip_parts(space.spaces, value) is None
    return None if is_one_observation else list(value)


def _zip_parts(part_spaces: Sequence[Any], parts: Sequence[Any]) -> list[tuple[Any, ...]] | None:
    """Return each observation's parts, if every one of `parts` is a batch, and else None."""
    batches = []
    for space, part in zip(part_spaces, parts, strict=True):
        batch = _entries_of(space, part)
        if batch is None:
            return None
        batches.append(batch)

    lengths = [len(batch) for batch in batches]
    if len(set(lengths)) > 1:
        raise ValueError(f"the parts of a batch have different lengths, {lengths}")
    return list(zip(*batches, strict=True))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
