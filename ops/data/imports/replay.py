"""Playing a Minari dataset's episodes again in the experiment's game, from their seeds and actions.

That shows whether the data is from this version of the game, and it recovers frames that were stored as JPEG.
"""

import io
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import is_image_space
from PIL import Image

from ops.data.imports.settings import Start
from ops.envs.instances import MakeEnv, blaming_the_game
from ops.envs.spaces import Flattener, fitted_to
from resources.errors import BadInput
from resources.store.trajectories import Episode

ROUNDING = 1e-3  # since another machine's arithmetic may have played the dataset
JPEG_LEVELS = 16  # of 255, since another build of the JPEG library may have written it
CHECKED_STEPS = 200  # after which a chaotic game may have made more of the rounding


@dataclass(frozen=True)
class Replayer:
    """Plays stored episodes in one game, and refuses those that go otherwise there."""

    make: MakeEnv
    flattener: Flattener
    is_jpeg: bool  # whether the stored pictures are
    name: str  # of the import

    def check(self, episode: Episode, start: Start) -> None:
        """Refuse an episode whose beginning the game doesn't repeat."""
        self._play(episode, start, min(len(episode), CHECKED_STEPS))

    def exact_observations(self, episode: Episode, start: Start) -> np.ndarray:
        """Give the game's own observations of a whole episode, as (T + 1, size)."""
        return self._play(episode, start, len(episode))

    def _play(self, episode: Episode, start: Start, steps: int) -> np.ndarray:
        stored = episode.observations.reshape(len(episode) + 1, -1)
        exact = np.empty_like(stored[: steps + 1])
        with blaming_the_game("as an imported episode is played again"), closing(self.make()) as env:
            observation, _ = env.reset(seed=start.seed, options=start.options)
            for step in range(steps + 1):
                exact[step] = self.flattener.flatten(observation)
                if not self._shows(env.observation_space, observation, exact[step], stored[step]):
                    raise self._mismatch(start, step, "shows another observation")
                if step == steps:
                    break
                observation, reward, terminated, _, _ = env.step(int(episode.actions[step]))
                paid, recorded = np.asarray(reward).item(), episode.rewards[step]
                if not np.isclose(paid, recorded, rtol=ROUNDING, atol=ROUNDING**2):
                    raise self._mismatch(start, step + 1, f"gives a reward of {paid:g}, not {recorded:g}")
                if bool(terminated) != (step + 1 == len(episode) and episode.end == "terminated"):
                    raise self._mismatch(start, step + 1, "terminates" if terminated else "goes on")
        return exact

    def _shows(self, space: Any, observation: Any, flat: np.ndarray, stored: np.ndarray) -> bool:
        """Say whether Minari would have stored this observation, which flattens to `flat`, as `stored`."""
        tolerance = ROUNDING * np.maximum(np.abs(stored), 1)
        if self.is_jpeg:
            observation = fitted_to(space, observation)
            flat = self.flattener.flatten(_with_pictures_changed(space, observation, _through_jpeg))
            # Moving each pixel by JPEG_LEVELS gives that distance in the row's units, and 0 for what is no pixel.
            black = self.flattener.flatten(_with_pictures_changed(space, observation, np.zeros_like))
            grey = self.flattener.flatten(_with_pictures_changed(space, observation, _filled_with_tolerance))
            tolerance = tolerance + grey - black
        return bool((np.abs(flat - stored) <= tolerance).all())

    def _mismatch(self, start: Start, step: int, difference: str) -> BadInput:
        return BadInput(
            f"dataset.imported: {self.name} is not from env.name as it is now. From seed {start.seed}, after {step} "
            f"of the recorded actions, the game {difference}. Set env.name to the game, and the version of it, that "
            f"the data is from. To use the data as it is stored, run `craftline remove-import {self.name}`, and "
            "import it with --no-replay.",
            field="env.name",
        )


def has_pictures(space: Any) -> bool:
    """Say whether any part of an observation is one that Minari would store as JPEG."""
    if isinstance(space, spaces.Dict):
        return any(map(has_pictures, space.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(has_pictures, space))
    return bool(is_image_space(space))


def _with_pictures_changed(space: Any, observation: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _with_pictures_changed(part, observation[key], change) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_with_pictures_changed(part, observation[n], change) for n, part in enumerate(space))
    return change(observation) if is_image_space(space) else observation


def _through_jpeg(picture: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, format="JPEG")
    return np.asarray(Image.open(file))


def _filled_with_tolerance(picture: np.ndarray) -> np.ndarray:
    return np.full_like(picture, JPEG_LEVELS)
