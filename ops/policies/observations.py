"""An `ObservationReader` turns the observations that a user gives a policy or its labeller into rows.

A *row* is an observation as the store holds it and a network reads it: one flat vector of floats. A Gymnasium game's
own observations, such as a `Dict` or a whole number, are flattened just as they were in training.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from resources.errors import BadInput

FlattenBatch = Callable[[Any], np.ndarray]
"""It turns a game's own observations, one or a batch, into (..., size) rows, or raises `ValueError`."""


@dataclass(frozen=True)
class ObservationReader:
    """An `ObservationReader` takes rows as they are, and loads the game only if it is given anything else."""

    size: int  # of a row
    frame_shape: tuple[int, ...] | None = None  # (H, W, C), if a row is a flattened frame
    # It gives None for a game whose own observations are rows already.
    load_game: Callable[[], FlattenBatch | None] | None = None

    def read(self, observations: Any, field: str) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return a new (N, size) float32 array, and the leading shape that stood for N. `field` is for errors."""
        array = _as_numbers(observations)
        if array is not None and self.frame_shape:
            array = self._flatten_frames(array)

        # Whole numbers may be a batch of choices, and a tuple may be a `Tuple`, even if they are as long as a row.
        is_rows = array is not None and array.dtype.kind in "fb" and array.shape[-1:] == (self.size,)
        if (not is_rows or isinstance(observations, tuple)) and not self.frame_shape and self._flatten_batch:
            array = self._as_the_game_would(observations, array, field)
        return as_rows(observations if array is None else array, self.size, field)

    def _as_the_game_would(self, observations: Any, array: np.ndarray | None, field: str) -> np.ndarray:
        """Flatten the game's own observations. A table of whole numbers that can't be a batch of those is rows."""
        assert self._flatten_batch
        table = array if array is not None and array.ndim > 1 and array.shape[-1] == self.size else None
        try:
            flattened = self._flatten_batch(observations)
        except ValueError as error:
            if table is not None:
                return table
            advice = f"Give what the game gives, with the wrappers that it had in training, or {self.size} floats"
            raise BadInput(f"{field}: {error}. {advice}.", field=field) from error

        is_one_batch = flattened.ndim <= 2
        return flattened if is_one_batch or table is None else table

    @cached_property
    def _flatten_batch(self) -> FlattenBatch | None:
        if self.load_game is None:
            return None
        try:
            return self.load_game()
        except BadInput as error:
            problem = f"These observations are not rows of {self.size} floats, so reading them takes the game"
            raise BadInput(f"{problem}. {error.message}", file=error.file, field=error.field) from error

    def _flatten_frames(self, frames: np.ndarray) -> np.ndarray:
        """Return frames from 0 to 1, as (..., size). They may come as bytes, and as (..., H, W, C)."""
        if frames.dtype == np.uint8:
            frames = frames / np.float32(255)
        if frames.shape[-3:] == self.frame_shape:
            frames = frames.reshape(*frames.shape[:-3], self.size)
        return frames


def as_rows(values: Any, width: int, field: str) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return a float32 copy of (..., width) values as (N, width), and their leading shape. `field` names them."""
    numbers = _as_numbers(values)
    if numbers is None:
        problem = f"{field}: this {type(values).__name__} is not an array of numbers"
        raise BadInput(f"{problem}. Give rows of {width} values.", field=field)

    array = numbers.astype(np.float32)
    if array.shape[-1:] != (width,):
        raise BadInput(f"{field} have shape {array.shape}, but this policy takes rows of {width} values.", field=field)
    if not np.isfinite(array).all():
        raise BadInput(f"{field} hold NaN or infinite values.", field=field)
    return array.reshape(-1, width), array.shape[:-1]


def _as_numbers(values: Any) -> np.ndarray | None:
    """Return values as an array of numbers, or None if they are not one."""
    if isinstance(values, Mapping):
        return None
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float32)  # as from bfloat16, or a table's objects
    except (TypeError, ValueError):
        return None
    return array
