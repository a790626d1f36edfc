"""A hindsight prompt is written from the steps that followed. Its template gets them as `future`.

Only whole, stored episodes have a future, so nothing that plays a policy imports this module.

A *caption* is a sentence that asks for a behaviour which is about to happen. Captions let a policy learn to follow
instructions from play that had none. A *behaviour* is something that a policy can do, with a measure and wordings.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, overload

import numpy as np

from ops.llm.text.settings import CAPTIONS_FIELD
from ops.llm.text.steps import Measures, PlayedStep, PlayedSteps
from ops.randomness import generator_for
from resources.errors import BadInput
from resources.store.trajectories import End

# Each stored step has two random numbers.
_TEMPLATES_DRAW, _WORDING_DRAW = range(2)


@dataclass(frozen=True)
class Hindsight:
    """A `Hindsight` holds whole episodes, laid end to end, and gives the future of any of their steps."""

    steps: PlayedSteps
    lengths: np.ndarray  # (episodes,)
    ends: Sequence[End]  # one for each episode
    horizon: int  # the most steps in a future
    captioned: Measures | None  # of the behaviours in `labeller.captions`

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as for `PlayedSteps`

    def futures(self, episodes: np.ndarray, rows: np.ndarray) -> list["Future"]:
        """Return the futures of N steps, which are given by their episodes and by their rows of `steps`."""
        episode_stops = np.cumsum(self.lengths)[episodes]
        futures = []
        for episode, row, episode_stop in zip(episodes.tolist(), rows.tolist(), episode_stops.tolist(), strict=True):
            stop = min(row + self.horizon, episode_stop)
            end = self.ends[episode] if stop == episode_stop else None
            futures.append(Future(self, range(row, stop), end))
        return futures

    @cached_property
    def draws(self) -> np.ndarray:
        """Each step has two numbers from 0 to 1. They depend on its episode alone, and not on its neighbours."""
        draws_by_episode = []
        for episode_stop, length in zip(np.cumsum(self.lengths), self.lengths, strict=True):
            start = episode_stop - length
            content = self.steps.actions[start:episode_stop].tobytes() + self.steps.before[start].tobytes()
            draws_by_episode.append(generator_for("hindsight draws", zlib.crc32(content)).random((length, 2)))
        return np.concatenate(draws_by_episode)

    def caption(self, rows: range) -> str:
        """Return a wording of the first behaviour that happens in these steps, or "" if none does."""
        if self.captioned is None:
            problem = (
                f"The template reads future.caption, and {CAPTIONS_FIELD} is empty. Set it to a file of behaviours."
            )
            raise BadInput(problem, field=CAPTIONS_FIELD)

        steps, behaviours = np.nonzero(self._happenings[rows.start : rows.stop])
        if len(steps) == 0:
            return ""
        wordings = []
        for number in behaviours[steps == steps[0]]:  # several may happen in one step
            wordings += self.captioned.behaviours[number].wordings
        return wordings[int(self.draws[rows.start, _WORDING_DRAW] * len(wordings))]

    @cached_property
    def _happenings(self) -> np.ndarray:
        assert self.captioned
        return self.captioned.happenings(self.steps)


class LaterStep(PlayedStep):
    """A `LaterStep` is one entry of a `Future`. `ahead` counts from 1, for the action about to be taken."""

    def __init__(self, steps: PlayedSteps, row: int, ahead: int) -> None:
        super().__init__(steps, row)
        self.ahead = ahead


class Future(Sequence[LaterStep]):
    """A `Future` is the next steps of one episode, soonest first. Users' templates read its public attributes.

    `end` says how the episode ends, if it does so within these steps, and is otherwise None.
    """

    def __init__(self, hindsight: Hindsight, rows: range, end: End | None) -> None:
        self._hindsight = hindsight
        self._rows = rows
        self.end = end

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[LaterStep]:
        for ahead, row in enumerate(self._rows, start=1):
            yield LaterStep(self._hindsight.steps, row, ahead)

    @overload
    def __getitem__(self, position: int) -> LaterStep: ...

    @overload
    def __getitem__(self, position: slice) -> list[LaterStep]: ...

    def __getitem__(self, position: int | slice) -> LaterStep | list[LaterStep]:
        return list(self)[position]

    def __str__(self) -> str:
        lines = []
        for step in self:
            events = f" ({', '.join(step.events)})" if step.events else ""
            lines.append(f"{step.ahead} ahead: {step.action}{events}, for a reward of {step.reward:g}.")
        return "\n".join(lines)

    @property
    def events(self) -> list[str]:
        """The events are those of all these steps, each named once, in the order in which they first happen."""
        return list(dict.fromkeys(event for step in self for event in step.events))

    @property
    def caption(self) -> str:
        """The caption asks for the first behaviour that happens in these steps. It is "" if none does."""
        return self._hindsight.caption(self._rows)

    @property
    def draw(self) -> float:
        """The draw is a random number from 0 to 1 that is fixed for this step, for a template to choose by."""
        return float(self._hindsight.draws[self._rows.start, _TEMPLATES_DRAW])
