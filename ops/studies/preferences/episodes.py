"""Training's recent episodes are recorded here, apart from their true rewards, which the learner must never see.

A teacher compares segments of them. Few segments are ever wanted as pictures or descriptions, so those are not kept:
the `SegmentReplayer` gets them by playing the training's actions again.

In the preferences study, the reward is learned from a *teacher*: a script, a model or a person who says which of two
*segments*, short stretches of episodes, is better. A *world* is one copy of the game, in a numbered *slot*.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.envs.vector import VectorEnv, VectorEnvWrapper, VectorStep

if TYPE_CHECKING:
    from PIL import Image

_PICTURE_SIDE = 240  # pixels

View = TypeVar("View")  # what is seen of one world at one step, such as a picture or a description


class ActedSteps(NamedTuple):
    """`ActedSteps` are observations, each with the action that was taken on it. A reward model scores them."""

    observations: np.ndarray  # (steps, size)
    actions: np.ndarray  # (steps,), or (steps, values) if they are continuous


class RecordedEpisode(NamedTuple):
    """A `RecordedEpisode` is a finished training episode, without its rewards. Saved progress uses these names."""

    slot: int
    first_step: int  # counted in its slot, from the start of training
    observations: np.ndarray  # (steps, size), those acted on
    actions: np.ndarray

    @property
    def steps(self) -> ActedSteps:
        """The steps are the episode's observations and actions, without its place in training."""
        return ActedSteps(self.observations, self.actions)


class Segment(NamedTuple):
    """A `Segment` is the steps of an episode from `start` up to, but without, `stop`."""

    episode: RecordedEpisode
    start: int
    stop: int

    @property
    def first_step(self) -> int:
        """The segment begins at this step of its slot, counted from the start of training."""
        return self.episode.first_step + self.start

    @property
    def observations(self) -> np.ndarray:
        """The agent acted on these (steps, size) observations."""
        return self.episode.observations[self.start : self.stop]

    @property
    def actions(self) -> np.ndarray:
        """The agent took these actions, one for each observation."""
        return self.episode.actions[self.start : self.stop]


Pair = tuple[Segment, Segment]
"""A teacher is asked about a left and a right segment, of the same length."""


class TrueRewards:
    """`TrueRewards` hold the game's reward for every training step. Only scripted teachers and measures read them."""

    def __init__(self, world_count: int) -> None:
        self.by_slot: list[list[float]] = [[] for _ in range(world_count)]

    def of_segment(self, segment: Segment) -> np.ndarray:
        """Return the (steps,) rewards of a segment."""
        slot_rewards = self.by_slot[segment.episode.slot]
        return np.array(slot_rewards[segment.first_step : segment.episode.first_step + segment.stop])

    def of_pairs(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Return the (pairs, 2, steps) rewards of some pairs."""
        return np.array([[self.of_segment(left), self.of_segment(right)] for left, right in pairs])

    def episode_return(self, episode: RecordedEpisode) -> float:
        """Return the sum of an episode's rewards."""
        return float(self.of_segment(Segment(episode, 0, len(episode.actions))).sum())


class EpisodeRecorder(VectorEnvWrapper):
    """An `EpisodeRecorder` keeps the episodes that are played through it, and puts their rewards in `true_rewards`.

    Unless it `reveals_rewards`, its steps give zeros as rewards, for the learner to replace.
    """

    def __init__(
        self, envs: VectorEnv, world_count: int, kept_episodes: int, true_rewards: TrueRewards, *, reveals_rewards: bool
    ) -> None:
        super().__init__(envs)
        self._true_rewards = true_rewards
        self._reveals_rewards = reveals_rewards
        self.recent: deque[RecordedEpisode] = deque(maxlen=kept_episodes)
        self.finished: list[RecordedEpisode] = []  # since the caller last emptied it

        # For each slot: the observation that is to be acted on next, and its episode's (observation, action) so far.
        self._current_observations: dict[int, np.ndarray] = {}
        self._steps_so_far: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(world_count)]
        self._power_sums: np.ndarray | float = 0.0  # (3, size): the sums of 1, x and x² over all observations

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes, and return their first observations."""
        observations = self._envs.reset(slots)
        self._current_observations.update(zip(slots.tolist(), observations, strict=True))
        return observations

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take a step and record it. An episode that ends goes into `recent` and `finished`."""
        stepped = self._envs.step(actions, slots)
        has_ended = stepped.ended
        for row, slot in enumerate(slots.tolist()):
            self._steps_so_far[slot].append((self._current_observations[slot], actions[row]))
            self._true_rewards.by_slot[slot].append(float(stepped.rewards[row]))
            self._current_observations[slot] = stepped.observations[row]
            if has_ended[row]:
                self._finish_episode(slot)

        powers = stepped.observations.astype(float) ** np.arange(3)[:, None, None]  # (3, worlds, size)
        self._power_sums = self._power_sums + powers.sum(axis=1)

        if self._reveals_rewards:
            return stepped
        return stepped._replace(rewards=np.zeros_like(stepped.rewards))

    def statistics(self) -> dict[str, np.ndarray]:
        """Return the (size,) `mean` and `std` of all observations so far, as a network's `Normaliser` takes them."""
        count, total, squares = np.asarray(self._power_sums)
        mean = total / count
        variance = np.maximum(squares / count - mean**2, 0)
        return {"mean": mean.astype(np.float32), "std": np.sqrt(variance + 1e-4).astype(np.float32)}

    def _finish_episode(self, slot: int) -> None:
        steps = self._steps_so_far[slot]
        first_step = len(self._true_rewards.by_slot[slot]) - len(steps)
        observations, actions = zip(*steps, strict=True)
        episode = RecordedEpisode(slot, first_step, np.array(observations), np.array(actions))
        self.recent.append(episode)
        self.finished.append(episode)
        steps.clear()


def pictures(envs: VectorEnv, slots: np.ndarray) -> list["Image.Image"]:
    """Return a picture of the world in each slot, scaled to the size that a teacher is shown."""
    from PIL import Image, ImageOps

    return [ImageOps.contain(Image.fromarray(frame), (_PICTURE_SIDE, _PICTURE_SIDE)) for frame in envs.pictures(slots)]


def descriptions(envs: VectorEnv, slots: np.ndarray) -> list[str]:
    """Return the fullest description that the game has of the world in each slot."""
    return [description.details or description.text for description in envs.describe(slots)]


@dataclass(frozen=True)
class SegmentReplayer:
    """A `SegmentReplayer` plays the training again from its start, to look at the worlds during past segments."""

    reopen_worlds: Callable[[], HostEnvs]  # gives the training worlds as they began
    action_history: Sequence[np.ndarray]  # every world's action at each step so far

    def views_of(
        self, pairs: Sequence[Pair], moments: int, look: Callable[[VectorEnv, np.ndarray], Sequence[View]]
    ) -> list[tuple[list[View], list[View]]]:
        """Return, for both segments of each pair, what `look` sees at evenly spaced steps that end with the last."""
        segment_steps = len(pairs[0][0].actions)
        offsets = np.unique(np.linspace(segment_steps - 1, 0, moments).round().astype(int)).tolist()

        slots_by_step: defaultdict[int, set[int]] = defaultdict(set)
        for pair in pairs:
            for segment in pair:
                for offset in offsets:
                    slots_by_step[segment.first_step + offset].add(segment.episode.slot)

        views: dict[tuple[int, int], View] = {}  # by step and slot
        worlds = self.reopen_worlds()
        for step, actions in enumerate(self.action_history[: max(slots_by_step) + 1]):
            if step in slots_by_step:
                slots = sorted(slots_by_step[step])
                for slot, view in zip(slots, look(worlds.envs, np.array(slots)), strict=True):
                    views[step, slot] = view
            worlds.step(actions)

        def views_during(segment: Segment) -> list[View]:
            return [views[segment.first_step + offset, segment.episode.slot] for offset in offsets]

        return [(views_during(left), views_during(right)) for left, right in pairs]
