"""The `scene` that a prompt template gets: one observation, as text and as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from ops.envs.craftax.decoder import Decoded, Found, decode
from ops.envs.craftax.layout import Layout
from ops.envs.craftax.map_text import full_map, nearest_things
from ops.envs.craftax.status_text import player_lines


class Thing(TypedDict):
    name: str
    row: int  # from the player, growing downward
    col: int  # growing to the right


@dataclass
class _Block:
    """Text for many scenes, made together when the first of them asks."""

    decoded: Decoded

    @cached_property
    def player(self) -> list[str]:
        return player_lines(self.decoded)

    @cached_property
    def full_map(self) -> list[str]:
        return full_map(self.decoded)

    @cached_property
    def nearest(self) -> list[str]:
        return nearest_things(self.decoded)


class Scene:
    def __init__(self, block: _Block, row: int) -> None:
        self._block, self._decoded, self._row = block, block.decoded, row

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        """Everything that the observation holds, with light in three levels."""
        return f"{self._block.player[self._row]}\n{self._block.full_map[self._row]}"

    @property
    def brief(self) -> str:
        """The player, and only the nearest of each kind of thing."""
        return f"{self._block.player[self._row]}\n{self._block.nearest[self._row]}"

    @property
    def blocks(self) -> list[Thing]:
        return self._things(self._decoded.blocks, self._decoded.layout.blocks)

    @property
    def items(self) -> list[Thing]:
        return self._things(self._decoded.items, self._decoded.layout.items)

    @property
    def creatures(self) -> list[Thing]:
        return self._things(self._decoded.creatures, self._decoded.layout.creatures)

    @property
    def inventory(self) -> dict[str, int]:
        return self._decoded.inventory(self._row)

    @property
    def status(self) -> dict[str, Any]:
        return self._decoded.status(self._row)

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("text", "blocks", "items", "creatures", "inventory", "status")}

    def _things(self, found: Found, names: Sequence[str]) -> list[Thing]:
        own = slice(*np.searchsorted(found.rows, np.array([self._row, self._row + 1], found.rows.dtype)))
        places = self._decoded.layout.places
        return [
            Thing(name=names[kind], row=places[tile][0], col=places[tile][1])
            for tile, kind in zip(found.tiles[own].tolist(), found.kinds[own].tolist(), strict=True)
        ]


def describe(observations: np.ndarray, layout: Layout) -> list[Scene]:
    block = _Block(decode(observations, layout))
    return [Scene(block, row) for row in range(len(observations))]
