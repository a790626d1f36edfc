"""Forage is a small game in which the agent eats or leaves each of eight things.

A few episodes show only a few of the things, but a language model knows which of all of them are food.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import EnvSpec, Outcome

# Both lists are model-written.
FOODS = """
    almond apple apricot asparagus avocado bacon bagel banana bean beef biscuit blueberry bread broccoli burger butter
    cabbage cake carrot cauliflower celery cereal cheese cherry chicken chocolate coconut cookie cracker cucumber
    dumpling egg fig garlic grape ham hazelnut honey lamb lemon lentil lettuce lobster mango melon muffin mushroom
    noodle oatmeal olive omelette onion pancake pasta peach peanut pear pie pineapple pizza plum pork potato pudding
    pumpkin radish raisin rice salad salmon sandwich sausage shrimp soup spinach steak strawberry tomato walnut yogurt
""".split()  # noqa: SIM905
OBJECTS = """
    anchor anvil axe battery bicycle blanket bolt boot brick broom bucket cable camera candle carpet cement chain chair
    chalk chisel clock coin comb curtain cushion desk door drill engine envelope fence glove granite gravel guitar
    hammer helmet hinge jacket key ladder lamp laptop magnet marble mirror nail necklace needle notebook padlock pebble
    pencil piano pillow pipe plank radio razor rope saddle scissors screw shirt shovel soap sock sofa stapler sword
    telephone tent towel tractor trumpet tyre umbrella violin wallet wrench
""".split()  # noqa: SIM905
NOUNS = (*FOODS, *OBJECTS)
TURNS = 8
LEAVE = 0
EAT = 1


class ForageState(NamedTuple):
    """A `ForageState` holds the thing on offer, and how many have been offered before it."""

    noun: jax.Array  # its position in `NOUNS`
    turn: jax.Array


class Forage:
    """In `Forage`, eating a food pays 1, and so does leaving anything else.

    An observation is the thing on offer, one-hot, so it gives no hint of whether that is food.
    """

    spec = EnvSpec(
        observation_size=len(NOUNS),
        action_count=2,
        binary_size=len(NOUNS),
        best_return=TURNS,
        action_names=("leave", "eat"),
    )

    def reset(self, key: jax.Array) -> tuple[jax.Array, ForageState]:
        """Offer the first thing, and return its observation and the state."""
        return self._offer(key, turn=jnp.int32(0))

    def step(self, key: jax.Array, state: ForageState, action: jax.Array) -> Outcome:
        """Eat or leave the thing on offer, and offer the next."""
        is_food = state.noun < len(FOODS)
        is_right = action == jnp.where(is_food, EAT, LEAVE)
        observation, next_state = self._offer(key, state.turn + 1)
        return Outcome(
            observation, next_state, reward=is_right, terminated=next_state.turn == TURNS, truncated=jnp.bool(False)
        )

    def describe(self, observations: np.ndarray) -> list[str]:
        """Name the thing on offer in each observation."""
        return [NOUNS[noun] for noun in observations.argmax(axis=1)]

    def _offer(self, key: jax.Array, turn: jax.Array) -> tuple[jax.Array, ForageState]:
        noun = jax.random.randint(key, (), 0, len(NOUNS))
        return jax.nn.one_hot(noun, len(NOUNS)), ForageState(noun, turn)
