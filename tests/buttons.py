"""A game to steer, its measures, and a labeller that knows what its words mean."""

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import EnvSpec, Outcome
from resources.models.labeller import Labels

COLOURS = ("red", "green", "blue")
SHADES = {
    "red": ("red", "crimson", "scarlet", "ruby", "cherry", "maroon"),
    "green": ("green", "emerald", "olive", "lime", "jade", "moss"),
    "blue": ("blue", "navy", "azure", "cobalt", "indigo", "teal"),
}


class Buttons:
    """Any of three buttons may be pressed, eight times. Each room shows a number, and only red pays, a little."""

    spec = EnvSpec(observation_size=2, action_count=3, action_names=COLOURS, events=("press_red", "fly"))

    def reset(self, key):
        return self._enter(key, jnp.int32(0))

    def step(self, key, step, action):
        return Outcome(*self._enter(key, step + 1), jnp.where(action == 0, 0.25, 0), step + 1 == 8, False)

    def describe(self, observations):
        return [f"Room {round(row[0] * 1e6)} at step {round(row[1] * 8)}." for row in observations]

    def events(self, before, actions, after):
        return np.stack([actions == 0, np.zeros(len(actions), bool)], axis=1)

    def _enter(self, key, step):
        return jnp.array([jax.random.randint(key, (), 0, 10**6) / 1e6, step / 8]), step


def pressed_green(step):
    return step.action == "green"


def pressed_blue(step):
    return step.action == "blue"


def no_answer(step):
    return None


class ColourLabeller:
    """It knows which colour each shade is, as a language model would."""

    def __init__(self, config):
        pass

    def label(self, prompts):
        rows = [
            [1, *(any(shade in prompt.text for shade in SHADES[colour]) for colour in COLOURS)] for prompt in prompts
        ]
        return Labels(np.array(rows, np.float32))
