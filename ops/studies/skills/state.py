"""A skill's functions see the game as an `ObservedState`, which they call `before` or `after`.

It is read from Craftax's symbolic observation alone, so a skill's policy needs nothing else to follow its tasks.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.craftax.layout import AHEAD, DIRECTIONS, Layout
from ops.settings import closest_match
from ops.studies.skills.language import ModuleRejected


def value_names(layout: Layout) -> list[str]:
    """Return the names that an author is told it can read from a state, such as `wood` and `health`."""
    return [value.name for value in layout.values if value.group != "direction"]


def real_things(layout: Layout) -> list[str]:
    """Return the blocks, items and creatures that a map can hold, without the game's placeholders."""
    return [name for name in _thing_names(layout) if not name.startswith(("unused", "invalid", "none"))]


def out_of_sight(layout: Layout) -> int:
    """Return the distance of a thing that is not in view, which is one more than that of the view's corner."""
    return layout.rows // 2 + layout.cols // 2 + 1


def _thing_names(layout: Layout) -> list[str]:
    """Return the name of each of a tile's bits, in order."""
    return [*layout.blocks, *layout.items, *layout.creatures]


@dataclass(frozen=True)
class ObservedState:
    """An `ObservedState` answers a skill's questions about one observation, each with a JAX scalar.

    The interpreter finds its methods by the names that skill modules use, as in `after.near("tree")`.
    """

    layout: Layout
    observation: jax.Array  # (layout.size,)

    def value(self, name: str) -> jax.Array:
        """Return a value of the inventory or the status, in the game's units. `after.wood` is `value("wood")`."""
        names = [value.name for value in self.layout.values]
        if name not in names:
            raise ModuleRejected(
                f"A state has no {name}. Did you mean {closest_match(name, value_names(self.layout))}?"
            )

        column = names.index(name)
        encoding = self.layout.values[column]
        number = (self.observation[self.layout.map_size + column] * encoding.scale) ** encoding.power
        if encoding.kind == "flag":
            return number > 0.5
        if encoding.kind == "whole":
            return jnp.round(number)
        return number

    def distance(self, thing: str) -> jax.Array:
        """Return the Manhattan distance to the nearest such thing in view, or else `out_of_sight`."""
        distances = np.abs(self.layout.places).sum(axis=1).astype(np.float32)
        return jnp.where(self._tiles_with(thing), distances, out_of_sight(self.layout)).min()

    def near(self, thing: str) -> jax.Array:
        """Tell whether the thing is on one of the eight tiles around the player."""
        is_adjacent = np.abs(self.layout.places).max(axis=1) == 1
        return (self._tiles_with(thing) & is_adjacent).any()

    def facing(self, thing: str) -> jax.Array:
        """Tell whether the thing is on the tile ahead of the player."""
        has_thing = self._tiles_with(thing)
        by_direction = []
        for direction in DIRECTIONS:
            tile = self.layout.places.index(AHEAD[direction])
            by_direction.append(has_thing[tile] & (self.value(direction) > 0))
        return jnp.stack(by_direction).any()

    def count(self, thing: str) -> jax.Array:
        """Return how many tiles in view hold the thing."""
        return self._tiles_with(thing).sum(dtype=jnp.float32)

    def _tiles_with(self, thing: str) -> jax.Array:
        """Return a (tiles,) mask of the tiles that hold the thing."""
        things = _thing_names(self.layout)
        if thing not in things:
            raise ModuleRejected(f"There is no {thing!r:.40} on the map. Did you mean {closest_match(thing, things)}?")
        bit = things.index(thing)
        return self.observation[bit : self.layout.map_size : self.layout.tile_size] > 0
