"""Played steps are put into words here, for a template's `future` and for the measures of behaviours.

A *scene* is the game's description of an observation. An *event* is something that a game can tell has happened in one
step, such as `collect_wood`. A *behaviour* is something that a policy can be asked to do, and its *measure* is an event
or a user's function of one `PlayedStep`.
"""

import itertools
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ops.envs.craftax.scenes import with_spaces
from ops.envs.loading import LoadedEnvironment
from ops.llm.text.behaviours import Behaviour
from ops.settings import closest_match
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line


@dataclass(frozen=True)
class PlayedSteps:
    """`PlayedSteps` are N steps of a game. Their scenes and events are made for all at once, if any is read."""

    env: LoadedEnvironment
    before: np.ndarray  # (N, observation_size)
    actions: np.ndarray  # (N,)
    rewards: np.ndarray  # (N,)
    after: np.ndarray  # (N, observation_size)

    def __len__(self) -> int:
        return len(self.actions)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a template's first arguments are copied, and each refers to thousands of steps

    @cached_property
    def scenes_before(self) -> Sequence[Any]:
        """These are the scenes in which the actions were taken."""
        return self.env.describe(self.before)

    @cached_property
    def scenes_after(self) -> Sequence[Any]:
        """These are the scenes that the actions led to."""
        return self.env.describe(self.after)

    @cached_property
    def events(self) -> np.ndarray:
        """Each step has a flag for each of the game's events, as (N, events)."""
        return self.env.events(self.before, self.actions, self.after)


class PlayedStep:
    """A `PlayedStep` is one action and what came of it. Users' templates and measures read its public attributes."""

    def __init__(self, steps: PlayedSteps, row: int) -> None:
        self._steps = steps
        self._row = row

    @property
    def action(self) -> str:
        """The action is given by its name."""
        return self._steps.env.spec.names_of_actions[self._steps.actions[self._row]]

    @property
    def reward(self) -> float:
        """The reward is what the action earned, to four decimals."""
        return round(float(self._steps.rewards[self._row]), 4)

    @property
    def events(self) -> list[str]:
        """The events are those that the action brought, in words such as `collect wood`."""
        names = itertools.compress(self._steps.env.spec.events, self._steps.events[self._row])
        return [with_spaces(name) for name in names]

    @property
    def scene(self) -> Any:
        """The scene is the one that the action led to."""
        return self._steps.scenes_after[self._row]

    @property
    def previous_scene(self) -> Any:
        """The previous scene is the one in which the action was taken."""
        return self._steps.scenes_before[self._row]

    @property
    def observation(self) -> np.ndarray:
        """The observation is the one that the action led to, as a flat array."""
        return self._steps.after[self._row].copy()

    @property
    def previous_observation(self) -> np.ndarray:
        """The previous observation is the one in which the action was taken, as a flat array."""
        return self._steps.before[self._row].copy()


class Measures:
    """`Measures` tell which of some behaviours happen in each step."""

    def __init__(
        self, behaviours: Sequence[Behaviour], env: LoadedEnvironment, locations: plugins.Locations, field: str
    ) -> None:
        """Load users' functions, and refuse an event that the game lacks. `field` is the setting that errors blame."""
        self.behaviours = behaviours
        self._field = field
        self._functions: dict[str, Callable[[PlayedStep], Any]] = {}  # by behaviour, for those that are no event
        for behaviour in behaviours:
            if plugins.is_pinned(behaviour.measure):
                self._functions[behaviour.name] = plugins.load(behaviour.measure, locations, field)
            elif behaviour.measure not in env.spec.events:
                raise self._unknown_event_error(behaviour, env.spec.events)

    @property
    def has_functions(self) -> bool:
        """Measures have functions unless all of them are events."""
        return bool(self._functions)

    def happenings(self, steps: PlayedSteps) -> np.ndarray:
        """Return (N, behaviours) flags for the behaviours that happen in each of N steps."""
        happens = np.zeros((len(steps), len(self.behaviours)), bool)
        for column, behaviour in enumerate(self.behaviours):
            if behaviour.name in self._functions:
                happens[:, column] = [self._call(behaviour.name, PlayedStep(steps, row)) for row in range(len(steps))]
            else:
                happens[:, column] = steps.events[:, steps.env.spec.events.index(behaviour.measure)]
        return happens

    def _call(self, name: str, step: PlayedStep) -> bool:
        try:
            answer = self._functions[name](step)
        except CraftlineError:
            raise
        except (Exception, SystemExit) as error:
            raise self._error(f"the measure of {name} fails on a step ({one_line(error)}). Fix it.") from error

        if not isinstance(answer, bool | np.bool_):
            raise self._error(f"the measure of {name} gave {reprlib.repr(answer)}. Make it return True or False.")
        return bool(answer)

    def _unknown_event_error(self, behaviour: Behaviour, events: Sequence[str]) -> BadInput:
        advice = "Give it a measure of your own, as module:function."
        if events:
            advice = f"Did you mean {closest_match(behaviour.measure, events)}? Or give it one as module:function."
        return self._error(
            f"the measure of {behaviour.name} is {behaviour.measure}, an event that the game lacks. {advice}"
        )

    def _error(self, problem: str) -> BadInput:
        return BadInput(f"{self._field}: {problem}", field=self._field)
