"""Recent episodes, kept apart from their true rewards, which a preference learner must never see."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.envs.vector import Stepped, VectorEnv, VectorEnvWrapper


class Episode(NamedTuple):
    slot: int
    first_step: int  # counted in its slot, from the start of training
    observations: np.ndarray  # (T, size), those acted on
    actions: np.ndarray


class Segment(NamedTuple):
    episode: Episode
    start: int
    stop: int

    @property
    def observations(self) -> np.ndarray:
        return self.episode.observations[self.start : self.stop]

    @property
    def actions(self) -> np.ndarray:
        return self.episode.actions[self.start : self.stop]


Pair = tuple[Segment, Segment]


class TrueRewards:
    """Only a scripted teacher reads these, and the measures in the report."""

    def __init__(self, worlds: int) -> None:
        self.by_slot: list[list[float]] = [[] for _ in range(worlds)]

    def of(self, segment: Segment) -> np.ndarray:
        slot, first = segment.episode.slot, segment.episode.first_step
        return np.array(self.by_slot[slot][first + segment.start : first + segment.stop])

    def total(self, episode: Episode) -> float:
        return float(self.of(Segment(episode, 0, len(episode.actions))).sum())


class EpisodeRecorder(VectorEnvWrapper):
    """Keeps the episodes that it plays. Unless it `reveals` rewards, it gives zeros, for the learner to replace."""

    def __init__(self, envs: VectorEnv, worlds: int, kept: int, truth: TrueRewards, *, reveals: bool) -> None:
        super().__init__(envs)
        self._truth, self._reveals = truth, reveals
        self.recent, self.finished = deque[Episode](maxlen=kept), list[Episode]()  # the caller empties `finished`
        self._open: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(worlds)]
        self._seen: dict[int, np.ndarray] = {}
        self._sums: np.ndarray | float = 0.0  # of 1, x and x² over all observations

    def reset(self, slots: np.ndarray) -> np.ndarray:
        observations = self._envs.reset(slots)
        self._seen |= zip(slots.tolist(), observations, strict=True)
        return observations

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        stepped = self._envs.step(actions, slots)
        for slot, action, seen, reward, *ends in zip(slots.tolist(), actions, *stepped, strict=True):
            steps, rewards = self._open[slot], self._truth.by_slot[slot]
            steps.append((self._seen[slot], action))
            rewards.append(float(reward))
            self._seen[slot] = seen
            if any(ends):
                episode = Episode(slot, len(rewards) - len(steps), *map(np.array, zip(*steps, strict=True)))
                self.recent.append(episode)
                self.finished.append(episode)
                steps.clear()
        self._sums = self._sums + (stepped.observations.astype(float) ** np.arange(3)[:, None, None]).sum(axis=1)
        return stepped if self._reveals else stepped._replace(rewards=np.zeros_like(stepped.rewards))

    def statistics(self) -> dict[str, np.ndarray]:
        """For a network's `Normaliser`."""
        count, total, squares = np.asarray(self._sums)
        variance = np.maximum(squares / count - (total / count) ** 2, 0)
        return {"mean": (total / count).astype(np.float32), "std": np.sqrt(variance + 1e-4).astype(np.float32)}


# Pictures and descriptions of past segments. Few are ever wanted, so they come from playing the actions again.


PICTURE_SIDE = 240

Look = Callable[[VectorEnv, np.ndarray], Sequence[Any]]


def pictures(envs: VectorEnv, slots: np.ndarray) -> list[Any]:
    from PIL import Image, ImageOps

    return [ImageOps.contain(Image.fromarray(frame), (PICTURE_SIDE,) * 2) for frame in envs.pictures(slots)]


def descriptions(envs: VectorEnv, slots: np.ndarray) -> list[str]:
    return [told.details or told.text for told in envs.describe(slots)]


@dataclass(frozen=True)
class SegmentReplayer:
    reopen: Callable[[], HostEnvs]  # the training worlds, as they began
    history: Sequence[np.ndarray]

    def of(self, pairs: Sequence[Pair], moments: int, look: Look) -> list[list[list[Any]]]:
        """For each segment of each pair, what `look` gives at evenly spaced steps that end with the last."""
        length = pairs[0][0].stop - pairs[0][0].start
        offsets = np.unique(np.linspace(length - 1, 0, moments).round().astype(int)).tolist()
        places = [[[(s.episode.first_step + s.start + n, s.episode.slot) for n in offsets] for s in p] for p in pairs]
        wanted: defaultdict[int, set[int]] = defaultdict(set)
        seen: dict[tuple[int, int], Any] = {}
        worlds = self.reopen()
        for step, slot in (place for pair in places for segment in pair for place in segment):
            wanted[step].add(slot)
        for step, actions in enumerate(self.history[: max(wanted) + 1]):
            if slots := sorted(wanted.get(step, ())):
                seen |= zip(((step, slot) for slot in slots), look(worlds.envs, np.array(slots)), strict=True)
            worlds.step(actions)
        return [[[seen[place] for place in segment] for segment in pair] for pair in places]
