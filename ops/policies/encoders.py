"""An `Encoder` turns observations into the features that a network reads in their place.

It is a fixed function of the observation alone, with no weights, and the same code serves both frameworks: JAX traces
it, and torch is given what it computes with NumPy. Craftax's also renumbers the actions, so a network that has an
encoder has its *own order* of actions. Stores and callers only ever see raw observations, and the game's order.

A *pinned* name ties a user's function to its source, and `locations` says where that is on this machine. The name
misses data files, libraries and chance, so a policy also keeps an `EncoderCanary`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ops.envs.craftax.features import Array, CraftaxFeatures
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import CRAFTAX_GAMES, EnvSettings, symbolic_game_of
from ops.policies.settings import CRAFTAX_ENCODER, NO_ENCODER
from ops.randomness import evenly_spaced
from ops.settings import Settings
from resources import plugins
from resources.errors import BadInput, one_line

EncodingFunction = Callable[[Array, Any], Array]
"""It takes (N, size) observations, and their library as `xp`: `numpy` or `jax.numpy`."""

_CANARY_OBSERVATIONS = 4


@dataclass(frozen=True)
class Encoder:
    """An `Encoder` applies an encoding function to (..., size) observations. NumPy or JAX arrays come back in kind."""

    function: EncodingFunction
    observation_size: int  # that the function takes. Further columns, such as a goal, follow the features unchanged
    field: str  # the setting that chose it, for errors
    renumbering: EncodingFunction | None = None  # gives the network's (N, actions) numbers for the game's actions

    def features(self, observations: Array) -> Array:
        """Return the (..., features) float32 that a network reads."""
        xp = observations.__array_namespace__()
        features = self._apply(self.function, observations).astype(np.float32)
        return xp.concatenate([features, observations[..., self.observation_size :]], axis=-1)

    def finite_features(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of NumPy observations, and refuse any that is NaN or infinite."""
        features = self.features(observations)
        if not np.isfinite(features).all():
            raise BadInput(f"{self.field} gives NaN or infinite features for an observation. Fix it.", field=self.field)
        return features

    def feature_count(self, observation_size: int) -> int:
        """Return how many features there are for observations of this size."""
        with np.errstate(all="ignore"):  # only the shape matters, and zeros may be no real observation
            return self.features(np.zeros((1, observation_size), np.float32)).shape[1]

    def own_actions(self, observations: Array, action_count: int) -> Array:
        """Return the network's number for each of the game's actions, as (..., actions)."""
        if self.renumbering:
            return self._apply(self.renumbering, observations)
        xp = observations.__array_namespace__()
        return xp.broadcast_to(xp.arange(action_count, dtype=np.int32), (*observations.shape[:-1], action_count))

    def in_game_order(self, by_action: Array, observations: Array) -> Array:
        """Put (..., actions) values, such as a network's logits, from its own order into the game's."""
        xp = observations.__array_namespace__()
        return xp.take_along_axis(by_action, self.own_actions(observations, by_action.shape[-1]), axis=-1)

    def in_own_order(self, by_action: Array, observations: Array) -> Array:
        """Put (..., actions) values from the game's order into the network's own."""
        xp = observations.__array_namespace__()
        game_actions = self.own_actions(observations, by_action.shape[-1]).argsort(axis=-1)
        return xp.take_along_axis(by_action, game_actions, axis=-1)

    def _apply(self, function: EncodingFunction, observations: Array) -> Array:
        """Call a function of rows on observations with any leading axes."""
        leading_shape = observations.shape[:-1]
        row_count = math.prod(leading_shape)
        # A copy, since NumPy would let the function change the caller's array.
        rows = observations[..., : self.observation_size].reshape(row_count, self.observation_size).copy()
        xp = observations.__array_namespace__()
        try:
            result = function(rows, xp)
        except Exception as error:
            raise BadInput(
                f"{self.field} fails with {xp.__name__} as xp ({one_line(error)}). "
                "It must take observations and xp, and use only what numpy and jax.numpy share.",
                field=self.field,
            ) from error

        shape: tuple[int, ...] = getattr(result, "shape", ())
        if len(shape) != 2 or shape[0] != row_count or shape[1] == 0:
            raise BadInput(
                f"{self.field} returned {type(result).__name__} with shape {shape} for {row_count} observations. "
                "Return an array with one row of features for each.",
                field=self.field,
            )
        return result.reshape(*leading_shape, shape[1])


class EncoderCanary(Settings):
    """An `EncoderCanary` holds a few observations, with the features that a user's encoder gave them in training."""

    observations: list[list[float]]
    features: list[list[float]]

    @classmethod
    def of(cls, encoder: Encoder, observations: np.ndarray) -> Self:
        """Record the features of a few of these (N, size) observations."""
        observations = observations[evenly_spaced(len(observations), _CANARY_OBSERVATIONS)]
        return cls(observations=observations.tolist(), features=encoder.finite_features(observations).tolist())

    def require_same(self, encoder: Encoder) -> None:
        """Refuse an encoder that now gives other features, which the policy would take for the old ones."""
        features = encoder.features(np.array(self.observations, np.float32))
        if not are_same_features(features, np.array(self.features)):
            raise BadInput(
                f"{encoder.field} no longer gives the features that a policy was trained on. It draws random numbers "
                "without a seed, or a file or library that it reads has changed. Restore that, or edit its module so "
                "that its policies are trained again.",
                field=encoder.field,
            )


def are_same_features(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether two arrays of features differ only as another library's or processor's rounding would make them."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-4)


def load_encoder(
    name: str, env: EnvSettings | None, observation_size: int, locations: plugins.Locations, field: str
) -> Encoder | None:
    """Return the encoder that a recipe or a card names, or None for `none`. `field` is the setting that chose it."""
    if name == NO_ENCODER:
        return None
    if name != CRAFTAX_ENCODER:
        return Encoder(plugins.load(name, locations, field), observation_size, field)

    assert env
    game = symbolic_game_of(env.name)
    assert game
    return _craftax_encoder(game, field)


@functools.cache  # the same object each time, so that what JAX compiled for it is reused
def _craftax_encoder(game: str, field: str) -> Encoder:
    layout = layout_of(game)
    features = CraftaxFeatures(layout, CRAFTAX_GAMES[game].actions)
    return Encoder(features, layout.size, field, renumbering=features.action_numbers)
