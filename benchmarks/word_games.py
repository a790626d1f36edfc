"""In these games a word says which of two doors pays. `hashes.yaml` has them played with a hash for a labeller."""

import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import EnvSpec, Outcome
from resources.models.labeller import Labels

WORDS = 16  # in each of the two games
TURNS = 4


class SignState(NamedTuple):
    """A `SignState` has the number of the word that is on the sign, and how many turns have been played."""

    word: jax.Array
    turn: jax.Array


class SeenWords:
    """`SeenWords` shows a random one of its words at each turn. An even word's door is 0, and an odd word's is 1.

    An observation is one-hot over the words of both games, so the other game's columns are never set.
    """

    spec = EnvSpec(2 * WORDS, 2, binary_size=2 * WORDS, best_return=TURNS)
    first_word = 0

    def reset(self, key):
        """Return the first turn's observation and state."""
        return self._show_word(key, jnp.int32(0))

    def step(self, key, state, action):
        """Pay 1 for the right door, and show the next word."""
        observation, next_state = self._show_word(key, state.turn + 1)
        reward = action == state.word % 2
        terminated = next_state.turn == TURNS
        return Outcome(observation, next_state, reward, terminated, False)

    def describe(self, observations):
        """Return the scene for each of the observations (N, 2 * WORDS)."""
        return [f"The sign says word{number}." for number in observations.argmax(axis=1)]

    def _show_word(self, key, turn):
        word = self.first_word + jax.random.randint(key, (), 0, WORDS)
        return jax.nn.one_hot(word, 2 * WORDS), SignState(word, turn)


class UnseenWords(SeenWords):
    """`UnseenWords` is the same game with other words, which `SeenWords` never shows."""

    first_word = WORDS


class SaltedHash:
    """A `SaltedHash` is a labeller that knows nothing of any word. `labeller.model` is its salt."""

    def __init__(self, config):
        self._salt = config.model
        self._width = config.width

    def label(self, prompts):
        """Return the bytes of each prompt's hash as its label, centred on zero."""
        codes = [hashlib.shake_128(f"{self._salt} {prompt.text}".encode()).digest(self._width) for prompt in prompts]
        return Labels(np.array([list(code) for code in codes]) - 127.5)
