"""Forage: eat or leave each of eight things. A few games show few of them, but a language model knows them all."""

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
LEAVE, EAT = 0, 1


class State(NamedTuple):
    noun: jax.Array
    turn: jax.Array


class Forage:
    """Eating a food pays 1, and so does leaving anything else. An observation is one-hot, and so says only which."""

    spec = EnvSpec(len(NOUNS), 2, binary_size=len(NOUNS), best_return=TURNS, action_names=("leave", "eat"))

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        return self._offer(key, jnp.int32(0))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome:
        is_right = action == jnp.where(state.noun < len(FOODS), EAT, LEAVE)
        observation, state = self._offer(key, state.turn + 1)
        return Outcome(observation, state, is_right, state.turn == TURNS, jnp.bool(False))

    def describe(self, observations: np.ndarray) -> list[str]:
        return [NOUNS[noun] for noun in observations.argmax(axis=1)]

    def _offer(self, key: jax.Array, turn: jax.Array) -> tuple[jax.Array, State]:
        noun = jax.random.randint(key, (), 0, len(NOUNS))
        return jax.nn.one_hot(noun, len(NOUNS)), State(noun, turn)
