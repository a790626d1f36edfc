"""A game in which a word says which of two doors pays, and a hash to read it."""

import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import EnvSpec, Outcome
from resources.models.labeller import Labels

WORDS, TURNS = 16, 4


class State(NamedTuple):
    word: jax.Array
    turn: jax.Array


class SeenWords:
    """An observation is one-hot. The columns of the other game's words are never set."""

    spec = EnvSpec(2 * WORDS, 2, binary_size=2 * WORDS, best_return=TURNS)
    first_word = 0

    def reset(self, key):
        return self._show(key, jnp.int32(0))

    def step(self, key, state, action):
        observation, following = self._show(key, state.turn + 1)
        return Outcome(observation, following, action == state.word % 2, following.turn == TURNS, False)

    def describe(self, observations):
        return [f"The sign says word{number}." for number in observations.argmax(axis=1)]

    def _show(self, key, turn):
        word = self.first_word + jax.random.randint(key, (), 0, WORDS)
        return jax.nn.one_hot(word, 2 * WORDS), State(word, turn)


class UnseenWords(SeenWords):
    first_word = WORDS


class SaltedHash:
    """It knows nothing of any word. `labeller.model` is its salt."""

    def __init__(self, config):
        self._salt, self._width = config.model, config.width

    def label(self, prompts):
        codes = [hashlib.shake_128(f"{self._salt} {prompt.text}".encode()).digest(self._width) for prompt in prompts]
        return Labels(np.array([list(code) for code in codes]) - 127.5)
