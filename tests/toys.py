"""Small environments whose right answers are known, and scripted labellers. Experiments name them as plugins."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import EnvSpec, Outcome
from resources.models.labeller import Generation, Labels

TICKETS = 1 << 20


def right_door(ticket):
    """A hash of the ticket: determined by the observation, but far beyond a small network."""
    mixed = ticket.astype("uint32") * np.uint32(2654435761)
    return (((mixed ^ (mixed >> 15)) * np.uint32(2246822519)) >> 31).astype("int32")


class Riddle:
    """Six rooms with two doors. The right door pays 1, and only the description says which it is."""

    spec = EnvSpec(observation_size=2, action_count=2, achievements=("last_door_right",), best_return=6)

    def reset(self, key):
        return self._enter(key, jnp.int32(0), jnp.bool(False))

    def step(self, key, state, action):
        is_right = action == right_door(state["ticket"])
        observation, state = self._enter(key, state["room"] + 1, is_right)
        return Outcome(observation, state, jnp.where(is_right, 1.0, 0.0), state["room"] == 6, False)

    def achieved(self, state):
        return state["was_right"][None]

    def describe(self, observations):
        doors = right_door(np.round(observations[:, 0] * TICKETS))
        return [f"The treasure is behind the {('left', 'right')[door]} door." for door in doors]

    def _enter(self, key, room, was_right):
        ticket = jax.random.randint(key, (), 0, TICKETS)
        return jnp.array([ticket / TICKETS, room / 6]), {"ticket": ticket, "room": room, "was_right": was_right}


class Signs:
    """A sign shows which of three actions pays 1. After each step, the episode ends with chance 1 in 8."""

    spec = EnvSpec(observation_size=4, action_count=3, binary_size=3)
    pay = 1.0

    def reset(self, key):
        return self._show(key, jnp.int32(0))

    def step(self, key, state, action):
        sign_key, end_key = jax.random.split(key)
        reward = jnp.where(action == state[0], self.pay, 0)
        return Outcome(*self._show(sign_key, state[1] + 1), reward, jax.random.bernoulli(end_key, 1 / 8), False)

    def describe(self, observations):
        return [f"Sign {row[:3].argmax()} at step {round(row[3] * 10)}." for row in observations]

    def render(self, state):
        """The sign is the red channel and the step is the green one."""
        return jnp.broadcast_to(jnp.array([state[0], state[1], 200]), (8, 9, 3))

    def _show(self, key, step):
        sign = jax.random.randint(key, (), 0, 3)
        return jnp.append(jax.nn.one_hot(sign, 3), step / 10), (sign, step)


class WideSigns(Signs):
    """With so many empty columns that PPO skips them."""

    spec = EnvSpec(observation_size=2048, action_count=3, binary_size=3)

    def _show(self, key, step):
        observation, state = super()._show(key, step)
        return jnp.pad(observation, (0, 2044)), state


class ManySigns(Signs):
    """With more signs than a small dataset shows."""

    spec = EnvSpec(observation_size=99, action_count=3)

    def _show(self, key, step):
        sign = jax.random.randint(key, (), 0, 99)
        return jax.nn.one_hot(sign, 99), (sign % 3, step)


class OneSign(Signs):
    def step(self, key, state, action):
        return super().step(key, state, action)._replace(terminated=True)


class UnpaidSigns(Signs):
    pay = 0.0


class Treadmill:
    """Pays 1 for ever, and always looks the same."""

    spec = EnvSpec(observation_size=1, action_count=2)
    is_deadly = False

    def reset(self, key):
        return jnp.ones(1), jnp.int32(0)

    def step(self, key, state, action):
        return Outcome(jnp.ones(1), state, 1.0, self.is_deadly, False)


class DeadlyTreadmill(Treadmill):
    is_deadly = True


class PictureSigns(Signs):
    """The sign is the colour of a frame."""

    spec = EnvSpec(observation_size=27 * 27 * 3, action_count=3, frame_shape=(27, 27, 3), is_bytes=True)

    def _show(self, key, step):
        observation, state = super()._show(key, step)
        return jnp.tile(observation[:3], 27 * 27), state


class UnpaidPictureSigns(PictureSigns):
    pay = 0.0


class ColourSigns(Signs):
    """Its frame is all one colour, which names the action that pays."""

    def render(self, state):
        return jnp.broadcast_to(255 * jax.nn.one_hot(state[0], 3), (36, 36, 3))


class UnpaidColourSigns(ColourSigns):
    pay = 0.0


class Recall:
    """A cue is shown once. Four steps later, the action that it named pays 1."""

    spec = EnvSpec(observation_size=3, action_count=2, best_return=1)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return jax.nn.one_hot(cue, 3), (cue, jnp.int32(0))

    def step(self, key, state, action):
        cue, step = state
        is_last = step == 4
        return Outcome(jnp.array([0, 0, (step + 1) / 4]), (cue, step + 1), is_last & (action == cue), is_last, False)

    def describe(self, observations):
        return [str(row) for row in observations]


class Lottery:
    """Pays the roll of a die that the world fixes, whatever is done."""

    spec = EnvSpec(observation_size=1, action_count=2)

    def reset(self, key):
        return jnp.ones(1), jax.random.randint(key, (), 1, 7)

    def step(self, key, roll, action):
        return Outcome(jnp.ones(1), roll, roll, True, False)


class Static:
    """Shows noise, and pays nothing."""

    spec = EnvSpec(observation_size=32, action_count=3)

    def reset(self, key):
        return jax.random.normal(key, (32,)), jnp.int32(0)

    def step(self, key, state, action):
        return Outcome(*self.reset(key), 0.0, False, False)


class Corridor:
    """Only the far end pays. In each cell, another of three actions goes forward, and the other two go back."""

    length = 24
    floors = tuple(f"cell_{cell}" for cell in range(1, length))
    spec = EnvSpec(length, 3, achievements=tuple(f"enter_{floor}" for floor in floors), floors=floors)

    def reset(self, key):
        return jax.nn.one_hot(0, self.length), (jnp.int32(0), jnp.int32(0))

    def step(self, key, state, action):
        cell = jnp.maximum(state[0] + jnp.where(action == state[0] % 3, 1, -1), 0)
        is_end = cell == self.length - 1
        return Outcome(jax.nn.one_hot(cell, self.length), (cell, jnp.maximum(cell, state[1])), is_end, is_end, False)

    def achieved(self, state):
        return jnp.arange(1, self.length) <= state[1]


class WrongWidth(Signs):
    spec = EnvSpec(observation_size=5, action_count=3)


class HashLabeller:
    """Vectors that depend on the prompt, its generation and the layer alone. TOY_FAULT injects a fault."""

    def __init__(self, config):
        self.config = config

    def generate(self, prompts):
        end = 2 + (os.environ.get("TOY_FAULT") == "drift")
        return [Generation(f"<b>{prompt.key[:6]}</b>", (int(prompt.key[:4], 16), end)) for prompt in prompts]

    def label(self, prompts):
        if len(prompts) > 1 and (gate := os.environ.get("TOY_GATE")):
            pass_gate(Path(gate), prompts)
        extra_layers = {layer: self._vectors(prompts, layer) for layer in self.config.extra_layers}
        return Labels(self._vectors(prompts, self.config.layer), extra_layers)

    def _vectors(self, prompts, layer):
        vectors = np.stack([hashed_vector(prompt, layer, self.config.width) for prompt in prompts])
        match os.environ.get("TOY_FAULT"):
            case "zeros":
                vectors[-1] = 0
            case "nan":
                vectors[-1, 0] = np.nan
            case "overflow":
                vectors[-1, 0] = 1e39
            case "short":
                return vectors[1:]
            case "alike":
                vectors[:] = 1
            case "drift":
                vectors += 1
            case "unseeded":
                vectors += np.random.default_rng().normal(0, 3, vectors.shape)
            case "rounding":
                vectors += 0.41
            case "crash" if len(prompts) > 1:  # past the single prompt that is tried before a run
                raise RuntimeError("the model fell over")
            case "slow":
                time.sleep(0.2)
        return vectors


def pass_gate(gate, prompts):
    """Notes the batch, then waits while the file `closed` is there, for at most the seconds that it holds.

    With a file `broken` there, it fails.
    """
    with (gate / f"{os.environ.get('SLURM_JOB_ID', os.getpid())}.seen").open("a") as seen:
        seen.writelines(f"{prompt.key}\n" for prompt in prompts)
    if (gate / "broken").exists():
        raise RuntimeError("the model fell over")
    started = time.monotonic()
    with suppress(FileNotFoundError):
        while time.monotonic() - started < float((gate / "closed").read_text() or "inf"):
            time.sleep(0.05)


def hashed_vector(prompt, layer=-1, width=6):
    image = None if prompt.image is None else prompt.image.tolist()
    content = repr((prompt.text, image, prompt.generation and prompt.generation.tokens, layer))
    return (
        np.random.default_rng(list(hashlib.sha256(content.encode()).digest()))
        .normal(size=width)
        .astype("f")
        .astype("d")
    )


def shout(scene):
    return f"LOOK: {str(scene).upper()}"


class WordLabeller:
    """All that it can tell is whether a prompt has the word `right`."""

    def __init__(self, config):
        pass

    def label(self, prompts):
        return Labels(np.array([[1, "right" in prompt.text] for prompt in prompts], np.float32))


def opposite(scene):
    return "right" if "left" in scene else "left"


def door_features(observations, xp):
    """An encoder that solves `Riddle`."""
    door = right_door(xp.round(observations[:, 0] * TICKETS))
    return xp.stack([door, 1 - door], axis=1)
