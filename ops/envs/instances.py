"""Every study plays Gymnasium's games through `Instance`, which holds them to what Craftline relies on.

An episode must follow from its seed and its actions, whatever is played beside it. Each observation must be in its
space, and each reward must be one finite number.
"""

import functools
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

TRIAL_SEEDS = (0, 1, 2)  # one for each of the episodes that a game is checked on
_TRIAL_STEPS = 50
_NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)

MakeEnv = Callable[[], gymnasium.Env[Any, Any]]
ReadObservation = Callable[[Any], np.ndarray]
"""It copies an observation into an array, and raises `ValueError` for one that is outside its space."""


class GameStep(NamedTuple):
    """A `GameStep` is what one action led to in one instance."""

    observation: np.ndarray
    reward: float
    terminated: bool
    truncated: bool


class GlobalGenerator(NamedTuple):
    """A `GlobalGenerator` is a source of random numbers that the whole process shares, such as `np.random`."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]


class CheckedGame:
    """A `CheckedGame` is what instances are made from. Making one plays trial episodes, which must be repeatable."""

    def __init__(self, make: MakeEnv, read_observation: ReadObservation, *, is_quiet: bool = False) -> None:
        """Check the game that `make` makes. With `is_quiet`, what it prints as it resets is dropped."""
        self.make = make
        self.read_observation = read_observation
        self.is_quiet = is_quiet

        self.global_generators: list[GlobalGenerator] = []  # the instance that finds them reads this too
        with closing(Instance(self)) as instance:
            self.global_generators = _global_generators_seeded_by(instance)
            action_space = deepcopy(instance.env.action_space)

        action_space.seed(0)
        self.trial_actions: list[list[Any]] = []  # for each of `TRIAL_SEEDS`
        for _ in TRIAL_SEEDS:
            self.trial_actions.append([action_space.sample() for _ in range(_TRIAL_STEPS)])
        self._require_independent_episodes()

    def _require_independent_episodes(self) -> None:
        """Refuse a game whose trial episodes go differently when they are played side by side."""
        alone = self._play_each_trial_alone()
        together = self._play_trials(range(len(TRIAL_SEEDS)))
        if together == alone:
            return

        if self._play_each_trial_alone() != alone:
            raise _bad_game("one seed gave two different episodes. Draw all its randomness from self.np_random")
        raise _bad_game(
            "an episode changes when another is played beside it, so its instances share something, such as a "
            "class attribute or a global variable. Keep all of an episode's state in self"
        )

    def _play_each_trial_alone(self) -> list[list[Any]]:
        return [self._play_trials([trial])[0] for trial in range(len(TRIAL_SEEDS))]

    def _play_trials(self, trials: Sequence[int]) -> list[list[Any]]:
        """Play these trial episodes in turns, a step at a time, and return a record of all that each showed."""
        records: dict[int, list[Any]] = {}
        with ExitStack() as stack:
            playing = {trial: stack.enter_context(closing(Instance(self))) for trial in trials}
            for trial, instance in playing.items():
                records[trial] = [instance.reset(TRIAL_SEEDS[trial]).tobytes()]

            for step in range(_TRIAL_STEPS):
                for trial, instance in list(playing.items()):
                    observation, reward, terminated, truncated = instance.step(self.trial_actions[trial][step])
                    records[trial].append((observation.tobytes(), reward, terminated, truncated))
                    if terminated or truncated:
                        del playing[trial]
        return list(records.values())


class Instance:
    """An `Instance` is one copy of a game, and checks all that the game returns.

    If the game seeds a global generator, each instance keeps a separate state of that generator.
    """

    def __init__(self, game: CheckedGame) -> None:
        self._game = game
        self._generator_states: list[Any] = []  # empty until the first reset
        with blaming_the_game("as it is made"):
            self.env = game.make()

    def reset(self, seed: int | None) -> np.ndarray:
        """Start an episode, and return its first observation."""
        stdout = io.StringIO() if self._game.is_quiet else sys.stdout
        with redirect_stdout(stdout):
            result = self._run_game_code("in reset", functools.partial(self.env.reset, seed=seed))

        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise _bad_game("reset must return an observation and a dictionary, as Gymnasium's API has it")
        return self._read_observation(result[0])

    def step(self, action: Any) -> GameStep:
        """Take one action, and return what it led to."""
        result = self._run_game_code("in step", self.env.step, action)
        if not (isinstance(result, Sequence) and len(result) == 5):
            raise _bad_game("step must return an observation, a reward, terminated, truncated and a dictionary")
        observation, reward, terminated, truncated, _ = result
        return GameStep(
            self._read_observation(observation),
            _read_number(reward, "reward"),
            _read_flag(terminated, "terminated"),
            _read_flag(truncated, "truncated"),
        )

    def render(self) -> np.ndarray:
        """Draw the present state, as (H, W, 3) uint8."""
        if self.env.render_mode != "rgb_array":
            raise BadInput(
                "Frames are needed, and env.name draws none. Make it with render_mode='rgb_array', or use text.",
                field="env.name",
            )
        with blaming_the_game("in render"):
            frame = np.asarray(self.env.render())

        if frame.ndim != 3 or frame.shape[2] != 3 or not np.array_equal(frame, frame.astype(np.uint8)):
            raise _bad_game(f"render gave {frame.dtype} of shape {frame.shape}. Make it give (H, W, 3) bytes")
        return frame.astype(np.uint8)

    def close(self) -> None:
        """Let the game free what it holds."""
        with blaming_the_game("in close"):
            self.env.close()

    def _read_observation(self, observation: Any) -> np.ndarray:
        try:
            return self._game.read_observation(observation)
        except ValueError as error:
            raise _bad_game(f"{error}. Fix the game, or its observation_space") from error

    def _run_game_code(self, when: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call the game with this instance's states of the global generators, and blame it for any error."""
        generators = self._game.global_generators
        if generators:
            for generator, state in zip(generators, self._generator_states, strict=False):
                generator.set_state(state)

        try:
            result = method(*arguments)
        except BaseException:
            with blaming_the_game(when):  # only now, since entering it takes as long as a small game's step
                raise

        if generators:
            self._generator_states = [generator.get_state() for generator in generators]
        return result


@contextmanager
def blaming_the_game(when: str, field: str = "env.name") -> Iterator[None]:
    """Turn an error in a game's code into one that gives its message, file and line.

    `when` goes into the message, as `in step` does in "env.name fails in step".
    """
    try:
        yield
    except CraftlineError:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{field} fails {when} ({one_line(error)}). Fix it, or choose another.", field=field) from error


def _global_generators_seeded_by(instance: Instance) -> list[GlobalGenerator]:
    """Find the global generators that the game's `reset` seeds, as games did before Gymnasium had `np_random`."""
    instance.reset(TRIAL_SEEDS[0])
    generators = _all_global_generators()  # after a reset, which may be what imports torch
    first_states = [generator.get_state() for generator in generators]

    instance.reset(TRIAL_SEEDS[1])
    seeded = []
    for generator, first_state in zip(generators, first_states, strict=True):
        if not data_equivalence(generator.get_state(), first_state, exact=True):
            seeded.append(generator)
    return seeded


def _all_global_generators() -> list[GlobalGenerator]:
    """Return NumPy's and Python's generators, and torch's if that has been imported."""
    generators = [
        GlobalGenerator(np.random.get_state, np.random.set_state),
        GlobalGenerator(random.getstate, random.setstate),
    ]
    if "torch" in sys.modules:
        torch = sys.modules["torch"]

        def get_torch_state() -> np.ndarray:
            return torch.get_rng_state().numpy()

        def set_torch_state(state: np.ndarray) -> None:
            torch.set_rng_state(torch.from_numpy(state))

        generators.append(GlobalGenerator(get_torch_state, set_torch_state))
    return generators


def _read_number(value: Any, name: str) -> float:
    """Read a reward or a flag as one finite number. An array with one entry counts as that entry."""
    if isinstance(value, _NUMBER_TYPES):  # the usual case, which must be quick
        number = float(value)
    else:
        array = np.asarray(value)
        is_one_number = array.size == 1 and array.dtype.kind in "biuf"
        number = float(array.item()) if is_one_number else math.nan

    if not math.isfinite(number):
        raise _bad_game(f"step gave {value!r:.80} for {name}. Make it one finite number")
    return number


def _read_flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    return bool(_read_number(value, name))


def _bad_game(problem: str) -> BadInput:
    return BadInput(f"env.name: {problem}.", field="env.name")
