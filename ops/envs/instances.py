"""Instances of a Gymnasium game, held to what Craftline relies on.

An episode follows from its seed and its actions, whatever is played beside it. Each observation is in its space, and
each reward is one finite number. Every study plays Gymnasium's games through here.
"""

import io
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from resources.errors import BadInput, CraftlineError, one_line

TRIAL_SEEDS = (0, 1, 2)
TRIAL_STEPS = 50

MakeEnv = Callable[[], gymnasium.Env[Any, Any]]
ReadObservation = Callable[[Any], np.ndarray]
"""It copies an observation into an array, and raises `ValueError` for one that is outside its space."""


class Step(NamedTuple):
    """What one action led to."""

    observation: np.ndarray
    reward: float
    terminated: bool
    truncated: bool


class GlobalGenerator(NamedTuple):
    """A source of random numbers that the whole process shares."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]


class Game:
    """A game that has passed its trial, and makes instances."""

    def __init__(self, make: MakeEnv, read_observation: ReadObservation, *, is_quiet: bool = False) -> None:
        """With `is_quiet`, what the game prints as it resets is dropped."""
        self.make, self.read_observation, self.is_quiet = make, read_observation, is_quiet
        self.generators: list[GlobalGenerator] = []
        with closing(Instance(self)) as instance:
            self.generators = _generators_used_by(instance)
            action_space = deepcopy(instance.env.action_space)
        action_space.seed(0)
        self.trial_actions = [[action_space.sample() for _ in range(TRIAL_STEPS)] for _ in TRIAL_SEEDS]
        self._require_independent_episodes()

    def _require_independent_episodes(self) -> None:
        alone = [self._play([number])[0] for number in range(len(TRIAL_SEEDS))]
        together = self._play(range(len(TRIAL_SEEDS)))
        if together == alone:
            return
        if [self._play([number])[0] for number in range(len(TRIAL_SEEDS))] != alone:
            problem = "one seed gave two different episodes. Draw all its randomness from self.np_random"
        else:
            problem = (
                "an episode changes when another is played beside it, so its instances share something, such as a "
                "class attribute or a global variable. Keep all of an episode's state in self"
            )
        raise BadInput(f"env.name: {problem}.", field="env.name")

    def _play(self, trials: Sequence[int]) -> list[list[Any]]:
        """Play these trial episodes in turns, a step at a time, and return all that each showed."""
        with ExitStack() as stack:
            instances = {number: stack.enter_context(closing(Instance(self))) for number in trials}
            shown: dict[int, list[Any]] = {}
            for number, instance in instances.items():
                shown[number] = [instance.reset(TRIAL_SEEDS[number]).tobytes()]
            for turn in range(TRIAL_STEPS):
                for number, instance in list(instances.items()):
                    step = instance.step(self.trial_actions[number][turn])
                    shown[number].append((step.observation.tobytes(), step.reward, step.terminated, step.truncated))
                    if step.terminated or step.truncated:
                        del instances[number]
        return list(shown.values())


class Instance:
    """One copy of a game. If the game seeds a global generator, each copy keeps its own state of that."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._generator_states: list[Any] = []
        with blaming_the_game("as it is made"):
            self.env = game.make()

    def reset(self, seed: int | None) -> np.ndarray:
        """Start an episode, and return its first observation."""
        with self._running("in reset"), redirect_stdout(io.StringIO() if self._game.is_quiet else sys.stdout):
            result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise _misread("reset must return an observation and a dictionary, as Gymnasium's API has it")
        return self._read(result[0])

    def step(self, action: Any) -> Step:
        """Take one action."""
        with self._running("in step"):
            result = self.env.step(action)
        if not (isinstance(result, Sequence) and len(result) == 5):
            raise _misread("step must return an observation, a reward, terminated, truncated and a dictionary")
        observation, reward, terminated, truncated, _ = result
        return Step(
            self._read(observation),
            _one_number(reward, "reward"),
            bool(_one_number(terminated, "terminated")),
            bool(_one_number(truncated, "truncated")),
        )

    def render(self) -> np.ndarray:
        """Draw the present state, as (H, W, 3) bytes."""
        if self.env.render_mode != "rgb_array":
            problem = "Frames are needed, and env.name draws none. Make it with render_mode='rgb_array', or use text."
            raise BadInput(problem, field="env.name")
        with blaming_the_game("in render"):
            frame = np.asarray(self.env.render())
        if frame.ndim != 3 or frame.shape[2] != 3 or not np.array_equal(frame, frame.astype(np.uint8)):
            raise _misread(f"render gave {frame.dtype} of shape {frame.shape}. Make it give (H, W, 3) bytes")
        return frame.astype(np.uint8)

    def close(self) -> None:
        """Let the game free what it holds."""
        with blaming_the_game("in close"):
            self.env.close()

    def _read(self, observation: Any) -> np.ndarray:
        try:
            return self._game.read_observation(observation)
        except ValueError as error:
            raise _misread(f"{error}. Fix the game, or its observation_space") from error

    @contextmanager
    def _running(self, when: str) -> Iterator[None]:
        for generator, state in zip(self._game.generators, self._generator_states, strict=False):  # none before reset
            generator.set_state(state)
        with blaming_the_game(when):
            yield
        self._generator_states = [generator.get_state() for generator in self._game.generators]


@contextmanager
def blaming_the_game(when: str, field: str = "env.name") -> Iterator[None]:
    """Turn an error in a game's own code into one that gives its message, file and line."""
    try:
        yield
    except CraftlineError:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{field} fails {when} ({one_line(error)}). Fix it, or choose another.", field=field) from error


def _generators_used_by(instance: Instance) -> list[GlobalGenerator]:
    """Find the global generators that the game's `reset` seeds, as games did before Gymnasium had `np_random`."""
    instance.reset(TRIAL_SEEDS[0])
    generators = [
        GlobalGenerator(np.random.get_state, np.random.set_state),
        GlobalGenerator(random.getstate, random.setstate),
    ]
    if "torch" in sys.modules:
        torch = sys.modules["torch"]
        generators.append(
            GlobalGenerator(
                lambda: torch.get_rng_state().numpy(), lambda state: torch.set_rng_state(torch.from_numpy(state))
            )
        )
    first_states = [generator.get_state() for generator in generators]
    instance.reset(TRIAL_SEEDS[1])
    return [
        generator
        for generator, first_state in zip(generators, first_states, strict=True)
        if not data_equivalence(generator.get_state(), first_state, exact=True)
    ]


def _one_number(value: Any, name: str) -> float:
    """An array with one entry counts as that entry."""
    if isinstance(value, float | int | np.floating | np.integer | np.bool_):  # the usual case, which must be quick
        number = float(value)
    else:
        array = np.asarray(value)
        number = float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else math.nan
    if not math.isfinite(number):
        raise _misread(f"step gave {value!r:.80} for {name}. Make it one finite number")
    return number


def _misread(problem: str) -> BadInput:
    return BadInput(f"env.name: {problem}.", field="env.name")
